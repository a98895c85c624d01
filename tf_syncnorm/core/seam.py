"""The four steps that a set of kernels offers to the pass, and what they take and return.

This is the only interface between `passes.py`, which orders the steps and the messages, and the
kernels, which only compute. `Kernels`, at the end, lists the steps.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import tensorflow as tf

from tf_syncnorm.core.headers import Header
from tf_syncnorm.core.messages import Codec
from tf_syncnorm.core.statistics import Axes, Moments

Maybe: TypeAlias = tf.Tensor | None


class Activation(NamedTuple):
    """Swish, or else a rectifier with the slope `leak` below zero and the largest value `cap`.

    At 0 and at `cap`, the gradient is that of the side outside them, as in TensorFlow's own ops.
    """

    swish: bool = False
    leak: float = 0.0
    cap: float = math.inf


class Moving(NamedTuple):
    """A layer's moving statistics.

    Attributes:
        update: Moves them, given the moments of a batch.
        variables, rate: The moving mean and variance, and 1 - momentum. If these are given, the
            native ops may move the variables themselves, and save the ops of `update`.
    """

    update: Callable[[Moments], None]
    variables: Sequence[tf.Variable] = ()
    rate: Maybe = None


class Norm(NamedTuple):
    """One layer's call: feature maps that share their statistics, and how to normalise them.

    Attributes:
        maps: They have one rank and dtype, and the same channels.
        masks: For each map None, booleans, or each element's weight in the statistics' dtype.
            A mask has the shape of its map, or size 1 on the axes `channels`.
        channels: The channel axes.
        groups: 0 for batch norm. Otherwise this is group norm: each sample has statistics of its
            own, for that many groups of neighbouring channels.
        shortcuts: Empty, or for each map a tensor like it that is added before the activation.
    """

    maps: Sequence[tf.Tensor]
    masks: Sequence[Maybe]
    channels: Axes
    epsilon: float
    gamma: Any = None
    beta: Any = None
    groups: int = 0
    shortcuts: Sequence[tf.Tensor] = ()
    activation: Activation | None = None
    moving: Moving | None = None

    @property
    def width(self) -> int:
        """The number of channels."""
        return math.prod(self.maps[0].shape[a] for a in self.channels)

    @property
    def shape(self) -> list[Any]:
        """The shape of one statistic: the channel axes, after the batch axis in group norm."""
        return [self.maps[0].shape[a] for a in (*[0] * bool(self.groups), *self.channels)]


class Plan(NamedTuple):
    """What the kernels of a norm must know besides the norm itself.

    Attributes:
        codec: How statistics are written into a message.
        start, message_width: Several norms may share a message. It then has `message_width`
            channels in all, and `start` of them come before this norm's.
        xla: XLA will compile the kernels, perhaps for a TPU, which has no float64.
    """

    codec: Codec
    start: int
    message_width: int
    xla: bool


class Reply(NamedTuple):
    """The total of all replicas' messages, and the one `sent`, against which it is checked."""

    total: tf.Tensor
    sent: tf.Tensor
    header: Header | None


class Applied(NamedTuple):
    """The outputs; the stack of `Moments` that they used; whether the reply's header was right."""

    ys: Sequence[tf.Tensor]
    moments: tf.Tensor
    matched: Maybe


class Upstream(NamedTuple):
    """The moments of the forward pass, and the gradients of its outputs."""

    moments: tf.Tensor
    dys: Sequence[tf.Tensor]
    dmoments: Maybe


class LocalGradients(NamedTuple):
    """The result of `backward_sums`, which is summed over this shard only.

    Attributes:
        message: The gradients of the mean and the variance, for the all-reduce to add.
        dgamma, dbeta: The optimizer adds these across replicas, as it does for any weight.
    """

    message: tf.Tensor
    dgamma: Maybe
    dbeta: Maybe


class Gradients(NamedTuple):
    """The gradients of the maps, masks and shortcuts; whether the reply's header was right."""

    dxs: Sequence[tf.Tensor]
    dmasks: Sequence[Maybe]
    dshortcuts: Sequence[tf.Tensor]
    matched: Maybe


class Kernels(Protocol):
    """The four steps, which the modules `ordinary` and `native.ops` both implement.

    The two write the same messages and moments. So replicas with different kernels can train
    together, and the backward pass may use other kernels than the forward pass did.
    """

    def statistics(self, norm: Norm, plan: Plan, header: Header | None) -> tf.Tensor:
        """Sums over this shard, and returns the forward message."""

    def apply(self, norm: Norm, plan: Plan, reply: Reply) -> Applied:
        """Normalises with the replicas' total, and moves the moving statistics."""

    def backward_sums(
        self, norm: Norm, plan: Plan, upstream: Upstream, header: Header | None
    ) -> LocalGradients:
        """Sums dy and dy * (x - mean) over this shard, for the backward message."""

    def backward_apply(self, norm: Norm, plan: Plan, upstream: Upstream, reply: Reply) -> Gradients:
        """Computes dx from dy and the total of the backward messages."""
