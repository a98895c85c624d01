"""The training pass, forward and backward, for every kind of normalisation.

    forward    statistics     →  one all-reduce  →  apply
    backward   backward sums  →  one all-reduce  →  backward apply

Several norms may travel in one message. A tape keeps only the inputs and the moments. These are an
output with a gradient of its own, which makes the backward pass differentiable in turn.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_syncnorm._compat import gradients, saved_tensors, stack, tracing
from tf_syncnorm._compat.gradients import Tensors
from tf_syncnorm.core import choice, headers
from tf_syncnorm.core.headers import Header
from tf_syncnorm.core.messages import Codec
from tf_syncnorm.core.seam import Kernels, Norm, Plan, Reply, Upstream
from tf_syncnorm.core.statistics import dtype_for


class Phase(NamedTuple):
    """Which of a call's messages this is.

    Attributes:
        order: 0 forward and 1 backward. Each further derivative adds 1.
        unused: The norms in the message whose outputs the loss leaves out.
    """

    order: int
    unused: tuple[int, ...] = ()


FORWARD = Phase(0)


class ReplicaSet:
    """The shards that are normalised as one. This base is a shard on its own."""

    codec = Codec()

    def attach(
        self, forward: Callable[[], Tensors], inputs: Tensors, backward: gradients.Backward
    ) -> Tensors:
        return gradients.attach(forward, inputs, backward)

    def header(self, phase: Phase) -> Header | None:
        """What a message must start with, if it goes to other processes."""
        return None

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        """Merges the shards' messages. The backward one is merged differentiably."""
        return message

    def confirm(self, matched: tf.Tensor | None, phase: Phase) -> None:
        """Fails the step if the kernels found that the headers differed."""

    def all_sum_vector(self, values: tf.Tensor, phase: Phase = FORWARD) -> tf.Tensor:
        """The sum of a vector over the replicas, as a message of its own."""
        header = self.header(phase)
        sent = headers.seal(values, header)
        total, matched = headers.unseal(self.all_sum(sent, phase), sent, header)
        self.confirm(matched, phase)
        return total


class Result(NamedTuple):
    """The output for each map, and the stack of `Moments` that they used."""

    ys: Sequence[tf.Tensor]
    moments: tf.Tensor


def run(
    norms: Sequence[Norm], replicas: ReplicaSet, kernels: Kernels | None = None
) -> list[Result]:
    """Normalises this replica's part of each of `norms`, with one message each way for all."""
    if len(norms) > 1 and type(replicas) is ReplicaSet:
        return [run([norm], replicas, kernels)[0] for norm in norms]
    call = _Pass(list(map(_read, norms)), replicas, kernels)
    inputs = [x for norm in call.norms for x in _differentiable(norm)]
    results = call.split(replicas.attach(call.forward, inputs, call.backward))
    call.release(results)
    return call.tracking_use(results) if len(norms) > 1 else results


def check_not_recomputed() -> None:
    """For the backward pass of a call that moves statistics. Its trace may be an earlier one."""
    if stack.recomputing():
        raise ValueError(
            "A batch norm in a `tf.function` inside `tf.recompute_grad` would update its "
            "moving statistics twice. Swap the two: `tf.function(tf.recompute_grad(block))`."
        )


