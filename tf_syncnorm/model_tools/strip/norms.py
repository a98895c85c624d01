"""The layers of Keras's that stand for one of our norm layers."""

from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras
from tf_syncnorm._compat.models import Layer, is_stock
from tf_syncnorm._compat.stock import STATISTICS
from tf_syncnorm.layers.epilogue import ACTIVATION_LAYERS, activation_of
from tf_syncnorm.layers.group_norm import GroupNormalization
from tf_syncnorm.model_tools.strip.copying import remade

# The entries of our configs that Keras's layers do not take, or that would need a strategy.
_OUR_ENTRIES = (
    *("activation", "synchronized", "backend", "replicas_per_group", "frozen_statistics"),
    *("variables", "thawed", "channels_per_group", "_stock_masks", "_fit"),
)


def needs_float32(layer: Layer) -> bool:
    """Keras 2's group norm takes its variance in the compute dtype. In float16, that overflows for
    inputs of a few hundred."""
    half = layer.compute_dtype in ("float16", "bfloat16")
    return half and isinstance(layer, GroupNormalization) and not KERAS_3


def stock_layer(layer: Layer, name: str) -> Layer:
    changes: dict[str, Any] = dict.fromkeys(_OUR_ENTRIES, ...) | {"name": name}
    if needs_float32(layer):
        changes["dtype"] = "float32"
    if isinstance(layer, GroupNormalization):
        return remade(layer, keras.layers.GroupNormalization, groups=layer.groups, **changes)
    if vars(layer).get("fused") is False:  # Keras 2 leaves it out of a config.
        changes["fused"] = False
    # Only a frozen layer of Keras's leaves its statistics alone.
    changes["trainable"] = layer.trainable and not layer.frozen_statistics
    return remade(layer, keras.layers.BatchNormalization, **changes)


def fill(layer: Layer, new: Layer) -> None:
    """By name, because on Keras 2 a momentum in a variable is a weight too."""
    for name in ("gamma", "beta", *STATISTICS):
        if (weight := getattr(new, name, None)) is not None:
            weight.assign(tf.cast(getattr(layer, name).numpy(), weight.dtype))


def activation_layer(norm: Layer, name: str) -> Layer:
    # Keras 3 could not save an `ELU` that was given the policy itself.
    activation, dtype = activation_of(norm), norm.dtype_policy.name
    if type(activation) in ACTIVATION_LAYERS:
        return remade(activation, name=name, dtype=dtype)
    if isinstance(activation, keras.layers.Layer):
        return activation  # It has no weights to copy.
    # Keras 3 could not load a function such as `tf.nn.relu`, but knows its name.
    saved = norm._activation_config()["activation"]
    known = is_stock(activation) and isinstance(saved, str)
    return keras.layers.Activation(saved if known else activation, name=name, dtype=dtype)
