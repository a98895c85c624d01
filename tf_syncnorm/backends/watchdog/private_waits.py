"""Finds the threads that wait inside TensorFlow, by private function names, and ends their wait.

A program may go for hours without a message, as when it evaluates or prepares data. So the timeout
counts only the time that a thread spends inside one and the same blocking call.
"""

import sys
import traceback
from collections.abc import Hashable
from types import FrameType

import tensorflow as tf

from tf_syncnorm._compat import names, private, stack

# Functions of TensorFlow. The last two are the eager `tf.numpy_function` and `tf.py_function`.
_BLOCKING = (
    *("quick_execute", "_numpy", "wait", "collective_reduce_v2"),
    *("py_func_common", "eager_py_func"),
)


@names.in_tensorflow("eager.execute", "quick_execute")
@names.in_tensorflow("eager.executor", "wait")
@names.in_tensorflow("framework.ops", "_numpy")
@names.in_tensorflow("ops.gen_collective_ops", "collective_reduce_v2")
@names.in_tensorflow("ops.script_ops", "py_func_common", "eager_py_func")
@names.in_tensorflow("eager.context", "abort_collective_ops")
def running_calls() -> list[Hashable]:
    """The blocking calls that threads are in. Each stays equal while it lasts."""
    # We must recognise the same call at the next look. To keep its frame would keep its callers'
    # models alive, and a frame's id is soon used again. So we leave a mark among its locals.
    return [
        (frame.f_locals.setdefault("__tf_syncnorm_call__", object()), frame.f_lasti)
        for frame in map(_blocking_call, stack.top_frames())
        if frame is not None
    ]


def _blocking_call(top: FrameType) -> FrameType | None:
    """The innermost call into Horovod, TensorFlow or a user's `Communicator` on a thread's stack.

    It need not be at the top: in an eager step, a backend such as mpi4py waits in the user's own
    Python code, which that call has entered.
    """
    # TensorFlow names the Python function of an op after the op, here Horovod's and ours.
    if top.f_code.co_name.startswith(("horovod_", "sync_norm_exchange")):
        return top
    for frame, _ in traceback.walk_stack(top):
        name, module = frame.f_code.co_name, frame.f_globals.get("__name__", "")
        if name in _BLOCKING and "tensorflow" in module:
            return frame
        if name == "all_sum" and not module.startswith("tf_syncnorm."):
            return frame
    return None


def check_horovod() -> None:
    """Raises unless an eager all-reduce of Horovod's waits where `running_calls` looks for it."""
    ops = getattr(sys.modules.get("horovod.tensorflow.mpi_ops"), "MPI_LIB", None)
    if not hasattr(ops, "horovod_allreduce"):
        raise private.Moved.of("horovod.tensorflow.mpi_ops:MPI_LIB.horovod_allreduce")


def abort_collectives(message: str) -> None:
    """Makes a strategy's collectives in this process fail, now and from now on."""
    private.eager_context().abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, message)
