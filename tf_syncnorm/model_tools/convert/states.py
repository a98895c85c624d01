"""All that `convert` can change about a norm layer, as plain values that a config can hold.

A state looks like `{"to": "sync", "trainable": True, "settings": {"momentum": 0.9, ...}}`. Saved
files hold these, so their keys must not change.
"""

import json
from typing import Any

from tf_syncnorm._compat.models import AnyBatchNorm, Layer
from tf_syncnorm.model_tools.convert import private_in_place, replacements, subclasses
from tf_syncnorm.model_tools.shared import tree
from tf_syncnorm.model_tools.shared.tree import OURS

State = dict[str, Any]
NORMS = (AnyBatchNorm, replacements.StockGroupNorm)
# The attribute in which a layer keeps its state from before its first conversion. It holds JSON
# text, because Keras would track a dict, and put it in checkpoints.
_AS_CREATED = "_as_created"


def norms(model: Layer) -> list[Layer]:
    """The norm layers of `model`, in an order that is the same whenever its code creates them.

    Saved states are matched to layers by this order, since automatic names differ from run to run.
    """
    return [layer for layer in tree.layer_paths(model) if isinstance(layer, NORMS)]


def of(layer: Layer) -> State:
    """The present state of `layer`."""
    ours = isinstance(layer, OURS)
    if isinstance(layer, AnyBatchNorm):
        to, settings = "sync" if ours else "batch", subclasses.settings(layer)
    else:
        to, settings = "group" if ours else "keras_group", {"epsilon": float(layer.epsilon)}
        if ours and layer.channels_per_group and not layer.built:
            settings["channels_per_group"] = int(layer.channels_per_group)
        elif not ours or layer._fit != "default":
            settings["groups"] = int(layer.groups)
    masks = {"stock_masks": True} if getattr(layer, "_stock_masks", False) else {}
    return {"to": to, "trainable": bool(layer.trainable), "settings": settings, **masks}


def apply(layer: Layer, state: State) -> None:
    """Gives `layer` a saved state, and converts it if that takes another class."""
    remember_as_created(layer)
    to, settings = state["to"], state["settings"]
    if to == "sync" or to != of(layer)["to"]:
        # A saved model must open even if its backend is not registered here, or its `epsilon` is 0.
        # The constructor would refuse both, so it gets harmless values, and the loop below sets the
        # real ones.
        options = {k: v for k, v in settings.items() if k != "backend"} | {"epsilon": 1.0}
        change = replacements.as_saved(layer, to, options)
        private_in_place.prepare(layer, change.new)
        change.apply()
    for name, value in settings.items():
        setattr(layer, name, value)
    if to == "group":
        layer._stock_masks = state.get("stock_masks", False)
    if layer.trainable != state["trainable"]:
        layer.trainable = state["trainable"]


def remember_as_created(layer: Layer, thawed: bool = False) -> None:
    """Stores the state of `layer` for `changed`, unless it has one. Call this before a change.

    `convert(model, "frozen")` passes `thawed`, which stores the layer as trainable. The user may
    have frozen it by hand already, which the model's code would not repeat. This way it still
    counts as changed, and so is saved as frozen.
    """
    state = json.loads(vars(layer).get(_AS_CREATED) or json.dumps(of(layer)))
    vars(layer)[_AS_CREATED] = json.dumps(state | {"trainable": True} if thawed else state)


def changed(layer: Layer) -> bool:
    """Whether `layer` differs from what it was before its first conversion."""
    return _AS_CREATED in vars(layer) and json.loads(vars(layer)[_AS_CREATED]) != of(layer)
