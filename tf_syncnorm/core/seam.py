"""The four steps that a set of kernels offers to the pass, and what they take and return."""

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
    """A layer's moving statistics, which `update(the batch's moments)` moves.

    Attributes:
        variables, rate: If given, kernels may instead move this mean and variance by that share.
    """

    update: Callable[[Moments], None]
    variables: Sequence[tf.Variable] = ()
    rate: Maybe = None


class Norm(NamedTuple):
    """Maps of one rank and dtype that share their statistics, and how to normalise them.

    Attributes:
        masks: For each map None, booleans, or each element's weight in the statistics' dtype.
            A mask has the shape of its map, or size 1 on the axes `channels`.
        groups: If not 0, each sample has statistics of its own, for so many runs of channels.
        shortcuts: None, or for each map a tensor like it that is added before the activation.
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
        return math.prod(self.maps[0].shape[a] for a in self.channels)

    @property
    def shape(self) -> list[Any]:
        """That of one statistic."""
        return [self.maps[0].shape[a] for a in (*[0] * bool(self.groups), *self.channels)]


class Plan(NamedTuple):
    """What a norm's kernels know of its surroundings.

    Attributes:
        start, width: Its message follows those of `start` channels, among `width` in all.
        xla: XLA will compile the kernels, perhaps for a TPU, which has no float64.
    """

    codec: Codec
    start: int
    message_width: int
    xla: bool


class Reply(NamedTuple):
    """The total of all replicas' messages, and the one that this replica sent."""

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
    """This shard's part in the gradients of (mean, variance), as a message; of gamma; of beta."""

    message: tf.Tensor
    dgamma: Maybe
    dbeta: Maybe


class Gradients(NamedTuple):
    dxs: Sequence[tf.Tensor]
    dmasks: Sequence[Maybe]
    dshortcuts: Sequence[tf.Tensor]
    matched: Maybe


class Kernels(Protocol):
    """`ordinary` and `native` send the same messages, and either can go on from the other."""

    def statistics(self, norm: Norm, plan: Plan, header: Header | None) -> tf.Tensor: ...

    def apply(self, norm: Norm, plan: Plan, reply: Reply) -> Applied: ...

    def backward_sums(
        self, norm: Norm, plan: Plan, upstream: Upstream, header: Header | None
    ) -> LocalGradients: ...

    def backward_apply(
        self, norm: Norm, plan: Plan, upstream: Upstream, reply: Reply
    ) -> Gradients: ...
