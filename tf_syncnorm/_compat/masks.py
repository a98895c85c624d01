"""The masks that Keras attaches to tensors, and how they survive its casts."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import names
from tf_syncnorm._compat.models import call_context
from tf_syncnorm._compat.versions import KERAS_3, KERAS_VERSION

_CAST_DROPS_MASK = KERAS_3 and KERAS_VERSION < [3, 16]


@names.in_keras_3("backend.common.masking", "_keras_mask")
@names.in_keras_2("engine.base_layer", "_keras_mask")
def attached_mask(x: Any) -> Any:
    return getattr(x, "_keras_mask", None)


@names.in_keras_3("backend.common.masking", "_keras_mask")
@names.in_keras_2("engine.base_layer", "_keras_mask")
def with_mask(x: Any, mask: Any) -> Any:
    if mask is not None:
        x._keras_mask = mask
    return x


def propagated(inputs: Any, mask: Any) -> bool:
    """Whether `mask` is of the kind that Keras has attached to a layer's `inputs`.

    A functional model hands over a copy of that mask, so only the shapes can be compared.
    """
    sources = [inputs]
    if attached_mask(inputs) is None and not KERAS_3:
        # Keras 2 has cast the input to the compute dtype, which drops its mask. The call's record
        # still has the input as it was given.
        given = tf.nest.flatten(call_context().inputs)
        sources = [x for x in given if tf.is_tensor(x) and x.shape == inputs.shape]
    attached = map(attached_mask, sources)
    return tf.is_tensor(mask) and any(tf.is_tensor(a) and a.shape == mask.shape for a in attached)


def as_stock_group_norm_reads(inputs: Any, mask: Any) -> Any:
    """Keras 3's layer ignores a propagated mask, and Keras 2's broadcasts any to the input."""
    if not KERAS_3:
        return tf.broadcast_to(mask, tf.shape(inputs))
    return None if propagated(inputs, mask) else mask


def autocast(layer: Any, x: Any) -> Any:
    """`x` as `layer.call` would get it, with the mask that Keras has attached to it."""
    wanted = layer.autocast if KERAS_3 else layer._autocast
    if not (wanted and x.dtype.is_floating) or x.dtype == layer.compute_dtype:
        return x
    return with_mask(tf.cast(x, layer.compute_dtype), attached_mask(x))


@contextlib.contextmanager
def keeping_masks(layer: Any, inputs: Any) -> Iterator[Any]:
    """Yields what to call `layer` on. An older Keras 3 drops the mask of an input that it casts."""
    masked = [x for x in tf.nest.flatten(inputs) if attached_mask(x) is not None]
    if not (_CAST_DROPS_MASK and layer.autocast and masked):
        yield inputs
    elif tf.is_tensor(masked[0]):
        yield tf.nest.map_structure(lambda x: autocast(layer, x), inputs)
    else:
        # On symbolic tensors, a cast of ours would become a node of the functional model, and be
        # saved with it. So we only keep Keras from casting.
        layer.autocast = False
        try:
            yield inputs
        finally:
            layer.autocast = True
