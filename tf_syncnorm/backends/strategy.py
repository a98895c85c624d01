"""MirroredStrategy and MultiWorkerMirroredStrategy."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import collectives, replica_threads, tracing
from tf_syncnorm.backends import instance_keys
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.processes import Processes
from tf_syncnorm.backends.replicas import SAME_CALLS, SAME_LOSSES, Number
from tf_syncnorm.backends.watchdog import logger
from tf_syncnorm.core.context import Context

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


class StrategyReplicas(Processes):
    """The replicas of one process compare their messages in Python, and need no header."""

    def __init__(self, caller: Caller, per_group: int | None, context: Any) -> None:
        self.context, self.call, self._inner_sum = context, object(), None
        if _traced_for_workers(context.strategy) and not replica_threads.can_meet():
            self._inner_sum = collectives.summing_in_inner_graphs(context)
        super().__init__(caller, per_group)

    @property
    def size(self) -> Number:
        return self.context.num_replicas_in_sync

    @property
    def rank(self) -> Number:
        return self.context.replica_id_in_sync_group

    def add(self, message: tf.Tensor, direction: int, context: Context) -> tf.Tensor:
        self.check_surroundings()
        strategy = self.context.strategy
        if tracing.in_xla() or spans_processes(strategy):
            return super().add(message, direction, context)
        parts = self.meet(message, direction)
        if shares_memory(strategy):
            return added(parts)  # A ring would cost more than a small layer.
        return self.send(message, direction)

    def check_surroundings(self) -> None:
        strategy, name = self.context.strategy, self.caller.name
        if tracing.vectorizing():
            raise RuntimeError(
                f"'{name}' cannot synchronise inside `tf.vectorized_map` or `tape.jacobian` under "
                "a strategy, because each replica vectorises alone. Use a Python loop; for a "
                "Jacobian, call `tape.gradient` once for each row, on a persistent tape. In place "
                "of `TimeDistributed(layer)`, call the layer on the whole sequence."
            )
        if tracing.in_xla() and not tracing.all_reduces_in_xla(strategy):
            raise RuntimeError(
                f"'{name}' cannot synchronise inside a `jit_compile=True` step: under "
                f"{type(strategy).__name__}, XLA can all-reduce on GPUs only. Use "
                "`jit_compile=False`; the layer compiles its own heavy parts anyway."
            )

    def send(self, sealed: tf.Tensor, direction: int) -> tf.Tensor:
        if self._inner_sum:
            return self._inner_sum(sealed)
        keys_are_drawn = tf.compat.v1.executing_eagerly_outside_functions()
        if keys_are_drawn and _traced_for_workers(self.context.strategy):
            self.meet(sealed, direction)
            return self.launch(sealed)
        with self._meeting():
            return self.context.all_reduce(tf.distribute.ReduceOp.SUM, sealed)

    def launch(self, sealed: tf.Tensor) -> tf.Tensor:
        """The all-reduce between workers, in the replica's own graph."""
        return instance_keys.all_sum(self.context, sealed)

    def meet(self, message: tf.Tensor, direction: int) -> list[tf.Tensor]:
        """The messages of this process's replicas, checked to come from this very call."""
        try:
            with self._meeting():
                arrivals = self.context.merge_call(_collect, (_Arrival(self, message, direction),))
        except replica_threads.Stopped:
            # The strategy has its own error by now, which names no layer.
            if direction:
                logger.warning(
                    f"{self.describe(direction)} never had an answer. Unless another replica "
                    f"raised an error of its own: {SAME_LOSSES}"
                )
            raise
        ours = [a for a in arrivals if isinstance(a, _Arrival)]
        if len(ours) < len(arrivals) or len({a.label for a in ours}) > 1:
            names = sorted({a.sender.caller.name for a in ours})
            raise RuntimeError(
                f"The replicas reached different layers at once: {names}. "
                f"{SAME_CALLS} {SAME_LOSSES}"
            )
        self.call = ours[0].sender.call
        return [arrival.message for arrival in ours]

    @contextlib.contextmanager
    def _meeting(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if "defining a new graph" not in str(error):
                raise
            raise RuntimeError(
                f"'{self.caller.name}' cannot synchronise inside `tf.cond`, `tf.while_loop` or a "
                "nested `tf.function`, because the strategy's replicas cannot meet there. "
                "Use Python control flow (`for i in range(n)`, a Python `training` flag, "
                "`unroll=True` on an RNN), remove the inner `tf.function`, or put the loop around "
                "`strategy.run`."
            ) from None


@dataclass
class _Arrival:
    sender: StrategyReplicas
    message: tf.Tensor
    direction: int

    @property
    def label(self) -> Any:
        """The replicas of a call have shared the first one's `call` since their forward message."""
        return self.sender.caller.identity, self.direction and (self.direction, self.sender.call)


def _collect(strategy: tf.distribute.Strategy, arrival: Any) -> Any:
    return strategy.experimental_local_results(arrival)


def added(parts: list[tf.Tensor]) -> tf.Tensor:
    """Unlike `add_n`, whose order of addition may vary, this gives each replica the same bits."""
    if len(parts) > 2:
        return tf.reduce_sum(tf.stack(parts), 0)
    return parts[0] + parts[1] if len(parts) == 2 else parts[0]


def _traced_for_workers(strategy: tf.distribute.Strategy) -> bool:
    return bool(tf.inside_function()) and not tracing.in_xla() and spans_processes(strategy)


def spans_processes(strategy: tf.distribute.Strategy) -> bool:
    return bool(len(strategy.extended.worker_devices) < strategy.num_replicas_in_sync)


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
    if spans_processes(owner) or not tf.executing_eagerly():
        raise RuntimeError(
            f"'{name}' belongs to a strategy with {owner.num_replicas_in_sync} replicas, but was "
            "called with `training=True` outside `strategy.run`, where it cannot synchronise. "
            "Call it through `strategy.run` or `fit`; to build a model, pass `training=False`."
        )
