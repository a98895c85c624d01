"""The steps of a training pass. Each sees only a plan and some tensors, and changes no state.

`x`, `dy` and the mask have one rank, and come in the same pieces. XLA joins those inside its
element-wise loops, with no copy. Statistics lack the axes that they run over, and pass from
one kernel to the next as a stack of `Moments`. Gamma and beta keep their own shape.

A value that is subtracted from the data passes a fence, or XLA could round it differently
in each place that uses it. So do coefficients, or XLA would work them out for every element.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeAlias

import tensorflow as tf

from tf_syncnorm.core.context import Context
from tf_syncnorm.core.frames import Pieces
from tf_syncnorm.core.statistics import (
    Axes,
    Codec,
    Moments,
    dtype_for,
    kept,
    non_negative,
    per_element,
    pool,
)

Maybe: TypeAlias = tf.Tensor | None


@dataclass(frozen=True)
class Plan:
    """All that the kernels know beside their tensors.

    Attributes:
        axes: The axes of `x` that statistics run over.
        channels: The axes of `x` that gamma and beta run over.
        padded: Those of `axes` that may end in zeros which do not count.
        epsilon: None if only the statistics are wanted, and no output.
        follow: Returns new moving statistics, given the batch's moments and the old ones.
    """

    context: Context
    codec: Codec
    axes: Axes
    channels: Axes
    padded: Axes
    epsilon: float | None
    follow: Callable[..., Any] | None


def measure(plan: Plan, x: Pieces, mask: Pieces | None, sizes: Maybe, seat: Maybe) -> tf.Tensor:
    """The shard's moments as a message, from two passes that both subtract before they add."""
    dtype, rank, fence = dtype_for(x[0]), x[0].shape.rank, plan.context.fence
    if mask is None:
        extent = tf.unstack(tf.cast(tf.shape(x[0]) if sizes is None else sizes, dtype), rank)
        count = tf.reduce_prod([tf.ones([], dtype), *(extent[a] for a in plan.axes)])
        first = tuple(slice(1 if a in plan.axes else None) for a in range(rank))
        pivot = tf.reduce_sum(tf.cast(x[0][first], dtype), plan.axes, keepdims=True)
    else:
        count = _sum(plan, (tf.cast(piece, dtype) for piece in mask))
        data = map(_weighted, map(kept, (tf.cast(piece, dtype) for piece in x), mask), mask)
        pivot = fence(per_element(_sum(plan, data), count))

    def mean_of(deviations: list[tf.Tensor], squared: bool) -> tf.Tensor:
        def power(values: tf.Tensor) -> tf.Tensor:
            return tf.square(values) if squared else values

        if mask is not None:
            terms = list(map(_weighted, map(power, map(kept, deviations, mask)), mask))
        elif plan.padded:
            *whole, last = deviations
            terms = [*map(power, whole), _without_padding(plan, last, squared, sizes, whole)]
        else:
            terms = list(map(power, deviations))
        return per_element(_sum(plan, terms), count)

    offset = mean_of([_widened(plan, piece) - pivot for piece in x], squared=False)
    mean = fence(pivot + offset)
    residual = (pivot - mean) + offset
    second = mean_of([tf.cast(piece, dtype) - mean for piece in x], squared=True)
    found = count + tf.zeros_like(mean), mean, residual, non_negative(second - residual * residual)
    return plan.codec.encode(Moments(*(_narrow(plan, t) for t in found)), seat, plan.context)


def join(plan: Plan, stacks: tuple[tf.Tensor, ...], seat: Maybe) -> tf.Tensor:
    """The moments of several maps as one message."""
    parts = Moments.unstack(tf.stack(stacks, 1))
    pooled = pool(parts, lambda t: tf.reduce_sum(t, 1, keepdims=True), plan.context)
    return plan.codec.encode(Moments(*(t[0] for t in pooled)), seat, plan.context)


