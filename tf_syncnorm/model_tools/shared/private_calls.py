"""The private parts of Keras through which a tool calls a model as `fit` would."""

import contextlib
import inspect
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, names
from tf_syncnorm._compat.models import Layer, is_stock


def has_call(model: Layer) -> bool:
    """Whether the model can be called. A GAN, for one, may define only a `train_step`."""
    return "call" in vars(model) or type(model).call is not keras.Model.call


def clear_losses(model: Layer) -> None:
    model._clear_losses()


def input_specs(model: Layer) -> Any:
    """The first argument of the model's call as TensorSpecs, or None if it is not known."""
    if inputs := getattr(model, "inputs", None):
        inputs = inputs[0] if isinstance(model, keras.Sequential) and KERAS_3 else model.input
        return tf.nest.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), _plain(inputs))
    if not KERAS_3 and (specs := model._get_save_spec(dynamic_batch=True)) is not None:
        return specs

    def spec(shape: Any) -> Any:
        if isinstance(shape, dict):
            return {key: spec(value) for key, value in shape.items()}
        if any(isinstance(part, list | tuple | dict | tf.TensorShape) for part in shape):
            return [spec(part) for part in shape]
        return tf.TensorSpec([None, *shape[1:]][: len(shape)], model.compute_dtype)

    shape = (model.get_build_config() or {}).get("input_shape")
    return None if shape is None else spec(_plain(shape))


def _plain(nest: Any) -> Any:
    """`nest` without Keras's tracking containers."""
    if isinstance(nest, dict):
        return {key: _plain(value) for key, value in nest.items()}
    return [_plain(value) for value in nest] if isinstance(nest, list) else nest


def as_in_fit(call: Callable[..., Any]) -> Callable[..., Any]:
    """`call` as `fit` would run it: Keras 2 converts a user's code with AutoGraph. Use this
    eagerly.
    """
    if KERAS_3 or is_stock(call):
        return call
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(call, autograph.control_status_ctx())


@names.in_keras_3("layers.layer", "CallContext", "training")
@names.in_keras_3("layers.layer", "get_value", "set_value", since=11)
@contextlib.contextmanager
def own_training_flag(layer: Layer) -> Iterator[None]:
    """Keeps a `training` flag that is passed inside `layer` from reaching the layers after it.

    Keras 3 stores the latest flag in a context that the whole model's call shares
    (keras/src/layers/layer.py).
    """
    context = vars(layer._get_call_context()) if KERAS_3 else {}
    before = context.get("training")
    try:
        yield
    finally:
        context["training"] = before


@names.in_keras_3("backend.tensorflow.rnn", "rnn", "input_time_zero", "output_time_zero")
@names.in_keras_2("backend", "rnn", "input_time_zero", "output_time_zero")
def only_for_shapes() -> bool:
    """Whether an RNN is making the extra call on its first step, whose output it throws away."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        local = frame.f_locals if frame.f_code.co_name == "rnn" else {}
        if "input_time_zero" in local and "output_time_zero" not in local:
            return True
    return False
