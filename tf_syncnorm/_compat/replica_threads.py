"""The threads in which a mirrored strategy runs its replicas' function."""

import copy
import functools
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.distribute import mirrored_run

# What `merge_call` raises in a replica once the step has failed elsewhere.
Stopped = mirrored_run._RequestedStop


def can_meet() -> bool:
    """Whether the caller is in the replica's own graph, where `merge_call` works."""
    thread = threading.current_thread()
    return (
        isinstance(thread, mirrored_run._MirroredReplicaThread)
        and thread.graph is tf.compat.v1.get_default_graph()
    )


def summing_in_inner_graphs(context: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    """A multi-worker all-reduce for the current inner graph, and for the graphs of its gradient.

    `ReplicaContext.all_reduce` needs `merge_call`. This is the launcher beneath it.
    """
    launcher = context.strategy.extended._cross_device_ops._launchers[context._replica_id]
    # A gradient's graph can reach a resource only through the graph that it differentiates.
    token = tf.compat.v1.get_default_graph().capture(launcher._get_ordering_token())

    def launch(tensor: tf.Tensor, key: tf.Tensor, token: tf.Tensor) -> tf.Tensor:
        own = copy.copy(launcher)
        own._next_instance_key, own._get_ordering_token = lambda: key, lambda: token
        return own.all_reduce(tensor)

    def all_sum(tensor: tf.Tensor) -> tf.Tensor:
        # Collectives in a loop pair up only if the loops have one name, and each replica's has
        # its own. A function that is not inlined is outside the loop's frame.
        apart = tf.function(launch, autograph=False, experimental_attributes={"_noinline": True})
        return apart(tensor, launcher._next_instance_key(), token)

    return all_sum


def on_return(callback: Callable[[], None]) -> None:
    """Runs `callback` in this replica's context once its function has returned."""
    thread: Any = threading.current_thread()
    thread.syncnorm_callback = callback
    thread.__class__ = _notifying()


@functools.cache
def _notifying() -> type:
    # TensorFlow has no hook there, but it marks the thread as done from inside that context.
    def set_attribute(thread: Any, name: str, value: Any) -> None:
        if name == "done" and value:
            thread.syncnorm_callback()
        object.__setattr__(thread, name, value)

    return type("Notifying", (mirrored_run._MirroredReplicaThread,), {"__setattr__": set_attribute})