class _Pass:
    def __init__(self, norms: list[Norm], replicas: ReplicaSet, kernels: Kernels | None) -> None:
        self.norms, self.replicas, self.kernels = (
            norms,
            replicas,
            kernels or choice.kernels_for(norms),
        )
        *starts, width = itertools.accumulate((norm.width for norm in norms), initial=0)
        self.plans = [Plan(replicas.codec, start, width, tracing.in_xla()) for start in starts]
        self.moves = any(norm.moving for norm in norms)
        self.used: set[int] = set()
        self.tracked: list[tf.Tensor] = []

    def forward(self) -> Tensors:
        norms, plans = self.norms, self.plans
        heads = self._headers(FORWARD)
        messages = list(map(self.kernels.statistics, norms, plans, heads))
        reply = self._exchange(messages, heads[0], FORWARD)
        # Whatever ops the transport is made of, a `Recompute` must not send the message again.
        saved_tensors.keep(reply.sent, reply.total)
        applied = [self.kernels.apply(*pair, reply) for pair in zip(norms, plans, strict=True)]
        self.replicas.confirm(applied[0].matched, FORWARD)
        return [output for own in applied for output in (*own.ys, own.moments)]

    def release(self, results: list[Result]) -> None:
        """A tape holds this pass, which must not hold the layers, or what a `Recompute` frees."""
        saved_tensors.keep(*(own.moments for own in results))
        # The order of the backward messages hangs on these, which are only weakly linked.
        self.moments = [own.moments for own in results]
        self.norms = [
            own._replace(
                moving=None,
                maps=saved_tensors.hold(own.maps),
                shortcuts=saved_tensors.hold(own.shortcuts),
            )
            for own in self.norms
        ]

    def backward(self, outputs: Tensors, incoming: Tensors) -> Tensors:
        if self.moves:
            check_not_recomputed()
        kernels = choice.backward_kernels(self.kernels)
        plans = self.plans
        norms = [own._replace(maps=[*own.maps], shortcuts=[*own.shortcuts]) for own in self.norms]
        moments = self.tracked or [own.moments for own in self.split(outputs)]
        upstreams = list(map(_upstream, norms, moments, self.split(incoming)))
        used, self.used = self.used or set(range(len(norms))), set()
        phase = Phase(1, tuple(index for index in range(len(norms)) if index not in used))

        heads = self._headers(phase)
        local = list(map(kernels.backward_sums, norms, plans, upstreams, heads))
        reply = self._exchange([own.message for own in local], heads[0], phase)
        found: list[tf.Tensor | None] = []
        for index, (norm, own) in enumerate(zip(norms, local, strict=True)):
            if index not in used:
                found += [None] * len(_differentiable(norm))
                continue
            dxs, dmasks, dshortcuts, matched = kernels.backward_apply(
                norm, plans[index], upstreams[index], reply
            )
            found += [*dxs, *dmasks, *dshortcuts, own.dgamma, own.dbeta]
        self.replicas.confirm(matched, phase)
        return found

    def split(self, outputs: Tensors) -> list[Result]:
        rest = iter(outputs)
        return [
            Result([next(rest) for _ in range(len(norm.maps))], next(rest)) for norm in self.norms
        ]

    def tracking_use(self, results: list[Result]) -> list[Result]:
        """A tape hands `backward` zeros for an output that the loss leaves out, not None.

        So each norm's outputs pass a step of their own, which the tape visits only if it needs to.
        """

        def tracking(index: int, found: Result) -> Result:
            def backward(_: Tensors, incoming: Tensors) -> Tensors:
                self.used.add(index)
                return incoming

            outputs = [*found.ys, found.moments]
            *ys, moments = gradients.attach(lambda: outputs, outputs, backward)
            return Result(ys, moments)

        tracked = list(itertools.starmap(tracking, enumerate(results)))
        self.tracked = [own.moments for own in tracked]
        saved_tensors.keep(*self.tracked)
        return tracked

    def _headers(self, phase: Phase) -> list[Header | None]:
        return [self.replicas.header(phase), *[None] * (len(self.norms) - 1)]

    def _exchange(self, messages: list[tf.Tensor], header: Header | None, phase: Phase) -> Reply:
        sent = messages[0] if len(messages) == 1 else tf.concat(messages, -1)
        return Reply(self.replicas.all_sum(sent, phase), sent, header)


def _differentiable(norm: Norm) -> Tensors:
    weights = [m if m is not None and m.dtype.is_floating else None for m in norm.masks]
    return [*norm.maps, *weights, *norm.shortcuts, norm.gamma, norm.beta]


def _upstream(norm: Norm, moments: tf.Tensor, incoming: Result) -> Upstream:
    pairs = zip(norm.maps, incoming.ys, strict=True)
    dys = [tf.zeros_like(x) if dy is None else dy for x, dy in pairs]
    for x, dy in zip(norm.maps, dys, strict=True):
        dy.set_shape(x.shape)
    return Upstream(moments, dys, incoming.moments)


def _read(norm: Norm) -> Norm:
    """`norm` with its weights as tensors in the statistics' dtype."""
    dtype = dtype_for(norm.maps[0])

    def weight(value: Any) -> tf.Tensor | None:
        if value is None:
            return None
        return _in_this_graph(tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype))

    return norm._replace(
        maps=list(map(_in_this_graph, norm.maps)),
        masks=list(map(_in_this_graph, norm.masks)),
        shortcuts=list(map(_in_this_graph, norm.shortcuts)),
        gamma=weight(norm.gamma),
        beta=weight(norm.beta),
    )


def _in_this_graph(tensor: tf.Tensor | None) -> tf.Tensor | None:
    """The gradient of a `tf.cond` can use only the tensors of its own branch."""
    if tensor is None or tf.executing_eagerly():
        return tensor
    own = tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph()
    return tensor if own else tf.identity(tensor)
