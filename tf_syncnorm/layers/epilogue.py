"""What a norm layer does after it has normalised: `activation(y + shortcut)`.

The pass adds the shortcut itself, and applies the common activations too, which saves a trip
through memory. Any other activation runs afterwards, in ordinary ops.
"""

import inspect
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.masks import attached_mask
from tf_syncnorm.core.seam import Activation
from tf_syncnorm.layers import lists

# The activation functions that the kernels implement, by their names in Keras and in `tf.nn`.
_FUNCTIONS = {
    "relu": Activation(),
    "relu6": Activation(cap=6.0),
    "leaky_relu": Activation(leak=0.2),
    "swish": Activation(swish=True),
}
# Keras's activation layers that have no weights. Not every version has them all.
_NAMES = ("Activation", "ReLU", "LeakyReLU", "ELU", "ThresholdedReLU", "Softmax")
ACTIVATION_LAYERS = [getattr(keras.layers, n) for n in _NAMES if hasattr(keras.layers, n)]


class Epilogue:
    """The base class that gives both of our norm layers their activation and shortcut.

    A user's subclass may have an attribute `activation` of its own, which it applies in its own
    `call`. So that we do not apply it a second time, `_activates` says whether the attribute came
    from our constructor. `_has_had_a_shortcut` tells the model tools of calls that they cannot see,
    inside a subclassed model.
    """

    activation: Any = None
    _activates = _has_had_a_shortcut = False

    def _set_activation(self, activation: Any) -> None:
        if activation is None:
            return
        if isinstance(activation, dict) and activation.get("class_name") != "function":
            activation = keras.layers.deserialize(activation)
        try:
            if inspect.isclass(activation):
                raise TypeError("A class is not an activation.")
            activation = keras.activations.get(activation)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "`activation` must be a name such as 'relu', a function, or a layer such as "
                f"`LeakyReLU(0.1)`. Received: activation={activation!r}"
            ) from error
        _refuse_weights(activation)
        # The activation may be a layer. A plain assignment would make Keras track it as a sublayer
        # (keras/src/layers/layer.py, `Layer.__setattr__`), and our weights files would then differ
        # from the stock layer's.
        vars(self).update(activation=activation, _activates=True)

    def _activation_config(self) -> dict[str, Any]:
        if (activation := activation_of(self)) is None:
            return {}
        for name in dir(keras.activations):
            # Keras saves only its own activations by name (keras/src/activations/__init__.py,
            # `serialize`). For one such as `tf.nn.relu`, Keras 3 writes a config that it cannot
            # load. So we save the name of Keras's equivalent.
            if activation is getattr(tf.nn, name, None):
                return {"activation": name}
        kind = keras.layers if isinstance(activation, keras.layers.Layer) else keras.activations
        return {"activation": kind.serialize(activation)}

    def _mask_beside(self, shortcut: Any, inputs: Any, mask: Any) -> Any:
        """`mask`; or, for a call with a shortcut and no mask, the one attached to `inputs`.

        Keras 3 fills in the argument `mask` only if the call has exactly one tensor argument
        (keras/src/layers/layer.py, `Layer.__call__`). A shortcut is a second one, so the padding of
        a masked input would count in the statistics unless we fetched the mask ourselves.
        """
        if shortcut is None:
            return mask
        vars(self)["_has_had_a_shortcut"] = True
        if mask is not None:
            return mask
        attached = lists.each(lambda x, _: attached_mask(x), inputs, None)
        return attached if lists.is_list(inputs) else attached[0]


def _refuse_weights(activation: Any) -> None:
    """Keras does not track the activation, so its weights would be neither trained nor saved."""
    if isinstance(activation, keras.layers.PReLU) or getattr(activation, "weights", None):
        raise ValueError(
            "`activation` must have no weights: put this layer after the norm instead. "
            f"Received: activation={activation!r}"
        )


def activation_of(layer: Any) -> Any:
    """The activation that our layer applies, or None, as for any layer that is not ours."""
    return layer.activation if getattr(layer, "_activates", False) else None


