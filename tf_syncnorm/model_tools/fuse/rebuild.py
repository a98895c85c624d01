"""Builds a model again with fused units, and with its weights in the same order.

Weights files go by the order of the layers, which Keras derives from the graph whenever it
builds, loads or clones a model. A shorter branch would change that order, and two layers of one
shape would swap weights without an error. So such a branch is padded with layers that do nothing.
"""

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.model_tools.fuse.units import Unit
from tf_syncnorm.model_tools.shared import private_graphs, rewiring
from tf_syncnorm.model_tools.shared.private_graphs import Node


def stateful(layers: Sequence[Any]) -> list[Layer]:
    """Those that have a place in a weights file. Keras numbers the layers of each class there, so
    a nested model or a group norm takes a number even if it has no weights."""
    kinds = keras.Model, keras.layers.GroupNormalization
    return [x for x in layers if getattr(x, "weights", None) or isinstance(x, kinds)]


def keeps_order(unit: Unit, nodes: Sequence[Node], order: Sequence[Layer]) -> bool:
    """A norm that takes in an addition comes after the layer that gives it the shortcut."""
    shortcut, later = unit.shortcut, order[order.index(unit.norm.layer) + 1 :]
    source = next((n.layer for n in nodes if any(y is shortcut for y in n.outputs)), None)
    return source not in later


def rebuild(model: Layer, units: Sequence[Unit], new: Mapping[Layer, Layer]) -> Layer | None:
    """`model` with `units` fused and the `new` layers, or None if its order cannot be kept."""
    nodes = _with_output_names(model, _fused_nodes(model, units), units)
    if isinstance(model, keras.Sequential):
        layers = [new.get(node.layer, node.layer) for node in nodes]
        built = private_graphs.sequential_like(model, layers, model.name)
    else:
        if (delays := _delays(model, nodes)) is None:
            return None
        built = _functional(model, nodes, delays, new)
    wanted = [new.get(layer, layer) for layer in stateful(model.layers)]
    return built if stateful(built.layers) == wanted else None


def _fused_nodes(model: Layer, units: Sequence[Unit]) -> list[Node]:
    """Each unit takes the place of its last node, by which time its shortcut is ready."""
    nodes = {id(node.outputs[0]): node for node in private_graphs.nodes(model)}
    for unit in units:
        fused = unit.norm._replace(outputs=unit.last.outputs)
        if unit.add:
            # A list of one map becomes that map, which is what Keras 2 makes of it in a config.
            args, kwargs = [*map(_unlisted, fused.args)], {"shortcut": unit.shortcut}
            kwargs = {name: _unlisted(value) for name, value in fused.kwargs.items()} | kwargs
            inputs = [*fused.inputs, unit.shortcut]
            fused = fused._replace(args=tuple(args), kwargs=kwargs, inputs=inputs)
        for node in filter(None, unit):
            if node is not unit.last:
                del nodes[id(node.outputs[0])]
        nodes[id(fused.outputs[0])] = fused
    return list(nodes.values())


def _unlisted(value: Any) -> Any:
    return value[0] if isinstance(value, list | tuple) else value


def _with_output_names(model: Layer, nodes: list[Node], units: Sequence[Unit]) -> list[Node]:
    """Losses, metrics and exports call an output by the name of its layer."""
    outputs = {id(y) for y in model.outputs}
    lost = {id(u.last.outputs[0]): u.last.layer for u in units if u.last is not u.norm}
    named = []
    for node in nodes:
        y = node.outputs[0]
        if id(y) in outputs and (layer := lost.get(id(y))):
            between = object()
            named.append(node._replace(outputs=[between]))
            stand_in = private_graphs.identity(layer.name, y.dtype)
            named.append(Node(stand_in, (between,), {}, [between], [y]))
        else:
            named.append(node)
    return named


def _delays(model: Layer, nodes: Sequence[Node]) -> Counter[Layer] | None:
    """How much padding each layer needs after it."""
    wanted, delays = stateful(model.layers), Counter[Layer]()
    counted = set(wanted)
    for _ in range(2 * len(nodes)):
        order = [
            x for x in private_graphs.layer_order(nodes, model.outputs, delays) if x in counted
        ]
        if order == wanted:
            return delays
        pairs = zip(reversed(order), reversed(wanted), strict=True)
        delays[next(late for late, due in pairs if late is not due)] += 1
    return None


def _functional(
    model: Layer, nodes: Sequence[Node], delays: Counter[Layer], new: Mapping[Layer, Layer]
) -> Layer:
    taken = {layer.name for layer in model.layers}
    names = (name for n in itertools.count() if (name := f"{rewiring.PADDING}{n}") not in taken)

    def padded(node: Node, y: Any) -> Any:
        for _ in range(delays[node.layer]):
            y = private_graphs.identity(next(names), y.dtype)(y)
        return y

    def call(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return new.get(node.layer, node.layer)(*args, **kwargs)

    return rewiring.replay(model, nodes, model.name, call, padded)
