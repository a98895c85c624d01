"""The layers of Keras's that stand for one of our norm layers."""

import functools
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras
from tf_syncnorm._compat.masks import attached_mask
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
    """Whether the stock layer must run in float32 to give the results of `layer`.

    Keras 2's group norm takes its variance in the compute dtype
    (tf_keras/src/layers/normalization/group_normalization.py, `_apply_normalization`). In float16,
    that overflows for inputs of a few hundred. Ours always uses float32.
    """
    half = layer.compute_dtype in ("float16", "bfloat16")
    return half and isinstance(layer, GroupNormalization) and not KERAS_3


@functools.cache
def passes_given_mask_on() -> bool:
    """Whether a norm attaches its `mask` argument to its output, as the layers in its place must.

    An older Keras 3 attaches only the mask of the input (keras/src/layers/layer.py, `__call__`).
    """
    x, mask = keras.Input((1, 1), name="x"), keras.Input((1,), dtype="bool", name="mask")
    probe = keras.layers.BatchNormalization(name="probe")
    return attached_mask(probe(x, mask=mask)) is not None


def stock_layer(layer: Layer, name: str) -> Layer:
    """An unbuilt layer of Keras's with the settings of our norm `layer`."""
    changes: dict[str, Any] = dict.fromkeys(_OUR_ENTRIES, ...) | {"name": name}
    if needs_float32(layer):
        changes["dtype"] = "float32"
    if isinstance(layer, GroupNormalization):
        return remade(layer, keras.layers.GroupNormalization, groups=layer.groups, **changes)
    # Keras 2's `get_config` leaves `fused` out, and the fused kernel would ignore masks.
    if vars(layer).get("fused") is False:
        changes["fused"] = False
    # Keras's layer has no `frozen_statistics`. Only freezing it keeps its statistics as they are.
    changes["trainable"] = layer.trainable and not layer.frozen_statistics
    return remade(layer, keras.layers.BatchNormalization, **changes)


def fill(layer: Layer, new: Layer) -> None:
    """Copies the weights of `layer` to the stock layer `new`.

    They go by name, because the two lists may differ: on Keras 2, a momentum in a variable is a
    weight of ours, and the new layer has a plain number.
    """
    for name in ("gamma", "beta", *STATISTICS):
        if (weight := getattr(new, name, None)) is not None:
            weight.assign(tf.cast(getattr(layer, name).numpy(), weight.dtype))


def activation_layer(norm: Layer, name: str) -> Layer:
    """A layer that applies the activation of `norm`, in the norm's dtype."""
    # We pass the policy's name, and not the object. `ELU` has no `get_config`, so Keras 3 builds
    # its config from the constructor's arguments, and refuses if they are not plain values
    # (keras/src/ops/operation.py, `Operation.__new__`).
    activation, dtype = activation_of(norm), norm.dtype_policy.name
    if type(activation) in ACTIVATION_LAYERS:
        return remade(activation, name=name, dtype=dtype)
    if isinstance(activation, keras.layers.Layer):
        return activation  # It has no weights to copy.
    # Keras 3 cannot load a config that holds a function such as `tf.nn.relu`. Where Keras has an
    # activation of the same name, our config has that name, so we use it here too.
    saved = norm._activation_config()["activation"]
    known = is_stock(activation) and isinstance(saved, str)
    return keras.layers.Activation(saved if known else activation, name=name, dtype=dtype)
