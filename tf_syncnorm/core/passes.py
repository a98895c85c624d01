"""The forward and the backward pass, side by side, for every kind of normalisation.

    forward    measure              →  batch.merge  →  normalize
    backward   statistic_gradients  →  batch.sum    →  input_gradient

Each pass computes on detached tensors and then attaches its hand-written gradient, so a
tape keeps only `x` and a few small vectors. The mean and the variance are outputs with
gradients of their own, which makes the backward pass differentiable in turn.
"""

from typing import Any

import tensorflow as tf

from tf_syncnorm.core import kernels
from tf_syncnorm.core.kernels import Axes, Moments


class Batch:
    """The shards that are normalised as one. This base is a shard on its own."""

    def axes(self, x: tf.Tensor, channels: Axes) -> Axes:
        """The axes of `x` that a shard's statistics run over."""
        return tuple(a for a in range(x.shape.rank) if a not in channels)

    def takes_sums(self, x: tf.Tensor) -> bool:
        """Whether `merge` wants the moments of `x` in the form of `kernels.to_sums`."""
        return False

    def merge(self, measured: Any) -> tuple[Any, Moments | None]:
        """The whole batch's statistics and, if there are several batches, their average."""
        return measured, None

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        """Adds `values` over the shards, differentiably."""
        return values


def normalize(
    x: tf.Tensor,
    gamma: Any,
    beta: Any,
    mask: tf.Tensor | None,
    channels: Axes,
    epsilon: float,
    batch: Batch,
) -> tuple[tf.Tensor, Moments, Moments]:
    """Returns the output, the moments that it used, and the average over all batches."""
    gamma, beta = per_channel(gamma, x, channels, 1), per_channel(beta, x, channels, 0)
    data, *weights = map(tf.stop_gradient, (x, gamma, beta))
    axes = batch.axes(x, channels)
    options: dict[str, Any] = {"axes": axes, "epsilon": epsilon}

    measured = kernels.measure(data, mask, axes=axes, as_sums=batch.takes_sums(x))
    measured, overall = batch.merge(measured)
    y, detached = kernels.normalize(data, measured, *weights, **options)

    @tf.custom_gradient
    def attach(x: tf.Tensor, gamma: tf.Tensor, _: tf.Tensor, *outputs: tf.Tensor) -> Any:
        def backward(dy: tf.Tensor, dmean: tf.Tensor, dvariance: tf.Tensor) -> Any:
            dy = tf.ensure_shape(tf.convert_to_tensor(dy), x.shape)
            dstatistics, dgamma, dbeta = kernels.statistic_gradients(
                x, dy, mask, moments, gamma, dmean, dvariance, **options
            )
            dstatistics = batch.sum(dstatistics)
            dx = kernels.input_gradient(x, dy, mask, moments, gamma, dstatistics, **options)
            return dx, dgamma, dbeta, None, None, None

        return outputs, backward

    y, mean, variance = attach(x, gamma, beta, y, detached.mean, detached.variance)
    moments = detached._replace(mean=mean, variance=variance)
    return y, moments, overall or detached


def measure(x: tf.Tensor, mask: tf.Tensor | None, channels: Axes, batch: Batch) -> Moments:
    """`normalize` without the output."""
    axes = batch.axes(x, channels)
    measured = kernels.measure(tf.stop_gradient(x), mask, axes=axes, as_sums=batch.takes_sums(x))
    detached = kernels.as_moments(batch.merge(measured)[0])

    @tf.custom_gradient
    def attach(x: tf.Tensor, *outputs: tf.Tensor) -> Any:
        def backward(dmean: tf.Tensor, dvariance: tf.Tensor) -> Any:
            dstatistics = batch.sum(tf.stack([dmean, dvariance]))
            dx = kernels.input_gradient(
                x, None, mask, moments, None, dstatistics, axes=axes, epsilon=0.0
            )
            return dx, None, None

        return outputs, backward

    mean, variance = attach(x, detached.mean, detached.variance)
    moments = detached._replace(mean=mean, variance=variance)
    return moments


def per_channel(weight: Any, x: tf.Tensor, channels: Axes, default: float = 0) -> tf.Tensor:
    """`weight`, or `default` if it is None, ready to broadcast against `x`."""
    shape = [size if a in channels else 1 for a, size in enumerate(x.shape)]
    dtype = kernels.statistics_dtype(x)
    if weight is None:
        return tf.constant(default, dtype, shape)
    return tf.reshape(tf.cast(tf.convert_to_tensor(weight, dtype_hint=dtype), dtype), shape)
