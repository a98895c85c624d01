"""Keeps a trace that holds native ops out of the functions that XLA compiles.

A `tf.function` keeps its trace, and hands it to any later caller, a compiled one too. XLA does not
know the native ops. So such a caller gets a second trace, which takes the ordinary ops. Every other
function keeps its one trace: a new one would cost time, and run the user's Python again.
"""

import dataclasses
import itertools
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import patches, tracing


def trace_anew_for_xla() -> None:
    """It holds for the whole process from now on."""
    patches.wrap(
        "tensorflow.python.eager.polymorphic_function.tracing_compilation",
        "_maybe_define_function",
        _without_native_ops,
    )


def _without_native_ops(find_or_trace: Any, _: Any, args: Any, kwargs: Any) -> Any:
    trace = find_or_trace(*args, **kwargs)
    if tf.executing_eagerly() or not (tracing.in_xla() and _has_native_ops(trace.graph)):
        return trace
    # TensorFlow uses `scope_type` only as a part of the key under which it keeps a trace.
    *given, options = args
    return find_or_trace(
        *given, dataclasses.replace(options, scope_type=(options.scope_type, "xla"))
    )


def _has_native_ops(graph: tf.Graph) -> bool:
    own = (op.type for op in graph.get_operations())
    called = (node.op for f in graph._functions.values() for node in f.cached_definition.node_def)
    return any(kind.startswith("SyncNorm") for kind in itertools.chain(own, called))
