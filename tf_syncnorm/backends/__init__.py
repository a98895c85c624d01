"""All communication between replicas. This module chooses, at each call, what a layer sends
through.

These words have one meaning throughout the folder:

  message    The vector that one replica sends for one call of a layer, forward or backward.
  total      The sum of all replicas' messages.
  engine     The library that runs the job: a `tf.distribute` strategy, Horovod, or the user's own.
  transport  Our object that adds one call's messages. There is one kind for each engine.
  route      The way that a message takes: the engine's all-reduce, or the direct exchange.
  group      So many consecutive replicas, `replicas_per_group`, that share their statistics.
  step       One call of the user's outermost `tf.function`, or one eager `strategy.run`.
  joined     Said of a Horovod rank that has called `hvd.join()`, and so sends no more messages.
"""

import enum
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_syncnorm.backends import horovod, launchers, local_groups, strategy
from tf_syncnorm.backends.communicator import Communicator
from tf_syncnorm.backends.direct import ranks
from tf_syncnorm.backends.horovod import transports
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.replicas import SyncedReplicas, check_groups
from tf_syncnorm.backends.strategy import devices
from tf_syncnorm.backends.tpu import TPU_STRATEGIES, TPUReplicas
from tf_syncnorm.backends.transport import Registered, Rehearsal
from tf_syncnorm.core.passes import ReplicaSet

BUILT_IN = ("auto", "strategy", "horovod")

_factories: dict[str, Callable[[], Communicator]] = {}


def register_backend(name: str, factory: Callable[[], Communicator]) -> None:
    """Makes `backend=name` synchronise through the `Communicator` that `factory()` returns.

    The factory runs at each training call of a layer, so it should be cheap. Registering
    a name again replaces its factory.

    Args:
        name: What layers will pass as `backend`: any string but "auto", "strategy" and "horovod".
        factory: A subclass of `Communicator`, or a function that returns an instance of one.
    """
    if not isinstance(name, str) or not name or name in BUILT_IN:
        raise ValueError(f"`name` must be a string other than {BUILT_IN}. Received: name={name!r}")
    if not callable(factory):
        raise TypeError(
            "`factory` must be a Communicator subclass, or a function that returns an "
            f"instance of one. Received: factory={factory!r}"
        )
    _factories[name] = factory


def registered() -> list[str]:
    return list(_factories)


def check_backend(backend: Any) -> None:
    known = [*BUILT_IN, *registered()]
    if not isinstance(backend, str) or backend not in known:
        raise ValueError(
            f"`backend` must be one of {known}; add your own with `register_backend` first. "
            f"Received: backend={backend!r}"
        )


class Engine(enum.Enum):
    """The library that carries a layer's messages, unless the direct exchange does."""

    ALONE = enum.auto()
    STRATEGY = enum.auto()
    TPU = enum.auto()
    HOROVOD = enum.auto()
    REGISTERED = enum.auto()


def engine_for(backend: str, distribution: tf.distribute.Strategy | None) -> Engine:
    """What `backend` means for a layer that runs under `distribution`, or under no strategy."""
    if backend not in BUILT_IN:
        return Engine.REGISTERED
    hvd = horovod.running() if backend == "auto" else None
    if distribution is None or distribution.num_replicas_in_sync == 1:
        return Engine.HOROVOD if hvd or backend == "horovod" else Engine.ALONE
    if backend == "horovod" or (hvd and hvd.size() > 1):
        raise RuntimeError(
            f"The layer runs on {distribution.num_replicas_in_sync} strategy replicas inside a "
            "Horovod rank, and cannot synchronise across both. Start one rank for each device "
            "with no strategy, or pass backend='strategy' to synchronise within each rank only. "
            f"Received: backend={backend!r}"
        )
    return Engine.TPU if isinstance(distribution, TPU_STRATEGIES) else Engine.STRATEGY


def resolve(backend: str, per_group: int | None, caller: Caller) -> ReplicaSet:
    """The replicas with which this one shares its statistics, for one call of a layer."""
    check_backend(backend)
    context = strategy.replica_context() if backend in BUILT_IN else None
    engine = engine_for(backend, context and context.strategy)
    replicas: ReplicaSet
    if engine is Engine.REGISTERED:
        communicator = _create(backend)
        replicas = SyncedReplicas(caller, per_group, Registered(communicator))
        isolated = tf.get_static_value(communicator.size) == 1
    elif engine is Engine.HOROVOD:
        hvd = horovod.require()
        check_groups(hvd.size(), per_group)
        if per_group and ranks.groups_may_be_local(hvd, per_group):
            replicas = local_groups.RankGroup(caller, transports.Group(caller, per_group))
        else:
            replicas = SyncedReplicas(caller, per_group, transports.Ranks(caller))
        isolated = hvd.size() == 1
    elif context and engine is Engine.TPU:
        replicas, isolated = TPUReplicas(context.num_replicas_in_sync, per_group), False
    elif context and (group := local_groups.transport(caller, context, per_group)):
        replicas, isolated = local_groups.WorkerGroup(caller, group), False
    elif context:
        replicas = SyncedReplicas(caller, per_group, strategy.transport(caller, context))
        isolated = not devices.spans_processes(context.strategy)
    else:
        if backend == "auto":
            horovod.check_not_forgotten()
        else:
            horovod.check_not_bypassed()
        # Outside `strategy.run` the tensor at hand is the whole batch.
        check_groups(tf.distribute.get_strategy().num_replicas_in_sync, per_group)
        replicas, isolated = ReplicaSet(), True
    if isolated:
        launchers.report_isolation()
    return replicas


def rehearse(
    backend: str,
    per_group: int | None,
    caller: Caller,
    distribution: tf.distribute.Strategy,
    sent: list[tf.Tensor],
) -> ReplicaSet:
    """As `resolve` inside `distribution.run`, but the messages only join the list `sent`."""

    def record(message: tf.Tensor, groups: Any) -> tf.Tensor:
        sent.append(message)
        return message

    check_backend(backend)
    engine, size = engine_for(backend, distribution), distribution.num_replicas_in_sync
    if engine is Engine.TPU:
        return TPUReplicas(size, per_group, record)
    if engine is Engine.STRATEGY and per_group and local_groups.fits(distribution, per_group):
        return SyncedReplicas(caller, None, Rehearsal(per_group, sent))
    if engine is Engine.REGISTERED:
        size = int(tf.get_static_value(_create(backend).size) or 1)
    elif engine is Engine.HOROVOD and (hvd := horovod.running()):
        size = hvd.size()
    # On one device, show what several replicas would send as one group.
    return SyncedReplicas(caller, per_group, Rehearsal(size if size > 1 else per_group or 2, sent))


def _create(backend: str) -> Communicator:
    communicator = _factories[backend]()
    if not isinstance(communicator, Communicator):
        raise TypeError(
            f"The factory of backend {backend!r} must return a `tf_syncnorm.Communicator`. "
            f"Received: {communicator!r}"
        )
    context, size = tf.distribute.get_replica_context(), tf.get_static_value(communicator.size)
    if context and size is not None and size % context.num_replicas_in_sync:
        raise RuntimeError(
            f"Backend {backend!r} has size {size}, so it cannot cover the strategy's "
            f"{context.num_replicas_in_sync} replicas. Use backend='strategy', or start one "
            "process for each device with no strategy."
        )
    return communicator
