"""Values that a `tf.function` takes anew from Python at each of its calls.

TensorFlow gives its own collectives their instance keys in this way: see `capture_call_time_value`
in tensorflow/python/framework/func_graph.py.
"""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import names


def at_call(scalar: Callable[[], tf.Tensor], dtype: tf.DType, shared_by: Any = None) -> tf.Tensor:
    """A tensor that holds what `scalar()` returns, asked anew at each call of the outermost
    function.

    Requests with the same `shared_by` get one tensor, for which `scalar` runs once.
    """
    with _function_graph().as_default() as graph:
        return graph.capture_call_time_value(scalar, tf.TensorSpec([], dtype), shared_by)


@names.in_tensorflow("eager.polymorphic_function.concrete_function", "__backward_")
def can_take_at_call() -> bool:
    """False while the gradient of a function is traced for a tape around its call.

    The tape calls that gradient with a fixed list of arguments, which leaves out such values.
    """
    return not _function_graph().name.startswith("__backward_")


def drawn_so_far() -> int:
    """How many keys, and other values of `at_call`, the function that is being traced takes."""
    return len(_function_graph().deferred_internal_captures)


def _function_graph() -> Any:
    graph = tf.compat.v1.get_default_graph()
    while graph.is_control_flow_graph:
        graph = graph.outer_graph
    return graph
