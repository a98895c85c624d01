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
    """One copy of the model that `found` describes. A subclass overrides `copy_node` to change it.

    Attributes:
        names: How many layers have each name, in the old model and the new one together.
        copies: The copy of each layer, so that a shared layer stays one layer.
        final: The layers that give an output of some model.
        fills: Functions that copy weights. They run last, because a new layer has no weights until
            it has been called.
    """

    def __init__(self, found: tree.Found) -> None:
        self.found, self.model = found, next(iter(found))
        self.names = Counter(layer.name for layer in found)
        self.copies: dict[Any, Layer] = {}
        # Keras names a model's output after the layer that gives it, and losses and exports go by
        # that name. If such a layer becomes several, the last of them must get its name.
        self.final = {
            node.layer
            for model in filter(models.has_graph, found)
            for node in private_graphs.nodes(model)
            if any(y is output for y in node.outputs for output in model.outputs)
        }
        self.fills: list[Callable[[], None]] = []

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
        """The copy of `layer`, made at the first request. A model is copied node by node."""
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
        """`y` with `mask` attached to it, using only Keras's own layers.

        No stock layer takes a mask as an argument and does nothing but attach it. A functional
        model does attach its `mask` to its input (keras/src/models/functional.py,
        `Functional.call`), so we wrap an identity in one.
        """
        x = keras.Input(y.shape[1:], dtype=y.dtype)
        same = private_graphs.identity(self.fresh("masked"), y.dtype)(x)
        model = keras.Model(x, same, name=self.fresh("keep_mask"))
        # Without this, Keras 3 would warn that the model destroys the mask, which it does not.
        model.supports_masking = True
        return apply(model, y, mask=mask)

    def _model(self, model: Layer, name: str) -> Layer:
        """The copy of a functional or Sequential model. A Sequential one stays so if it can."""
        nodes, outputs = private_graphs.nodes(model), set(map(id, model.outputs))
        stand_ins: dict[str, Layer] = {}

        def copy_named(
            apply: Apply, node: Node, args: Sequence[Any], kwargs: dict[str, Any]
        ) -> Any:
            """Runs `copy_node`, and keeps the name of any output of the model that `node` gives.

            If the layer that now gives the output has another name, an identity with the old name
            follows.
            """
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
                # An older Keras 3 has a node for each cast of an input, which the new model will
                # make again by itself.
                if isinstance(layer, keras.layers.Layer):
                    layers.append(layer)
                return x

            for node in nodes:
                copy_named(append, node, node.args, node.kwargs)
            return private_graphs.sequential_like(model, layers, name)
        return rewiring.replay(model, nodes, name, lambda *call: copy_named(_call, *call))

    def _layer(self, layer: Layer, name: str) -> Layer:
        # A config may not describe all of a layer: not the Python code of a `Lambda` or of a user's
        # class, nor a vocabulary that `adapt` has found. If such a layer has no weights, nothing
        # that training changes is in it, so both models can share it.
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
    # `from_config` must find the user's classes and functions by name. They need not be registered,
    # so we collect those that the layer holds, and offer them as custom objects.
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
    """Copies the weights of `layer`, and its other state, to its built copy `new`."""
    # Keras 2 lists a layer's trainable weights before the others
    # (tf_keras/src/engine/base_layer.py, `Layer.weights`). So `set_weights` pairs them rightly only
    # if the same inner layers are frozen.
    for old, own in zip(descendants(layer), descendants(new), strict=True):
        own.trainable = old.trainable
    for old, own in zip((layer, *descendants(layer)), (new, *descendants(new)), strict=True):
        if not is_stock(type(old)):
            _copy_numbers(old, own)
    if layer.weights:
        new.set_weights(layer.get_weights())
    if hasattr(new, "adapt"):
        # `Normalization` computes with constants that it derives from its weights, and only this
        # call renews them (keras/src/layers/preprocessing/normalization.py).
        new.finalize_state()


def _copy_numbers(layer: Layer, new: Layer) -> None:
    """Copies the public numeric attributes of a user's layer.

    Such a layer may compute with numbers that are neither in its config nor among its weights, such
    as a temperature that training has lowered, or a random projection that it drew.
    """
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
    """Whether `node` takes one tensor and gives one. Then so do the layers that replace it."""
    return len(node.outputs) == 1 and not isinstance(node.args[0], list | tuple | dict)
