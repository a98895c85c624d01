"""Keeps memory flat between workers where `instance_keys.py` cannot know a step's messages.

That is so in an eager step, and in an inner graph: that of a loop, a branch or a nested function.
A key serves one length only. So these messages are padded to one length, and go one after the other
under one key. Different layers then still meet, and fail the check of their headers.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_syncnorm.backends import private_captures, private_ordering
from tf_syncnorm.backends.strategy import key_records, private_collectives

_LEAST = 2**13  # The forward message of 2,048 channels fits.
_CLAIMS = 2 + 3  # To a length, and to a key.


def all_sum_eagerly(context: tf.distribute.ReplicaContext, sealed: tf.Tensor) -> tf.Tensor:
    """No error can cancel an eager collective, so its key is fixed. TensorFlow's are positive."""
    room = _room(sealed)
    send = functools.partial(private_collectives.all_sum_eagerly, context, key=-room)
    return _exchange(send, sealed, room, 0.0, context.num_replicas_in_sync)[0]


class InnerSum:
    """The all-reduces of one call in an inner graph. Its first message is its longest.

    An error elsewhere in a step cancels a collective, and leaves requests behind under its key. So
    the first message in each call of the outermost function takes a new key, and names the kept
    one, unless its last use did not end. The others use the kept key if all replicas named it.
    """

    def __init__(self, context: tf.distribute.ReplicaContext) -> None:
        self._context, self._arguments = context, dict[int, list[tf.Tensor]]()

    def all_reduce_for(self, sealed: tf.Tensor, order: int) -> Callable[[tf.Tensor], tf.Tensor]:
        """`order` counts the derivatives. Each lies in the gradient of the last one's graph."""
        if not self._arguments:
            self._room = _room(sealed)
            # The new key of the latest call, and the kept key, which is 0 while a message is out.
            note = key_records.handle(context := self._context, self._room)
            new_key = private_captures.at_call(
                lambda: private_collectives.next_key(context), tf.int32, f"key_{id(note)}"
            )
            self._arguments[0] = [new_key, note, private_collectives.token(context)]
        arguments = self._arguments[order + 1] = private_collectives.for_gradients(
            *self._arguments[order]
        )
        return lambda own: private_ordering.ordered(
            lambda: private_collectives.apart(self._send)(own, *arguments)
        )

    def _send(self, sealed: tf.Tensor, new_key: tf.Tensor, note: Any, token: Any) -> tf.Tensor:
        with tf.device("CPU:0"):
            last, kept = key_records.read(note)
            new = tf.cast(new_key, tf.float64)
            with tf.control_dependencies([key_records.write(note, new, 0 * kept)]):
                key = tf.cast(tf.where(last == new, kept, new), tf.int32)
        send = functools.partial(private_collectives.all_sum, self._context, key=key, token=token)
        total, agreed = _exchange(
            send, sealed, self._room, kept, self._context.num_replicas_in_sync
        )
        with tf.device("CPU:0"):
            key_records.write(note, new, tf.where(agreed & (kept > 0), kept, new))
        return total


def _exchange(
    send: Callable[[tf.Tensor], tf.Tensor], sealed: tf.Tensor, room: int, key: Any, replicas: int
) -> tuple[tf.Tensor, tf.Tensor]:
    """The total, and whether all replicas named `key`."""
    length = sealed.shape[0]
    to_length, to_key = (
        key_records.claim(length),
        key_records.claim(key // key_records.DIGIT, key % key_records.DIGIT),
    )
    padding = tf.zeros(room - _CLAIMS - length, tf.float64)
    total = send(tf.concat([tf.cast(sealed, tf.float64), padding, to_length, to_key], 0))
    alike = key_records.all_made(to_length, total[-_CLAIMS:-3], replicas)
    # If the lengths differ, the total has no senders, which fails the check of its header.
    own = total[:length] * tf.cast(alike, tf.float64)
    return tf.cast(own, sealed.dtype), alike & key_records.all_made(to_key, total[-3:], replicas)


def _room(sealed: tf.Tensor) -> int:
    return int(max(_LEAST, 2 ** (sealed.shape[0] + _CLAIMS - 1).bit_length()))
