"""The private threads in which a mirrored strategy runs its replicas' function.

They are `_MirroredReplicaThread` in tensorflow/python/distribute/mirrored_run.py.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import names, private


def can_meet() -> bool:
    """Whether the caller is in the replica's own graph, where `merge_call` works."""
    thread = threading.current_thread()
    return (
        isinstance(thread, private.MirroredReplicaThread)
        and thread.graph is tf.compat.v1.get_default_graph()
    )


@names.in_tensorflow("distribute.mirrored_run", "defining a new graph")
def in_another_graph(error: Exception) -> bool:
    """Whether `merge_call` raised because the caller is not in the replica's own graph."""
    return "defining a new graph" in str(error)


@names.in_tensorflow("distribute.mirrored_run", "made a different number of")
def left_waiting(error: Exception) -> bool:
    """Whether `merge_call` raised because the others ended, with no error of their own."""
    thread: Any = threading.current_thread()
    stopped = isinstance(error, private.RequestedStop)
    return stopped and "made a different number of" in str(thread.coord._exc_info_to_raise)


def on_return(callback: Callable[[], None]) -> None:
    """Runs `callback` in this replica's context once its function has returned.

    The latest callback runs first. One that is handed in twice runs once.
    """
    thread: Any = threading.current_thread()
    if "done" not in vars(thread):  # See `_notifying`: no callback would ever run.
        raise private.Moved.of("_MirroredReplicaThread.done")
    vars(thread).setdefault("syncnorm_callbacks", {})[callback] = None
    thread.__class__ = _notifying()


@functools.cache
def _notifying() -> type:
    # TensorFlow has no hook for the end of a replica's function. But the thread then sets
    # `self.done = True`, while it is still inside the replica's graph and context. So we give the
    # thread a class that runs the callbacks at that assignment.
    def set_attribute(thread: Any, name: str, value: Any) -> None:
        while name == "done" and value and thread.syncnorm_callbacks:
            thread.syncnorm_callbacks.popitem()[0]()
        object.__setattr__(thread, name, value)

    return type("Notifying", (private.MirroredReplicaThread,), {"__setattr__": set_attribute})
