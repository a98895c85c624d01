"""Puts a header on a message that says whose it is, and checks it after the all-reduce.

An all-reduce adds the headers too. If all were equal, the sum is the own header times the number
of senders; if not, some replica sees otherwise. The values are whole numbers below `BASE`, which
float32 adds exactly for 16,384 replicas.
"""

import itertools

import tensorflow as tf

from tf_syncnorm.backends.identity import Caller, Marks, digest
from tf_syncnorm.core import islands
from tf_syncnorm.core.context import Context

BASE = 1024
# A header is 1, to count the senders; two digits for each mark; the ticket; and room for a claim
# to earlier instance keys, which is checked where it is made.
_CALL = 1 + 2 * len(Marks._fields)
_SAMPLE = _CALL + 1
CLAIM = slice(_SAMPLE + 1, _SAMPLE + 5)
SIZE = CLAIM.stop
_NO_CLAIM = [0] * (CLAIM.stop - CLAIM.start)

_calls = itertools.count()


class Envelopes:
    """Those of one call of a layer.

    The forward message gives all replicas one ticket, which the backward message then shows. It
    has a part that differs between the calls in a trace, and a sample of the data, which differs
    between the runs of a trace.
    """

    def __init__(self, caller: Caller) -> None:
        self.caller, self.call, self.ticket = caller, next(_calls) % BASE, None

    def seal(self, message: tf.Tensor, direction: int) -> tf.Tensor:
        return tf.concat([*self._header(direction, message.dtype), message], 0)

    def open(
        self, total: tf.Tensor, direction: int, context: Context
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The sum of the messages, or NaN; and whether all had this one's header."""
        header = self._header(direction, total.dtype)
        plan = direction == 0, tf.float64 if self.caller.dtype == tf.float64 else tf.float32
        message, matched, ticket = islands.run(context, _check, plan, total, header)
        if direction == 0:
            self.ticket = ticket
        return message, matched

    def _header(self, direction: int, dtype: tf.DType) -> tuple[tf.Tensor, ...]:
        made, *own = self.caller.marks
        hashes = made, *(digest(mark, direction) for mark in own)
        values = [1, *(digit for mark in hashes for digit in divmod(mark % BASE**2, BASE))]
        if direction == 0:
            return (tf.constant([*values, self.call, 0, *_NO_CLAIM], dtype),)
        if direction == 1:
            return tf.constant(values, dtype), self.ticket
        # The ticket's graph may be out of reach.
        return (tf.constant([*values, 0, 0, *_NO_CLAIM], dtype),)


def with_claim(sealed: tf.Tensor, claim: tf.Tensor) -> tf.Tensor:
    return tf.concat([sealed[: CLAIM.start], claim, sealed[CLAIM.stop :]], 0)


def _check(
    plan: tuple[bool, tf.DType], total: tf.Tensor, header: tuple[tf.Tensor, ...]
) -> tuple[tf.Tensor, ...]:
    """`plan` is whether this is a forward message, and the dtype of the backward ones."""
    forward, backward = plan
    sums, message = total[:SIZE], total[SIZE:]
    # A Horovod rank that has joined sends zeros, so the senders count themselves.
    expected = sums[0] * tf.concat(header, 0)
    equal = tf.equal(sums, expected)
    same = Marks(*tf.unstack(tf.reduce_all(tf.reshape(equal[1:_CALL], [-1, 2]), 1)))
    layer = tf.where(same.made, same.by_making | same.by_name, same.by_use | same.by_name_and_use)
    matched = (sums[0] >= 1) & layer
    if not forward:
        error = tf.abs(sums[_SAMPLE] - expected[_SAMPLE])
        matched &= equal[_CALL] & (error <= 1e-3 * tf.abs(expected[_SAMPLE]))
    sample = tf.reduce_sum(tf.abs(message))
    sample = tf.where(sample < 1e30, sample, tf.zeros_like(sample))
    ticket = tf.cast(tf.stack([sums[_CALL] % BASE, sample, *_NO_CLAIM]), backward)
    # 0 / 0, because a constant NaN would trip `enable_check_numerics`.
    one = tf.cast(matched, total.dtype)
    return message * one / one, matched, ticket
