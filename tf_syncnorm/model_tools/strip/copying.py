"""Copies a model layer by layer. Unwrapping and folding each change some calls on the way."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat import keras, models
from tf_syncnorm._compat.models import Layer, descendants, is_stock
from tf_syncnorm.model_tools.shared import private_graphs, rewiring, tree
from tf_syncnorm.model_tools.shared.private_graphs import Node

# `apply(layer, *args, **kwargs)` adds a call of a new layer to the model that is being built.
Apply = Callable[..., Any]


class Copying:
    """One copy of the model that `found` describes. A layer that it shares stays one layer."""

    def __init__(self, found: tree.Found) -> None:
        self.found, self.model = found, next(iter(found))
        self.names = Counter(layer.name for layer in found)
        self.copies: dict[Any, Layer] = {}
        # An output has the name of its layer, so the last layer that replaces it needs that name.
        self.final = {
            node.layer
            for model in filter(models.has_graph, found)
            for node in private_graphs.nodes(model)
            if any(y is output for y in node.outputs for output in model.outputs)
        }
        self.fills: list[Callable[[], None]] = []  # A layer has no weights until it is called.

    def run(self) -> Layer:
        new = self.copy(self.model)
        for fill in self.fills:
            fill()
        return new

    def copy_node(
        self, apply: Apply, node: Node, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """What takes the place of `node`, given the new values of its arguments."""
        return apply(self.copy(node.layer), *args, **kwargs)

    def copy(self, layer: Any, name: str | None = None) -> Any:
        if not isinstance(layer, keras.layers.Layer):
            return layer  # An operation of Keras 3, which has no state.
        if layer not in self.copies:
            make = self._layer if rewiring.obstacle(layer) else self._model
            self.copies[layer] = make(layer, name or layer.name)
        return self.copies[layer]

    def fresh(self, name: str) -> str:
        """`name`, with a number if any other layer has it."""
        numbered = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
        name = next(own for own in numbered if own not in self.names)
        self.names[name] += 1
        return name

    def with_mask(self, apply: Apply, y: Any, mask: Any) -> Any:
        """Of Keras's own layers, only a model attaches a given mask and leaves the values alone."""
        x = keras.Input(y.shape[1:], dtype=y.dtype)
        same = private_graphs.identity(self.fresh("masked"), y.dtype)(x)
        model = keras.Model(x, same, name=self.fresh("keep_mask"))
        model.supports_masking = True  # Or Keras 3 would warn, wrongly, that the mask is lost.
        return apply(model, y, mask=mask)

    def _model(self, model: Layer, name: str) -> Layer:
        nodes, outputs = private_graphs.nodes(model), set(map(id, model.outputs))
        stand_ins: dict[str, Layer] = {}

        def copy_named(
            apply: Apply, node: Node, args: Sequence[Any], kwargs: dict[str, Any]
        ) -> Any:
            """Losses and exports call an output by its layer's name, so that must not be lost."""
            sources: dict[int, str] = {}

            def tracking(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
                ys = apply(layer, *args, **kwargs)
                sources.update((id(y), layer.name) for y in private_graphs.flatten(ys))
                return ys

            ys, kept = (
                private_graphs.flatten(self.copy_node(tracking, node, args, kwargs)),
                node.layer.name,
            )
            for at, y in enumerate(node.outputs):
                if id(y) in outputs and sources.get(id(ys[at])) != kept:
                    same = stand_ins.setdefault(kept, private_graphs.identity(kept, y.dtype))
                    ys[at] = apply(same, ys[at])
            return ys

        if isinstance(model, keras.Sequential) and all(map(_is_one_to_one, nodes)):
            layers: list[Layer] = []

            def append(layer: Layer, x: Any, **_: Any) -> Any:
                layers.append(layer)
                return x

            for node in nodes:
                copy_named(append, node, node.args, node.kwargs)
            return private_graphs.sequential_like(model, layers, name)
        return rewiring.replay(model, nodes, name, lambda *call: copy_named(_call, *call))

    def _layer(self, layer: Layer, name: str) -> Layer:
        # A config may not describe these: Python code, or a vocabulary that `adapt` has found.
        opaque = isinstance(layer, keras.layers.Lambda) or hasattr(layer, "adapt")
        if not layer.weights and (opaque or not is_stock(type(layer))):
            return layer
        new = remade(layer, name=name)
        self.fills.append(lambda: _fill(layer, new))
        return new


def remade(layer: Layer, kind: Any = None, **changes: Any) -> Layer:
    """A new layer from the config of `layer`, whose classes need not be registered.

    `changes` replace entries of the config. One whose value is `...` removes its entry.
    """
    parts = (layer, *descendants(layer))
    held = (value for part in parts for value in (part, *vars(part).values()) if callable(value))
    things = (value if hasattr(value, "__name__") else type(value) for value in held)
    with keras.utils.custom_object_scope({x.__name__: x for x in things if _is_users(x)}):
        config = {k: v for k, v in (layer.get_config() | changes).items() if v is not ...}
        return (kind or type(layer)).from_config(config)


def _is_users(thing: Any) -> bool:
    return not (is_stock(thing) or is_ours(thing))


def is_ours(thing: Any) -> bool:
    """Whether this package defines the class, the function or the module."""
    name = getattr(thing, "__module__", None) or getattr(thing, "__name__", "")
    return isinstance(name, str) and name.partition(".")[0] == "tf_syncnorm"


def _fill(layer: Layer, new: Layer) -> None:
    # On Keras 2, the order of the weights depends on which of the inner layers are frozen.
    for old, own in zip(descendants(layer), descendants(new), strict=True):
        own.trainable = old.trainable
    for old, own in zip((layer, *descendants(layer)), (new, *descendants(new)), strict=True):
        if not is_stock(type(old)):
            _copy_numbers(old, own)
    if layer.weights:
        new.set_weights(layer.get_weights())
    if hasattr(new, "adapt"):
        new.finalize_state()  # `Normalization` computes with copies of its weights.


def _copy_numbers(layer: Layer, new: Layer) -> None:
    """A user's layer may compute with numbers that are neither in its config nor among its weights,
    such as a temperature that training has lowered, or a random projection that it drew."""
    for name, value in vars(layer).items():
        if name.startswith("_") or name in ("built", "compiled"):  # These are Keras's own.
            continue
        if isinstance(value, tf.Variable) and isinstance(vars(new).get(name), tf.Variable):
            vars(new)[name].assign(value.numpy())
        elif isinstance(value, int | float | np.number | np.ndarray | tf.__internal__.EagerTensor):
            vars(new)[name] = value


def _call(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    return layer(*args, **kwargs)


def _is_one_to_one(node: Node) -> bool:
    """Whether the node takes one tensor and gives one, as all that replaces it then does too."""
    return len(node.outputs) == 1 and not isinstance(node.args[0], list | tuple | dict)
