"""Keeps memory flat between workers where `instance_keys.py` cannot know a step's messages.

That is so in an eager step, and in an inner graph: that of a loop, a branch or a nested function.
There, all messages go one after the other under one instance key. TensorFlow ties a key to one
length, so each is padded to a common one. Workers that have reached different layers then still
meet, and fail the check of their headers.

A longer message, as of a layer with more than 2,700 channels, gets another length,
and so another key. If workers differ at such a layer, they wait, and the watchdog names it.

  | message, with its header | zeros | proposal of its length (2) | proposal of a key (3) |
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_syncnorm.backends import private_captures, private_ordering
from tf_syncnorm.backends.strategy import key_records, private_collectives

_SHORTEST = 2**13  # The forward message of 2,048 channels fits.
# The values at the end of a padded message: see the picture above.
_PROPOSALS = 2 + 3


def all_sum_eagerly(context: tf.distribute.ReplicaContext, sealed: tf.Tensor) -> tf.Tensor:
    """The total, under a key that never changes.

    An eager all-reduce is the only op that runs, so no other op's error can cancel it and leave a
    request behind. The key is minus the padded length, since those that TensorFlow draws are
    positive.
    """
    padded_length = _padded_length(sealed)
    send = functools.partial(private_collectives.all_sum_eagerly, context, key=-padded_length)
    return _send_padded(send, sealed, padded_length, 0.0, context.num_replicas_in_sync)[0]


class InnerSum:
    """The all-reduces of one call of a layer in an inner graph, forward and backward.

    In a graph, an error elsewhere in the step can cancel an all-reduce, which leaves a request
    behind under its key. So one key cannot serve for ever. Each time that the outermost function is
    called, its first such message takes a new key, and proposes the key that was kept from earlier
    calls. If all replicas propose the same, the later messages use the kept key. Otherwise the new
    key becomes the kept one. A replica whose last message never ended proposes 0, which never
    counts as agreement.
    """

    def __init__(self, context: tf.distribute.ReplicaContext) -> None:
        self._context, self._arguments = context, dict[int, list[tf.Tensor]]()

    def all_reduce_for(self, sealed: tf.Tensor, order: int) -> Callable[[tf.Tensor], tf.Tensor]:
        """The all-reduce for the forward message (`order` 0), or for that of its n-th derivative.

        Each derivative lies in the gradient of the graph before it, and can reach a tensor only
        through that graph. So each order hands the key and the resources on to the next. The
        forward message is the longest, and sets the padded length for all.
        """
        if not self._arguments:
            self._padded_length = _padded_length(sealed)
            # The record holds the new key of the function's latest call, by which a message knows
            # whether it is that call's first. It also holds the kept key, or 0 while a message is
            # out.
            record = key_records.handle(context := self._context, self._padded_length)
            new_key = private_captures.at_call(
                lambda: private_collectives.next_key(context), tf.int32, f"key_{id(record)}"
            )
            self._arguments[0] = [new_key, record, private_collectives.token(context)]
        arguments = self._arguments[order + 1] = private_collectives.for_gradients(
            *self._arguments[order]
        )
        return lambda own: private_ordering.ordered(
            lambda: private_collectives.apart(self._send)(own, *arguments)
        )

    def _send(self, sealed: tf.Tensor, new_key: tf.Tensor, record: Any, token: Any) -> tf.Tensor:
        with tf.device("CPU:0"):
            previous_new, kept = key_records.read(record)
            new = tf.cast(new_key, tf.float64)
            with tf.control_dependencies([key_records.write(record, new, 0 * kept)]):
                # If the record already has this call's new key, an earlier message has used it.
                key = tf.cast(tf.where(previous_new == new, kept, new), tf.int32)
        send = functools.partial(private_collectives.all_sum, self._context, key=key, token=token)
        total, agreed = _send_padded(
            send, sealed, self._padded_length, kept, self._context.num_replicas_in_sync
        )
        with tf.device("CPU:0"):
            key_records.write(record, new, tf.where(agreed & (kept > 0), kept, new))
        return total


def _send_padded(
    send: Callable[[tf.Tensor], tf.Tensor],
    sealed: tf.Tensor,
    padded_length: int,
    key: Any,
    replicas: int,
) -> tuple[tf.Tensor, tf.Tensor]:
    """The total, and whether all replicas have proposed `key`."""
    length = sealed.shape[0]
    to_length, to_key = (
        key_records.proposal(length),
        key_records.proposal(key // key_records.DIGIT, key % key_records.DIGIT),
    )
    padding = tf.zeros(padded_length - _PROPOSALS - length, tf.float64)
    total = send(tf.concat([tf.cast(sealed, tf.float64), padding, to_length, to_key], 0))
    alike = key_records.all_proposed(to_length, total[-_PROPOSALS:-3], replicas)
    # Messages of different lengths come from different layers. A total of zeros then says that
    # nobody sent it, which fails the check of its header with the layer's name.
    own = total[:length] * tf.cast(alike, tf.float64)
    return tf.cast(own, sealed.dtype), alike & key_records.all_proposed(
        to_key, total[-3:], replicas
    )


def _padded_length(sealed: tf.Tensor) -> int:
    """A power of two, so that a model needs few lengths, and so few keys."""
    return int(max(_SHORTEST, 2 ** (sealed.shape[0] + _PROPOSALS - 1).bit_length()))
