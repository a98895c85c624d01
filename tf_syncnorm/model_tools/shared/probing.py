"""Runs a model with its layers' calls intercepted, and puts everything back afterwards."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.models import Layer
from tf_syncnorm._compat.tracing import building
from tf_syncnorm.layers import private_tfmot
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.shards import LayerCall
from tf_syncnorm.model_tools.shared import private_calls


@contextlib.contextmanager
def around(layer: Layer, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Sends the calls of `layer` to `wrapper(layer, call, *args, **kwargs)`."""
    state, call = vars(layer), private_calls.as_in_fit(layer.call)
    own = state.get("call")

    @functools.wraps(layer.call, updated=())
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return wrapper(layer, call, *args, **kwargs)

    state["call"] = tf.autograph.experimental.do_not_convert(intercepted)
    try:
        yield
    finally:
        del state["call"]
        if own is not None:
            state["call"] = own


@contextlib.contextmanager
def instead_of_training(
    layer: Layer,
    train: Callable[..., Any],
    together: Callable[[Sequence[LayerCall]], list[Any]] | None = None,
) -> Iterator[None]:
    """Makes `train(layer, inputs, mask)` the training pass of the batch norm `layer`.

    It goes in beneath a user's subclass, whose own `call` still runs around it. Layers that
    share a message in a `Parallel` go to `together`, or else to `train` one by one.
    """
    kind = type(layer)
    base: Any = next(c for c in kind.__mro__ if c is BatchNormalization or compat.is_stock(c))

    @tf.autograph.experimental.do_not_convert
    def call(self: Layer, inputs: tf.Tensor, training: Any = None, mask: Any = None) -> tf.Tensor:
        training = private_tfmot.training_flag(self, training)
        if tf.is_tensor(training):
            training = tf.get_static_value(training) != 0
        if training and self.trainable and not building():
            return train(self, inputs, mask)
        return base.call(self, inputs, training=False)

    def train_all(self: Layer, calls: Sequence[LayerCall]) -> list[Any]:
        return together(calls) if together and len(calls) > 1 else [train(*own) for own in calls]

    methods = {"_train": train_all} if base is BatchNormalization else {"call": call}
    probe = type(kind.__name__, (base,), methods)
    probe = probe if kind is base else type(kind.__name__, (kind, probe), {})
    object.__setattr__(layer, "__class__", probe)
    try:
        yield
    finally:
        object.__setattr__(layer, "__class__", kind)


@contextlib.contextmanager
def already_built(model: Layer, called: bool = True) -> Iterator[None]:
    """Refuses a model that has weights still to create. `called` is False if only its parts run."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        what = "it" if called else "each of its parts"
        raise ValueError(f"'{model.name}' is not fully built: call {what} on a batch first.")

    if called and not model.built:
        refuse()
    with tf.variable_creator_scope(refuse):
        yield


def as_in_inference(layer: Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A wrapper for `around`."""
    names = list(inspect.signature(layer.call).parameters)
    if "training" in names[: len(args)]:
        at = names.index("training")
        args = (*args[:at], False, *args[at + 1 :])
    elif "training" in names or "training" in kwargs:
        kwargs["training"] = False
    with private_calls.own_training_flag(layer):
        return call(*args, **kwargs)
