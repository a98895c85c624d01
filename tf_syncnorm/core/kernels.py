"""The maths, as pure functions. Nothing here knows of Keras or of replicas.

`axes` are the axes of `x` that statistics run over. Statistics, gamma, beta and the mask
all have the rank of `x` and broadcast against it.

A value that is subtracted from the data passes a `fence`, or XLA could round it differently
in each place that uses it. So do coefficients, or XLA would work them out for every element.
"""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from tf_syncnorm._compat import in_xla
from tf_syncnorm.core.islands import fence, in_island, is_portable, island

Axes = tuple[int, ...]
Total = Callable[[tf.Tensor], tf.Tensor]


class Moments(NamedTuple):
    """Statistics of some elements, all of one shape; zeros if there are no elements.

    The true mean is `mean + residual`. Far from zero, one float32 would misplace it by a
    visible share of the standard deviation.
    """

    count: tf.Tensor
    mean: tf.Tensor
    residual: tf.Tensor
    variance: tf.Tensor


def statistics_dtype(x: tf.Tensor) -> tf.DType:
    return tf.float64 if x.dtype == tf.float64 else tf.float32


def to_sums(moments: Moments) -> tf.Tensor:
    """n, Σx and Σx², stacked. They add up across replicas, and float64 keeps the variance."""
    count, mean, residual, variance = (tf.cast(t, tf.float64) for t in moments)
    mean += residual
    return tf.stack([count, count * mean, count * (variance + mean * mean)])


def from_sums(sums: tf.Tensor) -> Moments:
    count, first, second = tf.unstack(sums)
    mean = _per_element(first, count)
    variance = _non_negative(_per_element(second, count) - mean * mean)
    rounded = fence(tf.cast(mean, tf.float32))
    residual = mean - tf.cast(rounded, tf.float64)
    return Moments(*(tf.cast(t, tf.float32) for t in (count, rounded, residual, variance)))


def pool(parts: Moments, total: Total) -> Moments:
    """Merges moments with no wider type. `total` adds a stack of values over the parts."""
    count, weighted = tf.unstack(total(tf.stack([parts.count, parts.count * parts.mean])))
    mean = fence(_per_element(weighted, count))
    offset = (parts.mean - mean) + parts.residual
    spread = parts.count * tf.stack([offset, parts.variance + offset * offset])
    residual, second = tf.unstack(_per_element(total(spread), count))
    return Moments(count, mean, residual, _non_negative(second - residual * residual))


def average(parts: Moments, total: Total) -> Moments:
    """The parts' means and variances, each averaged by count."""
    values = [tf.ones_like(parts.count), parts.mean + parts.residual, parts.variance]
    count, mean, variance = tf.unstack(total(parts.count * tf.stack(values)))
    mean, variance = _per_element(mean, count), _per_element(variance, count)
    return Moments(count, mean, tf.zeros_like(mean), variance)


@island
def measure(
    x: tf.Tensor, mask: tf.Tensor | None, *, axes: Axes, as_sums: bool
) -> Moments | tf.Tensor:
    """The moments of `x`, in two passes that both subtract before they add."""
    dtype = statistics_dtype(x)
    if mask is None:
        count = tf.reduce_prod(tf.cast(tf.gather(tf.shape(x), tf.constant(axes, tf.int32)), dtype))
        first = tuple(slice(1 if a in axes else None) for a in range(x.shape.rank))
        pivot = tf.reduce_sum(tf.cast(x[first], dtype), axes, keepdims=True)
    else:
        count = _sum(tf.cast(mask, dtype), axes)
        pivot = fence(_per_element(_sum(_kept(tf.cast(x, dtype), mask), axes), count))
    offset = _per_element(_sum(_kept(_widened(x) - pivot, mask), axes), count)
    mean = fence(pivot + offset)
    residual = (pivot - mean) + offset
    squares = _kept(tf.math.squared_difference(tf.cast(x, dtype), mean), mask)
    second = _per_element(_sum(squares, axes), count)
    variance = _non_negative(second - residual * residual)
    moments = Moments(count + tf.zeros_like(mean), mean, residual, variance)
    return to_sums(moments) if as_sums else moments


