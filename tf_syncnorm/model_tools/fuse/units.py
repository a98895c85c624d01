"""Finds, in one graph, the additions and activations that norm layers can take in."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers.epilogue import ACTIVATION_LAYERS, activation_of
from tf_syncnorm.model_tools.shared import masks, private_graphs, rewiring
from tf_syncnorm.model_tools.shared.private_graphs import Node


class Unit(NamedTuple):
    """A call of a norm layer, and the nodes after it that it takes in."""

    norm: Node
    add: Node | None = None
    activation: Node | None = None

    @property
    def last(self) -> Node:
        return self.activation or self.add or self.norm

    @property
    def shortcut(self) -> Any:
        terms = self.add.inputs if self.add else ()
        return next((x for x in terms if x is not self.norm.outputs[0]), None)


def find(
    nodes: Sequence[Node], outputs: Sequence[Any], norms: Collection[Layer], masked: set[int]
) -> dict[Layer, list[Unit]]:
    """A unit for each call of those `norms` that can take something in."""
    sole = rewiring.only_readers(nodes, outputs)
    calls, final = Counter(node.layer for node in nodes), set(map(id, outputs))

    def only_reader(node: Node) -> Node | None:
        # An output has the name of its layer. If the layer is called elsewhere too, then no other
        # can take that name.
        after = sole(node)
        return None if after and id(after.outputs[0]) in final and calls[after.layer] > 1 else after

    units: defaultdict[Layer, list[Unit]] = defaultdict(list)
    for norm in (node for node in nodes if node.layer in norms):
        add = only_reader(norm)
        add = add if add and _can_add(norm, add, masked) else None
        after = only_reader(add or norm)
        after = after if after and _can_activate(norm, after, masked) else None
        units[norm.layer].append(Unit(norm, add, after))
    return units


def agreed(units: Sequence[Unit]) -> list[Unit]:
    """The calls of one layer have their own shortcuts, but can have only one activation."""
    kinds = [unit.activation and _kind(unit.activation.layer) for unit in units]
    alike = all(kind == kinds[0] for kind in kinds)
    return [unit if alike else unit._replace(activation=None) for unit in units]


def _kind(layer: Layer) -> Any:
    if type(layer) is keras.layers.Activation:
        return layer.activation
    return type(layer), {**layer.get_config(), "name": None, "trainable": None}


def activation(unit: Unit) -> Any:
    """The unit's activation, as the norm's argument."""
    if unit.activation is None:
        return None
    layer = unit.activation.layer
    if type(layer) is keras.layers.Activation:
        return layer.activation
    # The layer itself may be used elsewhere too, and Keras would then save it as a shared one.
    return type(layer).from_config(layer.get_config())


def _can_add(norm: Node, add: Node, masked: set[int]) -> bool:
    if not (type(add.layer) is keras.layers.Add or private_graphs.is_plus(add.layer)):
        return False
    (y,) = norm.outputs
    return (
        _can_follow(norm, add)
        and len(add.inputs) == 2
        and len(norm.args) <= 3  # The fourth is the shortcut.
        and norm.kwargs.get("shortcut") is None
        and all(tuple(x.shape) == tuple(y.shape) and x.dtype == y.dtype for x in add.inputs)
        and all(type(x) is type(y) and not getattr(x, "sparse", False) for x in add.inputs)
        and not masks.reach(add, masked)  # An addition would merge the masks.
    )


def _can_activate(norm: Node, node: Node, masked: set[int]) -> bool:
    return (
        type(node.layer) in ACTIVATION_LAYERS
        and _can_follow(norm, node)
        and len(node.inputs) == 1
        and not node.layer.weights
        and not (type(node.layer) is keras.layers.Softmax and masks.reach(node, masked))
    )


def _can_follow(norm: Node, node: Node) -> bool:
    dtype = norm.layer.compute_dtype
    return (
        activation_of(norm.layer) is None
        and all(getattr(n.layer, "activity_regularizer", None) is None for n in (norm, node))
        and (private_graphs.is_plus(node.layer) or node.layer.compute_dtype == dtype)
        and node.outputs[0].dtype == dtype
    )