def in_kernels(activation: Any) -> Activation | None:
    """`activation` in the terms of the kernels, or None if they do not implement it."""
    kind, layers = type(activation), keras.layers
    if kind is layers.Activation:
        return in_kernels(activation.activation)
    if kind is layers.LeakyReLU:
        config = activation.get_config()
        return Activation(leak=float(config.get("negative_slope", config.get("alpha"))))
    if kind is layers.ReLU and not activation.threshold:
        leak, cap = float(activation.negative_slope), activation.max_value
        if cap is None:
            return Activation(leak=leak)
        # For a cap other than 6, or one with a leak, Keras clips the result of a ReLU
        # (keras/src/activations/activations.py, `ReLU.static_call`). The gradients of those ops at
        # exactly 0 and at the cap differ from the kernels', so we leave such a layer to Keras.
        return _FUNCTIONS["relu6"] if cap == 6 and not leak else None
    for name, known in _FUNCTIONS.items():
        if activation in (keras.activations.get(name), getattr(tf.nn, name)):
            return known
    return None


def finish(layer: Any, y: tf.Tensor, shortcut: tf.Tensor | None) -> tf.Tensor:
    """`activation(y + shortcut)` in ordinary ops and the layer's dtype, like separate layers."""
    y = tf.cast(y, layer.compute_dtype)
    y = y if shortcut is None else y + tf.cast(shortcut, y.dtype)
    if (activation := activation_of(layer)) is None:
        return y
    # An activation layer has a dtype of its own, to which its `__call__` would cast `y`. The
    # kernels make no such cast, so to get the same result here, we go straight to `call`.
    activated = activation.call(y) if type(activation) in ACTIVATION_LAYERS else activation(y)
    _refuse_weights(activation)  # A layer may create them in its first call.
    return tf.cast(activated, y.dtype)


def after_kernels(layer: Any, y: tf.Tensor) -> tf.Tensor:
    """The layer's output, given the pass's `y`, to which the shortcut has been added already."""
    known = in_kernels(activation_of(layer))
    return tf.cast(y, layer.compute_dtype) if known else finish(layer, y, None)


def shortcuts(inputs: Any, shortcut: Any) -> list[Any]:
    """A shortcut for each map of `inputs`, checked to have its shape. None gives an empty list."""
    if shortcut is None:
        return []
    maps, found = (list(own) if lists.is_list(own) else [own] for own in (inputs, shortcut))
    if any(s is None for s in found):
        raise ValueError(
            "`shortcut` needs a tensor for each map: use `tf.zeros_like` for one that has none. "
            f"Received: None at index {[s is None for s in found].index(True)}"
        )
    found = [s if isinstance(s, tf.RaggedTensor) else tf.convert_to_tensor(s) for s in found]
    if lists.is_list(inputs) != lists.is_list(shortcut) or not (
        len(found) == len(maps) and all(map(_alike, maps, found))
    ):
        shapes = [[tuple(t.shape) for t in tensors] for tensors in (maps, found)]
        raise ValueError(
            f"`shortcut` needs the form and the shape of the input, {shapes[0]}: use "
            f"`tf.broadcast_to`, or add it after the layer. Received: shapes {shapes[1]}"
        )
    return [_shaped_like(x, s) for x, s in zip(maps, found, strict=True)]


def _alike(x: Any, shortcut: Any) -> bool:
    ragged = {isinstance(t, tf.RaggedTensor) for t in (x, shortcut)}
    return len(ragged) == 1 and shortcut.shape.is_compatible_with(x.shape)


def _shaped_like(x: Any, shortcut: Any) -> Any:
    """A ragged `shortcut` with the row partitions of `x`, so that their flat values line up."""
    if not isinstance(x, tf.RaggedTensor):
        return shortcut
    message = "A ragged `shortcut` needs the row lengths of the input."
    for own, theirs in zip(x.nested_row_splits, shortcut.nested_row_splits, strict=False):
        tf.debugging.assert_equal(own, tf.cast(theirs, own.dtype), message)
    return x.with_flat_values(tf.reshape(shortcut.flat_values, tf.shape(x.flat_values)))