def normalize(
    plan: Plan, pieces: Pieces, message: tf.Tensor, seat: Maybe, gamma: Maybe, beta: Maybe, old: Any
) -> tuple[Maybe, tf.Tensor, Any]:
    """The output, the batch's moments, and the moving statistics that follow `old`."""
    x = _joined(pieces)
    own, overall = plan.codec.decode(message, _shape(plan, x), seat, plan.context)
    new = plan.follow(overall, *old) if plan.follow else ()
    if plan.epsilon is None:
        return None, tf.stack(own), new
    moments = Moments(*(_wide(plan, t) for t in own))
    scale = _per_channel(plan, gamma, x, 1) * tf.math.rsqrt(moments.variance + plan.epsilon)
    scale, shift = _fenced(plan, scale, _per_channel(plan, beta, x, 0) - moments.residual * scale)
    y = (tf.cast(x, scale.dtype) - moments.mean) * scale + shift
    return tf.cast(y, x.dtype), tf.stack(own), new


def statistic_gradients(
    plan: Plan,
    x: Pieces,
    dy: Pieces | None,
    mask: Pieces | None,
    stack: tf.Tensor,
    dstack: tf.Tensor,
    seat: Maybe,
    gamma: Maybe,
    beta: Maybe,
) -> tuple[tf.Tensor, Maybe, Maybe]:
    """This shard's part in the gradients of (mean, variance), as a message; of gamma; of beta."""
    _, dmean, _, dvariance = Moments.unstack(dstack)
    dgamma = dbeta = None
    if dy is not None:
        dtype, moments = dtype_for(x[0]), _unpack(plan, stack)
        if mask is not None:
            # A masked element that holds NaN gets dy = 0, and 0 * NaN would still spread.
            x = tuple(
                kept(p, tf.cast(m, tf.bool) | tf.math.is_finite(p))
                for p, m in zip(x, mask, strict=True)
            )
        inverse = tf.math.rsqrt(moments.variance + plan.epsilon)
        scale = _per_channel(plan, gamma, x[0], 1) * inverse
        dbeta = _sum(plan, (_widened(plan, piece) for piece in dy))
        pairs = ((tf.cast(p, dtype) for p in pair) for pair in zip(x, dy, strict=True))
        centred = _sum(plan, (weight * (value - moments.mean) for value, weight in pairs))
        dgamma = (centred - moments.residual * dbeta) * inverse
        dmean -= _narrow(plan, dbeta * scale)
        dvariance -= _narrow(plan, 0.5 * dgamma * scale * inverse)
    message = plan.codec.encode_gradients(tf.stack([dmean, dvariance]), seat)
    return message, _like(plan, dgamma, gamma), _like(plan, dbeta, beta)


def input_gradient(
    plan: Plan,
    pieces: Pieces,
    dy: Pieces | None,
    mask: Pieces | None,
    stack: tf.Tensor,
    message: tf.Tensor,
    seat: Maybe,
    gamma: Maybe,
) -> tuple[tf.Tensor, Maybe]:
    """dx, and the gradient of a mask of weights, from dy and the batch's d(mean, variance)."""
    x, keep = _joined(pieces), None if mask is None else _joined(mask)
    dtype, moments = dtype_for(x), _unpack(plan, stack)
    totals = tf.unstack(plan.codec.decode_gradients(message, _shape(plan, x), seat), 2)
    dmean, dvariance = (per_element(_wide(plan, t), moments.count) for t in totals)
    scale = _per_channel(plan, gamma, x, 1) * tf.math.rsqrt(moments.variance + (plan.epsilon or 1))
    slope = 2 * dvariance
    scale, slope, shift = _fenced(plan, scale, slope, dmean - moments.residual * slope)
    centred = tf.cast(x, dtype) - moments.mean
    dx = _weighted(kept(kept(centred, keep) * slope + shift, keep), keep)
    dx = tf.cast(dx if dy is None else dx + tf.cast(_joined(dy), dtype) * scale, x.dtype)
    if keep is None or keep.dtype == tf.bool:
        return dx, None
    centred = kept(centred - moments.residual, tf.math.is_finite(x))
    return dx, centred * dmean + (centred * centred - moments.variance) * dvariance


def _weighted(values: tf.Tensor, mask: Maybe) -> tf.Tensor:
    return values if mask is None or mask.dtype == tf.bool else values * mask


