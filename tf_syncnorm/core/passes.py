"""The training pass, forward and backward, for every kind of normalisation.

    forward    measure              →  batch.merge  →  normalize
    backward   statistic_gradients  →  batch.sum    →  input_gradient

A tape keeps only `x` and a few small vectors. The moments are an output with a gradient of
its own, which makes the backward pass differentiable in turn.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_syncnorm._compat import gradients
from tf_syncnorm._compat.gradients import Tensors
from tf_syncnorm.core import islands, kernels
from tf_syncnorm.core.context import Context
from tf_syncnorm.core.frames import Frame
from tf_syncnorm.core.statistics import Axes, Codec, dtype_for


class Batch:
    """The shards that are normalised as one. This base is a shard on its own.

    Attributes:
        codec: The form of the shards' messages.
        seat: Tells the codec which shard this is.
    """

    codec = Codec()
    seat: tf.Tensor | None = None

    def axes(self, x: tf.Tensor, channels: Axes) -> Axes:
        """The axes of `x` that a shard's statistics run over."""
        return tuple(a for a in range(x.shape.rank) if a not in channels)

    def attach(
        self, forward: Callable[[], Tensors], inputs: Tensors, backward: gradients.Backward
    ) -> Tensors:
        return gradients.attach(forward, inputs, backward)

    def merge(self, message: tf.Tensor, context: Context) -> tf.Tensor:
        """Joins the shards' forward messages."""
        return message

    def sum(self, message: tf.Tensor, context: Context) -> tf.Tensor:
        """Adds the shards' backward messages, differentiably."""
        return message


class Moving(NamedTuple):
    """Moving statistics: the pass returns `follow(the batch's moments, *old)`."""

    follow: Callable[..., Any] | None = None
    old: tuple[tf.Tensor, ...] = ()


class Result(NamedTuple):
    """The output, the stack of `Moments` that it used, and the new moving statistics."""

    y: tf.Tensor
    moments: tf.Tensor
    moved: tuple[tf.Tensor, ...]


def normalize(
    x: tf.Tensor,
    mask: tf.Tensor | None,
    channels: Axes,
    batch: Batch,
    context: Context,
    *,
    epsilon: float | None,
    gamma: Any = None,
    beta: Any = None,
    moving: Moving | None = None,
) -> Result:
    """Normalises one shard of `batch`. With no `epsilon` it only measures, and `y` is None.

    `mask` holds booleans, or a weight for each element of `x` in the statistics' dtype.
    """
    follow, old = moving or Moving()
    x, mask, gamma, beta = map(_in_this_graph, (x, mask, _read(gamma, x), _read(beta, x)))
    frame = Frame(x, batch.axes(x, channels), channels, context.islands)
    plan = kernels.Plan(
        context, batch.codec, frame.axes, frame.channels, frame.padded, epsilon, follow
    )
    seat, moved = batch.seat, []

    def run(kernel: Callable[..., Any], *tensors: Any) -> Any:
        return islands.run(context, kernel, plan, *tensors)

    def forward() -> Tensors:
        data = frame.pad(x)
        message = run(kernels.measure, data, frame.pad(mask), frame.sizes, seat)
        message = batch.merge(message, context)
        y, moments, new = run(kernels.normalize, data, message, seat, gamma, beta, old)
        moved.extend(new)
        return frame.cut(y), moments

    def backward(outputs: Tensors, incoming: Tensors) -> Tensors:
        (_, moments), (dy, dmoments) = outputs, incoming
        if dy is not None:
            dy.set_shape(x.shape)
        # A second tape must see `x` being padded. Grappler then reuses the forward pass's copy.
        shard = *map(frame.pad, (x, dy, mask)), moments
        message, *dweights = run(kernels.statistic_gradients, *shard, dmoments, seat, gamma, beta)
        message = batch.sum(message, context)
        dx, dmask = run(kernels.input_gradient, *shard, message, seat, gamma)
        return frame.cut(dx), *dweights, frame.cut(dmask)

    weights = mask if mask is not None and mask.dtype.is_floating else None
    y, moments = batch.attach(forward, (x, gamma, beta, weights), backward)
    return Result(y, moments, tuple(moved))


def _in_this_graph(tensor: tf.Tensor | None) -> tf.Tensor | None:
    """The gradient of a `tf.cond` can use only the tensors of its own branch."""
    if tensor is None or tf.executing_eagerly():
        return tensor
    own = tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph()
    return tensor if own else tf.identity(tensor)


def _read(weight: Any, x: tf.Tensor) -> tf.Tensor | None:
    return None if weight is None else tf.convert_to_tensor(weight, dtype_hint=dtype_for(x))
