"""The training pass, forward and backward, for every kind of normalisation.

    forward    measure              →  batch.merge  →  normalize
    backward   statistic_gradients  →  batch.sum    →  input_gradient

Several maps may be one batch, and several batches may travel in one message. The steps then run
for each map, between the same two exchanges.

A tape keeps only `x` and a few small vectors. The moments are an output with a gradient of
its own, which makes the backward pass differentiable in turn.
"""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_syncnorm._compat import gradients
from tf_syncnorm._compat.gradients import Tensors
from tf_syncnorm.core import islands, kernels
from tf_syncnorm.core.context import Context
from tf_syncnorm.core.frames import Frame, sizes
from tf_syncnorm.core.statistics import Axes, Codec, dtype_for


class Batch:
    """The shards that are normalised as one. This base is a shard on its own.

    Attributes:
        codec: The form of the shards' messages.
        seat: Tells the codec which shard this is.
        sends: Whether messages leave the device. If so, they can be joined on their last axis.
    """

    codec, sends = Codec(), False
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
    """Moving statistics: the pass calls `write(follow(the batch's moments, *read()))`."""

    follow: Callable[..., Any]
    read: Callable[[], tuple[tf.Tensor, ...]]
    write: Callable[[Sequence[tf.Tensor]], None]


class Norm(NamedTuple):
    """Maps of one rank and dtype that share their statistics, and how to normalise them.

    Attributes:
        masks: For each map None, booleans, or each element's weight in the statistics' dtype.
        epsilon: None only measures, and the outputs are then None.
    """

    maps: Sequence[tf.Tensor]
    masks: Sequence[tf.Tensor | None]
    channels: Axes
    epsilon: float | None
    gamma: Any = None
    beta: Any = None
    moving: Moving | None = None


class Result(NamedTuple):
    """The output for each map, and the stack of `Moments` that they used."""

    ys: Sequence[tf.Tensor]
    moments: tf.Tensor

    @property
    def y(self) -> tf.Tensor:
        (only,) = self.ys
        return only


def normalize(
    x: tf.Tensor,
    mask: tf.Tensor | None,
    channels: Axes,
    batch: Batch,
    context: Context,
    **options: Any,
) -> Result:
    """`run` for one map. The `options` are the other fields of its `Norm`."""
    return run([Norm([x], [mask], channels, **options)], batch, context)[0]


def run(norms: Sequence[Norm], batch: Batch, context: Context) -> list[Result]:
    """Normalises this replica's part of each of `norms`, with one message each way for all."""
    steps = [_Steps(norm, batch, context) for norm in norms]

    def exchange(send: Callable[..., tf.Tensor], messages: list[tf.Tensor]) -> list[tf.Tensor]:
        if len(messages) == 1 or not batch.sends:
            return [send(message, context) for message in messages]
        lengths = [sizes(message)[-1] for message in messages]
        return list(tf.split(send(tf.concat(messages, -1), context), lengths, -1))

    def for_each(outputs: Tensors) -> list[Tensors]:
        rest = iter(outputs)
        return [list(itertools.islice(rest, len(norm.maps) + 1)) for norm in norms]

    def forward() -> Tensors:
        merged = exchange(batch.merge, [own.measure() for own in steps])
        return [y for own, total in zip(steps, merged, strict=True) for y in own.normalize(total)]

    def backward(outputs: Tensors, incoming: Tensors) -> Tensors:
        parts = zip(steps, for_each(outputs), for_each(incoming), strict=True)
        started = [own.start_backward(made[-1], gradients) for own, made, gradients in parts]
        totals = exchange(batch.sum, [message for message, _ in started])
        return [
            dx for (_, finish), total in zip(started, totals, strict=True) for dx in finish(total)
        ]

    outputs = batch.attach(forward, [x for own in steps for x in own.inputs()], backward)
    return [Result(own[:-1], own[-1]) for own in for_each(outputs)]


class _Map:
    """One map, in the frame in which the kernels see it."""

    def __init__(self, x: tf.Tensor, mask: Any, norm: Norm, batch: Batch, context: Context):
        x, self.mask = _in_this_graph(x), _in_this_graph(mask)
        self.x: tf.Tensor = x
        self.frame = frame = Frame(x, batch.axes(x, norm.channels), norm.channels, context.islands)
        self.plan = kernels.Plan(
            context, batch.codec, frame.axes, frame.channels, frame.padded, norm.epsilon, None
        )

    def run(self, kernel: Callable[..., Any], *tensors: Any, **changes: Any) -> Any:
        plan = dataclasses.replace(self.plan, **changes)
        return islands.run(plan.context, kernel, plan, *tensors)