@island
def normalize(
    x: tf.Tensor,
    measured: Moments | tf.Tensor,
    gamma: tf.Tensor,
    beta: tf.Tensor,
    *,
    axes: Axes,
    epsilon: float,
) -> tuple[tf.Tensor, Moments]:
    moments = as_moments(measured)
    scale = gamma * tf.math.rsqrt(moments.variance + epsilon)
    shift = beta - moments.residual * scale
    y = (tf.cast(x, scale.dtype) - moments.mean) * fence(scale) + fence(shift)
    return tf.cast(y, x.dtype), moments


def as_moments(measured: Moments | tf.Tensor) -> Moments:
    return measured if isinstance(measured, Moments) else from_sums(measured)


@island
def statistic_gradients(
    x: tf.Tensor,
    dy: tf.Tensor,
    mask: tf.Tensor | None,
    moments: Moments,
    gamma: tf.Tensor,
    dmean: tf.Tensor,
    dvariance: tf.Tensor,
    *,
    axes: Axes,
    epsilon: float,
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """This shard's part in the gradients of (mean, variance), of gamma and of beta."""
    dtype = statistics_dtype(x)
    if mask is not None:
        # Padding that holds NaN gets dy = 0, and 0 * NaN would still spread.
        x = _kept(x, mask | tf.math.is_finite(x))
    inverse = tf.math.rsqrt(moments.variance + epsilon)
    dbeta = _sum(_widened(dy), axes)
    centred = _sum(tf.cast(dy, dtype) * (tf.cast(x, dtype) - moments.mean), axes)
    dgamma = (centred - moments.residual * dbeta) * inverse
    dmean -= dbeta * gamma * inverse
    dvariance -= 0.5 * dgamma * gamma * inverse * inverse
    shared = [a for a, size in enumerate(gamma.shape) if size == 1]
    return (
        tf.stack([dmean, dvariance]),
        tf.reduce_sum(dgamma, shared, keepdims=True),
        tf.reduce_sum(dbeta, shared, keepdims=True),
    )


@island
def input_gradient(
    x: tf.Tensor,
    dy: tf.Tensor | None,
    mask: tf.Tensor | None,
    moments: Moments,
    gamma: tf.Tensor | None,
    dstatistics: tf.Tensor,
    *,
    axes: Axes,
    epsilon: float,
) -> tf.Tensor:
    """dx, from the whole batch's gradients of (mean, variance) and, if given, from dy."""
    dtype = statistics_dtype(x)
    dmean, dvariance = tf.unstack(_per_element(dstatistics, moments.count))
    slope = 2 * dvariance
    shift = dmean - moments.residual * slope
    dx = _kept(_kept(tf.cast(x, dtype) - moments.mean, mask) * fence(slope) + fence(shift), mask)
    if dy is not None:
        dx += tf.cast(dy, dtype) * fence(gamma * tf.math.rsqrt(moments.variance + epsilon))
    return tf.cast(dx, x.dtype)


def _sum(values: tf.Tensor, axes: Axes) -> tf.Tensor:
    if in_xla():
        return tf.reduce_sum(values, axes, keepdims=True)
    # XLA adds in a tree. TensorFlow's own kernel does so only along the trailing axes, and
    # drifts when it adds many rows: so shrink the tensor first, then finish in float64.
    trailing = [a for a in axes if set(range(a, values.shape.rank)) <= set(axes)]
    partial = tf.reduce_sum(values, trailing or axes[-2:-1], keepdims=True)
    partial = partial if is_portable() else tf.cast(partial, tf.float64)
    return tf.cast(tf.reduce_sum(partial, axes, keepdims=True), values.dtype)


def _widened(x: tf.Tensor) -> tf.Tensor:
    """A cast that no other sum shares: on a CPU, XLA writes a shared one out to memory."""
    dtype = statistics_dtype(x)
    if x.dtype != dtype and in_island() and not tf.config.get_visible_devices("GPU"):
        x = fence(x)
    return tf.cast(x, dtype)


def _kept(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return values if mask is None else tf.where(mask, values, tf.zeros([], values.dtype))


def _per_element(total: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    return total / tf.maximum(count, 1)


def _non_negative(value: tf.Tensor) -> tf.Tensor:
    """Unlike `tf.maximum`, this keeps a NaN on every device."""
    return tf.where(value < 0, tf.zeros([], value.dtype), value)
