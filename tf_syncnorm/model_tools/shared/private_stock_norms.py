"""Reads private parts of a batch norm that is not ours: Keras's, Horovod's, or a subclass."""

import inspect
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras
from tf_syncnorm._compat.masks import attached_mask
from tf_syncnorm._compat.models import Layer


def batch_mean(layer: Layer, value: tf.Tensor, masked: bool) -> tf.Tensor:
    """The mean that `layer` would train with, if this replica's batch held only `value`."""
    rank = tf.nest.flatten(layer.input_spec)[0].ndim
    x, mask = tf.fill([1] * rank, value), tf.ones([1] * (rank - 1), tf.bool) if masked else None
    if KERAS_3:
        return tf.reduce_mean(layer._moments(x, mask)[0])
    return tf.reduce_mean(layer._moments(x, [0], keep_dims=False, mask=mask)[0])


def gets_mask(layer: Layer) -> bool:
    """Whether a functional model hands `layer` a mask."""

    def masks(node: Any) -> list[Any]:
        args = node.arguments.args if KERAS_3 else node.call_args
        kwargs = node.arguments.kwargs if KERAS_3 else node.call_kwargs
        by_position = dict(zip(inspect.signature(layer.call).parameters, args, strict=False))
        given = (by_position | kwargs).get("mask")
        inputs = tf.nest.flatten(node.input_tensors)
        return [*tf.nest.flatten(given), *map(attached_mask, inputs)]

    return any(mask is not None for node in layer._inbound_nodes for mask in masks(node))


def statistics_methods() -> set[str]:
    """The private methods of the stock batch norm, none of which our layer trains with."""
    added = set(dir(keras.layers.BatchNormalization)) - set(dir(keras.layers.Layer))
    methods = (n for n in added if inspect.isfunction(getattr(keras.layers.BatchNormalization, n)))
    return {name for name in methods if name.startswith("_")}
