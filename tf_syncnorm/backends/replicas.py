"""All replicas as one batch, or each run of k replicas: one all-reduce each way."""

import abc
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat import gradients
from tf_syncnorm._compat.gradients import Tensors
from tf_syncnorm.arguments import divisors
from tf_syncnorm.backends import codecs
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.core.context import Context
from tf_syncnorm.core.passes import Batch

Number: TypeAlias = int | tf.Tensor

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


class Replicas(Batch, abc.ABC):
    """The replicas that join one call of a layer. A subclass says how they add their messages.

    A message's `direction` is 0 forward and 1 backward. Each further derivative adds 1.
    """

    sends = True

    def __init__(self, caller: Caller, per_group: int | None) -> None:
        self.caller = caller
        if per_group is not None:
            check_groups(self.size, per_group)
            per_group = None if tf.get_static_value(self.size) == per_group else per_group
        self.codec = codecs.Rows() if caller.dtype == tf.float64 else codecs.Sums()
        if caller.dtype == tf.float64:
            self.seat = tf.reshape(self._row(1), [-1, per_group] if per_group else [1, -1])
        elif per_group:
            self.seat = self._row(per_group)

    @property
    @abc.abstractmethod
    def size(self) -> Number: ...

    @property
    @abc.abstractmethod
    def rank(self) -> Number: ...

    @abc.abstractmethod
    def add(self, message: tf.Tensor, direction: int, context: Context) -> tf.Tensor:
        """The sum of a flat `message` over all replicas."""

    def attach(
        self, forward: Callable[[], Tensors], inputs: Tensors, backward: gradients.Backward
    ) -> Tensors:
        # A tape's own order depends on the loss, which may differ between replicas.
        return gradients.attach_in_order(forward, inputs, backward)

    def merge(self, message: tf.Tensor, context: Context) -> tf.Tensor:
        return self._exchange(message, 0, context)

    def sum(self, message: tf.Tensor, context: Context) -> tf.Tensor:
        return self._exchange(message, 1, context)

    def describe(self, direction: int) -> str:
        return f"The {'backward' if direction else 'forward'} message of '{self.caller.name}'"

    def mismatch(self, direction: int) -> str:
        return (
            f"The replicas reached different layers at once. {self.describe(direction)} met that "
            f"of another layer or call. {SAME_CALLS} {SAME_LOSSES}"
        )

    def _exchange(self, message: tf.Tensor, direction: int, context: Context) -> tf.Tensor:
        def forward() -> list[tf.Tensor]:
            # Where our gradient is lost, the collective's own would be missing or unordered.
            total = self.add(message, direction, context)
            return [tf.raw_ops.PreventGradient(input=total, message=_LOST)]

        def backward(_: Tensors, gradient: Tensors) -> list[tf.Tensor]:
            return [self._exchange(gradient[0], direction + 1, context)]

        return (self.attach(forward, [message], backward) if direction else forward())[0]

    def _row(self, per_row: int) -> tf.Tensor:
        """A boolean for each run of `per_row` replicas, which is true for this replica's."""
        size, rank = self.size, self.rank
        if (known := tf.get_static_value(size)) and (own := tf.get_static_value(rank)) is not None:
            return tf.constant(np.arange(known // per_row) == own // per_row)
        return tf.equal(tf.range(0, size, per_row), rank - rank % per_row)


class Rehearsal(Replicas):
    """Its messages go nowhere but into the list `sent`."""

    size, rank = 0, 0

    def __init__(self, caller: Caller, per_group: int | None, size: int, sent: list[tf.Tensor]):
        self.size, self.sent = size, sent
        super().__init__(caller, per_group)

    def add(self, message: tf.Tensor, direction: int, context: Context) -> tf.Tensor:
        self.sent.append(message)
        return message
