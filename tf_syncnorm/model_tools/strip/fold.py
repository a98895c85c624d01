"""Folds batch norms into the linear layers before them.

At inference a batch norm is `x * scale + shift` on each channel. So the layer before it can
multiply its kernel by `scale`, and take `bias * scale + shift` as its bias.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from tf_syncnorm._compat import keras, models
from tf_syncnorm._compat.masks import attached_mask
from tf_syncnorm._compat.models import STOCK_BATCH_NORMS, Layer
from tf_syncnorm.layers.inputs import channel_axes
from tf_syncnorm.model_tools.shared import private_graphs, rewiring, tree
from tf_syncnorm.model_tools.shared.private_graphs import Node
from tf_syncnorm.model_tools.strip import refusals
from tf_syncnorm.model_tools.strip.copying import Apply, Copying, remade
from tf_syncnorm.model_tools.strip.norms import passes_given_mask_on

_layers = keras.layers
_PLAIN = (_layers.Dense, _layers.Conv1D, _layers.Conv2D, _layers.Conv3D)
_TRANSPOSED = (_layers.Conv1DTranspose, _layers.Conv2DTranspose, _layers.Conv3DTranspose)
_DEPTHWISE = (_layers.DepthwiseConv1D, _layers.DepthwiseConv2D)
_SEPARABLE = (_layers.SeparableConv1D, _layers.SeparableConv2D)


class Folding(Copying):
    """Copies a model that holds nothing of ours, and folds in each batch norm that allows it."""

    def __init__(self, found: tree.Found) -> None:
        super().__init__(found)
        pinned = refusals.pinned(self.model)
        # For each call of a norm that is folded, by the id of its output: the linear layer's node.
        self._before: dict[int, Node] = {}
        # How often each layer is called, and how often each (linear layer, norm) is folded.
        self._calls, self._pairs = Counter[Layer](), Counter[tuple[Layer, Layer]]()
        for model in filter(models.has_graph, found):
            nodes = private_graphs.nodes(model)
            self._calls.update(node.layer for node in nodes)
            only_reader = rewiring.only_readers(nodes, model.outputs)
            for node in nodes:
                norm = only_reader(node)
                if norm and norm.layer not in pinned and _can_fold(node, norm):
                    self._before[id(norm.outputs[0])] = node
                    self._pairs[node.layer, norm.layer] += 1
        self._folded = {id(node.outputs[0]) for node in self._before.values()}
        # A norm may give an output of the model, and be folded in only some of its calls. An
        # identity then takes over its name for the output's sake, so the norm that remains needs
        # another.
        for norm in self.final.intersection(norm for _, norm in self._pairs):
            if self._calls[norm] > sum(n for pair, n in self._pairs.items() if pair[1] is norm):
                self.copy(norm, self.fresh(f"{norm.name}_norm"))

    def copy_node(
        self, apply: Apply, node: Node, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        if id(node.outputs[0]) in self._folded:
            # The linear layer's input passes through here. The folded layer takes the norm's place.
            return private_graphs.flatten((args, kwargs))[0]
        if not (before := self._before.get(id(node.outputs[0]))):
            return super().copy_node(apply, node, args, kwargs)
        y = apply(self._joined(before.layer, node.layer), args[0])
        # The norm would have attached its `mask` argument to its output. Unless that is the mask
        # which the linear layer passes on anyway, we must attach it ourselves.
        given = node.kwargs.get("mask")
        if given is None or given is attached_mask(before.outputs[0]) or not passes_given_mask_on():
            return y
        return self.with_mask(apply, y, kwargs["mask"])

    def _joined(self, linear: Layer, norm: Layer) -> Layer:
        """The layer that does the work of `linear` and `norm` together.

        A linear layer that feeds several norms needs other weights for each, and so becomes several
        layers.
        """
        if (pair := (linear, norm)) not in self.copies:
            alone = self._pairs[pair] == self._calls[linear]
            name = linear.name if alone else self.fresh(f"{linear.name}_{norm.name}")
            self.copies[pair] = new = remade(linear, name=name, use_bias=True)
            self.fills.append(lambda: new.set_weights(_weights(linear, norm)))
        return self.copies[pair]


def _can_fold(node: Node, after: Node) -> bool:
    """Whether `node` is a linear layer that can take in the batch norm `after` it."""
    linear, norm = node.layer, after.layer
    if type(linear) not in (*_PLAIN, *_TRANSPOSED, *_DEPTHWISE, *_SEPARABLE):
        return False
    if type(norm) not in STOCK_BATCH_NORMS or getattr(norm, "virtual_batch_size", None):
        return False
    shape = node.outputs[0].shape
    first = getattr(linear, "data_format", None) == "channels_first"
    return (
        len(after.args) == 1
        and after.args[0] is node.outputs[0]
        and linear.activation is keras.activations.linear
        and channel_axes(norm.axis, shape) == (1 if first else len(shape) - 1,)
        and linear.compute_dtype == norm.compute_dtype
        # Quantisation and LoRA add weights of their own, which `_weights` could not scale.
        and len(linear.weights) == 1 + isinstance(linear, _SEPARABLE) + linear.use_bias
        and all(np.abs(w).max() <= _largest(linear) for w in _weights(linear, norm))
    )


def _largest(layer: Layer) -> float:
    """The largest weight that stays finite when `layer` casts it to its compute dtype."""
    return float(np.finfo("float16" if layer.compute_dtype == "float16" else "float32").max)


def _weights(linear: Layer, norm: Layer) -> list[np.ndarray]:
    """The kernels and the bias of the folded layer, in float64."""

    def value(name: str, default: float = 0) -> Any:
        weight = getattr(norm, name)
        return default if weight is None else weight.numpy().astype("float64")

    kernels = [weight.astype("float64") for weight in linear.get_weights()]
    bias = kernels.pop() if linear.use_bias else 0
    with np.errstate(all="ignore"):  # A weight that is not finite rules the folding out.
        scale = value("gamma", 1) / np.sqrt(value("moving_variance") + norm.epsilon)
        bias = (bias - value("moving_mean")) * scale + value("beta")
        # This kernel's last two axes are (outputs, inputs), the other way round from the usual.
        if isinstance(linear, _TRANSPOSED):
            scale = scale[:, None]
        # This kernel's last two axes are (inputs, outputs for each input).
        elif isinstance(linear, _DEPTHWISE):
            scale = scale.reshape(kernels[-1].shape[-2:])
        return [*kernels[:-1], kernels[-1] * scale, bias]
