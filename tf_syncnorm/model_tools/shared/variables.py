"""Lists a model's variables, keeps their values, and tells whether they have changed."""

import zlib
from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat.models import Layer, children
from tf_syncnorm._compat.weights import copies


def own(layer: Layer, weights: Iterable[Any]) -> list[Any]:
    """Those of the layer's `weights` that no layer inside it holds."""
    inner = {id(weight) for child in children(layer) for weight in child.weights}
    return [weight for weight in weights if id(weight) not in inner and copies(weight)]


def untrained(layers: Iterable[Layer]) -> list[Any]:
    """The variables that a forward pass could change, such as statistics, metrics and counters."""
    found = []
    for layer in layers:
        found += layer.non_trainable_variables
        # Keras 3 leaves two kinds out of that list: the variables of metrics, and any plain
        # `tf.Variable` that the layer holds.
        found += [variable for metric in layer.metrics for variable in metric.variables]
        found += [v for v in vars(layer).values() if isinstance(v, tf.Variable) and not v.trainable]
    return found


def snapshot(variables: Iterable[Any]) -> Callable[[], None]:
    """A function that puts back the present values of `variables`."""
    found = {id(copy): copy for variable in variables for copy in copies(variable)}
    saved = [(copy, copy.numpy()) for copy in found.values()]

    def restore() -> None:
        for copy, value in saved:
            copy.assign(value)

    return restore


def trained(model: Layer) -> Iterable[Any]:
    """The values of the trainable weights, from this process's first copy of each."""
    return (copy.numpy() for w in model.trainable_weights for copy in copies(w)[:1])


def checksum(model: Layer) -> int:
    """A checksum of the trainable weights, by which to tell whether they differ from others."""
    crc = 0
    for value in trained(model):
        crc = zlib.crc32(value.tobytes(), crc)
    return crc
