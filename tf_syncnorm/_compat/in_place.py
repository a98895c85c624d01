"""Gives a live layer another class, or a twin with the same weights."""

import inspect
import types
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, derived, keras
from tf_syncnorm._compat.models import AnyBatchNorm, Layer, built_shape, strategy_of
from tf_syncnorm._compat.stock import STATISTICS, TOO_NARROW
from tf_syncnorm._compat.weights import copies

_WEIGHT_LISTS = [
    f"_{kind}_{'variables' if KERAS_3 else 'weights'}" for kind in ("trainable", "non_trainable")
]
# What ties a layer to its graphs, its calls and its own attributes.
_BOOKKEEPING = (
    *("_inbound_nodes", "_outbound_nodes", "_tracke", "_self_", "_obj_reference_counts"),
    *("_layers", "_metrics", "_seed_generators", "_loss", "_thread_local", "_saved_model_"),
    *("_auto_config", "_auto_get_config", *_WEIGHT_LISTS),
)


def prepare(layer: Layer, new: Layer) -> None:
    """Does the part of `become` that can fail, and leaves `layer` alone."""
    if not layer.built or not isinstance(new, AnyBatchNorm):
        return
    if KERAS_3 and layer.dtype not in TOO_NARROW:
        return
    # A layer chooses its statistics' dtype as it builds. On Keras 2 it also chooses its kernel,
    # and how the replicas hold them.
    scope = layer.moving_mean.name.rpartition("/")[0]
    with tf.init_scope(), strategy_of(layer).scope(), tf.name_scope(scope and f"{scope}/"):
        new.build(built_shape(layer))
        for name in STATISTICS:
            if (weight := getattr(new, name, None)) is not None:
                weight.assign(tf.cast(tf.convert_to_tensor(getattr(layer, name)), weight.dtype))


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
        _replace(layer, {name: theirs[name] for name in weights})

    beyond_xla, blank = own.get("supports_jit") is False, was(name=layer.name)
    # Keras sets no attribute whose value the class already has, so `vars` alone would miss some.
    stale = (vars(blank).keys() - theirs.keys()) | (set(dir(blank)) - set(dir(new)))
    # An `activation` may be a subclass's own. A layer that applies one never becomes Keras's.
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
    """Keras 3's `__new__` wraps `build` in a closure. This takes a new object's for `layer`."""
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
    if KERAS_3:  # A functional model has noted `mask=None`, an argument that this layer lacks.
        for node in layer._inbound_nodes:
            node.arguments.kwargs.pop("mask", None)
    elif layer.built and layer.compute_dtype != layer.variable_dtype:
        casting = inspect.getmodule(keras.layers.Layer).autocast_variable  # type: ignore[union-attr]
        weights = {n: w for n in ("gamma", "beta") if (w := getattr(layer, n)) is not None}
        plain = {n: w for n, w in weights.items() if not isinstance(w, casting.AutoCastVariable)}
        _replace(layer, {n: casting.create_autocast_variable(w) for n, w in plain.items()})


def statistics_methods() -> set[str]:
    """The private methods of the stock batch norm, none of which our layer trains with."""
    added = set(dir(keras.layers.BatchNormalization)) - set(dir(keras.layers.Layer))
    methods = (n for n in added if inspect.isfunction(getattr(keras.layers.BatchNormalization, n)))
    return {name for name in methods if name.startswith("_")}


def twin(layer: Layer) -> Layer:
    """Another layer with the settings and the very weights of a norm layer, in no graph yet."""
    new = type(layer)(name=layer.name)
    if KERAS_3:
        # First, or the gamma of a frozen layer would be filed among the statistics.
        for name in _WEIGHT_LISTS:
            for weight in getattr(layer, name):
                new._tracker.add_to_store(name[1:], weight)
    weights = {id(weight) for weight in layer.weights}
    for name, value in _attributes(layer).items():
        wrapped_method = inspect.isfunction(getattr(type(layer), name, None))
        if id(value) in weights:
            setattr(new, name, value)
        elif not (wrapped_method or name.startswith(_BOOKKEEPING)):
            vars(new)[name] = value
    for name in _WEIGHT_LISTS:
        getattr(new, name)[:] = getattr(layer, name)
    return new


def trainable_twin(layer: Layer, kind: type) -> Layer:
    """An object of the class `kind` that shares the weights of `layer`, but not its attributes."""
    new: Layer = object.__new__(kind)
    vars(new).update(_attributes(layer), _trainable=True)
    return new


def _attributes(layer: Layer) -> dict[str, Any]:
    return {n: v.copy() if type(v) in (list, set, dict) else v for n, v in vars(layer).items()}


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


def _replace(layer: Layer, weights: dict[str, Any]) -> None:
    """Each weight takes the place of the old one, because files go by their order."""
    successors = {id(getattr(layer, name)): weight for name, weight in weights.items()}
    lists = {name: list(vars(layer)[name]) for name in _WEIGHT_LISTS}
    _remove(layer, list(weights))
    if locked := KERAS_3 and layer._tracker.locked:  # A built layer refuses new weights.
        layer._tracker.unlock()
    for name, weight in weights.items():
        setattr(layer, name, weight)
    if locked:
        layer._tracker.locked = True
    for name, old in lists.items():
        vars(layer)[name][:] = [successors.get(id(weight), weight) for weight in old]
