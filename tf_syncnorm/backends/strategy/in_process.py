"""Carries a layer's messages between the replicas of one process."""

from typing import Any

import tensorflow as tf

from tf_syncnorm.backends.direct import gpus
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.strategy import devices, private_collectives
from tf_syncnorm.backends.strategy.meeting import Meeting
from tf_syncnorm.core.passes import Phase


class InProcess:
    """The replicas of one process, or one group of those on a worker."""

    remote = False

    def __init__(self, caller: Caller, context: Any, size: int) -> None:
        self.meeting, self.context = Meeting(caller, context), context
        own = int(tf.get_static_value(context.replica_id_in_sync_group))
        local = own % len(context.strategy.extended.worker_devices)
        self.size, self.rank = size, local % size
        self._members = slice(local - self.rank, local - self.rank + size)
        self.devices = context.strategy.extended.worker_devices[self._members]

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        parts, strategy = self.meeting(message, phase)[self._members], self.context.strategy
        if gpus.serves(self.devices):
            return gpus.all_sum(self.devices, self.rank, parts)
        # Each replica can simply add the tensors that it saw at the meeting. On logical CPUs that
        # is far cheaper than a collective op. An eager collective would leak a key each time, and
        # the strategy's collective cannot add within a group.
        grouped = len(parts) < strategy.num_replicas_in_sync
        if grouped or devices.shares_memory(strategy) or tf.executing_eagerly():
            return _total(parts)
        if private_collectives.available(self.context):
            return private_collectives.all_sum(
                self.context, message, private_collectives.kept_key(self.context)
            )
        return self.meeting.all_reduce(message)


def _total(parts: list[tf.Tensor]) -> tf.Tensor:
    """Unlike `add_n`, whose order of addition may vary, this gives each replica the same bits."""
    if len(parts) > 2:
        return tf.reduce_sum(tf.stack(parts), 0)
    return parts[0] + parts[1] if len(parts) == 2 else parts[0]
