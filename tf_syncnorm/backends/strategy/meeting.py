"""Lets the replicas of one process compare their calls in Python."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import stack, tracing
from tf_syncnorm.backends import private_threads
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.replicas import SAME_CALLS, SAME_LOSSES
from tf_syncnorm.backends.strategy import devices
from tf_syncnorm.backends.transport import message_name
from tf_syncnorm.backends.watchdog import logger
from tf_syncnorm.core.passes import Phase


class Meeting:
    """Where the replicas of this process meet in Python, for each message of one call.

    A strategy runs each replica's function in a thread of its own, one at a time, and `merge_call`
    holds each until all have come. There we see every replica's message and who sent it. So within
    one process we can name replicas that are at different layers while the step is traced, with no
    header.
    """

    def __init__(self, caller: Caller, context: tf.distribute.ReplicaContext) -> None:
        self.caller, self.context, self.call = caller, context, object()

    def __call__(self, message: tf.Tensor, phase: Phase) -> list[tf.Tensor]:
        """The messages of this process's replicas, checked to come from this very call."""
        try:
            with self._possible():
                arrivals = self.context.merge_call(_collect, (_Arrival(self, message, phase),))
        except Exception as error:
            # If another replica has finished without this message, the strategy raises an error of
            # its own, which we cannot change and which names no layer. So we log the name.
            if phase.order and private_threads.left_waiting(error):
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
        if tracing.in_xla() and (obstacle := devices.xla_obstacle(strategy)):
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
            if not private_threads.in_another_graph(error):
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
        """What must be equal on all replicas: the layer, and for a backward message also the call.

        A layer may be called twice in a step. At its forward message, every replica adopts the
        first one's `call` object, so the backward messages of one call hold the same object.
        """
        return self.sender.caller.identity, self.phase.order and (self.phase, self.sender.call)


def _collect(strategy: tf.distribute.Strategy, arrival: Any) -> Any:
    return strategy.experimental_local_results(arrival)
