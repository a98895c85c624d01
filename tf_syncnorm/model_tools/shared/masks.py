"""Finds the tensors of a model's graphs that may carry a mask when the model runs.

`fuse` and `strip` replace layers by others that may treat a mask differently, so they must know
where masks go. They cannot simply look at the symbolic tensors: Keras 3 shows no mask on one once
it has entered or left a nested model (keras/src/models/functional.py,
`Functional.compute_output_spec` ignores `mask`). So we follow the masks ourselves, and in doubt
assume that there is one.
"""

import tensorflow as tf

from tf_syncnorm._compat import keras, models
from tf_syncnorm._compat.masks import attached_mask
from tf_syncnorm._compat.models import Layer, children, is_stock
from tf_syncnorm.layers.parallel import Parallel
from tf_syncnorm.layers.recompute import Recompute
from tf_syncnorm.model_tools.shared import private_graphs
from tf_syncnorm.model_tools.shared.private_graphs import Node
from tf_syncnorm.model_tools.shared.tree import OURS


def masked(model: Layer) -> set[int]:
    """The ids of the tensors that may carry a mask, in `model` and the models inside it."""
    found: set[int] = set()
    _follow(model, False, found)
    return found


def reach(node: Node, found: set[int]) -> bool:
    """Whether `node` may be given a mask. `found` is the result of `masked`."""
    passed = tf.nest.flatten(node.kwargs.get("mask"))
    return any(id(x) in found for x in node.inputs) or any(mask is not None for mask in passed)


def _follow(model: Layer, given: bool, found: set[int]) -> bool:
    """Adds the masked tensors of `model` to `found`, and returns whether an output is among them.

    `given` says whether the model's inputs may have masks.
    """
    inputs, outputs = map(private_graphs.flatten, private_graphs.ends(model))
    found.update(id(x) for x in inputs if given)
    for node in private_graphs.nodes(model):
        gives = may_give(node.layer, reach(node, found), found)
        found.update(id(y) for y in node.outputs if gives or attached_mask(y) is not None)
    return any(id(y) in found for y in outputs)


def may_give(layer: Layer, reached: bool, found: set[int]) -> bool:
    """Whether an output of `layer` may have a mask. `reached` says whether an input may.

    It adds the masked tensors of any graphs inside `layer` to `found`. A user's `compute_mask`
    could do anything, so it counts as making a mask.
    """
    if not isinstance(layer, keras.layers.Layer):
        return False
    if models.has_graph(layer):
        return _follow(layer, reached, found)
    inside = False
    # We cannot see how the layer's code connects its parts, so any may pass its mask to a later
    # one.
    for child in children(layer):
        inside |= may_give(child, reached or inside, found)
    known = isinstance(layer, (*OURS, Parallel, Recompute)) or is_stock(type(layer).compute_mask)
    return (
        inside
        or not known
        or isinstance(layer, keras.layers.Masking)
        or getattr(layer, "mask_zero", False)
        or (reached and layer.supports_masking)
    )
