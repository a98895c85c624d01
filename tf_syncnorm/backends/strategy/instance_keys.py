"""Chooses the instance keys of the messages between workers, so that memory stays flat.

TensorFlow draws a new key for each collective at each step, and keeps a record of every key for
ever. Keys that were simply fixed would turn its errors into hangs: workers that reach different
layers would wait under different keys, and a step that failed leaves requests behind under its own.

So the first message of a traced `strategy.run` keeps its new key, and says under which keys these
messages were last all sent. If all replicas say the same, they have sent these very messages
together, and each has finished with those keys. Only then do the other messages use them again.

`padded.py` serves the messages that do not lie in the replica's own graph.
"""

import functools
import threading
from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tf_syncnorm.backends import private_captures, private_threads
from tf_syncnorm.backends.strategy import key_records, private_collectives
from tf_syncnorm.core import headers

# Returns the total of a message, for which it may use the all-reduce that it is given.
Send = Callable[[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]], tf.Tensor]
# Returns the total, given the key for any all-reduce and the message.
_Under = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

# Each run of the strategy has new threads.
_replica = threading.local()


def all_sum(
    context: tf.distribute.ReplicaContext, sealed: tf.Tensor, among: int, send: Send
) -> tf.Tensor:
    """The total of a message in the replica's own graph, `among` a run of so many replicas."""
    if not (hasattr(_replica, "keys") and _replica.keys.is_unbroken):
        _replica.keys = private_collectives.KeyRun(context)
    keys, outline = _replica.keys, _outline(sealed, among)

    def under(key: tf.Tensor, message: tf.Tensor) -> tf.Tensor:
        return send(message, functools.partial(private_collectives.all_sum, context, key=key))

    # A group's direct message adds only its own members' claims, and so cannot speak for the job.
    runs = vars(_replica).setdefault("runs", {})
    if run := runs.get(among):
        return run.follow(sealed, outline, keys, under)
    if sealed.dtype != tf.float64:
        return under(keys.take(), sealed)
    run = runs[among] = _Step(context, sealed, outline, keys.take(), under)
    private_threads.on_return(lambda: runs.pop(among).finish())
    return run.totals[0]


class _Step:
    """One replica's part in one trace of `strategy.run`. Making it sends the first message."""

    # The first key of the last run and a checksum of the rest, or zeros if it did not finish.
    # Traces for other image sizes send the same messages, and so `finish` finds the same note.
    _found: tf.Tensor

    def __init__(
        self, context: Any, sealed: tf.Tensor, outline: Hashable, key: tf.Tensor, under: _Under
    ) -> None:
        self._context, self._sent = context, [outline]
        self._note = private_captures.at_call(lambda: self._found, tf.resource)
        with tf.device("CPU:0"):
            first, checksum = key_records.read(self._note)
            with tf.control_dependencies([key_records.write(self._note, 0 * first, 0 * checksum)]):
                claim = key_records.claim(
                    first // key_records.DIGIT, first % key_records.DIGIT, checksum
                )
        total = under(key, headers.with_key_proposal(sealed, claim))
        claims = total[headers.KEY_PROPOSAL]
        with tf.device("CPU:0"):
            agreed = key_records.all_made(claim, claims, context.num_replicas_in_sync) & (first > 0)
            # The keys of a trace lie at the same distances from its first in every step.
            self._shift = tf.where(agreed, tf.cast(first, tf.int32) - key, 0)
        self._keys, self.totals = [key + self._shift], [total]

    def follow(
        self, sealed: tf.Tensor, outline: Hashable, keys: private_collectives.KeyRun, under: _Under
    ) -> tf.Tensor:
        self._sent.append(outline)
        self._keys.append(keys.take(self._shift))
        self.totals.append(under(self._keys[-1], sealed))
        return self.totals[-1]

    def finish(self) -> None:
        self._found = key_records.handle(self._context, tuple(self._sent))
        keys = tf.stack(self._keys)
        with tf.device("CPU:0"):
            keys = tf.cast(keys, tf.float64)
            checksum = tf.reduce_sum(tf.square(keys - keys[0])) % key_records.DIGIT
            with tf.control_dependencies(self.totals):
                key_records.write(self._note, keys[0], checksum)


def _outline(sealed: tf.Tensor, among: int) -> Hashable:
    """A key serves one length and dtype. Other collectives may draw keys between the messages."""
    return (
        sealed.shape[0],
        among,
        sealed.dtype,
        private_captures.drawn_so_far(),
        _replica.keys.count,
    )
