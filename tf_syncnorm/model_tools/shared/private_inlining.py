"""`tf.config.run_functions_eagerly` for one thread. TensorFlow has it only for the process."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import names

_lock = threading.Lock()
_threads: list[int] = []
_usual: list[property] = []


@names.in_tensorflow("ops.parallel_for.control_flow_ops", "vectorized_map")
@names.in_tensorflow("eager.polymorphic_function.polymorphic_function", "_run_functions_eagerly")
@contextlib.contextmanager
def inlined_functions() -> Iterator[None]:
    """In this thread, a `tf.function` neither replays an old trace nor keeps a new one."""
    function = tf.__internal__.function.Function
    with _lock:
        if not _threads:
            _usual.append(function._run_functions_eagerly)
            function._run_functions_eagerly = property(_inlines)
        _threads.append(threading.get_ident())
    try:
        yield
    finally:
        with _lock:
            _threads.remove(threading.get_ident())
            if not _threads:
                function._run_functions_eagerly = _usual.pop()


def _inlines(function: Any) -> bool:
    # `tf.vectorized_map` works by rewriting the trace of a function of its own, which must
    # therefore still be traced.
    module = getattr(function.python_function, "__module__", None) or ""
    here = threading.get_ident() in _threads and not module.endswith(
        "parallel_for.control_flow_ops"
    )
    return here or tf.config.functions_run_eagerly()
