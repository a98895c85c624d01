"""Says which layer is waiting when no message between processes moves, and bounds the wait.

A waiting step is inside TensorFlow, where Python cannot see it. So each message sets a flag on the
host as it leaves, and clears it as it returns. The native ops do that in an array of theirs, and
ordinary ops in a small table, or eagerly in a dict. Nothing in the step waits for a flag. One
thread reads them.

TensorFlow can crash if one thread runs an op while another loads an op library, as importing
KerasHub does. So the thread reads the table only while the program waits inside TensorFlow.
"""

import atexit
import functools
import logging
import math
import os
import threading
import time
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import effects
from tf_syncnorm.backends.direct import links
from tf_syncnorm.backends.watchdog.private_waits import abort_collectives, running_calls
from tf_syncnorm.core.native import library

TIMEOUT = "TF_SYNCNORM_TIMEOUT"
# In seconds: how long a message may wait before it is logged, how often the thread looks, and how
# long an aborted step has to fail before the process is ended.
PATIENCE, PERIOD, GRACE = 30.0, 1.0, 5.0
_MOVED = 0  # Each message that moves writes its own slot's number here, and the thread clears it.

logger = logging.getLogger("tf_syncnorm")


class Watchdog:
    def __init__(self) -> None:
        self._timeout = _timeout()
        # An error in the background thread would end only that thread, and with it the timeout.
        # So if TensorFlow has renamed what the thread looks for, this call fails the user's step.
        running_calls()
        self._slots: dict[str, int] = {}
        self._texts: dict[int, str] = {}
        self._told: set[int] = set()
        self._eager_flags: dict[int, int] = {}
        # The table is seldom read, so its news may be old, and it comes last.
        self._moved_last = {"eager": _MOVED, "native": _MOVED, "table": _MOVED}
        self._stop = threading.Event()
        self._handles: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()
        with effects.outside_everything(), tf.device("CPU:0"):
            self._table = _handle()
        self._thread = threading.Thread(target=self._watch, name="tf_syncnorm", daemon=True)
        self._thread.start()
        atexit.register(self._finish)

    def watch(self, text: str) -> "_Watch":
        """The flag for the message that `text` describes. "{state}" in it stands for what has
        happened.

        There is a fixed number of slots, so after very many texts, a report may name another layer.
        """
        slot = self._slots.setdefault(text, 1 + len(self._slots) % (library.SLOTS - 1))
        self._texts[slot] = text
        return _Watch(self, slot)

    def flag(self, slot: int, waiting: bool, after: list[Any]) -> tf.Operation | None:
        """Notes, once `after` is computed, whether a message is waiting."""
        flags = {_MOVED: slot, slot: int(waiting)}
        if tf.executing_eagerly():
            self._eager_flags.update(flags)
            return None
        table = self._table_in_graph()
        with tf.control_dependencies(after):
            return self._set(table, flags)

    def give_up(self, slot: int, error: BaseException) -> None:
        """Lowers the flag of an eager message that has failed, and so will never return."""
        self._eager_flags[slot] = 0
        if native := library.if_loaded():
            native.waiting[slot] = 0
        if isinstance(error, Exception):  # Ctrl-C is no sign of a fault in the job.
            logger.warning(self._texts[slot].replace("{state}", "never had an answer"))

    def _table_in_graph(self) -> tf.Tensor:
        """The table's handle, as an op of the current graph that finds it by its shared name.

        The gradient of a `tf.cond` or a loop cannot capture a resource from outside.
        """
        graph = tf.compat.v1.get_default_graph()
        if graph not in self._handles:
            with tf.device(self._table.device):
                self._handles[graph] = _handle().name
        return graph.get_tensor_by_name(self._handles[graph])

    def _set(self, table: tf.Tensor, flags: dict[int, int]) -> tf.Operation:
        with tf.device(self._table.device):
            keys, values = tf.constant([*flags], tf.int64), tf.constant([*flags.values()], tf.int64)
            return tf.raw_ops.LookupTableInsertV2(table_handle=table, keys=keys, values=values)

    def _look(self, into_table: bool) -> tuple[bool, list[int]]:
        """Whether a message has moved since the last look, and the slots of those that wait.

        A traced step that fails leaves its flags up, and runs no code of ours that could lower
        them. So the message that moved last comes first, as the others may be from such a step.

        Messages also move while we look. So we clear `_MOVED` only where we have just seen it set.
        Elsewhere that could erase a move unseen, and the timeout would end a healthy step.
        """
        sources = {"eager": dict(self._eager_flags)}
        if sources["eager"].get(_MOVED):
            self._eager_flags[_MOVED] = 0
        if native := library.if_loaded():
            sources["native"] = dict(enumerate(native.waiting))
            if sources["native"][_MOVED]:
                native.waiting[_MOVED] = 0
        if into_table:
            with tf.device(self._table.device):
                kinds = {"Tkeys": tf.int64, "Tvalues": tf.int64}
                slots, flags = tf.raw_ops.LookupTableExportV2(table_handle=self._table, **kinds)
            sources["table"] = dict(zip(slots.numpy(), flags.numpy(), strict=True))
            if sources["table"].get(_MOVED):
                self._set(self._table, {_MOVED: 0})
        moved = {name: own[_MOVED] for name, own in sources.items() if own.get(_MOVED)}
        self._moved_last |= moved
        raised = {slot for own in sources.values() for slot in own if own[slot]}
        ordered = dict.fromkeys([*self._moved_last.values(), *sorted(raised)])
        return bool(moved), [slot for slot in ordered if slot in raised and slot in self._texts]

    def _watch(self) -> None:
        last_move, began, aborted = time.monotonic(), dict[Hashable, float](), False
        while not self._stop.wait(PERIOD):
            now = time.monotonic()
            # A step may also hang outside our messages, as in the optimizer's all-reduce.
            began = {call: began.get(call, now) for call in running_calls()}
            earliest = min(began.values(), default=now)
            moved, waiting = self._look(into_table=earliest < now)
            last_move = now if moved else last_move
            if now - last_move >= PATIENCE:
                self._tell(waiting, f"has had no answer for {now - last_move:.0f} s")
            if self._timeout is None:
                continue
            overdue = now - max(last_move, earliest) - self._timeout
            if overdue >= 0 and not aborted:
                abort_collectives(verdict := self._verdict(waiting))
                links.abort_all(verdict)
            if overdue >= GRACE:  # The all-reduce of Horovod or a user cannot be aborted.
                logger.error(f"{self._verdict(waiting)} Ending this process.")
                os._exit(1)
            aborted = overdue >= 0

    def _verdict(self, waiting: list[int]) -> str:
        texts = [self._texts[slot].replace("{state}", "is waiting") for slot in waiting[:1]]
        timed_out = (
            f"The step timed out: no statistics have moved for {TIMEOUT}={self._timeout:g} s."
        )
        return " ".join([timed_out, *texts])

    def _finish(self) -> None:
        """TensorFlow's and Horovod's own errors, which may have ended the job, name no layer."""
        self._stop.set()
        self._thread.join()
        self._tell(self._look(into_table=True)[1], "never had an answer")

    def _tell(self, slots: list[int], state: str) -> None:
        for slot in set(slots) - self._told:
            self._told.add(slot)
            logger.warning(self._texts[slot].replace("{state}", state))


