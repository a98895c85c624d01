"""Chooses, at each call, what a layer synchronises with."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_syncnorm.arguments import check_count
from tf_syncnorm.backends import horovod, strategy
from tf_syncnorm.backends.communicator import Communicator
from tf_syncnorm.backends.replicas import OrderedReplicas, Replicas, check_groups
from tf_syncnorm.backends.tpu import TPU_STRATEGIES, TPUReplicas
from tf_syncnorm.core.passes import Batch

BUILT_IN = ("auto", "strategy", "horovod")

_factories: dict[str, Callable[[], Communicator]] = {}


def register_backend(name: str, factory: Callable[[], Communicator]) -> None:
    """Makes `backend=name` synchronise through the `Communicator` that `factory()` returns.

    The factory runs at each training call of a layer, so it should be cheap. Registering
    a name again replaces its factory.
    """
    if not isinstance(name, str) or not name or name in BUILT_IN:
        raise ValueError(f"`name` must be a string other than {BUILT_IN}. Received: name={name!r}")
    if not callable(factory):
        raise TypeError(
            "`factory` must be a Communicator subclass, or a function that returns an "
            f"instance of one. Received: factory={factory!r}"
        )
    _factories[name] = factory


def check_backend(backend: Any) -> None:
    known = [*BUILT_IN, *_factories]
    if backend not in known:
        raise ValueError(
            f"`backend` must be one of {known}; add your own with `register_backend` first. "
            f"Received: backend={backend!r}"
        )


def may_compile(backend: str) -> bool:
    """False if the collectives of `backend` are certain to be beyond XLA."""
    return backend == "strategy" or (backend == "auto" and not horovod.running())


def count_replicas(backend: str, distribution: tf.distribute.Strategy) -> int:
    """How many replicas `backend` would join under `distribution`, or 1 if that is not known."""
    check_backend(backend)
    if backend in _factories:
        return int(tf.get_static_value(_create(backend).size) or 1)
    size, hvd = distribution.num_replicas_in_sync, horovod.running()
    return int(hvd.size() if hvd and size == 1 and backend != "strategy" else size)


def resolve(backend: str, replicas_per_group: int | None, name: str) -> Batch:
    """The batch that this replica belongs to. `name` identifies the caller on all replicas."""
    check_backend(backend)
    per_group = check_count("replicas_per_group", replicas_per_group)
    if backend in _factories:
        return OrderedReplicas(_create(backend), per_group)

    context = strategy.replica_context()
    hvd = horovod.running()
    if context and (backend == "horovod" or (backend == "auto" and hvd and hvd.size() > 1)):
        raise RuntimeError(
            f"'{name}' runs on {context.num_replicas_in_sync} strategy replicas inside a Horovod "
            "rank, and cannot synchronise across both. Start one rank for each device with no "
            "strategy, or pass backend='strategy' to synchronise within each rank only. "
            f"Received: backend={backend!r}"
        )
    if context and isinstance(context.strategy, TPU_STRATEGIES):
        return TPUReplicas(context.num_replicas_in_sync, per_group)
    if context:
        return Replicas(strategy.StrategyCommunicator(context, name), per_group)
    if backend == "horovod" or (backend == "auto" and hvd):
        communicator = horovod.HorovodCommunicator(name)
        check_groups(communicator.hvd.size(), per_group)
        return OrderedReplicas(communicator, per_group)
    if backend == "auto":
        horovod.check_not_forgotten()
    # Outside `strategy.run` the tensor at hand is the whole batch.
    check_groups(tf.distribute.get_strategy().num_replicas_in_sync, per_group)
    return Batch()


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
