"""What a replica remembers of its instance keys between steps, and how replicas compare that.

`instance_keys.py` says why they do.
"""

import weakref
from collections.abc import Hashable
from typing import Any

import tensorflow as tf

from tf_syncnorm.backends.strategy import private_collectives

# A proposal includes squares, and must be added exactly. The square of a 31-bit key is too large
# for that, so keys are split into digits below this. Three such squares stay below 2^34, and
# float64 is exact up to 2^53, which leaves room for more replicas than a header allows.
DIGIT = 2**16

_records: weakref.WeakKeyDictionary[Any, dict[Hashable, tf.Tensor]] = weakref.WeakKeyDictionary()


def handle(context: tf.distribute.ReplicaContext, about: Hashable) -> tf.Tensor:
    """This replica's record for `about`: two whole numbers on the host, at first 0."""
    records = _records.setdefault(context.strategy, {})
    which = int(tf.get_static_value(context.replica_id_in_sync_group)), about
    if which not in records:
        records[which] = private_collectives.zeros(2, "CPU:0")
    return records[which]


def read(record: tf.Tensor) -> list[tf.Tensor]:
    return list(tf.unstack(tf.raw_ops.ReadVariableOp(resource=record, dtype=tf.float64), 2))


def write(record: tf.Tensor, first: tf.Tensor, second: tf.Tensor) -> tf.Operation:
    return tf.raw_ops.AssignVariableOp(resource=record, value=tf.stack([first, second]))


def proposal(*digits: Any) -> tf.Tensor:
    """`digits` and the sum of their squares, from whose total each replica can tell if all agree.

    The digits alone would not do: if three replicas send 4, 5 and 6, the second sees 3 * 5 and
    takes it for agreement, while the others do not. They would go on under different keys, and
    hang. The mean of the squares equals the square of the mean only if all values are equal, so all
    reach one verdict.
    """
    own = tf.convert_to_tensor(digits, tf.float64)
    return tf.concat([own, tf.reduce_sum(own * own, keepdims=True)], 0)


def all_proposed(proposal: tf.Tensor, total: tf.Tensor, replicas: int) -> tf.Tensor:
    return tf.reduce_all(total == proposal * replicas)
