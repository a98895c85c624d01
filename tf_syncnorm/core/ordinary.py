"""The four steps of `seam.py` in TensorFlow's own ops, which run anywhere.

They have every derivative, and XLA can compile them. docs/method.md derives the formulas.

A statistic has the shape `Norm.shape`: it lacks the axes that it runs over. In group norm, each
channel holds a copy of its group's value, so the same formulas serve both kinds of norm.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import tensorflow as tf

from tf_syncnorm.core import headers
from tf_syncnorm.core.headers import Header
from tf_syncnorm.core.seam import (
    Applied,
    Gradients,
    LocalGradients,
    Maybe,
    Norm,
    Plan,
    Reply,
    Upstream,
)
from tf_syncnorm.core.statistics import (
    Axes,
    Moments,
    dtype_for,
    inverse_deviation,
    kept,
    non_negative,
    per_element,
    rounded_once,
    shaped,
    sizes,
)

# The rounding error of a running sum grows with its length. This is the most values that TensorFlow
# is allowed to add one after the other in float32.
_LONGEST_FLOAT32_SUM = 2048


def statistics(norm: Norm, plan: Plan, header: Header | None) -> tf.Tensor:
    """The forward message, by the corrected two-pass algorithm.

    E[x²] - E[x]² would cancel nearly all digits of float32 when the mean is far from zero. So a
    first pass finds a rough mean, and a second sums the distances from it, and their squares.
    """
    maps, masks = _widened(norm.maps), norm.masks

    def mean_of(values: Iterable[tf.Tensor]) -> tf.Tensor:
        return per_element(_pooled(norm, _sum(norm, plan, map(_weighted, values, masks))), count)

    count = _count(norm, plan)
    mean = rounded_once(mean_of(map(kept, maps, masks)))
    centred = list(map(kept, (x - _broadcastable(norm, mean) for x in maps), masks))
    residual = mean_of(centred)
    variance = non_negative(mean_of(map(tf.square, centred)) - residual * residual)
    moments = Moments(count + tf.zeros_like(mean), mean, residual, variance)
    return headers.seal(plan.codec.encode(moments), header)


def apply(norm: Norm, plan: Plan, reply: Reply) -> Applied:
    moments, overall, matched = received(norm, plan, reply)
    if norm.moving:
        norm.moving.update(overall)
    affine = _Affine.of(norm, moments)
    ys = (_activate(norm, affine.z(norm, index)) for index in range(len(norm.maps)))
    return Applied([tf.cast(y, norm.maps[0].dtype) for y in ys], tf.stack(moments), matched)


def backward_sums(
    norm: Norm, plan: Plan, upstream: Upstream, header: Header | None
) -> LocalGradients:
    moments = Moments.unstack(upstream.moments)
    affine = _Affine.of(norm, moments)
    dys, centred = _activation_gradients(norm, affine, upstream), _centred(norm, affine)
    dbeta = _sum(norm, plan, dys)
    dgamma = _sum(norm, plan, map(tf.multiply, dys, centred)) - moments.residual * dbeta
    dgamma *= affine.invstd
    dstatistics = [dbeta * -affine.scale, dgamma * affine.scale * (-0.5 * affine.invstd)]
    if upstream.dmoments is not None:
        given = Moments.unstack(upstream.dmoments)
        dstatistics = [dstatistics[0] + given.mean, dstatistics[1] + given.variance]
    message = plan.codec.encode_gradients(tf.stack([_pooled(norm, own) for own in dstatistics]))
    dweights = _weight_gradient(norm, dgamma, norm.gamma), _weight_gradient(norm, dbeta, norm.beta)
    return LocalGradients(headers.seal(message, header), *dweights)


def backward_apply(norm: Norm, plan: Plan, upstream: Upstream, reply: Reply) -> Gradients:
    moments, dtype = Moments.unstack(upstream.moments), norm.maps[0].dtype
    affine, (message, matched) = _Affine.of(norm, moments), _own_part(norm, plan, reply)
    totals = tf.unstack(plan.codec.decode_gradients(message, norm.shape), 2)
    dmean, dvariance = (per_element(total, moments.count) for total in totals)
    slope = 2 * dvariance
    scale, slope, offset = (
        _broadcastable(norm, own) for own in (affine.scale, slope, dmean - moments.residual * slope)
    )
    dys, dxs, dmasks = _activation_gradients(norm, affine, upstream), [], list[Maybe]()
    for dy, centred, mask in zip(dys, _centred(norm, affine), norm.masks, strict=True):
        via_statistics = _weighted(kept(centred * slope + offset, mask), mask)
        dxs.append(tf.cast(dy * scale + via_statistics, dtype))
        dmasks.append(None)
        if mask is not None and mask.dtype != tf.bool:
            centred -= _broadcastable(norm, moments.residual)
            squares = centred * centred - _broadcastable(norm, moments.variance)
            dmasks[-1] = centred * _broadcastable(norm, dmean) + squares * _broadcastable(
                norm, dvariance
            )
    return Gradients(dxs, dmasks, [tf.cast(dy, dtype) for dy in dys if norm.shortcuts], matched)


def received(norm: Norm, plan: Plan, reply: Reply) -> tuple[Moments, Moments, Maybe]:
    """Decodes the forward total.

    Returns the moments to normalise with; their average over all groups of replicas, for the moving
    statistics; and whether the headers matched.
    """
    message, matched = _own_part(norm, plan, reply)
    return *plan.codec.decode(message, norm.shape), matched


class _Affine(NamedTuple):
    """Each channel's map from x to the activation's input: `z = (x - mean) * scale + shift`.

    The mean is subtracted first, and is not folded into `shift`, because `x * scale` and `mean *
    scale` would cancel each other's digits far from zero. `invstd` is 1 / sqrt(variance + epsilon).
    """

    mean: tf.Tensor
    invstd: tf.Tensor
    scale: tf.Tensor
    shift: tf.Tensor

    @classmethod
    def of(cls, norm: Norm, moments: Moments) -> "_Affine":
        shape = norm.shape[bool(norm.groups) :]
        invstd = scale = inverse_deviation(moments.variance, norm.epsilon)
        if norm.gamma is not None:
            scale = invstd * shaped(norm.gamma, shape)
        beta = 0 if norm.beta is None else shaped(norm.beta, shape)
        return cls(moments.mean, invstd, scale, beta - moments.residual * scale)

    def z(self, norm: Norm, index: int, centred: Maybe = None) -> tf.Tensor:
        """z for map number `index`, with its shortcut. `centred` is x - mean, if at hand."""
        if centred is None:
            centred = tf.cast(norm.maps[index], self.mean.dtype) - _broadcastable(norm, self.mean)
        z = centred * _broadcastable(norm, self.scale) + _broadcastable(norm, self.shift)
        if not norm.shortcuts:
            return z
        # A shortcut of the wrong shape must be an error. `+` would broadcast it, and `add_n` does
        # not.
        return tf.add_n([z, tf.cast(norm.shortcuts[index], z.dtype)], name="add_shortcut")


def _activate(norm: Norm, z: tf.Tensor) -> tf.Tensor:
    if norm.activation is None:
        return z
    swish, leak, cap = norm.activation
    if swish:
        return z * tf.sigmoid(z)
    # Without a leak the result must be 0 even where z is minus infinity, whose product with 0 is
    # NaN.
    z = tf.where(z <= 0, z * leak if leak else tf.constant(0, z.dtype), z)
    return z if cap == math.inf else tf.where(z >= cap, tf.constant(cap, z.dtype), z)


def _activation_gradients(norm: Norm, affine: _Affine, upstream: Upstream) -> list[tf.Tensor]:
    """The gradient of z for each map. z is computed again from x, so the tape need not keep it."""
    dys = _widened(upstream.dys)
    if norm.activation is None:
        return dys
    swish, leak, cap = norm.activation
    for index, (centred, mask) in enumerate(zip(_centred(norm, affine), norm.masks, strict=True)):
        z = affine.z(norm, index, centred)
        z = kept(z, _safe(z, mask))
        if swish:
            sigmoid = tf.sigmoid(z)
            dys[index] *= sigmoid * (1 + z * (1 - sigmoid))
        else:
            slope = tf.constant(1, z.dtype) if cap == math.inf else tf.cast(z < cap, z.dtype)
            dys[index] *= tf.where(z > 0, slope, tf.constant(leak, z.dtype))
    return dys


def _centred(norm: Norm, affine: _Affine) -> list[tf.Tensor]:
    pairs = zip(_widened(norm.maps), norm.masks, strict=True)
    return [kept(x - _broadcastable(norm, affine.mean), _safe(x, mask)) for x, mask in pairs]


def _safe(values: tf.Tensor, mask: Maybe) -> Maybe:
    """False for the elements that are masked and not finite, or None if there is no mask.

    Padding may hold NaN. Its dy is 0, but 0 * NaN is NaN, which the sums would spread to the whole
    channel. Masked elements that are finite stay in, since they have outputs like any other.
    """
    return None if mask is None else tf.cast(mask, tf.bool) | tf.math.is_finite(values)


def _own_part(norm: Norm, plan: Plan, reply: Reply) -> tuple[tf.Tensor, Maybe]:
    """This norm's part of a total that several may share, and whether the headers matched."""
    total, matched = headers.unseal(*reply)
    if plan.message_width == norm.width:
        return total, matched
    each = sizes(total)[-1] // plan.message_width
    return total[..., each * plan.start : each * (plan.start + norm.width)], matched


