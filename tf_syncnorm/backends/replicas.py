"""Turns a communicator into batches: all replicas as one, or runs of k replicas."""

import weakref

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat.gradients import attach
from tf_syncnorm.arguments import divisors
from tf_syncnorm.backends import codecs
from tf_syncnorm.backends.communicator import Communicator
from tf_syncnorm.core.context import Context
from tf_syncnorm.core.passes import Batch

_LOST = (
    "a synchronised layer cannot be differentiated from outside `tf.vectorized_map`, or in a "
    "loaded graph. Open the tape inside the mapped function, or use `tf.map_fn`."
)


def check_groups(size: int | tf.Tensor, per_group: int | None) -> None:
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


class Replicas(Batch):
    """One all-reduce each way, with or without groups."""

    def __init__(self, communicator: Communicator, per_group: int | None, dtype: tf.DType) -> None:
        self.communicator = communicator
        if per_group is not None:
            check_groups(communicator.size, per_group)
            per_group = None if tf.get_static_value(communicator.size) == per_group else per_group
        self.codec = codecs.Rows() if dtype == tf.float64 else codecs.Sums()
        if dtype == tf.float64:
            self.seat = tf.reshape(self._row(1), [-1, per_group] if per_group else [1, -1])
        elif per_group:
            self.seat = self._row(per_group)

    def merge(self, message: tf.Tensor, context: Context) -> tf.Tensor:
        return self.sum(message, context)

    def sum(self, message: tf.Tensor, context: Context) -> tf.Tensor:
        def forward() -> list[tf.Tensor]:
            # Where our gradient is lost, the collective's own would be missing or unordered.
            return [tf.raw_ops.PreventGradient(input=self._all_sum(message), message=_LOST)]

        return attach(forward, [message], lambda _, dy: [self.sum(dy[0], context)])[0]

    def _row(self, per_row: int) -> tf.Tensor:
        """A boolean for each run of `per_row` replicas, which is true for this replica's."""
        size, rank = self.communicator.size, self.communicator.rank
        if (known := tf.get_static_value(size)) and (own := tf.get_static_value(rank)) is not None:
            return tf.constant(np.arange(known // per_row) == own // per_row)
        return tf.equal(tf.range(0, size, per_row), rank - rank % per_row)

    def _all_sum(self, values: tf.Tensor) -> tf.Tensor:
        total = tf.convert_to_tensor(self.communicator.all_sum(values))
        if total.dtype != values.dtype or not total.shape.is_compatible_with(values.shape):
            raise ValueError(
                f"{type(self.communicator).__name__}.all_sum must keep its argument's dtype and "
                f"shape, {values.dtype.name} {values.shape}. "
                f"Received: {total.dtype.name} {total.shape}"
            )
        total.set_shape(values.shape)
        return total


class OrderedReplicas(Replicas):
    """For libraries that pair messages by their order.

    A `tf.function` keeps stateful ops in order, but the backward graph of a tape around it
    does not: there, parallel branches would exchange each other's gradients.
    """

    _latest: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()

    def _all_sum(self, values: tf.Tensor) -> tf.Tensor:
        if tf.executing_eagerly():
            return super()._all_sum(values)
        graph = tf.compat.v1.get_default_graph()
        earlier = (
            [graph.get_operation_by_name(self._latest[graph])] if graph in self._latest else []
        )
        with tf.control_dependencies(earlier):
            total = tf.identity(super()._all_sum(values))
        self._latest[graph] = total.op.name
        return total
