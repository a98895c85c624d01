"""The watchdog sees the threads that wait inside TensorFlow, and disturbs nothing."""

import gc
import inspect
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import tensorflow as tf

from tf_syncnorm._compat import private, stack
from tf_syncnorm.backends.watchdog import private_waits


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_a_thread_that_waits_in_a_collective_is_seen(wrap):
    def member(index):
        with tf.device(f"CPU:{index}"):
            keys = {"group_size": 2, "group_key": 4711, "instance_key": 1, "ordering_token": []}
            tf.raw_ops.CollectiveReduceV2(input=[1.0], merge_op="Add", final_op="Id", **keys)

    def stays():
        before = set(private_waits.running_calls())
        time.sleep(0.2)
        return bool(before & set(private_waits.running_calls()))

    assert not stays()
    (thread := threading.Thread(target=wrap(lambda: member(1)), daemon=True)).start()
    seen = any(stays() for _ in range(100))
    member(0), thread.join()
    assert seen and callable(private.eager_context().abort_collective_ops)


def test_calls_that_were_seen_differ_and_keep_nothing_of_their_callers_alive():
    seen, inside, leave = [], threading.Semaphore(0), threading.Semaphore(0)

    def block():
        inside.release()
        return leave.acquire(timeout=30)

    step = tf.function(lambda: tf.numpy_function(block, [], tf.bool))

    def caller(model):
        step()

    for _ in range(5):
        alive = weakref.ref(model := np.ones(1))
        (thread := threading.Thread(target=caller, args=(model,))).start()
        del model
        assert inside.acquire(timeout=30)
        seen += private_waits.running_calls()
        leave.release(), thread.join()
        gc.collect()
        assert alive() is None
    assert len(set(seen)) == 5


def test_the_garbage_collector_is_never_switched(monkeypatch):
    """A program may switch it at the same moment, and we would undo that."""
    for switch in "disable", "enable", "set_threshold", "freeze":
        monkeypatch.setattr(gc, switch, None)
    assert private_waits.running_calls() == []


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="An allocation no longer collects.")
def test_no_garbage_is_collected_while_the_threads_are_listed(monkeypatch):
    """Python 3.11 could hang for good there. Any count of new objects may be the one before."""
    line = next(
        n for n, text in enumerate(inspect.getsourcelines(stack)[0], 1) if "._current_" in text
    )
    hits, threshold = [], gc.get_threshold()

    def note(phase, _):
        caller = sys._getframe(1)
        if phase == "start" and caller.f_globals is vars(stack) and caller.f_lineno == line:
            hits.append(caller.f_lineno)

    gc.set_threshold(200, 10**6, 10**6)
    gc.callbacks.append(note)
    try:
        for count in range(200):
            gc.collect(0)
            kept = [set() for _ in range(count)]
            assert stack.top_frames()
            del kept
    finally:
        gc.callbacks.remove(note)
        gc.set_threshold(*threshold)
    assert not hits


def test_a_horovod_whose_op_has_another_name_is_refused(monkeypatch):
    ops = types.SimpleNamespace(horovod_allreduce=print)
    monkeypatch.setitem(
        sys.modules, "horovod.tensorflow.mpi_ops", types.SimpleNamespace(MPI_LIB=ops)
    )
    private_waits.check_horovod()
    ops.renamed = vars(ops).pop("horovod_allreduce")
    with pytest.raises(ImportError, match="horovod_allreduce"):
        private_waits.check_horovod()
