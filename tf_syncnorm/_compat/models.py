"""Reads and sets the private attributes of Keras's layers and models."""

import inspect
from typing import Any, TypeAlias

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, names
from tf_syncnorm._compat.weights import owner_of

Layer: TypeAlias = tf.keras.layers.Layer
_STOCK = keras.layers.BatchNormalization

# Keras 2 has several batch norms, which share a private base.
AnyBatchNorm = [kind for kind in _STOCK.__mro__ if "BatchNorm" in kind.__name__][-1]
STOCK_BATCH_NORMS = (
    (_STOCK,) if KERAS_3 else (_STOCK, keras.layers.experimental.SyncBatchNormalization)
)


def is_stock(thing: Any) -> bool:
    """Whether Keras or TensorFlow defines this class or function."""
    package = (getattr(thing, "__module__", None) or "").partition(".")[0]
    return package in ("keras", "tf_keras", "tensorflow")


def children(layer: Layer) -> list[Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def descendants(layer: Layer) -> list[Layer]:
    return list(layer._flatten_layers(include_self=False))


def build(layer: Layer, shape: Any) -> None:
    """Builds `layer` as its first call would. Keras 2's `build` alone need not note that it ran."""
    layer.build(shape)
    if not KERAS_3:
        keras.layers.Layer.build(layer, shape)


@names.in_keras_3("layers.layer", "_trainable")
@names.in_keras_2("engine.base_layer", "_trainable")
def set_own_trainable(layer: Layer, value: bool) -> None:
    """Sets the flag of `layer` alone. The public setter would also set those inside it."""
    layer._trainable = value


def strategy_of(model: Layer) -> tf.distribute.Strategy:
    """The strategy that holds the model's weights, or else the current one."""
    owners = map(owner_of, _weights_so_far(model))
    return next(filter(None, owners), tf.distribute.get_strategy())


def _weights_so_far(layer: Layer) -> list[Any]:
    try:
        return list(layer.weights)
    except ValueError:
        # Keras 2 raises if a model, or one inside it, is not built (`_assert_weights_created` in
        # tf_keras/src/engine/training.py). A tool needs the strategy to tell the other processes
        # that it refuses such a model, or they would wait for it. Keras 2's layers extend
        # `tf.Module`, whose search for variables does not ask what is built.
        return list(tf.Module.variables.fget(layer))


def built_shape(layer: Layer) -> tf.TensorShape:
    """The shape that `layer` was built for. Of a list of maps, the first one's."""
    if config := layer.get_build_config():
        shape = config["input_shape"]
        listed = isinstance(shape[0], list | tuple | tf.TensorShape)
        return tf.TensorShape(shape[0] if listed else shape)
    # Keras 2.15 keeps no shape if `build` was called directly, as a wrapper does.
    spec = tf.nest.flatten(layer.input_spec)[0]
    return tf.TensorShape([spec.axes.get(axis) for axis in range(spec.ndim)])


@names.in_keras_3("ops.function", "_nodes_by_depth")
@names.in_keras_2("engine.functional", "_nodes_by_depth")
def graph_holder(model: Layer) -> Any:
    """The functional model that holds the graph of `model`, or None. Keras 3's Sequential wraps
    one.
    """
    inner = model._functional if KERAS_3 and isinstance(model, keras.Sequential) else model
    return inner if getattr(inner, "_nodes_by_depth", None) else None


def has_graph(model: Layer) -> bool:
    return isinstance(model, keras.Model) and graph_holder(model) is not None


def call_context() -> Any:
    """Keras 2's record of the layer call that is running: its layer, inputs and `training` flag."""
    engine = inspect.getmodule(keras.layers.Layer)
    return engine.base_layer_utils.call_context()  # type: ignore[union-attr]
