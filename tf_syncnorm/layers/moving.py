"""The moving statistics. The pass works out their new values, inside its compiled kernel."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm.core.passes import Moving
from tf_syncnorm.core.statistics import Moments


def read(layer: Any) -> Moving:
    old = map(tf.convert_to_tensor, (layer.moving_mean, layer.moving_variance))
    return Moving(_follow, (*old, rate(layer, layer.momentum)))


def write(weights: Sequence[Any], values: Sequence[tf.Tensor], y: Any) -> Any:
    """Assigns `values`, and returns the layer's output `y`."""
    writes = [weight.assign(value) for weight, value in zip(weights, values, strict=True)]
    if tf.compat.v1.executing_eagerly_outside_functions():
        return y
    # A session runs only what its results need.
    with tf.control_dependencies(writes):
        return tf.identity(y)


def rate(layer: Any, momentum: Any) -> tf.Tensor:
    """The batch's share in the new value. `momentum` may be a variable."""
    dtype = tf.float64 if layer.compute_dtype == "float64" else tf.float32
    return tf.cast(tf.convert_to_tensor(1 - momentum, dtype_hint=dtype), dtype)


def blend(old: tf.Tensor, value: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    """The new value of a moving statistic, in the shape and dtype of the batch's `value`."""
    rate = tf.cast(rate, value.dtype)
    old = tf.reshape(tf.cast(old, value.dtype), value.shape)
    return old * (1 - rate) + value * rate


def usable(batch: Moments, old: Sequence[tf.Tensor], new: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """`new`, like `old`; but `old` for each channel whose batch is empty or not finite."""
    pairs = list(zip(old, new, strict=True))
    new = [tf.reshape(tf.cast(after, before.dtype), before.shape) for before, after in pairs]
    # Each new value is checked too, since a float16 weight can overflow.
    good = tf.reshape(tf.math.is_finite(batch.variance) & (batch.count > 0), old[0].shape)
    good &= tf.reduce_all(tf.math.is_finite(tf.stack(new)), 0)
    return [tf.where(good, after, before) for before, after in zip(old, new, strict=True)]


def _follow(
    batch: Moments, mean: tf.Tensor, variance: tf.Tensor, rate: tf.Tensor
) -> list[tf.Tensor]:
    new = blend(mean, batch.mean + batch.residual, rate), blend(variance, batch.variance, rate)
    return usable(batch, (mean, variance), new)
