"""Keeps a trace that holds native ops out of the functions that XLA compiles.

A `tf.function` keeps its trace, and hands it to any later caller, a compiled one too. XLA does not
know the native ops. On a TPU, TensorFlow traces such an inner function anew, because the TPU's
context asks for that (`make_function_context` in TensorFlow's `function_context.py`). Here the
context of `jit_compile=True` asks for the same, and the new trace then takes the ordinary ops.
"""

import functools

import wrapt


@functools.cache
def trace_anew_for_xla() -> None:
    """It holds for the whole process from now on, and for the traces that it has already."""
    wrapt.wrap_function_wrapper(
        "tensorflow.python.ops.control_flow_ops",
        "XLAControlFlowContext.RequiresUniqueFunctionRetracing",
        lambda *_: True,
    )
