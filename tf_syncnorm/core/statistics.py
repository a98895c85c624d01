"""The statistics of a shard, and how those of several shards become one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

Axes = tuple[int, ...]
# Adds a stack of values over some shards.
AllSum = Callable[[tf.Tensor], tf.Tensor]


class Moments(NamedTuple):
    """Statistics of some elements, all of one shape; zeros if there are no elements.

    The true mean is `mean + residual`. Far from zero, one float32 would misplace it by a
    visible share of the standard deviation.
    """

    count: tf.Tensor
    mean: tf.Tensor
    residual: tf.Tensor
    variance: tf.Tensor

    @classmethod
    def unstack(cls, stack: tf.Tensor) -> "Moments":
        return cls(*tf.unstack(stack, 4))


def dtype_for(x: tf.Tensor) -> tf.DType:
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
    """n, Σx and Σx², stacked. They add up across shards, and float64 keeps the variance."""
    # Were the residual rounded differently for each sum, the variance would be off by that
    # difference times twice the mean.
    settled = moments._replace(residual=rounded_once(moments.residual))
    count, mean, residual, variance = tf.unstack(tf.cast(tf.stack(settled), tf.float64))
    mean += residual
    return count * tf.stack([tf.ones_like(mean), mean, variance + mean * mean])


def from_sums(sums: tf.Tensor) -> Moments:
    count, first, second = tf.unstack(sums, 3)
    mean = per_element(first, count)
    variance = non_negative(per_element(second, count) - mean * mean)
    rounded = rounded_once(tf.cast(mean, tf.float32))
    residual = mean - tf.cast(rounded, tf.float64)
    return Moments(*(tf.cast(t, tf.float32) for t in (count, rounded, residual, variance)))


def pool(parts: Moments, all_sum: AllSum) -> Moments:
    """Merges moments with no wider type, in two rounds."""
    count, weighted = tf.unstack(all_sum(tf.stack([parts.count, parts.count * parts.mean])))
    mean = rounded_once(per_element(weighted, count))
    offset = (parts.mean - mean) + parts.residual
    deviations = parts.count * tf.stack([offset, parts.variance + offset * offset])
    residual, second = tf.unstack(per_element(all_sum(deviations), count))
    return Moments(count, mean, residual, non_negative(second - residual * residual))


def average(parts: Moments, all_sum: AllSum) -> Moments:
    """The parts' means and variances, each averaged by count."""
    values = [tf.ones_like(parts.count), parts.mean + parts.residual, parts.variance]
    count, mean, variance = tf.unstack(all_sum(parts.count * tf.stack(values)))
    mean, variance = per_element(mean, count), per_element(variance, count)
    return Moments(count, mean, tf.zeros_like(mean), variance)


def rounded_once(value: tf.Tensor) -> tf.Tensor:
    """`value` with one rounding for all its uses, or 0 where it is not finite.

    Without the selection, XLA could keep extra digits of it in one place and not in another.
    """
    return kept(value, tf.math.is_finite(value))


def inverse_deviation(variance: tf.Tensor, epsilon: float) -> tf.Tensor:
    """A variance that has overflowed gives NaN, where 0 would pass for a result."""
    inverse = tf.math.rsqrt(variance + epsilon)
    return inverse / tf.sign(inverse)


def per_element(total: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """`total / count`, where the total of no elements is 0. Weights may add up to less than 1."""
    return total / (count + tf.cast(tf.equal(count, 0), count.dtype))


def non_negative(value: tf.Tensor) -> tf.Tensor:
    """This keeps a NaN, unlike `tf.maximum`, or a negated comparison once grappler has seen it."""
    return tf.where(value < 0, tf.zeros([1] * value.shape.rank, value.dtype), value)


def kept(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """`values`, with zeros where `mask` is false or 0. A product would let a NaN through."""
    if mask is None:
        return values
    if mask.dtype != tf.bool:
        mask = tf.not_equal(mask, 0)
    # With a scalar zero, grappler gives up its layout pass for the whole model.
    return tf.where(mask, values, tf.zeros([1] * values.shape.rank, values.dtype))


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]
