"""The statistics of a shard, and how those of several shards become one."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_syncnorm.core.context import Context

Axes = tuple[int, ...]
# Adds a stack of values over some shards.
Adder = Callable[[tf.Tensor], tf.Tensor]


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


@dataclass(frozen=True)
class Codec:
    """Turns statistics into a message, and the merged message back. This base changes nothing.

    Its methods keep no state, and are compiled with the kernels. `seat` is the one tensor that they
    may need: which shard this is. `shape` is that of one statistic.
    """

    def encode(self, moments: Moments, seat: tf.Tensor | None, context: Context) -> tf.Tensor:
        return tf.stack(moments)

    def decode(
        self, message: tf.Tensor, shape: list[int], seat: tf.Tensor | None, context: Context
    ) -> tuple[Moments, Moments]:
        """The moments of this shard's batch, and their average over all batches."""
        moments = Moments.unstack(message)
        return moments, moments

    def encode_gradients(self, stack: tf.Tensor, seat: tf.Tensor | None) -> tf.Tensor:
        return stack

    def decode_gradients(
        self, message: tf.Tensor, shape: list[int], seat: tf.Tensor | None
    ) -> tf.Tensor:
        return message


def dtype_for(x: tf.Tensor) -> tf.DType:
    return tf.float64 if x.dtype == tf.float64 else tf.float32


def to_sums(moments: Moments, context: Context) -> tf.Tensor:
    """n, Σx and Σx², stacked. They add up across shards, and float64 keeps the variance."""
    count, mean, residual, variance = (tf.cast(t, tf.float64) for t in moments)
    # Were the residual rounded differently for each sum, the variance would be off by that
    # difference times twice the mean.
    mean = context.fence(mean + residual)
    return tf.stack([count, count * mean, count * (variance + mean * mean)])


def from_sums(sums: tf.Tensor, context: Context) -> Moments:
    count, first, second = tf.unstack(sums, 3)
    mean = per_element(first, count)
    variance = non_negative(per_element(second, count) - mean * mean)
    rounded = context.fence(tf.cast(mean, tf.float32))
    residual = mean - tf.cast(rounded, tf.float64)
    return Moments(*(tf.cast(t, tf.float32) for t in (count, rounded, residual, variance)))


def pool(parts: Moments, add: Adder, context: Context) -> Moments:
    """Merges moments with no wider type, in two rounds."""
    count, weighted = tf.unstack(add(tf.stack([parts.count, parts.count * parts.mean])))
    mean = context.fence(per_element(weighted, count))
    offset = (parts.mean - mean) + parts.residual
    spread = parts.count * tf.stack([offset, parts.variance + offset * offset])
    residual, second = tf.unstack(per_element(add(spread), count))
    return Moments(count, mean, residual, non_negative(second - residual * residual))


def average(parts: Moments, add: Adder) -> Moments:
    """The parts' means and variances, each averaged by count."""
    values = [tf.ones_like(parts.count), parts.mean + parts.residual, parts.variance]
    count, mean, variance = tf.unstack(add(parts.count * tf.stack(values)))
    mean, variance = per_element(mean, count), per_element(variance, count)
    return Moments(count, mean, tf.zeros_like(mean), variance)


def per_element(total: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """`total / count`, where the total of no elements is 0. Weights may add up to less than 1."""
    return total / (count + tf.cast(tf.equal(count, 0), count.dtype))


def non_negative(value: tf.Tensor) -> tf.Tensor:
    """Unlike `tf.maximum`, this keeps a NaN on every device."""
    return kept(value, ~(value < 0))


def kept(values: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """`values`, with zeros where `mask` is false or 0. A product would let a NaN through."""
    if mask is None:
        return values
    if mask.dtype != tf.bool:
        mask = tf.not_equal(mask, 0)
    # With a scalar zero, grappler gives up its layout pass for the whole model.
    return tf.where(mask, values, tf.zeros([1] * values.shape.rank, values.dtype))
