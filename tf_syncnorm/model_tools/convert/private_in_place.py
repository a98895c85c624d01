"""Gives a live layer another class, through the private attributes of Keras's layers.

A subclassed model holds its layers wherever its code has put them, so we could not swap one for a
new object. We change the object itself instead.
"""

import inspect
import types
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, names
from tf_syncnorm._compat.models import AnyBatchNorm, Layer, built_shape, strategy_of
from tf_syncnorm._compat.stock import STATISTICS, TOO_NARROW
from tf_syncnorm._compat.weights import copies
from tf_syncnorm.model_tools.convert import derived
from tf_syncnorm.model_tools.shared.private_copies import WEIGHT_LISTS


def prepare(layer: Layer, new: Layer) -> None:
    """Does the part of `become` that can fail, and leaves `layer` alone."""
    if not layer.built or not isinstance(new, AnyBatchNorm):
        return
    if KERAS_3 and layer.dtype not in TOO_NARROW:
        return
    # `become` can usually keep the layer's statistics. Here it cannot, and takes those of `new`:
    # Keras 3 made them in 16 bits, or on Keras 2 they may have to change how the replicas hold
    # them. A layer decides both as it builds, and on Keras 2 also whether it uses the fused kernel.
    scope = layer.moving_mean.name.rpartition("/")[0]
    with tf.init_scope(), strategy_of(layer).scope(), tf.name_scope(scope and f"{scope}/"):
        new.build(built_shape(layer))
        for name in STATISTICS:
            if (weight := getattr(new, name, None)) is not None:
                weight.assign(tf.cast(tf.convert_to_tensor(getattr(layer, name)), weight.dtype))


@names.in_keras_3("layers.layer", "_call_signature")
@names.in_keras_3("layers.layer", "_call_context_args", since=11)
@names.in_keras_2("layers.normalization.batch_normalization", "fused", "_data_format")
def become(
    layer: Layer, new: Layer, settings: Iterable[str], was: type, subclass: type | None = None
) -> None:
    """Gives `layer` the class of `new`, or `subclass`, and those of its `settings`.

    The object stays the same, so whatever holds it holds the new layer. So do gamma and
    beta, and with them an optimizer's state. What only the class `was` needs is dropped.
    """
    own, theirs = vars(layer), vars(new)
    weights = [name for name in STATISTICS if own.get(name) is not None]
    if not isinstance(new, AnyBatchNorm):
        _remove(layer, weights)
    elif new.built and (
        hasattr(new.moving_mean, "values") or new.moving_mean.dtype != layer.moving_mean.dtype
    ):
        replace_weights(layer, {name: theirs[name] for name in weights})

    beyond_xla, blank = own.get("supports_jit") is False, was(name=layer.name)
    # Find what only the old class had, by comparing a new layer of each class. Keras skips an
    # assignment whose value the class already has, so we compare `dir` as well as `vars`.
    stale = (vars(blank).keys() - theirs.keys()) | (set(dir(blank)) - set(dir(new)))
    # `activation` stays, since it may be a subclass's own attribute. If it is ours, it is the
    # identity: `convert` refuses to give Keras's class to a layer that applies one.
    for name in stale - {"gamma", "beta", "activation"}:
        own.pop(name, None)
    set_class(layer, subclass or type(new))
    for name, value in theirs.items():
        describes_call = name.startswith(("_call_", "call_")) and name != "_call_context_args"
        if name not in own or (describes_call and not subclass):
            own[name] = value
    for name in (*settings, "fused", "_data_format"):
        if hasattr(new, name):
            setattr(layer, name, getattr(new, name))
    if beyond_xla:
        layer.supports_jit = False
    if KERAS_3:
        _wrap_methods(layer)
        if not isinstance(new, AnyBatchNorm):
            layer.autocast = new.autocast
    if type(layer) is keras.layers.GroupNormalization:
        _suit_stock_group_norm(layer)


def set_class(layer: Layer, kind: type) -> None:
    object.__setattr__(layer, "__class__", derived.adopt(kind))


def _wrap_methods(layer: Layer) -> None:
    """Gives `layer` the methods of its new class that Keras 3 stores on each object.

    `Layer.__new__` wraps `build` in a closure and sets it as an attribute
    (keras/src/layers/layer.py), so the layer still has its old class's. We take the closures of a
    new object, and point them at `layer`.
    """
    kind: Any = type(layer)
    donor = kind.__new__(kind)
    for name, wrapper in vars(donor).items():
        if inspect.isfunction(wrapper):
            vars(layer)[name] = wrapper
            for cell in wrapper.__closure__ or ():
                if (held := cell.cell_contents) is donor:
                    cell.cell_contents = layer
                elif inspect.ismethod(held) and held.__self__ is donor:
                    cell.cell_contents = types.MethodType(held.__func__, layer)


def _suit_stock_group_norm(layer: Layer) -> None:
    """Gives a layer that has become Keras's group norm what that class expects.

    On Keras 2, that is weights which cast themselves to the compute dtype.
    """
    if KERAS_3:  # A functional model has noted `mask=None`, an argument that this layer lacks.
        for node in layer._inbound_nodes:
            node.arguments.kwargs.pop("mask", None)
    elif layer.built and layer.compute_dtype != layer.variable_dtype:
        casting = inspect.getmodule(keras.layers.Layer).autocast_variable  # type: ignore[union-attr]
        weights = {n: w for n in ("gamma", "beta") if (w := getattr(layer, n)) is not None}
        plain = {n: w for n, w in weights.items() if not isinstance(w, casting.AutoCastVariable)}
        replace_weights(layer, {n: casting.create_autocast_variable(w) for n, w in plain.items()})


def level_statistics(layer: Layer) -> None:
    """Gives all replicas the first one's statistics. Keras 3's stock layer lets them drift."""
    for name in STATISTICS:
        if KERAS_3 and (weight := vars(layer).get(name)) is not None:
            for copy in copies(weight)[1:]:
                copy.assign(copies(weight)[0])


def _remove(layer: Layer, weights: list[str]) -> None:
    for name in weights:
        layer._delete_tracking(name)
        if KERAS_3:  # Its `delattr` collects garbage, which would take minutes for a network.
            layer._untrack_variable(getattr(layer, name))
            del vars(layer)[name]
        else:
            delattr(layer, name)


def replace_weights(layer: Layer, weights: dict[str, Any]) -> None:
    """Each new weight takes the old one's place in the layer's lists, as files go by that order."""
    successors = {id(getattr(layer, name)): weight for name, weight in weights.items()}
    lists = {name: list(vars(layer)[name]) for name in WEIGHT_LISTS}
    _remove(layer, list(weights))
    if locked := KERAS_3 and layer._tracker.locked:  # A built layer refuses new weights.
        layer._tracker.unlock()
    for name, weight in weights.items():
        setattr(layer, name, weight)
    if locked:
        layer._tracker.locked = True
    for name, old in lists.items():
        vars(layer)[name][:] = [successors.get(id(weight), weight) for weight in old]
