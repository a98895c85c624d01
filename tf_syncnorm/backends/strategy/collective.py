"""Carries a layer's messages between workers, or inside a step that XLA compiles."""

import functools
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import tracing
from tf_syncnorm.backends import private_threads
from tf_syncnorm.backends.direct import workers
from tf_syncnorm.backends.direct.links import AllReduce
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.strategy import devices, instance_keys, padded, private_collectives
from tf_syncnorm.backends.strategy.meeting import Meeting
from tf_syncnorm.backends.transport import message_name
from tf_syncnorm.core.passes import Phase


class Collective:
    """Replicas that do not all meet in Python: those of several workers, or of a compiled step.

    With `per_group`, the messages are added only within this replica's group of so many consecutive
    replicas. That needs `launches_own_all_reduce`.
    """

    remote = True

    def __init__(self, caller: Caller, context: Any, per_group: int | None = None) -> None:
        self.meeting, self.context = Meeting(caller, context), context
        self.size, self.rank = context.num_replicas_in_sync, context.replica_id_in_sync_group
        if per_group:
            self.size, self.rank = per_group, int(tf.get_static_value(self.rank)) % per_group
        inner = _traced_for_workers(context) and not private_threads.can_meet()
        self._inner = padded.InnerSum(context) if inner else None
        self.router = (
            workers.router(context, self.size) if launches_own_all_reduce(context) else None
        )

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        if not (router := self.router):
            # With a `tf.compat.v1.Session`, there is no router, but an inner graph still needs its
            # keys.
            if self._inner:
                return self._inner.all_reduce_for(message, phase.order)(message)
            return self.meeting.all_reduce(message)

        def send(message: tf.Tensor, all_reduce: AllReduce) -> tf.Tensor:
            about = message_name(self.meeting.caller, phase)
            return workers.all_sum(router, message, about, all_reduce)

        if self._inner:
            self.meeting.check_surroundings()
            return send(message, self._inner.all_reduce_for(message, phase.order))
        if tf.executing_eagerly():
            self.meeting.check_surroundings()
            return send(message, functools.partial(padded.all_sum_eagerly, self.context))
        self.meeting(message, phase)
        return self._all_sum_in_graph(message, send)

    def _all_sum_in_graph(self, message: tf.Tensor, send: instance_keys.Send) -> tf.Tensor:
        """The sum between workers, in the replica's own graph."""
        return instance_keys.all_sum(self.context, message, self.size, send)


def launches_own_all_reduce(context: tf.distribute.ReplicaContext) -> bool:
    """Whether we launch the all-reduce ourselves, and so may use the direct exchange instead."""
    eager = tf.compat.v1.executing_eagerly_outside_functions() and not tracing.in_xla()
    return (
        eager
        and devices.spans_processes(context.strategy)
        and private_collectives.available(context)
    )


def _traced_for_workers(context: tf.distribute.ReplicaContext) -> bool:
    traced = bool(tf.inside_function()) and not tracing.in_xla()
    return (
        traced
        and devices.spans_processes(context.strategy)
        and private_collectives.available(context)
    )
