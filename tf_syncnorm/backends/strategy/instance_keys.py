"""Chooses the instance keys of the messages between workers, so that memory stays flat.

TensorFlow pairs one worker's all-reduce with another's by a number, the instance key. It draws a
new key for each all-reduce at each step (tensorflow/python/distribute/cross_device_utils.py), and
keeps an entry for every key for ever. With two messages for each layer, a long job runs out of
memory.

To fix each message's key once and for all would turn errors into hangs. Workers that have reached
different layers would wait under different keys, and never meet to compare their headers. And a
step that fails leaves requests behind under its keys, which the next step's messages would be
paired with.

So keys are used again only when the workers have agreed that it is safe:

  1. The first message of a step always takes a new key, under which the workers meet whatever
     has happened before. Its header carries a proposal: the keys with which this replica last
     finished the same sequence of messages, or zeros if it has none or its last try failed.
  2. The total shows each replica whether all have proposed the same keys. If so, they once sent
     these very messages together, and none has a request left under those keys.
  3. The step's other messages then use the proposed keys. Otherwise they use their new ones.
  4. When all totals have arrived, the replica records that set of keys, to propose it next time.
     It names the set by its base: the first key of the step in which the set was drawn.

A step thus leaks one key for each size of group, and not one for each message. A message that goes
through shared memory leaks none. This serves a traced `strategy.run`. `padded.py` serves eager
steps, and the messages inside loops, branches and nested functions.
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
_SendWithKey = Callable[[tf.Tensor, tf.Tensor], tf.Tensor]

# `strategy.run` starts a new thread for each replica, so this state lasts for one trace of it.
_replica = threading.local()


def all_sum(
    context: tf.distribute.ReplicaContext, sealed: tf.Tensor, among: int, send: Send
) -> tf.Tensor:
    """The total of `sealed`, a message with its header, in the graph of `strategy.run` itself.

    `among` is the number of replicas that add it: all of them, or those of this replica's group.
    """
    if not (hasattr(_replica, "keys") and _replica.keys.is_unbroken):
        _replica.keys = private_collectives.KeyRun(context)
    keys, signature = _replica.keys, _signature(sealed, among)

    def send_with_key(key: tf.Tensor, message: tf.Tensor) -> tf.Tensor:
        return send(message, functools.partial(private_collectives.all_sum, context, key=key))

    # A group may add its message in shared memory, where only its own members' proposals are
    # counted. That says nothing about the rest of the job, so the messages of each group size make
    # their own agreement.
    steps = vars(_replica).setdefault("runs", {})
    if step := steps.get(among):
        return step.send_next(sealed, signature, keys, send_with_key)
    if sealed.dtype != tf.float64:  # Only float64 adds proposals exactly.
        return send_with_key(keys.take(), sealed)
    step = steps[among] = _Step(context, sealed, signature, keys.take(), send_with_key)
    private_threads.on_return(lambda: steps.pop(among).finish())
    return step.totals[0]


class _Step:
    """One replica's part in one trace of `strategy.run`. Making it sends the first message."""

    # The record holds the base of the last step's keys, and a hash of their distances from it.
    # Which record is ours depends on all of the step's messages, so only `finish` can look it up.
    # That is early enough: `at_call` runs its lambda at each call of the function, after the trace
    # has ended. Traces for other image sizes send the same messages, and share the record.
    _own_record: tf.Tensor

    def __init__(
        self,
        context: Any,
        sealed: tf.Tensor,
        signature: Hashable,
        key: tf.Tensor,
        send_with_key: _SendWithKey,
    ) -> None:
        self._context, self._sent = context, [signature]
        self._record = private_captures.at_call(lambda: self._own_record, tf.resource)
        with tf.device("CPU:0"):
            base, distances = key_records.read(self._record)
            # The record is erased until `finish`. A step that fails in between, and so may leave a
            # request behind, thus has nothing to propose. Before and after, these keys are not in
            # use.
            with tf.control_dependencies(
                [key_records.write(self._record, 0 * base, 0 * distances)]
            ):
                proposal = key_records.proposal(
                    base // key_records.DIGIT, base % key_records.DIGIT, distances
                )
        total = send_with_key(key, headers.with_key_proposal(sealed, proposal))
        proposals = total[headers.KEY_PROPOSAL]
        with tf.device("CPU:0"):
            agreed = key_records.all_proposed(proposal, proposals, context.num_replicas_in_sync) & (
                base > 0
            )
            # Every step draws its new keys at the same distances from its first one. So one number,
            # added to each new key, gives the key that the same message had in the recorded step.
            self._shift = tf.where(agreed, tf.cast(base, tf.int32) - key, 0)
        self._keys, self.totals = [key + self._shift], [total]

    def send_next(
        self,
        sealed: tf.Tensor,
        signature: Hashable,
        keys: private_collectives.KeyRun,
        send_with_key: _SendWithKey,
    ) -> tf.Tensor:
        self._sent.append(signature)
        self._keys.append(keys.take(self._shift))
        self.totals.append(send_with_key(self._keys[-1], sealed))
        return self.totals[-1]

    def finish(self) -> None:
        """Records the step's keys once all of its totals have arrived."""
        self._own_record = key_records.handle(self._context, tuple(self._sent))
        keys = tf.stack(self._keys)
        with tf.device("CPU:0"):
            keys = tf.cast(keys, tf.float64)
            # Two traces may share a base but space their keys differently. A hash shows that.
            distances = tf.reduce_sum(tf.square(keys - keys[0])) % key_records.DIGIT
            with tf.control_dependencies(self.totals):
                key_records.write(self._record, keys[0], distances)


def _signature(sealed: tf.Tensor, among: int) -> Hashable:
    """What must be the same in two steps for a message to take over the other's key.

    TensorFlow ties a key to one length and one dtype. The last two entries count the keys that were
    drawn before it, ours and those of other collectives, and so fix its distance from the first.
    """
    return (
        sealed.shape[0],
        among,
        sealed.dtype,
        private_captures.drawn_so_far(),
        _replica.keys.count,
    )
