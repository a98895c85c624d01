"""What a replica remembers of its instance keys between steps, and how replicas compare that."""

import weakref
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from tf_syncnorm.backends.strategy import private_collectives

# float64 adds the squares of three such digits exactly, for more replicas than a header allows.
DIGIT = 2**16

_notes: weakref.WeakKeyDictionary[Any, dict[Hashable, tf.Tensor]] = weakref.WeakKeyDictionary()


def handle(context: tf.distribute.ReplicaContext, about: Hashable) -> tf.Tensor:
    """This replica's note of two whole numbers, on the host. They start as zeros."""
    notes = _notes.setdefault(context.strategy, {})
    which = int(tf.get_static_value(context.replica_id_in_sync_group)), about
    if which not in notes:
        notes[which] = private_collectives.zeros(2, "CPU:0")
    return notes[which]


def read(note: tf.Tensor) -> list[tf.Tensor]:
    return list(tf.unstack(tf.raw_ops.ReadVariableOp(resource=note, dtype=tf.float64), 2))


def write(note: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.AssignVariableOp(resource=note, value=tf.stack([first, second]))


def claim(*digits: Any) -> tf.Tensor:
    """With the squares, a sum of claims is a multiple of the own one only if all are equal."""
    own = tf.convert_to_tensor(digits, tf.float64)
    return tf.concat([own, tf.reduce_sum(own * own, keepdims=True)], 0)


def all_made(claim: tf.Tensor, total: tf.Tensor, replicas: int) -> tf.Tensor:
    return tf.reduce_all(total == claim * replicas)
