"""The private all-reduce beneath a strategy, which lets us choose its instance key.

A strategy has a `CollectiveReplicaLauncher` for each of its local devices
(tensorflow/python/distribute/cross_device_utils.py). The launcher draws a key for each all-reduce,
by which the replicas pair them, and holds a token, by which a `tf.function` orders them.
`instance_keys.py` says why we choose the keys.
"""

import copy
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

import tensorflow as tf

from tf_syncnorm._compat import effects, names, private
from tf_syncnorm.backends import private_ordering
from tf_syncnorm.backends.private_captures import at_call, drawn_so_far

Key: TypeAlias = int | tf.Tensor


@names.in_tensorflow("distribute.cross_device_ops", "_launchers")
@names.in_tensorflow("distribute.cross_device_utils", "_collective_keys", "_group_key", "_device")
@names.in_tensorflow(
    "distribute.cross_device_utils", "_next_instance_key", "_get_ordering_token", "all_reduce"
)
@names.in_tensorflow("distribute.cross_device_utils", "get_instance_key")
@names.in_tensorflow("distribute.mirrored_strategy", "_cross_device_ops", "_collective_ops")
@names.in_tensorflow("distribute.distribute_lib", "_replica_id")
def available(context: Any) -> bool:
    """Whether the strategy reduces through collective ops. `ReductionToOneDevice` does not."""
    try:
        own = _launcher(context)
        _ = own._collective_keys.get_instance_key, own._group_key, own._device
        return all(map(callable, (own._next_instance_key, own._get_ordering_token, own.all_reduce)))
    except AttributeError:
        return False


def kept_key(context: Any) -> tf.Tensor:
    """A key that is drawn at a function's first call, and used again at the later ones.

    TensorFlow keeps an entry for every key for ever, so a new one at each step would leak. Within
    one process, a key is free again once the function's call has ended, however it ended, and the
    replicas need no agreement. Calls on two threads could overlap, so each thread draws its own.
    """
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return next_key(context)
    drawn = threading.local()

    def key() -> tf.Tensor:
        if not hasattr(drawn, "key"):
            drawn.key = next_key(context)
        return drawn.key

    return at_call(key, tf.int32)


def next_key(context: Any) -> tf.Tensor:
    """A key that TensorFlow draws anew at each call of the function. The keys count upwards."""
    return _launcher(context)._next_instance_key()


class KeyRun:
    """Hands out what `next_key` would, for as long as nothing else draws a key in between.

    Each value that a function takes at its call costs some 50 µs of Python, as much as a message
    through shared memory. Consecutive keys need only one such value, the first of them.
    """

    def __init__(self, context: Any) -> None:
        self._launcher, self.count = _launcher(context), 0
        self._first, self._shifted = self._draw(), dict[Any, tf.Tensor]()
        self._drawn = drawn_so_far()

    @property
    def is_unbroken(self) -> bool:
        """Whether nothing else has drawn a key since this run began."""
        return drawn_so_far() == self._drawn

    def take(self, shift: tf.Tensor | None = None) -> tf.Tensor:
        """The next key, plus any `shift`. The sum with each `shift` is made once, to save ops."""
        first, offset = self._first, self.count
        self.count += 1
        if shift is not None:
            if shift.ref() not in self._shifted:
                self._shifted[shift.ref()] = first + shift
            first = self._shifted[shift.ref()]
        return first + offset if offset else first

    def _draw(self) -> tf.Tensor:
        if not tf.executing_eagerly():
            return at_call(self._draw, tf.int32)
        own = self._launcher
        first = own._next_instance_key()
        for _ in range(self.count - 1):
            own._collective_keys.get_instance_key(own._group_key, own._device)
        return first


def all_sum(context: Any, tensor: tf.Tensor, key: Key, token: tf.Tensor | None = None) -> tf.Tensor:
    """Unlike `ReplicaContext.all_reduce`, this takes a key, and needs no `merge_call`."""
    return _with_key(_launcher(context), key, token).all_reduce(tensor)


def all_sum_eagerly(context: Any, tensor: tf.Tensor, key: Key) -> tf.Tensor:
    """The same in an eager step.

    Eager replicas run one at a time, and an all-reduce blocks until all have joined it. The first
    would wait for ever, so they meet in a `merge_call`, which launches it for all of them at once.
    """

    def launch(_: Any, tensors: Any) -> Any:
        reducer = copy.copy(_reducer(context))
        reducer._launchers = [_with_key(launcher, key) for launcher in reducer._launchers]
        return reducer.reduce(tf.distribute.ReduceOp.SUM, tensors, tensors)

    return context.merge_call(launch, (tensor,))


def all_sum_aside(context: Any, tensor: tf.Tensor) -> tf.Tensor:
    """An all-reduce that later ones do not wait for, unless NCCL needs them all in one order."""
    launcher = _launcher(context)
    if launcher._options.implementation.name == "NCCL":
        return all_sum(context, tensor, next_key(context))
    # A `tf.function` runs the stateful ops that take no resource in one sequence, across devices,
    # so one replica's all-reduce would wait for another's and never end. A new variable, as the
    # token, orders this one after nothing.
    with tf.name_scope(private_ordering.ASIDE):
        return all_sum(context, tensor, next_key(context), zeros(1, launcher._device))


def token(context: Any) -> tf.Tensor:
    """The resource by which a `tf.function` orders this replica's collectives."""
    return _launcher(context)._get_ordering_token()


def for_gradients(key: tf.Tensor, *resources: tf.Tensor) -> list[tf.Tensor]:
    """The key and the resources as tensors of the current graph, for the graph of its gradient.

    A gradient's graph can capture only tensors of the graph that it differentiates. The key is
    copied, because a tape's backward function is not handed the values that a function takes at its
    call.
    """
    return [tf.identity(key), *map(tf.compat.v1.get_default_graph().capture, resources)]


@names.in_tensorflow("eager.polymorphic_function.attributes", "_noinline")
def apart(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """`function`, as a call that TensorFlow does not inline into a loop around it.

    Inside a `tf.while_loop`, two collectives pair up only if their loops' frames have the same
    name. Each replica's loop has its own name, so they would hang. A function that is not inlined
    starts a new frame.
    """
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})


def zeros(size: int, device: str) -> tf.Tensor:
    """The handle of a float64 variable that no strategy, layer or `tf.function` knows of."""
    with effects.outside_everything(), tf.device(device):
        return private.ResourceVariable(tf.zeros(size, tf.float64), False).handle


def _with_key(launcher: Any, key: Key, token: tf.Tensor | None = None) -> Any:
    """A copy of `launcher` that uses this key, and this token if one is given."""
    own = copy.copy(launcher)
    own._next_instance_key = lambda: key
    if token is not None:
        own._get_ordering_token = lambda: token
    return own


def _launcher(context: Any) -> Any:
    return _reducer(context)._launchers[context._replica_id]


def _reducer(context: Any) -> Any:
    extended = context.strategy.extended
    return extended._cross_device_ops or extended._collective_ops