class _Steps:
    """What one `Norm` does before and after each exchange."""

    def __init__(self, norm: Norm, batch: Batch, context: Context) -> None:
        pairs = zip(norm.maps, norm.masks, strict=True)
        self.maps = [_Map(x, mask, norm, batch, context) for x, mask in pairs]
        self.gamma, self.beta = (
            _in_this_graph(_read(weight, norm.maps[0])) for weight in (norm.gamma, norm.beta)
        )
        self.seat, self.moving = batch.seat, norm.moving

    def inputs(self) -> Tensors:
        """What gets a gradient: each map and its weights, if it has any; then gamma and beta."""
        weights = [
            m.mask if m.mask is not None and m.mask.dtype.is_floating else None for m in self.maps
        ]
        return [*(m.x for m in self.maps), *weights, self.gamma, self.beta]

    def measure(self) -> tf.Tensor:
        self.data = [m.frame.pad(m.x) for m in self.maps]
        shards = [
            (m, (data, m.frame.pad(m.mask), m.frame.sizes))
            for m, data in zip(self.maps, self.data, strict=True)
        ]
        first, shard = shards[0]
        if len(shards) == 1:
            return first.run(kernels.measure, *shard, self.seat)
        stacks = tuple(m.run(kernels.measure, *shard, None, codec=Codec()) for m, shard in shards)
        return first.run(kernels.join, stacks, self.seat)

    def normalize(self, message: tf.Tensor) -> Tensors:
        """The outputs, and then the moments."""
        (first, data), *others = zip(self.maps, vars(self).pop("data"), strict=True)
        common = message, self.seat, self.gamma, self.beta
        # Read only now: an earlier `Norm` of this message may have moved the same statistics.
        follow, old = (self.moving.follow, self.moving.read()) if self.moving else (None, ())
        y, moments, new = first.run(kernels.normalize, data, *common, old, follow=follow)
        if self.moving:
            self.moving.write(new)
        rest = (m.frame.cut(m.run(kernels.normalize, data, *common, ())[0]) for m, data in others)
        return [first.frame.cut(y), *rest, moments]

    def start_backward(
        self, moments: tf.Tensor, incoming: Tensors
    ) -> tuple[tf.Tensor, Callable[[tf.Tensor], Tensors]]:
        """The backward message, and what turns its sum into the gradients of `inputs()`."""
        *dys, dmoments = incoming
        shards = []
        shares: list[Tensors] = []
        for m, dy in zip(self.maps, dys, strict=True):
            if dy is not None:
                dy.set_shape(m.x.shape)
            # A second tape must see `x` being padded. Grappler reuses the forward pass's copy.
            shards.append((*map(m.frame.pad, (m.x, dy, m.mask)), moments))
            own = tf.zeros_like(moments) if shares else dmoments
            rest = own, self.seat, self.gamma, self.beta
            shares.append(m.run(kernels.statistic_gradients, *shards[-1], *rest))
        message, *dweights = map(_total, zip(*shares, strict=True))

        def finish(total: tf.Tensor) -> Tensors:
            found = [
                map(
                    m.frame.cut, m.run(kernels.input_gradient, *shard, total, self.seat, self.gamma)
                )
                for m, shard in zip(self.maps, shards, strict=True)
            ]
            dxs, dmasks = zip(*found, strict=True)
            return [*dxs, *dmasks, *dweights]

        return message, finish


def _total(shares: Tensors) -> tf.Tensor | None:
    return shares[0] if len(shares) == 1 or shares[0] is None else tf.add_n(list(shares))


def _in_this_graph(tensor: tf.Tensor | None) -> tf.Tensor | None:
    """The gradient of a `tf.cond` can use only the tensors of its own branch."""
    if tensor is None or tf.executing_eagerly():
        return tensor
    own = tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph()
    return tensor if own else tf.identity(tensor)


def _read(weight: Any, x: tf.Tensor) -> tf.Tensor | None:
    return None if weight is None else tf.convert_to_tensor(weight, dtype_hint=dtype_for(x))
