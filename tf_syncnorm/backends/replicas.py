"""Turns a communicator into batches: all replicas as one, or runs of k replicas."""

import weakref
from typing import Any

import tensorflow as tf

from tf_syncnorm.arguments import divisors
from tf_syncnorm.backends.communicator import Communicator
from tf_syncnorm.core import kernels
from tf_syncnorm.core.kernels import Moments
from tf_syncnorm.core.passes import Batch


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
    """One all-reduce each way, with or without groups.

    With groups, the message is a table in which each group adds to a row of its own. All
    replicas then see every group, so their moving statistics agree at no further cost.
    """

    def __init__(self, communicator: Communicator, per_group: int | None) -> None:
        self.communicator = communicator
        self.per_group = per_group
        if per_group is not None:
            size = communicator.size
            check_groups(size, per_group)
            if tf.get_static_value(size) == per_group:
                self.per_group = None

    def takes_sums(self, x: tf.Tensor) -> bool:
        return bool(x.dtype != tf.float64)

    def merge(self, measured: Any) -> tuple[Any, Moments | None]:
        if isinstance(measured, Moments):
            groups = self._pool_rows(measured)
        elif self.per_group is None:
            return self._all_sum(measured), None
        else:
            groups = kernels.from_sums(self._table(measured, self.per_group))
        index = 0 if self.per_group is None else self.communicator.rank // self.per_group
        own = Moments(*(tf.gather(t, index) for t in groups))
        own = tf.nest.map_structure(lambda t: tf.ensure_shape(t, groups.mean.shape[1:]), own)
        if self.per_group is None:
            return own, None
        return own, kernels.average(groups, lambda t: tf.reduce_sum(t, 1))

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def group_sum(values: tf.Tensor) -> Any:
            values = tf.stop_gradient(values)
            if self.per_group is None:
                return self._all_sum(values), self.sum
            table = self._table(values, self.per_group)
            return tf.gather(table, self.communicator.rank // self.per_group, axis=1), self.sum

        return group_sum(values)

    def _pool_rows(self, local: Moments) -> Moments:
        """Nothing is wider than float64, so each replica sends its moments in its own row."""
        table = self._table(tf.stack(local), 1)
        members = self.per_group or self.communicator.size
        table = tf.reshape(table, [4, -1, members, *local.mean.shape])
        pooled = kernels.pool(
            Moments(*tf.unstack(table)), lambda t: tf.reduce_sum(t, 2, keepdims=True)
        )
        return Moments(*(tf.squeeze(t, 1) for t in pooled))

    def _table(self, values: tf.Tensor, per_row: int) -> tf.Tensor:
        """Sums `values`, a stack, over each run of `per_row` replicas. Rows are axis 1."""
        rows = tf.range(self.communicator.size // per_row)
        own = tf.equal(rows, self.communicator.rank // per_row)
        own = tf.reshape(own, [1, -1] + [1] * (values.shape.rank - 1))
        # Selecting, where multiplying by zero would hand a NaN to the other groups.
        return self._all_sum(tf.where(own, values[:, None], tf.zeros([], values.dtype)))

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
