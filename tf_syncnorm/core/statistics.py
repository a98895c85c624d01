"""The statistics of a shard, and how those of several shards become one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

Axes = tuple[int, ...]
# A function that adds a stack of values over some shards, and returns the totals.
AllSum = Callable[[tf.Tensor], tf.Tensor]


class Moments(NamedTuple):
    """The statistics of some elements. All four have one shape, and are zeros if there are none.

    The true mean is `mean + residual`. One float32 near 10,000 can be off by 0.0005, which would be
    a visible share of a small standard deviation. The variance is the biased one.
    """

    count: tf.Tensor
    mean: tf.Tensor
    residual: tf.Tensor
    variance: tf.Tensor

    @classmethod
    def unstack(cls, stack: tf.Tensor) -> "Moments":
        return cls(*tf.unstack(stack, 4))


def dtype_for(x: tf.Tensor) -> tf.DType:
    """The dtype in which the statistics of `x` are computed."""
    return tf.float64 if x.dtype == tf.float64 else tf.float32


def sizes(x: tf.Tensor) -> list[tf.Tensor | int]:
    """The size of each axis: a number where it is known, and a scalar tensor elsewhere."""
    if x.shape.is_fully_defined():
        return list(x.shape)
    found = zip(x.shape, tf.unstack(tf.shape(x)), strict=True)
    return [size if known is None else known for known, size in found]


def shaped(value: tf.Tensor, shape: Any) -> tf.Tensor:
    """`tf.reshape`, which costs no op where `value` is known to have that shape."""
    return value if not tf.is_tensor(shape) and value.shape == shape else tf.reshape(value, shape)


def to_sums(moments: Moments) -> tf.Tensor:
    """n, Σx and Σx², stacked in float64. Unlike moments, these can be added across shards."""
    # The mean enters both Σx and Σx², and `from_sums` subtracts the one from the other. If the two
    # had differently rounded residuals, the variance would be off by that difference times twice
    # the mean.
    settled = moments._replace(residual=rounded_once(moments.residual))
    count, mean, residual, variance = tf.unstack(tf.cast(tf.stack(settled), tf.float64))
    mean += residual
    return count * tf.stack([tf.ones_like(mean), mean, variance + mean * mean])


def from_sums(sums: tf.Tensor) -> Moments:
    """The float32 moments that the stack of n, Σx and Σx² stands for."""
    count, first, second = tf.unstack(sums, 3)
    mean = per_element(first, count)
    variance = non_negative(per_element(second, count) - mean * mean)
    rounded = rounded_once(tf.cast(mean, tf.float32))
    residual = mean - tf.cast(rounded, tf.float64)
    return Moments(*(tf.cast(t, tf.float32) for t in (count, rounded, residual, variance)))


def pool(parts: Moments, all_sum: AllSum) -> Moments:
    """The moments of all elements of several shards, computed with no wider type.

    The first `all_sum` finds the common mean. The second adds the shards' deviations from that
    mean, which are small, so no digits cancel.
    """
    count, weighted = tf.unstack(all_sum(tf.stack([parts.count, parts.count * parts.mean])))
    mean = rounded_once(per_element(weighted, count))
    offset = (parts.mean - mean) + parts.residual
    deviations = parts.count * tf.stack([offset, parts.variance + offset * offset])
    residual, second = tf.unstack(per_element(all_sum(deviations), count))
    return Moments(count, mean, residual, non_negative(second - residual * residual))


def average(parts: Moments, all_sum: AllSum) -> Moments:
    """The parts' means and variances, each averaged by count, for the moving statistics.

    Unlike `pool`, this leaves out the variance between the parts' means. Each group of replicas is
    normalised about its own mean, so training never sees that variance.
    """
    values = [tf.ones_like(parts.count), parts.mean + parts.residual, parts.variance]
    count, mean, variance = tf.unstack(all_sum(parts.count * tf.stack(values)))
    mean, variance = per_element(mean, count), per_element(variance, count)
    return Moments(count, mean, tf.zeros_like(mean), variance)


def rounded_once(value: tf.Tensor) -> tf.Tensor:
    """`value` with the same rounding in all its uses, or 0 where it is not finite.

    A mean and its residual are right together only if the residual was computed from the very mean
    that is used later. XLA may fuse the computation of a value into each of its uses, and keep
    extra digits in one but not in another, as a fused multiply-add does (`CompilerTargetOptions` in
    xla/service/cpu/cpu_compiler.cc always allows those). A selection in between stops that.
    """
    return kept(value, tf.math.is_finite(value))


def inverse_deviation(variance: tf.Tensor, epsilon: float) -> tf.Tensor:
    """1 / sqrt(variance + epsilon), or NaN if the variance has overflowed.

    The formula alone would give 0 there, and every output would be beta, with no sign of a fault.
    The division by the sign turns that 0 into 0 / 0, and changes nothing else.
    """
    inverse = tf.math.rsqrt(variance + epsilon)
    return inverse / tf.sign(inverse)


def per_element(total: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """`total / count`, or 0 if there are no elements.

    `max(count, 1)` would not do as the divisor, since the weights of a mask may add up to less.
    """
    return total / (count + tf.cast(tf.equal(count, 0), count.dtype))


def non_negative(value: tf.Tensor) -> tf.Tensor:
    """`value`, with 0 where rounding has made it negative. A NaN stays, so that it is noticed.

    `tf.maximum` may drop a NaN. So may a negated comparison, because grappler rewrites `not a < b`
    as `a >= b` (`RemoveLogicalNotStage` in its arithmetic optimizer).
    """
    return tf.where(value < 0, tf.zeros([1] * value.shape.rank, value.dtype), value)


def kept(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """`values`, with zeros where `mask` is false or 0.

    This selects, and does not multiply by the mask: padding may hold NaN, and 0 * NaN is NaN.
    """
    if mask is None:
        return values
    if mask.dtype != tf.bool:
        mask = tf.not_equal(mask, 0)
    # The zero has the rank of `values`. On a GPU, grappler's layout pass transposes all three
    # inputs of a selection (`GetDataFaninPorts` in generic_layout_optimizer_transposer.cc). It
    # fails on a scalar, and then gives up for the whole model.
    return tf.where(mask, values, tf.zeros([1] * values.shape.rank, values.dtype))


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
