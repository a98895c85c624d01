"""Copies a layer through its private attributes, so that the copy has the very same weights."""

import inspect
from typing import Any

from tf_syncnorm._compat import KERAS_3, names
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers import tied

WEIGHT_LISTS = [
    f"_{kind}_{'variables' if KERAS_3 else 'weights'}" for kind in ("trainable", "non_trainable")
]
# The attributes, by the start of their names, that a copy must not take over: Keras's records of
# the layer's graphs, calls and tracked parts.
_BOOKKEEPING = (
    *("_inbound_nodes", "_outbound_nodes", "_tracke", "_self_", "_obj_reference_counts"),
    *("_layers", "_metrics", "_seed_generators", "_loss", "_thread_local", "_saved_model_"),
    *("_auto_config", "_auto_get_config", *WEIGHT_LISTS),
)


@names.in_keras_3("ops.operation", "_inbound_nodes", "_outbound_nodes", "_auto_config")
@names.in_keras_3("layers.layer", "_tracker", "_layers", "_metrics", "_seed_generators", "_losses")
@names.in_keras_2("engine.base_layer", "_inbound_nodes", "_outbound_nodes", "_metrics", "_losses")
@names.in_keras_2("engine.base_layer", "_self_tracked_trackables", "_obj_reference_counts_dict")
@names.in_keras_2(
    "engine.base_layer", "_thread_local", "_saved_model_inputs_spec", "_auto_get_config"
)
def copy_sharing_weights(layer: Layer) -> Layer:
    """Another layer with the settings and the very weights of a norm layer, in no graph yet."""
    new = type(layer)(name=layer.name)
    if KERAS_3:
        # Keras 3 files a weight that is assigned to an attribute by its `trainable` flag, which
        # would put a frozen layer's gamma among the statistics. So we file each one ourselves
        # first.
        for name in WEIGHT_LISTS:
            for weight in getattr(layer, name):
                new._tracker.add_to_store(name[1:], weight)
    weights = {id(weight) for weight in layer.weights}
    for name, value in _attributes(layer).items():
        wrapped_method = inspect.isfunction(getattr(type(layer), name, None))
        if id(value) in weights:
            setattr(new, name, value)
        elif not (wrapped_method or name.startswith(_BOOKKEEPING)):
            vars(new)[name] = value
    for name in WEIGHT_LISTS:
        getattr(new, name)[:] = getattr(layer, name)
    return new


@names.in_keras_3("layers.layer", "_trainable")
@names.in_keras_2("engine.base_layer", "_trainable")
def trainable_copy(layer: Layer, kind: type) -> Layer:
    """An object of the class `kind` that shares the weights of `layer`, but not its attributes."""
    new: Layer = object.__new__(kind)
    vars(new).update(_attributes(layer))
    vars(new)["_trainable"] = True
    return new


def _attributes(layer: Layer) -> dict[str, Any]:
    return {n: v.copy() if type(v) in (list, set, dict) else v for n, v in vars(layer).items()}


def tied_copy(layer: Layer) -> Layer:
    """A copy that shares the weights of `layer`, and from now on its settings too."""
    tied.tie(layer, new := copy_sharing_weights(layer))
    return new
