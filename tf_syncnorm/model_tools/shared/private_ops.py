"""The private parts of TensorFlow through which `profile` looks inside the ops of a trace."""

from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import names, private


@names.in_tensorflow("ops.while_v2", "_body_graph")
@names.in_tensorflow("ops.cond_v2", "_true_graph", "_false_graph")
def subgraph(op: tf.Operation, attribute: str) -> tf.Graph:
    """The graph of the function that `op` names in `attribute`."""
    # Only the graph that was traced knows the shapes of the variables that it reads.
    kept = {"body": "_body_graph", "then_branch": "_true_graph", "else_branch": "_false_graph"}
    if attribute in kept and hasattr(op, kept[attribute]):
        return getattr(op, kept[attribute])
    inputs = op.inputs[1:] if op.type.endswith("If") else op.inputs
    name = op.get_attr(attribute).name
    return private.get_func_graph(op, [x.shape for x in inputs], name)


def constant_value(tensor: tf.Tensor) -> Any:
    """Like `tf.get_static_value`, but it sees through more ops."""
    return private.smart_constant_value(tensor)
