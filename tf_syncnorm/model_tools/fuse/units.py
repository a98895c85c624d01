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
    """A unit for each call of `norms`, with whatever that call could take in, which may be nothing.

    `outputs` are the model's, and `masked` holds the ids of the tensors that may have a mask.
    """
    sole = rewiring.only_readers(nodes, outputs)
    calls, final = Counter(node.layer for node in nodes), set(map(id, outputs))

    def only_reader(node: Node) -> Node | None:
        # An output has the name of its layer, so if we fuse that layer away, an identity must take
        # its name. That is impossible if the layer stays in the model for another call.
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
    """The `units` of one norm, without their activations unless all have the same one.

    A shortcut is an argument of each call, but the activation is a setting of the layer.
    """
    kinds = [unit.activation and _kind(unit.activation.layer) for unit in units]
    alike = all(kind == kinds[0] for kind in kinds)
    return [unit if alike else unit._replace(activation=None) for unit in units]


def _kind(layer: Layer) -> Any:
    """A value that is equal for two activation layers if they compute the same function."""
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
    # The layer may be used elsewhere in the model too. If the norm held that very object, Keras
    # would save it as a shared one, so the norm gets a copy.
    return type(layer).from_config(layer.get_config())


def _can_add(norm: Node, add: Node, masked: set[int]) -> bool:
    """Whether `add` is a plain sum of the norm's output and one tensor like it."""
    if not (type(add.layer) is keras.layers.Add or private_graphs.is_plus(add.layer)):
        return False
    # A norm can have only one shortcut, which is its fourth argument or a keyword. And it passes on
    # only its input's mask, where an `Add` would merge the masks of both terms.
    (y,) = norm.outputs
    return (
        _can_follow(norm, add)
        and len(add.inputs) == 2
        and len(norm.args) <= 3
        and norm.kwargs.get("shortcut") is None
        and all(tuple(x.shape) == tuple(y.shape) and x.dtype == y.dtype for x in add.inputs)
        and all(type(x) is type(y) and not getattr(x, "sparse", False) for x in add.inputs)
        and not masks.reach(add, masked)
    )


def _can_activate(norm: Node, node: Node, masked: set[int]) -> bool:
    """Whether `node` is an activation that gives the same result inside the norm.

    A `Softmax` layer leaves out the masked elements, but a norm hands its activation no mask.
    """
    return (
        type(node.layer) in ACTIVATION_LAYERS
        and _can_follow(norm, node)
        and len(node.inputs) == 1
        and not node.layer.weights
        and not (type(node.layer) is keras.layers.Softmax and masks.reach(node, masked))
    )


def _can_follow(norm: Node, node: Node) -> bool:
    """What an addition and an activation both need, in order to move into the norm.

    The norm must have no activation yet, since that comes last. The dtypes must agree. And neither
    may have an activity regularizer, which would then see another value, or be lost.
    """
    dtype = norm.layer.compute_dtype
    return (
        activation_of(norm.layer) is None
        and all(getattr(n.layer, "activity_regularizer", None) is None for n in (norm, node))
        and (private_graphs.is_plus(node.layer) or node.layer.compute_dtype == dtype)
        and node.outputs[0].dtype == dtype
    )
