"""Says which layer is waiting, when no message between processes has moved for a while.

A waiting step is inside TensorFlow, where Python cannot see it. So each message sets a flag in a
small table on the host as it leaves, and clears it as it returns. Nothing in the step waits for
those ops. A thread reads the table.
"""

import atexit
import functools
import logging
import threading

import tensorflow as tf

from tf_syncnorm._compat import tracing

PERIOD = 30.0
_SLOTS = 8192
_MOVED = 0  # The slot that every message sets, and the thread clears.

logger = logging.getLogger("tf_syncnorm")


class Watchdog:
    def __init__(self) -> None:
        self._slots: dict[str, int] = {}
        self._texts: dict[int, str] = {}
        self._told: set[str] = set()
        self._stop = threading.Event()
        with tracing.outside_everything(), tf.device("CPU:0"):
            self._table = tracing.bare_variable(tf.zeros(_SLOTS, tf.int64))
        self._thread = threading.Thread(target=self._watch, name="tf_syncnorm", daemon=True)
        self._thread.start()
        atexit.register(self._finish)

    def flag(self, text: str, waiting: bool, after: list[tf.Tensor | tf.Operation]) -> tf.Operation:
        """Notes, once `after` is computed, whether the message that `text` describes is waiting."""
        slot = self._slots.setdefault(text, 1 + len(self._slots) % (_SLOTS - 1))
        self._texts[slot] = text
        with tf.device(self._table.device), tf.control_dependencies(after):
            return self._set({_MOVED: 1, slot: int(waiting)})

    def _set(self, flags: dict[int, int]) -> tf.Operation:
        values = tf.constant(list(flags.values()), tf.int64)
        return tf.raw_ops.ResourceScatterUpdate(
            resource=self._table, indices=list(flags), updates=values
        )

    def _watch(self) -> None:
        while not self._stop.wait(PERIOD):
            self._report(f"has had no answer for over {PERIOD:g} s", if_still=True)
            with tf.device(self._table.device):
                self._set({_MOVED: 0})

    def _finish(self) -> None:
        """TensorFlow's and Horovod's own errors, which may have ended the job, name no layer."""
        self._stop.set()
        self._thread.join()
        self._report("never had an answer", if_still=False)

    def _report(self, state: str, if_still: bool) -> None:
        with tf.device(self._table.device):
            flags = tf.raw_ops.ReadVariableOp(resource=self._table, dtype=tf.int64).numpy()
        if if_still and flags[_MOVED]:
            return
        for slot, text in list(self._texts.items()):
            if flags[slot] and text not in self._told:
                self._told.add(text)
                logger.warning(text.replace("{state}", state))


@functools.cache
def shared() -> Watchdog:
    """This process's. It starts with the first message to another process."""
    return Watchdog()
