"""All replicas as one batch, or each run of k replicas: one all-reduce each way.

This adds to any transport what they all need: groups, headers, the watchdog and derivatives.
"""

import itertools
from collections.abc import Callable

import tensorflow as tf

from tf_syncnorm._compat import effects, gradients, tracing
from tf_syncnorm._compat.gradients import Tensors
from tf_syncnorm.backends import watchdog
from tf_syncnorm.backends.identity import Caller, digest
from tf_syncnorm.backends.transport import Number, Transport, message_name
from tf_syncnorm.core import headers, messages
from tf_syncnorm.core.headers import Header
from tf_syncnorm.core.passes import Phase, ReplicaSet
from tf_syncnorm.core.statistics import divisors

SAME_CALLS = "Every replica must call the same synchronised layers, in the same order."
SAME_LOSSES = (
    "If the loss uses the output of a layer on one replica, it must on all. Where there is "
    "nothing to learn from it, add `loss += 0.0 * tf.reduce_sum(output)`. The outputs of "
    "separate `tf.function` or `tf.recompute_grad` calls must also be used in the same order."
)
_LOST = (
    "a synchronised layer cannot be differentiated from outside `tf.vectorized_map`, or in a "
    "loaded graph. Open the tape inside the mapped function, or use `tf.map_fn`. In place of "
    "`TimeDistributed(layer)`, call the layer on the whole sequence."
)

_calls = itertools.count()


def check_groups(size: Number, per_group: int | None) -> None:
    if per_group is None:
        return
    known = tf.get_static_value(size)
    message = "`replicas_per_group` must divide the number of replicas"
    received = f"Received: replicas_per_group={per_group}"
    if known is None:
        tf.debugging.assert_equal(size % per_group, 0, f"{message}. {received}")
    elif known % per_group:
        raise ValueError(
            f"{message}, {known}: use one of {divisors(known)}, or None. A loaded model changes "
            f"with `sn.convert(model, replicas_per_group=...)`. {received}"
        )


class SyncedReplicas(ReplicaSet):
    """The replicas that join one call of a layer.

    A transport can only add over all replicas. For groups, a message is therefore a table with a
    row for each group, of which a replica fills in its own and leaves the others zero.
    """

    def __init__(self, caller: Caller, per_group: int | None, transport: Transport) -> None:
        self.caller, self.transport, self._call = caller, transport, next(_calls)
        self._forward_total: tf.Tensor | None = None
        self._watch: headers.Watch | None = None  # That of the latest header.
        position = None
        # Under Horovod, to read the size adds an op to the step. Only groups need it.
        if per_group:
            check_groups(size := transport.size, per_group)
            position = (
                None if tf.get_static_value(size) == per_group else _position(transport, per_group)
            )
        self.codec = messages.Sums(position)
        if caller.dtype == tf.float64:
            self.codec = messages.Rows(position, _position(transport, 1), per_group or -1)

    def attach(
        self, forward: Callable[[], Tensors], inputs: Tensors, backward: gradients.Backward
    ) -> Tensors:
        # A tape runs the backward functions in an order that depends on the loss, and the loss may
        # differ between replicas. Their backward messages would then be paired wrongly.
        return gradients.attach_in_order(forward, inputs, backward)

    def header(self, phase: Phase) -> Header | None:
        if not self.transport.remote:
            return None
        made, *own = self.caller.fingerprints
        fingerprints = (
            made,
            *(digest(fingerprint, phase.order, *phase.unused) for fingerprint in own),
        )
        cure = SAME_LOSSES if phase.order else f"Unless another replica is only slow: {SAME_CALLS}"
        text = f"{message_name(self.caller, phase)} {{state}}. {cure}"
        self._watch = None if tracing.in_xla() else watchdog.shared().watch(text)
        # The first backward message repeats a part of the forward total, to show which call it
        # belongs to. Higher derivatives do not, because their graph may be unable to capture that
        # tensor.
        return Header(
            headers.values(fingerprints, 0 if phase.order else self._call),
            forward=not phase.order,
            forward_total=self._forward_total if phase.order == 1 else None,
            watch=self._watch,
        )

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        def forward() -> list[tf.Tensor]:
            try:
                total = self.transport.all_sum(message, phase)
            except BaseException as error:  # After Ctrl-C, too, a notebook goes on.
                if self._watch:
                    self._watch.fail(error)
                raise
            if self.transport.remote and not phase.order:
                self._forward_total = tf.stop_gradient(total)
            # `tf.vectorized_map` and saved graphs keep our ops but drop the gradient that we
            # attach. TensorFlow would then differentiate the all-reduce itself, which gives no
            # gradient or unordered messages. This op makes that an error.
            return [tf.raw_ops.PreventGradient(input=total, message=_LOST)]

        def backward(_: Tensors, incoming: Tensors) -> list[tf.Tensor]:
            (gradient,), start = incoming, headers.SIZE * self.transport.remote
            assert gradient is not None
            total = self.all_sum_vector(gradient[start:], Phase(phase.order + 1))
            return [tf.pad(total, [[start, 0]])]

        return (self.attach(forward, [message], backward) if phase.order else forward())[0]

    def confirm(self, matched: tf.Tensor | None, phase: Phase) -> None:
        # XLA drops assertions. In a compiled step, a header that does not match makes the totals
        # NaN.
        if matched is None or tracing.in_xla():
            return
        # The `Assert` op prints a backslash before each quote, so we write backticks for them.
        message = message_name(self.caller, phase).replace("'", "`")
        complaint = (
            f"The replicas reached different layers at once. {message} met that of another layer "
            f"or call. {SAME_CALLS} {SAME_LOSSES}"
        )
        effects.must_run(tf.raw_ops.Assert(condition=matched, data=[complaint]))


def _position(transport: Transport, per_row: int) -> tf.Tensor:
    """The number of runs of `per_row` replicas, and the place of this replica's among them."""
    size, rank = transport.size, transport.rank
    known = [tf.get_static_value(number) for number in (size, rank)]
    if None not in known:
        return tf.constant([int(number) // per_row for number in known])
    return tf.stack([size, rank]) // per_row
