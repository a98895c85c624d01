"""The thread that names a waiting layer. test_messages.py and test_faults.py run it in jobs."""

import atexit
import functools
import itertools
import sys
import threading
import time
import types
from unittest import mock

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.cases import step
from tests.support.helpers import Counting, both_modes
from tf_syncnorm.backends import watchdog
from tf_syncnorm.core.native import library

pytestmark = [pytest.mark.once, pytest.mark.private]


def halt(dog):
    dog._stop.set()
    dog._thread.join()


def retire_the_watchdog():
    """Stops the process's watchdog, and lowers all flags.

    All watchdogs of a process read the same flags, and a look erases the progress that it has seen.
    So two at once would each miss some, and a new one would find the flags of failed steps.
    """
    old = watchdog.shared()
    halt(old)
    atexit.unregister(old._finish)
    watchdog.shared.cache_clear()
    library.load().waiting[:] = [0] * library.SLOTS
    nothing = tf.zeros(0, tf.int64)
    tf.raw_ops.LookupTableImportV2(table_handle=old._table, keys=nothing, values=nothing)


@pytest.fixture
def dog(monkeypatch):
    """The only watchdog of this process, new, and quick to look and to speak."""
    retire_the_watchdog()
    monkeypatch.setattr(sn.backends, "_factories", {})
    monkeypatch.setattr(watchdog, "PERIOD", 0.01)
    monkeypatch.setattr(watchdog, "PATIENCE", 0.1)
    yield watchdog.shared()
    retire_the_watchdog()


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
        dog._timeout = 0.1
        ended.wait(30)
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
    dog._timeout = 60  # Until the stall, since on a busy machine any op may take a while.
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
    halt(dog)
    fail_a_step(name, lambda function: function, error)
    assert (f"'{name}' never had an answer" in caplog.text) == isinstance(error, OSError)
    (slot,) = [slot for slot, text in dog._texts.items() if name in text]
    assert slot not in dog._look(into_table=True)[1]
    dog._tell([slot], "hangs")
    assert f"'{name}' hangs" in caplog.text


def test_the_timeout_names_the_waiting_layer_and_not_that_of_a_failed_traced_step(dog, kernels):
    halt(dog)
    dog._timeout = 1
    for name in (f"over_{kernels}", f"newest_{kernels}"):
        fail_a_step(name, tf.function, OSError("The peer has gone."))
    for _ in range(2):  # The timeout comes many looks after the last move.
        assert f"'{name}' is waiting" in dog._verdict(dog._look(into_table=True)[1])


def test_an_old_flag_in_the_table_does_not_hide_an_eager_message(dog, monkeypatch):
    halt(dog)
    dog._timeout = 1
    monkeypatch.setenv("TF_SYNCNORM_COMPILE", "0")
    fail_a_step("in_the_table", tf.function, OSError("The peer has gone."))
    dog.watch("The rerun {state}.").leave(tf.zeros(1))
    dog._look(into_table=False)  # The table is read only from a call's second look on.
    waiting = dog._look(into_table=True)[1]
    assert any("in_the_table" in dog._texts[slot] for slot in waiting)
    assert dog._verdict(waiting).endswith("The rerun is waiting.")


def look_with_a_move(dog, move, at_line):
    """Runs one look, and calls `move` after `at_line` of its lines.

    Returns whether the look saw progress, or None if it ended before `move` was called.
    """
    lines, tracer = itertools.count(), sys.gettrace()

    def on_line(frame, event, _):
        if event == "line" and next(lines) == at_line:
            move()
        return on_line

    sys.settrace(lambda frame, *_: on_line if frame.f_code is dog._look.__code__ else None)
    try:
        moved, _ = dog._look(into_table=True)
    finally:
        sys.settrace(tracer)
    return moved if next(lines) > at_line else None


@both_modes
def test_a_message_that_moves_during_a_look_counts_as_progress(dog, kernels, wrap):
    """A move that no look sees would bring the timeout upon a healthy step."""
    halt(dog)
    Counting()
    layer = sn.SyncBatchNormalization(backend="counting")
    layer.build((None, 1))
    move = functools.partial(wrap(lambda x: step(layer, x, x)), tf.ones((2, 1)))
    move()
    assert dog._look(into_table=True)[0]
    for line in itertools.count():
        assert not dog._look(into_table=True)[0]
        if (seen := look_with_a_move(dog, move, line)) is None:
            break
        assert dog._look(into_table=True)[0] or seen, f"Lost before line {line} of the look."
    assert line > 5


def test_it_runs_no_op_while_the_program_may_be_loading_an_op_library(dog, monkeypatch):
    """With an op, importing KerasHub after a training step would sometimes end the process."""
    Counting()
    tf.function(lambda x: sn.ops.moments(x, backend="counting"))(tf.ones((2, 1)))
    looks = threading.Semaphore(0)
    monkeypatch.setattr(library, "if_loaded", looks.release)
    # A look that began during the step may read the table. It is over when the next one begins.
    assert all(looks.acquire(timeout=30) for _ in range(2))
    for name in ("LookupTableExportV2", "LookupTableInsertV2"):
        monkeypatch.setattr(tf.raw_ops, name, mock.Mock(wraps=getattr(tf.raw_ops, name)))
    assert all(looks.acquire(timeout=30) for _ in range(20))
    tf.raw_ops.LookupTableExportV2.assert_not_called()
    tf.raw_ops.LookupTableInsertV2.assert_not_called()
