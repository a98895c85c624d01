"""What TensorFlow is doing with the ops that are being made, and XLA's barrier."""

import contextlib
import inspect
import sys
from collections.abc import Hashable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager import context, record


def in_xla() -> bool:
    """Whether the caller is being traced for XLA, by `jit_compile=True` or for a TPU."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def all_reduces_in_xla(strategy: tf.distribute.Strategy) -> bool:
    """Whether `strategy`, here and now, emits an all-reduce that XLA really performs."""
    return not strategy.extended._use_merge_call()


def recording() -> bool:
    """Whether a gradient tape is open."""
    return bool(record.could_possibly_record())


def instrumented() -> bool:
    """Whether a debugger, such as `enable_check_numerics`, adds ops of its own to each op."""
    return bool(context.context().op_callbacks)


def redefine(function: Any) -> None:
    """Puts back a concrete function that an exporter has deleted, as a failed freeze does.

    A new trace would not do: the finaliser of the old one raises if its definition is gone.
    """
    runtime = context.context()
    if not runtime.has_function(function.name):
        for definition in (*function.graph.as_graph_def().library.function, function.function_def):
            if not runtime.has_function(definition.signature.name):
                runtime.add_function_def(definition)


def recomputing() -> bool:
    """Whether `tf.recompute_grad` is repeating a forward pass."""
    return _called_from("inner_recompute_grad")


def vectorizing() -> bool:
    """Whether `tf.vectorized_map` or `tape.jacobian` is tracing the body of its loop."""
    return _called_from("_pfor_impl")


def in_custom_gradient() -> bool:
    """Whether `tf.custom_gradient` or `tf.recompute_grad` is tracing a forward pass."""
    return _called_from("_graph_mode_decorator")


def _called_from(function: str) -> bool:
    """For the parts of TensorFlow that set no flag."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != function:
        frame = frame.f_back
    return frame is not None


@contextlib.contextmanager
def outside_everything() -> Iterator[None]:
    """Eager execution, from inside any graph."""
    with context.eager_mode(), record.stop_recording():
        yield


def unrecorded() -> Any:
    """A context in which no tape records."""
    return record.stop_recording()


def running_calls() -> list[Hashable]:
    """The blocking calls into TensorFlow that threads are in. Each stays equal while it lasts."""
    blocking = ("quick_execute", "_numpy", "wait", "collective_reduce_v2")
    return [
        (frame, frame.f_lasti)
        for frame in sys._current_frames().values()
        if frame.f_code.co_name.startswith("horovod_")
        or (frame.f_code.co_name in blocking and "tensorflow" in frame.f_globals["__name__"])
    ]


def abort_collectives(message: str) -> None:
    """Makes a strategy's collectives in this process fail, now and from now on."""
    context.context().abort_collective_ops(tf.errors.DEADLINE_EXCEEDED, message)


def must_run(*ops: Any) -> None:
    """The backward graph of a tape around a function runs only the ops that its results need."""
    graph = tf.compat.v1.get_default_graph()
    if tf.inside_function() and not getattr(graph, "_add_control_dependencies", False):
        graph.control_outputs.extend(ops)


def barrier(value: tf.Tensor) -> tf.Tensor:
    """`value`, which XLA must compute once."""
    return xla.optimization_barrier(value)[0]


# TensorFlow gives the op no gradient. An override for ours alone would not survive a SavedModel.
with contextlib.suppress(KeyError):
    tf.RegisterGradient("XlaOptimizationBarrier")(lambda _, *gradients: gradients)


def with_padding(value: tf.Tensor) -> tf.Tensor:
    """`value` at its full size, where XLA has padded an axis, as it does a TPU's short batch."""
    whole = value
    for axis in (a for a, size in enumerate(value.shape) if size is None):
        whole = xla.remove_dynamic_dimension_size(whole, axis)
    whole.set_shape(value.shape)
    return whole
