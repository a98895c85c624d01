"""The messages of replicas, which are flat vectors that one all-reduce merges.

With groups, a message is a table in which each group adds to a row of its own. All replicas
then see every group, so their moving statistics agree at no further cost. `seat` is then a
boolean for each row, which is true for this replica's.
"""

from dataclasses import dataclass

import tensorflow as tf

from tf_syncnorm.core import statistics
from tf_syncnorm.core.context import Context
from tf_syncnorm.core.statistics import Codec, Moments


@dataclass(frozen=True)
class Sums(Codec):
    """n, Σx and Σx² in float64, for float32 and half precision."""

    def encode(self, moments: Moments, seat: tf.Tensor | None, context: Context) -> tf.Tensor:
        return _write(statistics.to_sums(moments, context), seat)

    def decode(
        self, message: tf.Tensor, shape: list[int], seat: tf.Tensor | None, context: Context
    ) -> tuple[Moments, Moments]:
        groups = statistics.from_sums(tf.reshape(message, [3, -1, *shape]), context)
        return _own_and_average(groups, seat)

    def encode_gradients(self, stack: tf.Tensor, seat: tf.Tensor | None) -> tf.Tensor:
        return _write(stack, seat)

    def decode_gradients(
        self, message: tf.Tensor, shape: list[int], seat: tf.Tensor | None
    ) -> tf.Tensor:
        return _read(tf.reshape(message, [2, -1, *shape]), seat)


@dataclass(frozen=True)
class Rows(Sums):
    """Nothing is wider than float64, so there each replica sends its moments in its own row.

    `seat` has a boolean for each group and each of its members.
    """

    def encode(self, moments: Moments, seat: tf.Tensor, context: Context) -> tf.Tensor:
        return _write(tf.stack(moments), tf.reshape(seat, [-1]))

    def decode(
        self, message: tf.Tensor, shape: list[int], seat: tf.Tensor, context: Context
    ) -> tuple[Moments, Moments]:
        parts = Moments.unstack(tf.reshape(message, [4, *tf.unstack(tf.shape(seat)), *shape]))
        pooled = statistics.pool(parts, lambda t: tf.reduce_sum(t, 2, keepdims=True), context)
        return _own_and_average(Moments(*(t[:, 0] for t in pooled)), tf.reduce_any(seat, 1))

    def encode_gradients(self, stack: tf.Tensor, seat: tf.Tensor) -> tf.Tensor:
        return super().encode_gradients(stack, tf.reduce_any(seat, 1))

    def decode_gradients(self, message: tf.Tensor, shape: list[int], seat: tf.Tensor) -> tf.Tensor:
        return super().decode_gradients(message, shape, tf.reduce_any(seat, 1))


def _own_and_average(groups: Moments, seat: tf.Tensor | None) -> tuple[Moments, Moments]:
    own = Moments.unstack(_read(tf.stack(groups), seat))
    return own, own if seat is None else statistics.average(groups, lambda t: tf.reduce_sum(t, 1))


def _write(stack: tf.Tensor, seat: tf.Tensor | None) -> tf.Tensor:
    return tf.reshape(stack if seat is None else _own_row(stack[:, None], seat), [-1])


def _read(table: tf.Tensor, seat: tf.Tensor | None) -> tf.Tensor:
    return table[:, 0] if seat is None else tf.reduce_sum(_own_row(table, seat), 1)


def _own_row(table: tf.Tensor, seat: tf.Tensor) -> tf.Tensor:
    return statistics.kept(table, tf.reshape(seat, [1, -1] + [1] * (table.shape.rank - 2)))
