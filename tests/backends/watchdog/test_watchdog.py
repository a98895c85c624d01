"""The thread that names a waiting layer. test_messages.py and test_faults.py run it in jobs."""

import atexit
import threading
import time
import types

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.cases import step
from tests.support.helpers import Counting, both_modes
from tf_syncnorm.backends import watchdog
from tf_syncnorm.core.native import library

pytestmark = [pytest.mark.once, pytest.mark.private]


@pytest.fixture
def dog(monkeypatch):
    monkeypatch.setattr(sn.backends, "_factories", {})
    monkeypatch.setattr(watchdog, "PERIOD", 0.01)
    monkeypatch.setattr(watchdog, "PATIENCE", 0.1)
    # An earlier test's traced step may have failed while its message was out, and left its flag up.
    library.load().waiting[:] = [0] * library.SLOTS
    shared, own = watchdog.shared(), watchdog.Watchdog()
    own._slots, own._texts = shared._slots, shared._texts  # The flags are the process's.
    monkeypatch.setattr(watchdog, "shared", lambda: own)
    yield own
    atexit.unregister(own._finish)
    own._stop.set()


@both_modes
def test_a_waiting_layer_is_named_on_each_set_of_kernels(dog, kernels, wrap, caplog):
    name, said = f"slow_{kernels}_{wrap.__name__.strip('<>')}", []

    def wait(message):
        deadline = time.monotonic() + 30
        while f"'{name}' has had no answer" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)
        said.append(caplog.text)
        return message

    Counting().all_sum = lambda t: tf.numpy_function(wait, [t], t.dtype)
    layer = sn.SyncBatchNormalization(backend="counting", name=name)
    layer.build((None, 1))
    wrap(lambda x: step(layer, x, x))(tf.ones((2, 1)))
    assert f"The forward message of '{name}' has had no answer" in said[-1]


@pytest.mark.parametrize("through", [tf.numpy_function, tf.py_function, None])
def test_the_timeout_ends_an_eager_step_that_waits_in_the_users_backend(
    dog, through, monkeypatch, caplog
):
    ended, status = threading.Event(), []

    def leave(code):
        status.append(code), dog._stop.set(), ended.set()

    def stall(message):
        ended.wait(10)
        return message

    def all_sum(message):
        return stall(message)

    monkeypatch.setattr(watchdog, "GRACE", 0.05)
    monkeypatch.setattr(watchdog, "abort_collectives", lambda _: None)
    monkeypatch.setattr(watchdog, "os", types.SimpleNamespace(_exit=leave))
    backend, layer = Counting(), sn.SyncBatchNormalization(backend="counting", name="stalled")
    layer(x := tf.ones((2, 1)), training=True)
    dog._timeout = 0.1
    assert not ended.wait(0.4), "A program that waits for nothing has no time limit."
    backend.all_sum = (lambda t: through(stall, [t], t.dtype)) if through else all_sum
    layer(x, training=True)
    assert status == [1]
    assert "timed out" in caplog.text and "'stalled' is waiting" in caplog.text


def fail_a_step(name, wrap, error):
    def all_sum(message):
        raise error

    def refused(message):
        return tf.numpy_function(all_sum, [message], message.dtype)

    Counting().all_sum = lambda t: all_sum(t) if tf.executing_eagerly() else refused(t)
    layer = sn.SyncBatchNormalization(backend="counting", name=name)
    layer.build((None, 1))
    with pytest.raises((type(error), tf.errors.OpError)):
        wrap(lambda x: step(layer, x, x))(tf.ones((2, 1)))


@pytest.mark.parametrize("error", [OSError("The peer has gone."), KeyboardInterrupt()])
def test_a_failed_eager_message_waits_no_more_and_can_be_named_again(dog, kernels, error, caplog):
    name = f"failed_{kernels}_{type(error).__name__}"
    dog._stop.set(), dog._thread.join()
    fail_a_step(name, lambda function: function, error)
    assert (f"'{name}' never had an answer" in caplog.text) == isinstance(error, OSError)
    (slot,) = [slot for slot, text in dog._texts.items() if name in text]
    assert slot not in dog._look(into_table=True)[1]
    dog._tell([slot], "hangs")
    assert f"'{name}' hangs" in caplog.text


def test_the_timeout_names_the_waiting_layer_and_not_that_of_a_failed_traced_step(dog, kernels):
    dog._stop.set(), dog._thread.join()
    dog._timeout = 1
    for name in (f"over_{kernels}", f"newest_{kernels}"):
        fail_a_step(name, tf.function, OSError("The peer has gone."))
    for _ in range(2):  # The timeout comes many looks after the last move.
        assert f"'{name}' is waiting" in dog._verdict(dog._look(into_table=True)[1])


def test_an_old_flag_in_the_table_does_not_hide_an_eager_message(dog, monkeypatch):
    dog._stop.set(), dog._thread.join()
    dog._timeout = 1
    monkeypatch.setenv("TF_SYNCNORM_COMPILE", "0")
    fail_a_step("in_the_table", tf.function, OSError("The peer has gone."))
    dog.watch("The rerun {state}.").leave(tf.zeros(1))
    dog._look(into_table=False)  # The table is read only from a call's second look on.
    waiting = dog._look(into_table=True)[1]
    assert any("in_the_table" in dog._texts[slot] for slot in waiting)
    assert dog._verdict(waiting).endswith("The rerun is waiting.")


def test_it_runs_no_op_while_the_program_may_be_loading_an_op_library(dog, monkeypatch):
    """With an op, importing KerasHub after a training step would sometimes end the process."""
    Counting()
    tf.function(lambda x: sn.ops.moments(x, backend="counting"))(tf.ones((2, 1)))
    time.sleep(0.1)
    looks, ops = threading.Semaphore(0), []
    monkeypatch.setattr(library, "if_loaded", looks.release)
    monkeypatch.setattr(dog, "_set", lambda *own: ops.append(own))
    assert all(looks.acquire(timeout=30) for _ in range(20))
    assert not ops
