"""Recognises the parts of TensorFlow that set no flag while they run, by their stack frames."""

import sys
import threading
import traceback
from types import FrameType

from tf_syncnorm._compat import names


@names.in_tensorflow("ops.custom_gradient", "inner_recompute_grad")
def recomputing() -> bool:
    """Whether `tf.recompute_grad` is repeating a forward pass."""
    return called_from("inner_recompute_grad")


@names.in_tensorflow("ops.parallel_for.control_flow_ops", "_pfor_impl")
def vectorizing() -> bool:
    """Whether `tf.vectorized_map` or `tape.jacobian` is tracing the body of its loop."""
    return called_from("_pfor_impl")


@names.in_tensorflow("ops.custom_gradient", "_graph_mode_decorator")
def in_custom_gradient() -> bool:
    """Whether `tf.custom_gradient` or `tf.recompute_grad` is tracing a forward pass."""
    return called_from("_graph_mode_decorator")


@names.in_tensorflow("eager.polymorphic_function.tracing_compilation", "trace_function")
@names.in_tensorflow("ops.custom_gradient", "inner")
def reuses_trace() -> bool:
    """Whether the caller is being traced in a `tf.function` that `tf.recompute_grad` runs twice.

    The second run replays the trace and runs no Python, so `recomputing` is never asked in it.
    """
    tracing = _find("trace_function", sys._getframe())
    callers = traceback.walk_stack(tracing) if tracing else ()
    return any(
        frame.f_code.co_name == "inner" and frame.f_globals["__name__"].endswith("custom_gradient")
        for frame, _ in callers
    )


def called_from(function: str) -> bool:
    """Whether a function of that name is among the callers. Declare a private one with `names`."""
    return _find(function, sys._getframe()) is not None


def top_frames() -> list[FrameType]:
    """The frame that each thread is running.

    Python 3.11 makes these frame objects while it holds a lock, and can deadlock if one of those
    allocations starts the garbage collector (python/cpython#106883). To switch the collector off
    would race with a program that switches it too. But a collection starts only when the number of
    containers that were made, less those that were freed, passes a threshold. So we free more
    containers than the call will make, with nothing in between that lets another thread run.
    """
    # Sets, because Python keeps freed lists, tuples and dicts for reuse, and does not count them.
    spare: list[set[None]] = [set() for _ in range(threading.active_count() + 64)]
    del spare
    return list(sys._current_frames().values())


def _find(function: str, frame: FrameType | None) -> FrameType | None:
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame
