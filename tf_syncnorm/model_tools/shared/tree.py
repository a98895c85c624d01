"""Finds the layers inside a model, and names them."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat.attributes import within
from tf_syncnorm._compat.models import AnyBatchNorm, Layer, children, descendants
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.group_norm import GroupNormalization

OURS = (BatchNormalization, GroupNormalization)


class LayerPath(tuple[Layer, ...]):
    """The layers that lead from a model down to a layer, both included.

    Attributes:
        labels: Their names. Keras lets the parts of a subclassed model share a name, as a network
            and its clone do. Such parts are numbered: "net#1" and "net#2".
    """

    labels: tuple[str, ...]


# Layers in the model's order, each with all the paths that lead to it.
Found = dict[Layer, list[LayerPath]]


def layer_paths(model: Layer) -> Found:
    """Every layer of `model`, itself first, with the paths to it. A shared layer has several."""
    if not isinstance(model, tf.keras.layers.Layer):
        raise TypeError(
            "`model` must be a `tf.keras` model or layer. If it is a Keras 2 one, set "
            f"TF_USE_LEGACY_KERAS=1 before importing TensorFlow. Received: model={model!r}"
        )
    found: Found = {}

    def visit(path: LayerPath) -> None:
        found.setdefault(path[-1], []).append(path)
        for child in children(path[-1]):
            if child not in path:
                visit(LayerPath((*path, child)))

    visit(LayerPath((model,)))
    # Keras lists only the layers that it tracks. A model may also keep one where Keras does not
    # look, and still call it. So we search the attributes of each layer too, and then those of the
    # layers that this turns up.
    searched = 0
    while searched < len(found):
        holders, searched = list(found)[searched:], len(found)
        for holder in (h for h in holders if not isinstance(h, AnyBatchNorm)):
            # A perceptual loss, for one, holds a network of its own, which is no part of the model.
            attributes = [value for key, value in vars(holder).items() if key != "loss"]
            for layer in within(attributes, tf.keras.layers.Layer):
                if layer not in found and found.keys().isdisjoint(descendants(layer)):
                    visit(LayerPath((*found[holder][0], layer)))
    _label([path for own in found.values() for path in own])
    return found


def _label(every: list[LayerPath]) -> None:
    """Sets the `labels` of each path, and numbers the layers that share a name in one holder."""
    namesakes: dict[tuple[Layer, str], dict[Layer, int]] = defaultdict(dict)
    for holder, layer in (path[-2:] for path in every if len(path) > 1):
        numbers = namesakes[holder, layer.name]
        numbers.setdefault(layer, len(numbers) + 1)

    def label(holder: Layer, layer: Layer) -> str:
        numbers = namesakes[holder, layer.name]
        return f"{layer.name}#{numbers[layer]}" if len(numbers) > 1 else layer.name

    for path in every:
        path.labels = (path[0].name, *map(label, path, path[1:]))


def of_kind(found: Found, kind: Any) -> Found:
    return {layer: paths for layer, paths in found.items() if isinstance(layer, kind)}


def is_leaf(layer: Layer) -> bool:
    return not (children(layer) or isinstance(layer, tf.keras.layers.InputLayer))


def path_name(path: LayerPath) -> str:
    """The path as text, such as "backbone/conv1_bn". Only the model's own path has its name."""
    return "/".join(path.labels[1:] or path.labels)


def name(found: Found, layer: Layer) -> str:
    """The name by which reports and errors call `layer`: its first path."""
    return path_name(found[layer][0])


def some(names: list[str]) -> str:
    """The first few of `names`, joined for an error message."""
    return ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")


def listed(layers: Found) -> str:
    """The names of all `layers`, joined for an error message."""
    return named(layers, layers)


def named(found: Found, layers: Collection[Layer]) -> str:
    """As `listed`, for those of the layers in `found` that are among `layers`."""
    return some([name(found, layer) for layer in found if layer in layers])


def matching(norms: Found, argument: str, given: Any) -> set[Layer]:
    """The `norms` that match a pattern in `given`, or lie inside a layer that does.

    A pattern may match the name or the path of any layer on the way to a norm. One that matches
    nothing is probably a typing mistake, and raises an error that names `argument`.
    """
    patterns = [given] if isinstance(given, str) else given
    if not isinstance(patterns, Sequence) or not all(isinstance(p, str) for p in patterns):
        raise ValueError(
            f"`{argument}` must be a layer's name, a pattern such as 'conv5_*', or a list of "
            f"them. Received: {argument}={given!r}"
        )
    names: dict[Layer, set[str]] = {layer: set() for layer in norms}
    for layer, paths in norms.items():
        for path in paths:
            start = 1 if len(path) > 1 else 0
            # Both forms of a name count: "net#1" selects one part, and "net" all of that name.
            for words in path.labels[start:], [part.name for part in path[start:]]:
                names[layer] |= {*words, *itertools.accumulate(words, "{}/{}".format)}
    matched = set()
    for pattern in patterns:
        hits = {layer for layer in norms if any(fnmatchcase(n, pattern) for n in names[layer])}
        if not hits:
            raise ValueError(
                f"{pattern!r} in `{argument}` matches no batch normalisation layer, and nothing "
                f"that holds one. There are: {listed(norms)}. Received: {argument}={given!r}"
            )
        matched |= hits
    return matched
