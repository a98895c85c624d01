"""The private parts of TensorFlow through which `profile` looks inside the ops of a trace."""

from typing import Any

import tensorflow as tf


def subgraph(op: tf.Operation, attribute: str) -> tf.Graph:
    """The graph of the function that `op` names in `attribute`."""
    from tensorflow.python.ops import control_flow_util_v2

    # Only the graph that was traced knows the shapes of the variables that it reads.
    kept = {"body": "_body_graph", "then_branch": "_true_graph", "else_branch": "_false_graph"}
    if attribute in kept and hasattr(op, kept[attribute]):
        return getattr(op, kept[attribute])
    inputs = op.inputs[1:] if op.type.endswith("If") else op.inputs
    name = op.get_attr(attribute).name
    return control_flow_util_v2.get_func_graph(op, [x.shape for x in inputs], name)


def constant_value(tensor: tf.Tensor) -> Any:
    """Like `tf.get_static_value`, but it sees through more ops."""
    from tensorflow.python.framework import smart_cond

    return smart_cond.smart_constant_value(tensor)
