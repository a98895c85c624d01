"""Normalisation on one device in the ops of the stock layers, which every exporter knows.

This is a second implementation beside the training pass, for graphs that may be exported. The pass
stacks counts, means and variances into one tensor. A converter to 8 bits gives each tensor a single
scale, so the smaller quantities of such a stack would be rounded away. No tensor here mixes
quantities, and TensorFlow derives the gradients.
"""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import tracing
from tf_syncnorm.core.statistics import Axes, dtype_for, kept, sizes

# The rounding error of a running sum grows with its length. A sum that is known to have more values
# than this is done in float64.
_LONGEST_FLOAT32_SUM = 2**20


class Measured:
    """The statistics of some maps, taken as one over `axes`.

    Where the batch axis is among `axes`, the statistics have only the others, as weights do.
    Otherwise they have all the axes of a map.

    Args:
        masks: For each map None, or booleans or weights that have its sizes on `axes`.
        folded: The output is `x * scale + shift`. That rounds once less in 8 bits than
            subtracting the mean first, but loses digits in floating point far from zero.

    Attributes:
        usable: False where there is no element, or the statistics are not finite.
    """

    def __init__(
        self,
        maps: Sequence[tf.Tensor],
        masks: Sequence[tf.Tensor | None],
        axes: Axes,
        epsilon: float,
        folded: bool,
    ) -> None:
        self._maps, self._folded = [tf.cast(x, dtype_for(x)) for x in maps], folded
        self._axes, self._reshaped = axes, 0 in axes and axes != tuple(range(len(axes)))
        # Masked padding may hold NaN. Its gradient is 0, but 0 * NaN would still reach the gradient
        # of the statistics. So such elements are replaced by 0 here, and put back in `normalize`.
        self._safe = [
            None if mask is None else tf.cast(mask, tf.bool) | tf.math.is_finite(x)
            for x, mask in zip(self._maps, masks, strict=True)
        ]
        data, average = list(map(kept, self._maps, self._safe)), _Average(self._maps, masks, axes)
        # An exported file must have no more ops than the stock layer's. Where the statistics need
        # reshapes, there is none to spare for a mean in two stages.
        self.mean = average(data, staged=folded and not self._reshaped)
        mean = self._broadcastable(self.mean)
        centred = [x - mean for x in data]
        if not folded:
            # The mean of the centred values is the rounding error of the first mean, and corrects
            # it.
            residual = average(centred, staged=False)
            centred, self.mean = (
                [x - self._broadcastable(residual) for x in centred],
                self.mean + residual,
            )
        self.variance = average(map(tf.square, map(kept, centred, masks)), staged=True)
        self._data = data if folded else centred
        self._invstd = _inverse_root(self.variance + epsilon)
        self.usable = self._invstd > 0
        if average.count is not None:
            self.usable &= average.count > 0
        elif 0 in axes and not folded and not maps[0].shape.num_elements():
            # The mean of an empty batch is NaN, which would reach the gradient of gamma.
            self._invstd = tf.where(tf.size(maps[0]) > 0, self._invstd, 0)

    def normalize(self, gamma: Any, beta: Any) -> list[tf.Tensor]:
        """The output for each map. Gamma and beta broadcast against the mean, or are None."""
        dtype = self._invstd.dtype
        scale = self._invstd if gamma is None else self._invstd * tf.cast(gamma, dtype)
        shift = None if beta is None else tf.cast(beta, dtype)
        if self._folded:
            shift = -self.mean * scale if shift is None else shift - self.mean * scale
        scale, shift = (
            self._broadcastable(scale),
            None if shift is None else self._broadcastable(shift),
        )
        ys = [x * scale if shift is None else x * scale + shift for x in self._data]
        parts = zip(self._safe, ys, self._maps, strict=True)
        return [y if safe is None else tf.where(safe, y, x) for safe, y, x in parts]

    def _broadcastable(self, value: tf.Tensor) -> tf.Tensor:
        """`value`, in a shape that broadcasts against the maps."""
        if not self._reshaped:
            return value
        shape = self._maps[0].shape
        return tf.reshape(value, [1 if a in self._axes else size for a, size in enumerate(shape)])