def _axes(norm: Norm) -> Axes:
    """The axes that the statistics run over."""
    every = range(bool(norm.groups), norm.maps[0].shape.rank)
    return tuple(a for a in every if a not in norm.channels)


def _count(norm: Norm, plan: Plan) -> tf.Tensor:
    """How many elements each statistic covers, or the sum of their weights."""
    dtype, counts = dtype_for(norm.maps[0]), []
    for x, mask in zip(norm.maps, norm.masks, strict=True):
        if mask is None:
            # A TPU pads a short batch to the static shape, so only `tf.shape` gives its true size.
            extent = tf.unstack(tf.cast(tf.shape(x), dtype), x.shape.rank)
            counts.append(math.prod((extent[a] for a in _axes(norm)), start=tf.ones([], dtype)))
        else:
            counts.append(_sum(norm, plan, [tf.cast(mask, dtype)]))
    count = sum(counts[1:], counts[0])
    if count.shape.rank and count.shape[-1] == norm.width:
        return _pooled(norm, count)
    return count * (norm.width // norm.groups) if norm.groups else count


def _sum(norm: Norm, plan: Plan, terms: Iterable[tf.Tensor]) -> tf.Tensor:
    """The sum of `terms`, one for each map, over the axes of the statistics.

    XLA adds in a tree, whose error stays small, so under XLA the plain sum will do.
    """
    add = tf.reduce_sum if plan.xla else _sum_without_drift
    first, *others = (add(values, _axes(norm)) for values in terms)
    return sum(others, first)


def _sum_without_drift(values: tf.Tensor, axes: Axes) -> tf.Tensor:
    """`tf.reduce_sum`, with an error that does not grow with the number of values.

    TensorFlow's own kernel adds in a tree only along trailing axes. Along the others, as with
    channels last, it keeps one running float32 sum, which drifts on a large map. To cast the whole
    map to float64 would be slow. So this first shrinks the map by a sum that is safe, along the
    trailing axes or else along one short axis, and finishes in float64.
    """
    if not axes or values.dtype == tf.float64:
        return tf.reduce_sum(values, axes)
    first = [a for a in axes if set(range(a, values.shape.rank)) <= set(axes)]
    if not first:
        size = values.shape[axes[-1]]
        if size is None:
            # The slice keeps the axis if it is short, and is empty otherwise. A comparison would
            # say that more plainly, but would make the host wait for a GPU.
            first = tf.constant(axes[-1:])[
                : _LONGEST_FLOAT32_SUM // (tf.shape(values)[axes[-1]] + 1)
            ]
        elif size < _LONGEST_FLOAT32_SUM:
            first = [axes[-1]]
    partial = tf.cast(tf.reduce_sum(values, first, keepdims=True), tf.float64)
    shape = [size for a, size in enumerate(values.shape) if a not in axes]
    total = tf.cast(tf.reduce_sum(partial, axes), values.dtype)
    total.set_shape(shape)
    return total


def _pooled(norm: Norm, values: tf.Tensor) -> tf.Tensor:
    """In group norm, this gives each channel the total of its group."""
    if norm.groups in (0, norm.width):
        return values
    size = norm.width // norm.groups
    total = tf.reduce_sum(tf.reshape(values, [-1, norm.groups, size]), -1, keepdims=True)
    total = tf.reshape(tf.tile(total, [1, 1, size]), [-1, norm.width])
    total.set_shape(values.shape)
    return total


def _broadcastable(norm: Norm, statistic: tf.Tensor) -> tf.Tensor:
    """`statistic`, in a shape that broadcasts against the maps."""
    axes, shape = _axes(norm), norm.maps[0].shape
    if axes == tuple(range(len(axes))):
        return statistic
    wide = [1 if a in axes else size if a in norm.channels else -1 for a, size in enumerate(shape)]
    return tf.reshape(statistic, wide)


def _weight_gradient(norm: Norm, gradient: tf.Tensor, weight: Maybe) -> Maybe:
    """`gradient`, in the shape of a statistic, summed over any samples into that of `weight`."""
    if weight is None:
        return None
    gradient = tf.reduce_sum(gradient, 0) if norm.groups else gradient
    return shaped(gradient, weight.shape if weight.shape.is_fully_defined() else tf.shape(weight))


def _widened(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    return [tf.cast(x, dtype_for(x)) for x in tensors]


def _weighted(values: tf.Tensor, mask: Maybe) -> tf.Tensor:
    return values if mask is None or mask.dtype == tf.bool else values * mask
