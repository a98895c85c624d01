"""The training pass, forward and backward, for every kind of normalisation.

    forward    statistics     →  one all-reduce  →  apply
    backward   backward sums  →  one all-reduce  →  backward apply

The steps are those of `seam.Kernels`, and the all-reduce is that of a `ReplicaSet`. Several norms
may travel in one message. docs/method.md has the formulas.

The gradient is written by hand, so a tape keeps only the inputs and the moments, and none of the
maps in between. The backward pass computes with those moments, and they depend on x. A second
derivative would miss that if they were constants, so they are an output of the pass, with a
gradient of their own.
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
    """The replicas whose shards are normalised as one batch, and the way to reach them.

    This base class is a replica on its own, whose all-reduce does nothing. `backends/` has the
    others.
    """

    codec = Codec()

    def attach(
        self, forward: Callable[[], Tensors], inputs: Tensors, backward: gradients.Backward
    ) -> Tensors:
        """Runs `forward`, and makes `backward` the gradient of its outputs."""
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
    """Raises if a call that moves statistics is differentiated inside `tf.recompute_grad`.

    That runs its block a second time, which must not move the statistics again. A layer can see to
    that only if its Python runs, and a `tf.function` in between reuses the first run's trace. The
    backward pass is the first place where this shows.
    """
    if stack.recomputing():
        raise ValueError(
            "A batch norm in a `tf.function` inside `tf.recompute_grad` would update its "
            "moving statistics twice. Swap the two: `tf.function(tf.recompute_grad(block))`."
        )


class _Pass:
    """One call of some norms, with what its backward pass needs from its forward pass."""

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
        # A `Recompute` around this call frees tensors, and computes them again in the backward
        # pass. To compute the total again would be an all-reduce that the other replicas do not
        # expect.
        saved_tensors.keep(reply.sent, reply.total)
        applied = [self.kernels.apply(*pair, reply) for pair in zip(norms, plans, strict=True)]
        self.replicas.confirm(applied[0].matched, FORWARD)
        return [output for own in applied for output in (*own.ys, own.moments)]

    def release(self, results: list[Result]) -> None:
        """Drops what the backward pass does not need, once the forward pass is done.

        A tape holds this object until then, and a graph for as long as it lives. Through `moving`
        it would keep the layers alive, and through the maps the memory that a `Recompute` is meant
        to free.
        """
        saved_tensors.keep(*(own.moments for own in results))
        # `gradients.attach_in_order` orders the backward messages by linking each call to the
        # moments of the one before. It holds those weakly, so they must be kept alive here.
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
        """Turns the flat list of outputs, or of their gradients, into a `Result` for each norm."""
        rest = iter(outputs)
        return [
            Result([next(rest) for _ in range(len(norm.maps))], next(rest)) for norm in self.norms
        ]

    def tracking_use(self, results: list[Result]) -> list[Result]:
        """`results`, wrapped so that `backward` can tell which norms the loss uses.

        Norms that share a message are one op to the tape. If the loss leaves one norm's output out,
        the tape hands `backward` zeros for it, and its weights would get a gradient of zero where a
        layer on its own gets None. An optimizer treats the two differently, as in weight decay.

        So each norm's outputs pass through an identity of their own. The tape visits that only if
        the loss depends on it, and the visit is recorded in `used`.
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
        """The norms' messages are joined into one, so only the first gets a header."""
        return [self.replicas.header(phase), *[None] * (len(self.norms) - 1)]

    def _exchange(self, messages: list[tf.Tensor], header: Header | None, phase: Phase) -> Reply:
        sent = messages[0] if len(messages) == 1 else tf.concat(messages, -1)
        return Reply(self.replicas.all_sum(sent, phase), sent, header)


def _differentiable(norm: Norm) -> Tensors:
    """The inputs that have gradients, in the order in which `_Pass.backward` returns those."""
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
    """`tensor`, or a copy of it in the current graph if it comes from outside.

    The backward pass reads these tensors. The gradient of a `tf.cond` can read a forward tensor
    only if that is in the branch's own graph (`_resolve_grad_inputs` in
    tensorflow/python/ops/cond_v2.py).
    """
    if tensor is None or tf.executing_eagerly():
        return tensor
    own = tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph()
    return tensor if own else tf.identity(tensor)