def normalize_groups(
    x: tf.Tensor,
    mask: Any,
    axis: int,
    groups: int,
    *,
    gamma: Any,
    beta: Any,
    epsilon: float,
    folded: bool,
) -> tf.Tensor:
    """Normalises each sample of `x` over `groups` runs of the channels on `axis`."""
    rank, channels = x.shape.rank, [groups, x.shape[axis] // groups]
    # With -1 for the one unknown size, a shape is a constant and costs no op.
    constant = list(x.shape).count(None) == 1 and 0 not in x.shape
    shape = [size or -1 for size in x.shape] if constant else sizes(x)
    split = [*shape[:axis], *channels, *shape[axis + 1 :]]
    if mask is not None:
        mask = tf.reshape(tf.broadcast_to(mask, tf.shape(x)), split)
    gamma, beta = (
        None if weight is None else tf.reshape(weight, [*channels, *[1] * (rank - axis - 1)])
        for weight in (gamma, beta)
    )
    axes = tuple(a for a in range(1, rank + 1) if a != axis)
    (y,) = Measured([tf.reshape(x, split)], [mask], axes, epsilon, folded).normalize(gamma, beta)
    y = tf.reshape(y, shape if constant else tf.shape(x))
    y.set_shape(x.shape)
    return y


def _inverse_root(value: tf.Tensor) -> tf.Tensor:
    """1 / sqrt(value).

    If the variance has overflowed, `rsqrt` gives 0, and every output would be beta with no sign of
    a fault. The quotient gives NaN. But 8-bit runtimes know only `rsqrt`, so a saved file has that.
    """
    return tf.math.rsqrt(value) if tracing.saving() else tf.sqrt(value) / value


class _Average:
    """The mean over `axes` of tensors like `maps`, of the elements that `masks` count."""

    def __init__(self, maps: Sequence[tf.Tensor], masks: Sequence[Any], axes: Axes) -> None:
        self.axes, self.keepdims = axes, 0 not in axes
        self.weights = [None if m is None else tf.cast(m, maps[0].dtype) for m in masks]
        self.count = None
        if len(maps) > 1 or masks[0] is not None:
            self.count = _total(map(self._count, maps, self.weights))

    def __call__(self, values: Iterable[tf.Tensor], staged: bool) -> tf.Tensor:
        """The mean of `values`, which has a tensor for each map.

        One running sum over a whole image drifts in float32. With `staged`, the axes from 2 on are
        reduced first and the rest after, so that each sum is short.
        """
        reduce = tf.reduce_mean if self.count is None else tf.reduce_sum
        parts = [v if w is None else v * w for v, w in zip(values, self.weights, strict=True)]
        if staged and min(self.axes, default=2) < 2 <= max(self.axes):
            parts = [reduce(part, [a for a in self.axes if a >= 2], True) for part in parts]
        found = _total(self._reduced(reduce, part) for part in parts)
        return found if self.count is None else found / tf.maximum(self.count, 1e-18)

    def _reduced(self, reduce: Any, part: tf.Tensor) -> tf.Tensor:
        # XLA adds in a tree and so needs no float64, which a TPU lacks. Nor may a saved file hold
        # it.
        length = math.prod(part.shape[a] or 1 for a in self.axes)
        if length <= _LONGEST_FLOAT32_SUM or tracing.saving() or tracing.in_xla(if_unknown=False):
            return reduce(part, self.axes, self.keepdims)
        return tf.cast(reduce(tf.cast(part, tf.float64), self.axes, self.keepdims), part.dtype)

    def _count(self, x: tf.Tensor, weights: tf.Tensor | None) -> tf.Tensor:
        if weights is not None:
            return tf.reduce_sum(weights, self.axes, self.keepdims)
        shape = sizes(x)
        return tf.cast(math.prod(shape[a] for a in self.axes), x.dtype)


def _total(terms: Iterable[tf.Tensor]) -> tf.Tensor:
    return functools.reduce(operator.add, terms)
