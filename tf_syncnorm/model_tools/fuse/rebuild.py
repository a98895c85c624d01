"""Builds a model again with fused units, and with its weights in the same order.

Weights files go by the order of the layers. Keras derives that order from the graph whenever it
builds, loads or clones a model: the layer with the longest path to an output comes first
(keras/src/ops/function.py, `map_graph`). Fusing shortens some paths, which could change the order,
and two layers of one shape would then swap weights without an error. So such a path is padded with
layers that do nothing.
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
    """Those of `layers` whose order matters to a weights file.

    Keras numbers the layers of each class there (keras/src/saving/saving_lib.py,
    `_save_container_state`). So a nested model or a group norm counts even if it has no weights: it
    takes up a number, which shifts those of the others in its class.
    """
    kinds = keras.Model, keras.layers.GroupNormalization
    return [x for x in layers if getattr(x, "weights", None) or isinstance(x, kinds)]


def keeps_order(unit: Unit, nodes: Sequence[Node], order: Sequence[Layer]) -> bool:
    """Whether the norm of `unit` can take in its addition and keep its place in `order`.

    The norm will then read the shortcut, and so must come after the layer that gives it. If that
    layer comes later now, no padding can help.
    """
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
    """The nodes of `model`, with the nodes of each unit merged into one call of its norm.

    That call takes the place of the unit's last node, because only by then is the shortcut ready.
    """
    nodes = {id(node.outputs[0]): node for node in private_graphs.nodes(model)}
    for unit in units:
        fused = unit.norm._replace(outputs=unit.last.outputs)
        if unit.add:
            # The norm may be called on a list of one map, and the shortcut must have the form of
            # the input. So both become plain tensors. Keras 2 would unpack such a list in a config
            # anyway (tf_keras/src/engine/node.py, `Node.serialize`).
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
    """`nodes`, with an identity wherever a layer that gave an output has been fused away.

    Losses, metrics and exports call an output by the name of its layer, so the identity takes that
    name.
    """
    outputs = {id(y) for y in model.outputs}
    lost = {id(u.last.outputs[0]): u.last.layer for u in units if u.last is not u.norm}
    named = []
    for node in nodes:
        y = node.outputs[0]
        if id(y) in outputs and (layer := lost.get(id(y))):
            # `replay` knows tensors only by their ids, so any object can stand for a new one.
            between = object()
            named.append(node._replace(outputs=[between]))
            stand_in = private_graphs.identity(layer.name, y.dtype)
            named.append(Node(stand_in, (between,), {}, [between], [y]))
        else:
            named.append(node)
    return named


def _delays(model: Layer, nodes: Sequence[Node]) -> Counter[Layer] | None:
    """How many identities must follow each layer to restore the order, or None if we find no way.

    An identity after a layer lengthens its path to the outputs, and so moves it forward in the
    order. In each round we compare the orders from their ends, and move the first layer that comes
    too late.
    """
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
    """The new functional model, with `delays[layer]` identities after each layer."""
    taken = {layer.name for layer in model.layers}
    names = (name for n in itertools.count() if (name := f"{rewiring.PADDING}{n}") not in taken)

    def padded(node: Node, y: Any) -> Any:
        for _ in range(delays[node.layer]):
            y = private_graphs.identity(next(names), y.dtype)(y)
        return y

    def call(node: Node, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return new.get(node.layer, node.layer)(*args, **kwargs)

    return rewiring.replay(model, nodes, model.name, call, padded)
