"""TPUStrategy: native replica groups, and no float64."""

from typing import Any

import tensorflow as tf

from tf_syncnorm.backends.replicas import check_groups
from tf_syncnorm.core import kernels
from tf_syncnorm.core.kernels import Moments
from tf_syncnorm.core.passes import Batch

TPU_STRATEGIES = (tf.distribute.TPUStrategy, tf.distribute.experimental.TPUStrategy)


class TPUReplicas(Batch):
    """Two float32 rounds forward and one backward; with groups, one more for their average.

    Nothing here uses the replica id, which need not match XLA's own numbering.
    """

    def __init__(self, size: int, per_group: int | None) -> None:
        check_groups(size, per_group)
        step = per_group or size
        self.everyone = [list(range(size))]
        self.groups = [list(range(first, first + step)) for first in range(0, size, step)]

    def merge(self, measured: Any) -> tuple[Any, Moments | None]:
        own = kernels.pool(measured, self.sum)
        if len(self.groups) == 1:
            return own, None
        # Each group counts k times over, which leaves the average as it is.
        return own, kernels.average(own, lambda t: _cross_replica_sum(t, self.everyone))

    def sum(self, values: tf.Tensor) -> tf.Tensor:
        return _cross_replica_sum(values, self.groups)


def _cross_replica_sum(values: tf.Tensor, groups: list[list[int]]) -> tf.Tensor:
    return tf.raw_ops.CrossReplicaSum(input=values, group_assignment=groups)
