"""Calls the layers of a `Parallel`: together where they can share a message, and else one by one.

Layers that share a message go into one training pass, without their `__call__`. So what Keras does
there (checking the input, casting it, and finding its mask) is done here instead.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.masks import attached_mask, autocast, propagated
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers import lists
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.inputs import align_mask, channel_axes
from tf_syncnorm.layers.shards import LayerCall, sync_settings, uses_batch

NORMS = keras.layers.BatchNormalization, keras.layers.GroupNormalization


def message_key(layer: Layer) -> Hashable:
    """A key that is equal for layers that can share a message, or None if `layer` can share none.

    A shared pass bypasses `__call__` and `call`, so it would skip a subclass's own code and an
    activity regularizer. Renorm has a pass of its own. The other layers can share a message if it
    goes to the same replicas, and has the same dtype.
    """
    plain = (
        isinstance(layer, BatchNormalization)
        and type(layer).call is BatchNormalization.call
        and type(layer).__call__ is BatchNormalization.__call__
        and layer.activity_regularizer is None
        and not getattr(layer, "renorm", False)
    )
    if plain and layer.synchronized and uses_batch(layer):
        return sync_settings(layer), layer.compute_dtype == "float64"
    return None


def masks(inputs: Sequence[Any], mask: Any) -> list[Any]:
    """A mask or None for each input: the one that was passed, or else the one attached to it.

    Keras passes the attached masks only if the caller gave no `mask` at all
    (keras/src/layers/layer.py, `Layer.__call__`). A caller who gives a mask for one input would
    otherwise lose those of the rest.
    """
    return [
        attached_mask(x) if own is None else own
        for x, own in zip(inputs, lists.masks(inputs, mask), strict=True)
    ]


def train(calls: list[LayerCall]) -> list[Any]:
    """The outputs of `calls` in training, with one pass for each set of layers that can share."""
    outputs: dict[int, Any] = {}
    sharing: defaultdict[Hashable, dict[int, LayerCall]] = defaultdict(dict)
    for index, (layer, inputs, mask, shortcut) in enumerate(calls):
        if key := message_key(layer):
            with lists.entry(index):
                _check_fit(calls[index])
            cast = tf.nest.map_structure(lambda x, own=layer: autocast(own, x), inputs)
            # A layer with `autocast=False` may get float64 whatever its own dtype is. Its message
            # is then float64 too, and cannot be joined to a float32 one.
            wide = tf.nest.flatten(cast)[0].dtype == tf.float64
            sharing[key, wide][index] = LayerCall(
                layer, cast, layer._mask_beside(shortcut, cast, mask), shortcut
            )
        else:
            outputs[index] = call_alone(index, calls, True)
    for members in sharing.values():
        together = list(members.values())
        outputs |= zip(members, together[0].layer._train(together), strict=True)
    return [outputs[index] for index in range(len(calls))]


def call_alone(index: int, calls: list[LayerCall], training: Any) -> Any:
    """Calls the layer of `calls[index]` in the usual way. Its errors name that index."""
    call = calls[index]
    with lists.entry(index):
        return call.layer(call.inputs, **options_for(call, training))


def options_for(call: LayerCall, training: Any) -> dict[str, Any]:
    """The keyword arguments with which `Parallel` calls one of its layers on its own.

    The layer may be of any class, so it gets only the arguments that its `call` takes.
    """
    layer, inputs, mask, shortcut = call
    takes = inspect.signature(layer.call).parameters
    takes_any = any(own.kind is own.VAR_KEYWORD for own in takes.values())
    options = {} if shortcut is None else {"shortcut": shortcut}
    if "training" in takes or (takes_any and training is not None):
        options["training"] = training
    if not lists.has_mask(mask):
        return options
    # A `call` with only `**kwargs` may not expect a mask. It gets one that the user has passed, but
    # one that is attached to the input is left to Keras, as it is in a direct call.
    if "mask" in takes or (takes_any and mask is not attached_mask(inputs)):
        options["mask"] = mask
    elif isinstance(layer, NORMS) and not (lists.is_list(inputs) or propagated(inputs, mask)):
        raise ValueError(
            f"The `call` of '{layer.name}' takes no `mask`, so the padding would count in its "
            "statistics. Use a layer that takes one, or put None in its place in the list of masks."
        )
    return options


def _check_fit(call: LayerCall) -> None:
    """Checks one input and its mask, before they go into a shared pass.

    That pass skips Keras's check of the input. And its own errors could not say which of the inputs
    is at fault, whereas here the caller adds the index.
    """
    layer, spec = call.layer, tf.nest.flatten(call.layer.input_spec)[0]

    def check(x: Any, mask: Any) -> None:
        if x.shape.rank != spec.ndim or any(x.shape[a] != n for a, n in spec.axes.items()):
            raise ValueError(
                f"'{layer.name}' was built for {math.prod(spec.axes.values())} channels "
                f"and rank {spec.ndim}: put the inputs in the order of the layers. "
                f"Received: shape {x.shape}"
            )
        if mask is not None and not isinstance(x, tf.RaggedTensor):
            leading = propagated(x, mask)
            align_mask(mask, x, channel_axes(layer.axis, x.shape), leading=leading)

    lists.each(check, call.inputs, call.mask)
