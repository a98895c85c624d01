"""Why a model cannot be stripped: something of ours would remain, or its outputs would change."""

import inspect
from collections import defaultdict
from collections.abc import Collection, Mapping

import numpy as np

from tf_syncnorm._compat import KERAS_3, keras
from tf_syncnorm._compat.masks import attached_mask
from tf_syncnorm._compat.models import Layer, descendants, has_graph, is_stock
from tf_syncnorm._compat.stock import TOO_NARROW, ignores_masks
from tf_syncnorm.layers.epilogue import activation_of
from tf_syncnorm.layers.group_norm import GroupNormalization
from tf_syncnorm.layers.parallel import Parallel
from tf_syncnorm.layers.recompute import Recompute
from tf_syncnorm.layers.shards import LayerCall, uses_batch
from tf_syncnorm.model_tools.shared import private_graphs, rewiring, tree
from tf_syncnorm.model_tools.shared.tree import OURS
from tf_syncnorm.model_tools.strip.copying import is_ours

_CONVERT = (
    "If `sn.convert` put it there, undo that first with `sn.convert(model, 'batch')` or "
    "'keras_group'. Otherwise build the model with Keras's layers, and load these weights."
)
ONE_BATCH = (
    "It is called on a list of maps with `training=True`, which makes them one batch even at "
    "inference. Leave `training` out of that call."
)


def error(found: tree.Found, refused: Mapping[str, Collection[Layer]]) -> ValueError:
    """One error for all the layers in `refused`, which lists them under their reasons."""
    reasons = (f"\n  {tree.named(found, layers)}: {why}" for why, layers in refused.items())
    return ValueError(
        f"Cannot strip '{next(iter(found)).name}'.{''.join(reasons)}\nA SavedModel from "
        "`model.export` runs without this package in any case."
    )


def check_nothing_remains(found: tree.Found) -> None:
    """Refuses a model whose copy would still need this package to load or to run."""
    refused = defaultdict[str, list[Layer]](list)
    for layer, paths in found.items():
        derived = any(map(is_ours, type(layer).__mro__))
        closed = next((x for path in paths for x in path[1:-1] if not _opens(x)), None)
        if derived and closed:
            why = f"It lies in '{closed.name}', which calls it in its own code. {_CONVERT}"
            refused[why].append(layer)
        elif derived and not _opens(layer) and type(layer) not in OURS:
            refused[f"Its class is derived from one of ours. {_CONVERT}"].append(layer)
        elif not derived and _calls_us(layer):
            refused["Its code uses this package. Write it with Keras's own ops."].append(layer)
    if refused:
        raise error(found, refused)


def _opens(layer: Layer) -> bool:
    """Whether the layers inside `layer` can be replaced one by one."""
    return type(layer) in (Parallel, Recompute, keras.Sequential) or not rewiring.obstacle(layer)


def _calls_us(layer: Layer) -> bool:
    """Whether the layer's code uses this package, as a `Lambda` around `sn.ops.batch_norm` does.

    It looks only at the names that the code itself refers to, and not into the functions that it
    calls.
    """
    code = layer.function if isinstance(layer, keras.layers.Lambda) else type(layer).call
    if is_ours(code) or is_stock(code) or not inspect.isfunction(code):
        return is_ours(code)
    names = inspect.getclosurevars(code)
    return any(map(is_ours, (*names.nonlocals.values(), *names.globals.values())))


def pinned(model: Layer) -> set[Layer]:
    """The layers that a graph may call with `training=True`, which then holds at inference too.

    Such a batch norm always uses the batch's statistics. So it cannot be folded, and the ways in
    which Keras's layer trains differently from ours would show in the outputs.
    """
    found: set[Layer] = set()
    models = filter(has_graph, (model, *descendants(model)))
    for node in (node for own in models for node in private_graphs.nodes(own)):
        if isinstance(node.layer, keras.layers.Layer):
            names = inspect.signature(node.layer.call).parameters
            flag = (dict(zip(names, node.args, strict=False)) | node.kwargs).get("training")
            if flag is not None and not (isinstance(flag, int) and not flag):
                found |= {node.layer, *descendants(node.layer)}
    return found


def of_weights(layer: Layer) -> str | None:
    """Why Keras's layer could not hold the weights of `layer`, or None.

    In a float16 layer, ours keeps the statistics in float32, and Keras 3's does not.
    """
    if layer.dtype != "float16" or layer.dtype not in TOO_NARROW:
        return None
    largest = max((np.abs(weight).max() for weight in layer.get_weights()), default=0)
    if largest > np.finfo("float16").max:
        return (
            f"Its statistics reach {largest}, which overflows the float16 that Keras's layer would "
            "keep them in. Build the model in 'mixed_float16', and load these weights."
        )
    return None


def of_call(call: LayerCall, masked: bool, is_pinned: bool) -> str | None:
    """Why Keras's layers would not give what this call on one map gives."""
    layer, x, mask, shortcut = call
    mask = attached_mask(x) if mask is None else mask
    if private_graphs.is_ragged(x):
        return "Its input is ragged, which Keras's layer does not take. Pad it, and pass a mask."
    if not masked:
        return None
    if isinstance(layer, GroupNormalization):
        if not layer._stock_masks:
            return (
                "It may be given a mask, which Keras's GroupNormalization does not read as ours "
                "does. For inputs with no padding, build the model without masks, and load these "
                "weights."
            )
    elif KERAS_3 and mask is not None and len(mask.shape) != len(x.shape) - 1:
        return (
            "Keras's layer takes only a mask with one axis fewer than the input. Pass one of that "
            "shape as `mask`."
        )
    elif is_pinned and uses_batch(layer) and ignores_masks(layer):
        return (
            "It is called with a mask and `training=True`, and Keras 2's fused kernel would ignore "
            "the mask. Create it with `fused=False`."
        )
    if isinstance(activation_of(layer), keras.layers.Softmax):
        return (
            "Its `Softmax` ignores the mask, which as a layer of its own it would read. Use "
            "`activation='softmax'`."
        )
    if KERAS_3 and shortcut is not None and mask is None:
        return (
            "It has a shortcut, and may be given a mask that its model cannot see, such as one "
            "from another model. Pass that mask as `mask`."
        )
    return None
