"""What a norm layer does after it has normalised: `activation(y + shortcut)`."""

import inspect
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.masks import attached_mask
from tf_syncnorm.core.seam import Activation
from tf_syncnorm.layers import lists

_FUNCTIONS = {
    "relu": Activation(),
    "relu6": Activation(cap=6.0),
    "leaky_relu": Activation(leak=0.2),
    "swish": Activation(swish=True),
}
_NAMES = ("Activation", "ReLU", "LeakyReLU", "ELU", "ThresholdedReLU", "Softmax")
ACTIVATION_LAYERS = [getattr(keras.layers, n) for n in _NAMES if hasattr(keras.layers, n)]


class Epilogue:
    """A base of both layers. A user's subclass may have an `activation` that it applies itself."""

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
        # Keras would track a layer, and give it a place in weights files.
        vars(self).update(activation=activation, _activates=True)

    def _activation_config(self) -> dict[str, Any]:
        if (activation := activation_of(self)) is None:
            return {}
        for name in dir(keras.activations):
            if activation is getattr(tf.nn, name, None):  # Keras 3 could not load it again.
                return {"activation": name}
        kind = keras.layers if isinstance(activation, keras.layers.Layer) else keras.activations
        return {"activation": kind.serialize(activation)}

    def _mask_beside(self, shortcut: Any, inputs: Any, mask: Any) -> Any:
        """Keras 3 hands a layer the mask of its input only if that is its one tensor."""
        if shortcut is None:
            return mask
        vars(self)["_has_had_a_shortcut"] = True
        if mask is not None:
            return mask
        attached = lists.each(lambda x, _: attached_mask(x), inputs, None)
        return attached if lists.is_list(inputs) else attached[0]


def _refuse_weights(activation: Any) -> None:
    """They would be neither trained nor saved."""
    if isinstance(activation, keras.layers.PReLU) or getattr(activation, "weights", None):
        raise ValueError(
            "`activation` must have no weights: put this layer after the norm instead. "
            f"Received: activation={activation!r}"
        )


def activation_of(layer: Any) -> Any:
    """That of one of our layers, or None."""
    return layer.activation if getattr(layer, "_activates", False) else None


def in_kernels(activation: Any) -> Activation | None:
    """`activation` as the kernels know it, if they do."""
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
        # Keras composes any other cap of several ops, whose gradients at 0 and at the cap differ
        # from the kernels'.
        return _FUNCTIONS["relu6"] if cap == 6 and not leak else None
    for name, known in _FUNCTIONS.items():
        if activation in (keras.activations.get(name), getattr(tf.nn, name)):
            return known
    return None


def finish(layer: Any, y: tf.Tensor, shortcut: tf.Tensor | None) -> tf.Tensor:
    """In ordinary ops and the layer's dtype, as separate layers would."""
    y = tf.cast(y, layer.compute_dtype)
    y = y if shortcut is None else y + tf.cast(shortcut, y.dtype)
    if (activation := activation_of(layer)) is None:
        return y
    # `__call__` would round `y` to the activation's own dtype, which the kernels do not.
    activated = activation.call(y) if type(activation) in ACTIVATION_LAYERS else activation(y)
    _refuse_weights(activation)  # A layer may create them in its first call.
    return tf.cast(activated, y.dtype)


def after_kernels(layer: Any, y: tf.Tensor) -> tf.Tensor:
    """The rest of `finish`, once the kernels have done what they can."""
    known = in_kernels(activation_of(layer))
    return tf.cast(y, layer.compute_dtype) if known else finish(layer, y, None)


def shortcuts(inputs: Any, shortcut: Any) -> list[Any]:
    """One for each map of `inputs`, checked to be like it; or none at all."""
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
    if not isinstance(x, tf.RaggedTensor):
        return shortcut
    message = "A ragged `shortcut` needs the row lengths of the input."
    for own, theirs in zip(x.nested_row_splits, shortcut.nested_row_splits, strict=False):
        tf.debugging.assert_equal(own, tf.cast(theirs, own.dtype), message)
    return x.with_flat_values(tf.reshape(shortcut.flat_values, tf.shape(x.flat_values)))
