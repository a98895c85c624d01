"""The all-reduce beneath a multi-worker strategy, which pairs messages by an instance key."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.ops import resource_variable_ops

from tf_syncnorm._compat import tracing


def next_key(context: Any) -> tf.Tensor:
    """A key that TensorFlow draws anew at each call of the function. The keys count upwards."""
    return _launcher(context)._next_instance_key()


def all_sum(
    context: Any, tensor: tf.Tensor, key: tf.Tensor, token: tf.Tensor | None = None
) -> tf.Tensor:
    """Unlike `ReplicaContext.all_reduce`, this takes a key, and needs no `merge_call`."""
    own = copy.copy(_launcher(context))
    own._next_instance_key = lambda: key
    if token is not None:
        own._get_ordering_token = lambda: token
    return own.all_reduce(tensor)


def all_sum_aside(context: Any, tensor: tf.Tensor) -> tf.Tensor:
    """An all-reduce that later ones do not wait for, unless NCCL needs them all in one order."""
    launcher, token = _launcher(context), None
    if launcher._options.implementation.name != "NCCL":
        # With no token at all, a function would make each replica wait for the one before it.
        token = zeros(1, launcher._device)
    return all_sum(context, tensor, next_key(context), token)


def summing_in_inner_graphs(context: Any) -> Callable[[tf.Tensor], tf.Tensor]:
    """An all-reduce for the current inner graph, and for the graphs of its gradient."""
    # A gradient's graph can reach a resource only through the graph that it differentiates.
    token = tf.compat.v1.get_default_graph().capture(_launcher(context)._get_ordering_token())

    def inner_sum(tensor: tf.Tensor) -> tf.Tensor:
        # Collectives in a loop pair up only if the loops have one name, and each replica's has
        # its own. A function that is not inlined is outside the loop's frame.
        launch = functools.partial(all_sum, context)
        apart = tf.function(launch, autograph=False, experimental_attributes={"_noinline": True})
        return apart(tensor, next_key(context), token)

    return inner_sum


def zeros(size: int, device: str) -> tf.Tensor:
    """The handle of an int64 variable that no strategy, layer or `tf.function` knows of."""
    with tracing.outside_everything(), tf.device(device):
        return resource_variable_ops.ResourceVariable(tf.zeros(size, tf.int64), False).handle


def _launcher(context: Any) -> Any:
    return context.strategy.extended._cross_device_ops._launchers[context._replica_id]
