"""TPUStrategy: native replica groups, and no float64."""

from collections.abc import Callable

import tensorflow as tf

from tf_syncnorm.backends.replicas import check_groups
from tf_syncnorm.core import statistics
from tf_syncnorm.core.messages import Codec
from tf_syncnorm.core.passes import FORWARD, Phase, ReplicaSet
from tf_syncnorm.core.statistics import Moments

TPU_STRATEGIES = (tf.distribute.TPUStrategy, tf.distribute.experimental.TPUStrategy)

# Adds a tensor within each of the groups of replicas.
GroupSum = Callable[[tf.Tensor, list[list[int]]], tf.Tensor]


def _cross_replica_sum(values: tf.Tensor, groups: list[list[int]]) -> tf.Tensor:
    return tf.raw_ops.CrossReplicaSum(input=values, group_assignment=groups)


class _Merged(Codec):
    """A message has a column for each channel. It comes back with the groups' average too."""

    def encode(self, moments: Moments) -> tf.Tensor:
        return tf.reshape(tf.stack(moments), [4, -1])

    def decode(self, message: tf.Tensor, shape: list[int]) -> tuple[Moments, Moments]:
        message = tf.reshape(message, [2, 4, *shape])
        return Moments.unstack(message[0]), Moments.unstack(message[1])

    def encode_gradients(self, stack: tf.Tensor) -> tf.Tensor:
        return tf.reshape(stack, [2, -1])

    def decode_gradients(self, message: tf.Tensor, shape: list[int]) -> tf.Tensor:
        return tf.reshape(message, [2, *shape])


class TPUReplicas(ReplicaSet):
    """The replicas of a TPU, which has no float64 to add sums of squares in.

    So the forward pass takes two float32 all-reduces, one for the mean and one for the deviations
    from it. The backward pass takes one, and groups take one more for the moving statistics.
    Nothing here uses the replica id, which need not match XLA's own numbering.
    """

    codec = _Merged()

    def __init__(self, size: int, per_group: int | None, all_sum: GroupSum = _cross_replica_sum):
        check_groups(size, per_group)
        step = per_group or size
        self._sum, self.everyone = all_sum, [list(range(size))]
        self.groups = [list(range(first, first + step)) for first in range(0, size, step)]

    def all_sum_vector(self, values: tf.Tensor, phase: Phase = FORWARD) -> tf.Tensor:
        return self._sum(values, self.groups)

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        if phase.order:
            return self._sum(message, self.groups)
        parts = Moments.unstack(message)
        own = overall = statistics.pool(parts, lambda t: self._sum(t, self.groups))
        if len(self.groups) > 1:
            # Each of a group's k replicas adds the group's moments and its count. That multiplies
            # both sides of the division by k, and so leaves the average as it is.
            overall = statistics.average(own, lambda t: self._sum(t, self.everyone))
        return tf.stack([tf.stack(own), tf.stack(overall)])
