"""Private parts of Horovod: the two calls beneath `hvd.join()` and `hvd.shutdown()`.

A program may have imported those functions by name, so it would be too late to wrap them.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import private


@functools.cache
def watch(before_join: Callable[[], None], before_shutdown: Callable[[], None]) -> None:
    try:
        module = sys.modules["horovod.tensorflow.mpi_ops"]
        ops, functions = module.MPI_LIB, module._basics.MPI_LIB_CTYPES
        join, shutdown = ops.horovod_join, functions.horovod_shutdown
    except (KeyError, AttributeError) as error:
        raise private.Moved(
            f"The direct exchange needs a part of Horovod that has moved: {error}. Run "
            "`python -m tf_syncnorm install-horovod --replace`, or set TF_SYNCNORM_DIRECT=0."
        ) from error

    def announced_join() -> Any:
        if tf.executing_eagerly():
            before_join()
            # A Horovod without our patch 15 would run this op once and keep the result, and so
            # return while the others still count this rank out. A new function has no result yet.
            return tf.function(lambda: join(), autograph=False).get_concrete_function()()
        # This op is stateful, and so runs after the messages before it.
        with tf.control_dependencies([tf.numpy_function(before_join, [], [])]):
            return join()

    def announced_shutdown() -> Any:
        before_shutdown()
        return shutdown()

    ops.horovod_join, functions.horovod_shutdown = announced_join, announced_shutdown