def _sum(plan: Plan, pieces: Iterable[tf.Tensor]) -> tf.Tensor:
    if plan.context.xla:
        return tf.add_n([tf.reduce_sum(piece, plan.axes, keepdims=True) for piece in pieces])
    # XLA adds in a tree. TensorFlow's own kernel does so only along the trailing axes, and
    # drifts when it adds many rows: so shrink the tensor first, then finish in float64.
    (values,) = pieces
    trailing = [a for a in plan.axes if set(range(a, values.shape.rank)) <= set(plan.axes)]
    partial = tf.reduce_sum(values, trailing or plan.axes[-2:-1], keepdims=True)
    partial = partial if plan.context.portable else tf.cast(partial, tf.float64)
    return tf.cast(tf.reduce_sum(partial, plan.axes, keepdims=True), values.dtype)


def _without_padding(
    plan: Plan, deviations: tf.Tensor, squared: bool, sizes: tf.Tensor, before: list[tf.Tensor]
) -> tf.Tensor:
    """The terms to add for a tensor's last piece, which comes after the pieces `before`."""
    real = True
    for axis in plan.padded:
        start = sum(tf.shape(piece)[axis] for piece in before)
        along = [-1 if a == axis else 1 for a in range(deviations.shape.rank)]
        real &= tf.reshape(start + tf.range(tf.shape(deviations)[axis]) < sizes[axis], along)
    if whole := [a for a in plan.axes if a not in plan.padded]:
        values = tf.square(deviations) if squared else deviations
        return kept(tf.reduce_sum(values, whole, keepdims=True), real)
    # A CPU multiplies inside its sum, but writes a selection out to memory first. So it does a
    # factor that two sums share, which the sign prevents.
    factor = tf.cast(real, deviations.dtype)
    values = deviations * plan.context.fence(-factor if squared else factor)
    return tf.square(values) if squared else values


def _joined(pieces: Pieces) -> tf.Tensor:
    return pieces[0] if len(pieces) == 1 else tf.concat(pieces, 0)


def _fenced(plan: Plan, *coefficients: tf.Tensor) -> list[tf.Tensor]:
    """As one stack, which a GPU works out in one launch."""
    return list(tf.unstack(plan.context.fence(tf.stack(coefficients)), len(coefficients)))


def _widened(plan: Plan, x: tf.Tensor) -> tf.Tensor:
    """A cast that no other sum shares: on a CPU, XLA writes a shared one out to memory."""
    dtype = dtype_for(x)
    return tf.cast(plan.context.fence(x) if plan.context.cpu and x.dtype != dtype else x, dtype)


def _shape(plan: Plan, x: tf.Tensor) -> list[int]:
    return [size for a, size in enumerate(x.shape) if a not in plan.axes]


def _narrow(plan: Plan, statistic: tf.Tensor) -> tf.Tensor:
    return tf.squeeze(statistic, plan.axes) if plan.axes else statistic


def _wide(plan: Plan, statistic: tf.Tensor) -> tf.Tensor:
    """`statistic`, ready to broadcast against `x`."""
    for axis in plan.axes:
        statistic = tf.expand_dims(statistic, axis)
    return statistic


def _unpack(plan: Plan, stack: tf.Tensor) -> Moments:
    return Moments(*(_wide(plan, t) for t in Moments.unstack(stack)))


def _per_channel(plan: Plan, weight: Maybe, x: tf.Tensor, default: float) -> tf.Tensor | float:
    shape = [size if a in plan.channels else 1 for a, size in enumerate(x.shape)]
    return default if weight is None else tf.reshape(tf.cast(weight, dtype_for(x)), shape)


def _like(plan: Plan, gradient: Maybe, weight: Maybe) -> Maybe:
    """`gradient`, summed over all but the channels, in the shape and dtype of `weight`."""
    if gradient is None or weight is None:
        return None
    shared = [a for a in range(gradient.shape.rank) if a not in plan.channels]
    return tf.cast(tf.reshape(tf.reduce_sum(gradient, shared), tf.shape(weight)), weight.dtype)
