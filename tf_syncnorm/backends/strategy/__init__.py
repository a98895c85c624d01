"""MirroredStrategy and MultiWorkerMirroredStrategy."""

import tensorflow as tf

from tf_syncnorm._compat import tracing, weights
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.strategy import devices
from tf_syncnorm.backends.strategy.collective import Collective
from tf_syncnorm.backends.strategy.in_process import InProcess
from tf_syncnorm.backends.transport import Transport

_PARAMETER_SERVERS = (
    tf.distribute.experimental.ParameterServerStrategy,
    tf.compat.v1.distribute.experimental.ParameterServerStrategy,
)


def replica_context() -> tf.distribute.ReplicaContext | None:
    """The current replica context, if it has several replicas."""
    strategy = tf.distribute.get_strategy()
    several = strategy.num_replicas_in_sync > 1
    central = isinstance(strategy, tf.distribute.experimental.CentralStorageStrategy)
    if isinstance(strategy, _PARAMETER_SERVERS) or (central and several):
        raise RuntimeError(
            f"{type(strategy).__name__} cannot keep batch statistics in step. Use "
            "MirroredStrategy or MultiWorkerMirroredStrategy, or a layer that needs no "
            "synchronisation: `GroupNormalization`, or `synchronized=False`."
        )
    return tf.distribute.get_replica_context() if several else None


def transport(caller: Caller, context: tf.distribute.ReplicaContext) -> Transport:
    if tracing.in_xla() or devices.spans_processes(context.strategy):
        return Collective(caller, context)
    return InProcess(caller, context, context.num_replicas_in_sync)


def check_variable(variable: tf.Variable, name: str) -> None:
    """Refuses a training call that would update `variable` wrongly or on one side only."""
    context = tf.distribute.get_replica_context()
    if context is not None and context.num_replicas_in_sync > 1:
        if not context.strategy.extended.variable_created_in_scope(variable):
            raise ValueError(
                f"'{name}' was built outside the scope of the strategy that runs it, so its "
                "replicas would share one set of moving statistics. Create or load the model "
                "inside `with strategy.scope():`."
            )
        return
    owner = weights.owner_of(variable)
    if owner is None or owner.num_replicas_in_sync == 1:
        return
    # An eager call in one process sees the whole batch. A worker sees only its own part,
    # and a graph traced here would stay unsynchronised if `strategy.run` reused it.
    if devices.spans_processes(owner) or not tf.executing_eagerly():
        raise RuntimeError(
            f"'{name}' belongs to a strategy with {owner.num_replicas_in_sync} replicas, but was "
            "called with `training=True` outside `strategy.run`, where it cannot synchronise. "
            "Call it through `strategy.run` or `fit`; to build a model, pass `training=False`."
        )
