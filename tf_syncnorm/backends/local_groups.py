"""Replica groups whose messages need not leave a worker or a machine, and so wait for no other.

Only the moving statistics need the other groups. Under a strategy, each replica sets its layers'
moments aside, and one all-reduce then averages them all. Horovod has no `strategy.run` whose end
could send that, so there each layer starts an all-reduce of its own. Neither pass waits for them.
"""

import functools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_syncnorm._compat import effects, tracing
from tf_syncnorm.backends import private_ordering, private_threads
from tf_syncnorm.backends.horovod import transports
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.replicas import SyncedReplicas, check_groups
from tf_syncnorm.backends.strategy import devices, instance_keys, private_collectives
from tf_syncnorm.backends.strategy.collective import Collective, launches_own_all_reduce
from tf_syncnorm.backends.strategy.in_process import InProcess
from tf_syncnorm.backends.transport import Transport
from tf_syncnorm.core import statistics
from tf_syncnorm.core.passes import Phase
from tf_syncnorm.core.statistics import Moments

# Takes several targets, and their averages as one stack with a column for each channel.
Update = Callable[[list[Any], tf.Tensor], None]


def fits(strategy: tf.distribute.Strategy, per_group: int | None) -> bool:
    """Whether there are several workers, and each group lies within one."""
    local = len(strategy.extended.worker_devices)
    return per_group is not None and devices.spans_processes(strategy) and local % per_group == 0


def transport(caller: Caller, context: Any, per_group: int | None) -> Transport | None:
    """That of this replica's group under a strategy, or None if the general route must serve."""
    if not (per_group and devices.spans_processes(context.strategy) and possible_here()):
        return None
    check_groups(context.num_replicas_in_sync, per_group)
    if fits(context.strategy, per_group):
        return InProcess(caller, context, per_group)
    # A group that spans workers may still lie on one machine. But workers can know each other's
    # hosts by different names, and all must send the same messages. So we take this way wherever
    # the hosts are, and the router falls back on the all-reduce.
    several = per_group < context.num_replicas_in_sync and launches_own_all_reduce(context)
    return Collective(caller, context, per_group) if several else None


def possible_here() -> bool:
    """A group meets in Python. In XLA or an inner graph, the general route serves instead."""
    return private_threads.can_meet() and not tracing.in_xla()


class _Waiting(NamedTuple):
    caller: Caller
    moments: tf.Tensor
    update: Update
    target: Any


# `strategy.run` starts a new thread for each replica, so a step that failed leaves nothing here.
_replica = threading.local()


class WorkerGroup(SyncedReplicas):
    """One group of replicas, which the layer's messages never leave.

    The pass treats it as the whole job. Only the moving statistics are averaged over all groups,
    later.
    """

    def __init__(self, caller: Caller, transport: Transport) -> None:
        super().__init__(caller, None, transport)

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        total = super().all_sum(message, phase)
        if phase.order and not tf.executing_eagerly():
            # The first backward message shows that the forward pass is over, so all layers have set
            # their moments aside. In a graph, their all-reduce can now run beside the backward
            # pass.
            settle()
        return total

    def when_averaged(self, moments: tf.Tensor, update: Update, target: Any) -> None:
        """Hands `update` the average of all groups' `moments` before the step ends."""
        vars(_replica).setdefault("waiting", []).append(
            _Waiting(self.caller, moments, update, target)
        )
        private_threads.on_return(settle)


class RankGroup(WorkerGroup):
    """The same under Horovod."""

    def when_averaged(self, moments: tf.Tensor, update: Update, target: Any) -> None:
        with effects.unrecorded(), private_ordering.out_of_program_order():
            _average([_Waiting(self.caller, moments, update, target)], transports.Aside)


class _Aside(Collective):
    def __init__(self, caller: Caller) -> None:
        super().__init__(caller, tf.distribute.get_replica_context())

    def _all_sum_in_graph(self, message: tf.Tensor, send: instance_keys.Send) -> tf.Tensor:
        # In the usual order, the gradients' all-reduce would wait for this one, which on a slow
        # network takes longer than the backward pass.
        return send(message, functools.partial(private_collectives.all_sum_aside, self.context))


def settle(only_for: object = None) -> None:
    """Sends the moments that this replica has set aside, and updates the moving statistics.

    With `only_for`, a layer's identity, it does so only if that layer is among those that wait.
    """
    waiting: list[_Waiting] = getattr(_replica, "waiting", [])
    if not waiting or (only_for and all(only_for not in w.caller.members for w in waiting)):
        return
    if not possible_here():
        return
    _replica.waiting = []
    with effects.unrecorded():
        for kind in dict.fromkeys((w.moments.dtype, w.update) for w in waiting):
            _average([w for w in waiting if (w.moments.dtype, w.update) == kind], _Aside)


def _average(waiting: list[_Waiting], aside: Callable[[Caller], Transport]) -> None:
    stacks = (w.moments for w in waiting)
    joined = tf.concat([s if s.shape.rank == 2 else tf.reshape(s, [4, -1]) for s in stacks], 1)
    first = waiting[0]
    name = f"{first.caller.name} and the other moving statistics"
    members = Caller.joint([w.caller for w in waiting]).members
    caller = Caller(name, (*members, "moving statistics"), tf.float32, joined.shape[1])
    everyone = SyncedReplicas(caller, None, aside(caller))

    def all_sum(stack: tf.Tensor) -> tf.Tensor:
        return tf.reshape(everyone.all_sum_vector(tf.reshape(stack, [-1])), stack.shape)

    # Each of a group's k replicas adds the group's moments and its count. That multiplies both
    # sides of the division by k, and so leaves the average as it is.
    average = tf.stack(statistics.average(Moments.unstack(joined), all_sum))
    first.update([w.target for w in waiting], average)
