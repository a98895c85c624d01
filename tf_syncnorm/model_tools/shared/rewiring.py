"""What `fuse` and `strip` share: each reads the graph of a model, and builds another like it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tf_syncnorm._compat import keras, models
from tf_syncnorm._compat.models import Layer, is_stock
from tf_syncnorm.model_tools.shared import private_graphs
from tf_syncnorm.model_tools.shared.private_graphs import Node

# `fuse` and `strip` return a plain `keras.Model`. If a subclass overrides one of these methods, the
# plain model would lack that code, and give other outputs.
INFERENCE = ("__call__", "call", "compute_mask", "predict", "predict_step")
# The start of the names of the layers that `fuse` adds only to keep the weights in order.
PADDING = "keep_order_"
# Takes a node and the new values of its arguments, and returns the new values of its outputs.
RunNode = Callable[[Node, Sequence[Any], dict[str, Any]], Any]


def obstacle(model: Layer, methods: Collection[str] = INFERENCE) -> str | None:
    """Why no plain model could stand for `model` in these `methods`, or None.

    The answer completes a sentence whose subject is the model, such as "has no known input".
    """
    if not models.has_graph(model):
        unbuilt = isinstance(model, keras.Sequential)
        return "has no known input" if unbuilt else "calls its layers in its own code"
    own = {name for kind in type(model).__mro__ if not is_stock(kind) for name in vars(kind)}
    return next((f"has its own `{name}`" for name in sorted(own.intersection(methods))), None)


def only_readers(nodes: Sequence[Node], outputs: Sequence[Any]) -> Callable[[Node], Node | None]:
    """Returns a function that gives, for a node, the one node that reads its one output, or None.

    Two nodes can be merged only if nothing else needs the value between them. An output of the
    model counts as a reader too.
    """
    readers: defaultdict[int, list[Node | None]] = defaultdict(list)
    for node in nodes:
        for x in node.inputs:
            readers[id(x)].append(node)
    for y in outputs:
        readers[id(y)].append(None)

    def only_reader(node: Node) -> Node | None:
        found = readers[id(node.outputs[0])]
        return found[0] if len(found) == len(node.outputs) == 1 else None

    return only_reader


def replay(
    model: Layer,
    nodes: Sequence[Node],
    name: str,
    run_node: RunNode,
    onward: Callable[[Node, Any], Any] = lambda _, y: y,
) -> Layer:
    """Builds a functional model like `model`, by running `run_node` on each of `nodes` in turn.

    Later nodes read `onward(node, y)` in place of an output `y`, which lets `fuse` put layers in
    between. If `y` is an output of the model, the new model returns `y` itself.
    """
    values = {id(x): private_graphs.new_input(x) for x in model.inputs}
    read = dict(values)
    for node in nodes:
        args, kwargs = private_graphs.map_tensors(
            lambda x: read.get(id(x), x), (node.args, node.kwargs)
        )
        results = private_graphs.flatten(run_node(node, args, kwargs))
        for old, y in zip(node.outputs, results, strict=True):
            values[id(old)], read[id(old)] = y, onward(node, y)
    inputs, outputs = private_graphs.map_tensors(
        lambda x: values[id(x)], private_graphs.ends(model)
    )
    new = keras.Model(inputs, outputs, name=name)
    private_graphs.copy_settings(model, new)
    return new
