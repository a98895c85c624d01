"""MirroredStrategy and MultiWorkerMirroredStrategy."""

import zlib
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import tracing
from tf_syncnorm.backends.communicator import Communicator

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


class StrategyCommunicator(Communicator):
    def __init__(self, context: tf.distribute.ReplicaContext, name: str) -> None:
        self.context = context
        self.name = name
        self.size = context.num_replicas_in_sync
        self.rank = context.replica_id_in_sync_group

    def all_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        strategy = self.context.strategy
        if tracing.vectorizing():
            raise RuntimeError(
                f"'{self.name}' cannot synchronise inside `tf.vectorized_map` or `tape.jacobian` "
                "under a strategy, because each replica vectorises alone. Use a Python loop; for "
                "a Jacobian, call `tape.gradient` once for each row, on a persistent tape."
            )
        if not tracing.in_xla():
            parts = self._meet(tensor)
            if shares_memory(strategy):
                # A ring would cost more than a small layer. `add_n` may change its order of
                # addition from one replica to the next, and so their last bits.
                return tf.reduce_sum(tf.stack(parts), 0)
            if len(parts) < self.size and tensor.dtype == tf.float64:
                return self._signed_sum(tensor)
        elif not tracing.all_reduces_in_xla(strategy):
            raise RuntimeError(
                f"'{self.name}' cannot synchronise inside a `jit_compile=True` step: under "
                f"{type(strategy).__name__}, XLA can all-reduce on GPUs only. Use "
                "`jit_compile=False`; the layer compiles its own heavy parts anyway."
            )
        return self.context.all_reduce(tf.distribute.ReduceOp.SUM, tensor)

    def _signed_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        """Workers pair collectives by order alone, so a forward message says whose it is."""
        mark = zlib.crc32(self.name.encode())
        message = tf.concat([tf.reshape(tensor, [-1]), tf.constant([mark], tf.float64)], 0)
        total = self.context.all_reduce(tf.distribute.ReduceOp.SUM, message)
        complaint = (
            f"The workers reached different layers at once: '{self.name}' here. Every worker "
            "must call the same synchronised layers, under the same names, in the same order."
        )
        tf.debugging.Assert(tf.equal(total[-1], float(mark * self.size)), [complaint])
        return tf.reshape(total[:-1], tf.shape(tensor))

    def _meet(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        """The tensors of this process's replicas, checked to come from this very layer."""
        try:
            arrivals = self.context.merge_call(_collect, (_Arrival(self.name, tensor),))
        except RuntimeError as error:
            if "defining a new graph" not in str(error):
                raise
            raise RuntimeError(
                f"'{self.name}' cannot synchronise inside `tf.cond`, `tf.while_loop` or a "
                "nested `tf.function`, because the strategy's replicas cannot meet there. "
                "Use Python control flow (`for i in range(n)`, a Python `training` flag), "
                "remove the inner `tf.function`, or put the loop around `strategy.run`."
            ) from None
        if len(names := {arrival.name for arrival in arrivals}) > 1:
            raise RuntimeError(
                f"The replicas reached different layers at once: {sorted(names)}. Every replica "
                "must call the same synchronised layers in the same order."
            )
        return [arrival.tensor for arrival in arrivals]


@dataclass
class _Arrival:
    name: str
    tensor: tf.Tensor


def _collect(strategy: tf.distribute.Strategy, arrival: Any) -> Any:
    return strategy.experimental_local_results(arrival)


def shares_memory(strategy: tf.distribute.Strategy) -> bool:
    """Whether all replicas are logical CPUs of this process."""
    kinds = [tf.DeviceSpec.from_string(d).device_type for d in strategy.extended.worker_devices]
    return bool(kinds == ["CPU"] * strategy.num_replicas_in_sync)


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
    owner = getattr(variable, "distribute_strategy", None)
    if owner is None or owner.num_replicas_in_sync == 1:
        return
    # An eager call in one process sees the whole batch. A worker sees only its own part,
    # and a graph traced here would stay unsynchronised if `strategy.run` reused it.
    alone = len(owner.extended.worker_devices) == owner.num_replicas_in_sync
    if not (alone and tf.executing_eagerly()):
        raise RuntimeError(
            f"'{name}' belongs to a strategy with {owner.num_replicas_in_sync} replicas, but was "
            "called with `training=True` outside `strategy.run`, where it cannot synchronise. "
            "Call it through `strategy.run` or `fit`; to build a model, pass `training=False`."
        )
