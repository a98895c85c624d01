"""MirroredStrategy and MultiWorkerMirroredStrategy."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import collectives, replica_threads, stack, tracing
from tf_syncnorm.backends import instance_keys, padded
from tf_syncnorm.backends.direct import gpus, workers
from tf_syncnorm.backends.direct.links import AllReduce
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.replicas import SAME_CALLS, SAME_LOSSES
from tf_syncnorm.backends.transport import Transport, message_name
from tf_syncnorm.backends.watchdog import logger
from tf_syncnorm.core.passes import Phase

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
        # A collective would cost logical CPUs more than a small layer, and an eager one leaks.
        grouped = len(parts) < strategy.num_replicas_in_sync
        if grouped or shares_memory(strategy) or tf.executing_eagerly():
            return _total(parts)
        if collectives.available(self.context):
            return collectives.all_sum(self.context, message, collectives.kept_key(self.context))
        return self.meeting.all_reduce(message)


class Collective:
    """Replicas that do not all meet in Python: those of several workers, or of a compiled step.

    With `per_group`, they are this replica's run of so many. That needs `workers_can_detour`.
    """

    remote = True

    def __init__(self, caller: Caller, context: Any, per_group: int | None = None) -> None:
        self.meeting, self.context = Meeting(caller, context), context
        self.size, self.rank = context.num_replicas_in_sync, context.replica_id_in_sync_group
        if per_group:
            self.size, self.rank = per_group, int(tf.get_static_value(self.rank)) % per_group
        inner = _traced_for_workers(context) and not replica_threads.can_meet()
        self._inner = padded.InnerSum(context) if inner else None
        self.detour = workers.detour(context, self.size) if workers_can_detour(context) else None

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        if not (detour := self.detour):
            if self._inner:  # In a session's graph.
                return self._inner.all_reduce_for(message, phase.order)(message)
            return self.meeting.all_reduce(message)

        def send(message: tf.Tensor, all_reduce: AllReduce) -> tf.Tensor:
            about = message_name(self.meeting.caller, phase)
            return workers.all_sum(detour, message, about, all_reduce)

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


def workers_can_detour(context: tf.distribute.ReplicaContext) -> bool:
    """Whether we launch the all-reduce between workers ourselves, and so can also leave it out."""
    eager = tf.compat.v1.executing_eagerly_outside_functions() and not tracing.in_xla()
    return eager and spans_processes(context.strategy) and collectives.available(context)


def transport(caller: Caller, context: tf.distribute.ReplicaContext) -> Transport:
    if tracing.in_xla() or spans_processes(context.strategy):
        return Collective(caller, context)
    return InProcess(caller, context, context.num_replicas_in_sync)


class Meeting:
    """Where the replicas of this process meet in Python, for each message of one call."""

    def __init__(self, caller: Caller, context: tf.distribute.ReplicaContext) -> None:
        self.caller, self.context, self.call = caller, context, object()

    def __call__(self, message: tf.Tensor, phase: Phase) -> list[tf.Tensor]:
        """The messages of this process's replicas, checked to come from this very call."""
        try:
            with self._possible():
                arrivals = self.context.merge_call(_collect, (_Arrival(self, message, phase),))
        except Exception as error:
            # The strategy has its own error by now, which names no layer.
            if phase.order and replica_threads.left_waiting(error):
                logger.warning(
                    f"{message_name(self.caller, phase)} never had an answer. {SAME_LOSSES}"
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

    def all_reduce(self, message: tf.Tensor) -> tf.Tensor:
        with self._possible():
            return self.context.all_reduce(tf.distribute.ReduceOp.SUM, message)

    def check_surroundings(self) -> None:
        strategy, name = self.context.strategy, self.caller.name
        if stack.vectorizing():
            raise RuntimeError(
                f"'{name}' cannot synchronise inside `tf.vectorized_map` or `tape.jacobian` under "
                "a strategy, because each replica vectorises alone. Use a Python loop; for a "
                "Jacobian, call `tape.gradient` once for each row, on a persistent tape. In place "
                "of `TimeDistributed(layer)`, call the layer on the whole sequence."
            )
        if tracing.in_xla() and (obstacle := xla_obstacle(strategy)):
            raise RuntimeError(
                f"'{name}' cannot synchronise inside a `jit_compile=True` step: {obstacle}. Use "
                "`jit_compile=False`."
            )

    @contextlib.contextmanager
    def _possible(self) -> Iterator[None]:
        self.check_surroundings()
        try:
            yield
        except RuntimeError as error:
            if not replica_threads.in_another_graph(error):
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
    sender: Meeting
    message: tf.Tensor
    phase: Phase

    @property
    def label(self) -> Any:
        """The replicas of a call have shared the first one's `call` since their forward message."""
        return self.sender.caller.identity, self.phase.order and (self.phase, self.sender.call)


def _collect(strategy: tf.distribute.Strategy, arrival: Any) -> Any:
    return strategy.experimental_local_results(arrival)


def xla_obstacle(strategy: tf.distribute.Strategy) -> str | None:
    """Why XLA cannot all-reduce among the replicas of `strategy`, or None."""
    if _kinds(strategy) != {"GPU"}:
        return f"under {type(strategy).__name__}, XLA can all-reduce on GPUs only"
    if spans_processes(strategy):
        return "between workers, XLA's all-reduce has been seen to hang"
    parts = map(tf.config.get_logical_device_configuration, tf.config.get_visible_devices("GPU"))
    if any(len(own or ()) > 1 for own in parts):
        return "XLA cannot all-reduce between logical parts of a GPU"
    return None


def _total(parts: list[tf.Tensor]) -> tf.Tensor:
    """Unlike `add_n`, whose order of addition may vary, this gives each replica the same bits."""
    if len(parts) > 2:
        return tf.reduce_sum(tf.stack(parts), 0)
    return parts[0] + parts[1] if len(parts) == 2 else parts[0]


def _traced_for_workers(context: tf.distribute.ReplicaContext) -> bool:
    traced = bool(tf.inside_function()) and not tracing.in_xla()
    return traced and spans_processes(context.strategy) and collectives.available(context)


def spans_processes(strategy: tf.distribute.Strategy) -> bool:
    return bool(len(strategy.extended.worker_devices) < strategy.num_replicas_in_sync)


def shares_memory(strategy: tf.distribute.Strategy) -> bool:
    """Whether the replicas of one process are all logical CPUs."""
    return _kinds(strategy) == {"CPU"}


def _kinds(strategy: tf.distribute.Strategy) -> set[str]:
    return {tf.DeviceSpec.from_string(d).device_type for d in strategy.extended.worker_devices}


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