@dataclass
class _Watch:
    watchdog: Watchdog
    slot: int
    left: list[tf.Operation | None] = field(default_factory=list)

    def leave(self, sealed: tf.Tensor) -> None:
        self.left.append(self.watchdog.flag(self.slot, True, [sealed]))

    def arrive(self, total: tf.Tensor) -> None:
        while self.left:
            effects.must_run(self.watchdog.flag(self.slot, False, [self.left.pop(), total]))

    def fail(self, error: BaseException) -> None:
        if tf.executing_eagerly():
            self.watchdog.give_up(self.slot, error)


@functools.cache
def shared() -> Watchdog:
    """This process's. It starts with the first message to another process."""
    return Watchdog()


def _handle() -> tf.Tensor:
    """The table of flags.

    A variable would need its initialiser to run first, wherever a stored graph is loaded. A table
    does not.
    """
    kinds = {"key_dtype": tf.int64, "value_dtype": tf.int64}
    # If a user compiles a function around a trace that holds our messages, this is the first op
    # that XLA refuses. Its error shows the op's name, so the name gives the cure.
    name = "syncnorm_needs_jit_compile_False"
    return tf.raw_ops.MutableHashTableV2(shared_name="tf_syncnorm_waiting", name=name, **kinds)


def _timeout() -> float | None:
    value = os.environ.get(TIMEOUT, "").strip() or "0"
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    if not seconds >= 0:
        raise ValueError(
            f"The environment variable {TIMEOUT} must be a number of seconds, such as 300, or 0 "
            f"for no limit. Received: {TIMEOUT}={value!r}"
        )
    return seconds or None
