"""Runs a kernel as an island: a compiled function in a graph that is otherwise not compiled."""

from collections.abc import Callable, Hashable
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat.tracing import redefine
from tf_syncnorm.core.context import Context

_traced: dict[Hashable, Any] = {}


def run(context: Context, kernel: Callable[..., Any], plan: Hashable, *tensors: Any) -> Any:
    """Returns `kernel(plan, *tensors)`. Each argument is a tensor, None or a tuple of those."""
    if not context.islands:
        return kernel(plan, *tensors)
    layout = tf.nest.map_structure(
        lambda t: None if t is None else tf.TensorSpec(t.shape, t.dtype), tensors
    )
    # Layers and replicas that share a function also share its compiled code.
    if (key := (kernel, plan, layout)) not in _traced:
        _traced[key] = _trace(kernel, plan, layout)
    redefine(_traced[key])
    return _traced[key](*(t for t in tf.nest.flatten(tensors) if t is not None))


def _trace(kernel: Callable[..., Any], plan: Hashable, layout: Any) -> Any:
    def flat(*present: tf.Tensor) -> Any:
        rest = iter(present)
        tensors = tf.nest.map_structure(lambda spec: None if spec is None else next(rest), layout)
        return kernel(plan, *tensors)

    flat.__name__ = f"syncnorm_{kernel.__name__}"
    specs = [spec for spec in tf.nest.flatten(layout) if spec is not None]
    with tf.init_scope():
        return tf.function(flat, autograph=False, jit_compile=True).get_concrete_function(*specs)
