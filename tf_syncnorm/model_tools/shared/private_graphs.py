"""Reads the graph of a functional or Sequential model, and helps to build one like it."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, names
from tf_syncnorm._compat.models import Layer, graph_holder, is_stock


class Node(NamedTuple):
    """One call of a layer, or of a Keras 3 operation, and its symbolic tensors."""

    layer: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Any]
    outputs: list[Any]


# Keras 3 goes through an `OrderedDict` in its own order, where `tf.nest` sorts the keys. The
# outputs of a node are in Keras's order, so whatever is paired with them must be too.
_nest = keras.tree if KERAS_3 else tf.nest
flatten, map_tensors = _nest.flatten, _nest.map_structure


def nodes(model: Layer) -> list[Node]:
    """In the order in which the model runs them."""
    by_depth = graph_holder(model)._nodes_by_depth
    inner = (n for depth in sorted(by_depth, reverse=True) for n in by_depth[depth])
    return [_read(node) for node in inner if not node.is_input]


def calls(layer: Layer) -> list[Node]:
    """Those of `layer` in all functional models."""
    return [_read(node) for node in layer._inbound_nodes]


def _read(node: Any) -> Node:
    outputs = flatten(node.outputs)
    if KERAS_3:
        given = node.arguments
        return Node(node.operation, given.args, given.kwargs, node.input_tensors, outputs)
    return Node(node.layer, node.call_args, node.call_kwargs, node.keras_inputs, outputs)


def ends(model: Layer) -> tuple[Any, Any]:
    """The model's inputs and outputs, nested as it was given them."""
    graph = graph_holder(model)
    if KERAS_3:
        return graph._inputs_struct, graph._outputs_struct
    return graph._nested_inputs, graph._nested_outputs


def new_input(like: Any) -> Any:
    layer = like._keras_history[0]
    return type(layer).from_config(layer.get_config()).output


@names.in_keras_2("engine.base_layer", "AddLoss", "AddMetric")
def has_extras(model: Layer) -> bool:
    """Whether the model has weights, losses or metrics that no layer of its graph accounts for."""
    inside = {id(w) for node in nodes(model) for w in getattr(node.layer, "weights", ())}
    # Keras 2 counts the variables of compiled metrics as weights in some versions.
    inside |= {id(w) for metric in model.metrics for w in metric.variables}
    weights = [*model.weights, *(w for _, layer in _attached(model) for w in layer.weights)]
    if model.activity_regularizer is not None or any(id(w) not in inside for w in weights):
        return True
    added = any(type(node.layer).__name__ in ("AddLoss", "AddMetric") for node in nodes(model))
    return not KERAS_3 and (added or bool(model._callable_losses))


def key_attribute(model: Layer) -> str | None:
    """Keras 2 may file a layer's weights under an attribute that holds it, and not by position."""
    return None if KERAS_3 else next((name for name, _ in _attached(model)), None)


def _attached(model: Layer) -> list[tuple[str, Layer]]:
    public = ((name, value) for name, value in vars(model).items() if not name.startswith("_"))
    found = ((name, x) for name, value in public for x in tf.nest.flatten(value))
    return [(name, x) for name, x in found if isinstance(x, keras.layers.Layer)]


@names.in_keras_3("ops.numpy", "Add")
@names.in_keras_2("layers.core.tf_op_layer", "TFOpLambda")
def is_plus(layer: Any) -> bool:
    """Whether this is what `x + y` leaves in a graph."""
    kind = type(layer)
    if KERAS_3:
        return kind.__name__ == "Add" and is_stock(kind) and not issubclass(kind, keras.Layer)
    return kind.__name__ == "TFOpLambda" and layer.symbol in ("__operators__.add", "math.add")


def identity(name: str, dtype: Any) -> Layer:
    """A layer that adds no op. Keras 2's `Identity` would add one, and drop the mask."""
    options = {"name": name, "dtype": tf.as_dtype(dtype).name}
    return keras.layers.Identity(**options) if KERAS_3 else keras.layers.Activation(None, **options)


def is_identity(layer: Any) -> bool:
    if type(layer) is keras.layers.Activation:
        return layer.activation is keras.activations.linear
    return type(layer) is keras.layers.Identity


def is_ragged(x: Any) -> bool:
    """Whether a symbolic tensor stands for a ragged one."""
    spec = getattr(x, "type_spec", None)
    return getattr(x, "ragged", False) or isinstance(spec, tf.RaggedTensorSpec)


def sequential_like(model: Layer, layers: list[Layer], name: str) -> Layer:
    x, _ = ends(model)
    if KERAS_3 or model._has_explicit_input_shape:
        new = keras.Sequential([*map(new_input, flatten(x)), *layers], name=name)
    else:  # Without an `Input`, Keras 2's model goes on to accept other shapes.
        new = keras.Sequential(layers, name=name)
        new._build_graph_network_for_inferred_shape(x.shape, x.dtype)
        new.built = True
    copy_settings(model, new)
    return new


@names.in_keras_3("layers.layer", "_trainable", "_dtype_policy", "_supports_masking")
@names.in_keras_3("models.functional", "_manual_input_spec")
@names.in_keras_2("engine.base_layer", "_trainable", "_dtype_policy", "_supports_masking")
@names.in_keras_2("engine.functional", "_manual_input_spec")
def copy_settings(model: Layer, new: Layer) -> None:
    """The public setters would pass these on to the layers, which `model` has too."""
    for name in ("_trainable", "_dtype_policy", "_manual_input_spec", "_supports_masking"):
        if name in vars(model):
            vars(new)[name] = vars(model)[name]


def layer_order(nodes: Sequence[Node], outputs: Sequence[Any], delays: Counter[Any]) -> list[Any]:
    """The order that Keras would give to the layers of a graph, and so to their weights.

    The layer with the longest path to an output is first. Among equals, it is the one that a
    depth-first search from the outputs meets first. `delays` counts further layers after each.
    """
    source = {id(y): index for index, node in enumerate(nodes) for y in node.outputs}
    # Depths: of layers in the order that they are met, and of nodes in the order that they finish.
    met: dict[Any, int] = {}
    finished: dict[int, int] = {}

    def search(tensors: Sequence[Any]) -> None:
        for x in tensors:
            if (index := source.get(id(x))) is not None and index not in finished:
                met.setdefault(nodes[index].layer, 0)
                search(nodes[index].inputs)
                finished[index] = 0

    search(outputs)
    for index in reversed(finished):
        layer = nodes[index].layer
        met[layer] = max(met[layer], finished[index])
        for before in (source[id(x)] for x in nodes[index].inputs if id(x) in source):
            finished[before] = max(finished[before], met[layer] + 1 + delays[nodes[before].layer])
    return sorted(met, key=lambda layer: -met[layer])
