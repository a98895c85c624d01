"""Turns statistics into a message, and the replicas' total back into statistics.

An all-reduce can only add, and means and variances do not add up. So a *codec* turns them into
values that do, in one flat vector.

With `replicas_per_group`, each group of replicas needs its own sum, and most engines can only add
over all. The message is then a table with a row for each group. A replica fills its group's row,
and leaves zeros in the others:

               replica 0   replica 1   replica 2   replica 3     total
  group 0          a           b           0           0         a + b
  group 1          0           0           c           d         c + d

Every replica thus sees every group's statistics, and can keep the moving statistics the same as the
others do, with no further message. A `position` is two int32 values: the number of rows, and this
replica's row.
"""

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from tf_syncnorm.core import statistics
from tf_syncnorm.core.statistics import Moments


class Codec:
    """The codec of a shard on its own. Nothing is added, so a message is just the stacked values.

    In all codecs, `shape` is the shape of one statistic, such as the mean.
    """

    def encode(self, moments: Moments) -> tf.Tensor:
        return tf.stack(moments)

    def decode(self, message: tf.Tensor, shape: list[int]) -> tuple[Moments, Moments]:
        """The moments to normalise with, and their average over all groups of replicas."""
        moments = Moments.unstack(message)
        return moments, moments

    def encode_gradients(self, stack: tf.Tensor) -> tf.Tensor:
        """The backward message. `stack` has the gradients of the mean and of the variance."""
        return stack

    def decode_gradients(self, message: tf.Tensor, shape: list[int]) -> tf.Tensor:
        return message


@dataclass
class Sums(Codec):
    """Sends n, Σx and Σx² in float64, for inputs in float32 or half precision.

    The variance is then Σx²/n - mean², which cancels digits, but float64 has enough to spare. A
    `position` of None means that all replicas are one group.
    """

    position: tf.Tensor | None

    def encode(self, moments: Moments) -> tf.Tensor:
        return _write(statistics.to_sums(moments), self.position)

    def decode(self, message: tf.Tensor, shape: list[int]) -> tuple[Moments, Moments]:
        if self.position is None:
            return (statistics.from_sums(tf.reshape(message, [3, *shape])),) * 2
        return self._own_and_average(statistics.from_sums(tf.reshape(message, [3, -1, *shape])))

    def encode_gradients(self, stack: tf.Tensor) -> tf.Tensor:
        return _write(stack, self.position)

    def decode_gradients(self, message: tf.Tensor, shape: list[int]) -> tf.Tensor:
        if self.position is None:
            return tf.reshape(message, [2, *shape])
        return _read(tf.reshape(message, [2, -1, *shape]), self.position)

    def _own_and_average(self, groups: Moments) -> tuple[Moments, Moments]:
        own = Moments.unstack(_read(tf.stack(groups), self.position))
        return own, statistics.average(groups, lambda t: tf.reduce_sum(t, 1))


@dataclass
class Rows(Sums):
    """The codec for float64 inputs, which sends each replica's moments in a row of their own.

    `Sums` needs a type that is wider than the input, and there is none. So the all-reduce only
    gathers the moments, and each replica merges them itself, with `statistics.pool`.

    Attributes:
        replica: The position of this replica's row among those of all replicas.
        per_group: How many replicas a group has, or -1 if there are no groups.
    """

    replica: tf.Tensor
    per_group: int

    def encode(self, moments: Moments) -> tf.Tensor:
        return _write(tf.stack(moments), self.replica)

    def decode(self, message: tf.Tensor, shape: list[int]) -> tuple[Moments, Moments]:
        table = [1, -1] if self.position is None else [-1, self.per_group]
        parts = Moments.unstack(tf.reshape(message, [4, *table, *shape]))
        pooled = statistics.pool(parts, lambda t: tf.reduce_sum(t, 2, keepdims=True))
        if self.position is None:
            return (Moments(*(t[0, 0] for t in pooled)),) * 2
        return self._own_and_average(Moments(*(t[:, 0] for t in pooled)))


def _write(stack: tf.Tensor, position: tf.Tensor | None) -> tf.Tensor:
    return tf.reshape(stack if position is None else _own_row(stack[:, None], position), [-1])


def _read(table: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(_own_row(table, position), 1)


def _own_row(table: tf.Tensor, position: tf.Tensor) -> tf.Tensor:
    """`table`, of the shape (parts, rows, ...), with zeros in every row but that of `position`."""
    if (known := tf.get_static_value(position)) is None:
        own = tf.equal(tf.range(position[0]), position[1])
    else:
        own = tf.constant(np.arange(known[0]) == known[1])
    return statistics.kept(table, tf.reshape(own, [1, -1] + [1] * (table.shape.rank - 2)))
