"""Gives a live layer another class, and tells the models and traces that hold it."""

import gc
import inspect
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, tf_variable
from tf_syncnorm._compat.models import AnyBatchNorm, Layer, built_shape, copies, strategy_of

_STATISTICS = ("moving_mean", "moving_variance", "moving_stddev", "renorm_mean", "renorm_stddev")


def prepare(layer: Layer, new: Layer) -> None:
    """Does the part of `become` that can fail, and leaves `layer` alone."""
    if KERAS_3 or not layer.built or not isinstance(new, AnyBatchNorm):
        return
    # Keras 2 chooses its kernel, and how the replicas hold the statistics, as it builds.
    scope = layer.moving_mean.name.rpartition("/")[0]
    with strategy_of(layer).scope(), tf.name_scope(scope and f"{scope}/"):
        new.build(built_shape(layer))
    for name in _STATISTICS:
        if hasattr(new, name):
            getattr(new, name).assign(tf.convert_to_tensor(getattr(layer, name)))


def become(layer: Layer, new: Layer, settings: Iterable[str]) -> None:
    """Gives the batch norm `layer` the class of `new`, and those of its `settings`.

    The object stays the same, so whatever holds it holds the new layer. So do gamma and
    beta, and with them an optimizer's state.
    """
    own, theirs = vars(layer), vars(new)
    weights = [name for name in _STATISTICS if own.get(name) is not None]
    if not isinstance(new, AnyBatchNorm):
        _remove(layer, weights)
    elif new.built and hasattr(new.moving_mean, "values"):
        _remove(layer, weights)
        for name in weights:
            setattr(layer, name, theirs[name])

    for name in vars(type(layer)(name=layer.name)).keys() - theirs.keys() - {"gamma", "beta"}:
        own.pop(name, None)
    object.__setattr__(layer, "__class__", type(new))
    for name, value in theirs.items():
        describes_call = name.startswith(("_call_", "call_")) and name != "_call_context_args"
        if name in (*settings, "fused", "_data_format"):
            setattr(layer, name, value)
        elif name not in own or describes_call or inspect.isfunction(value):
            own[name] = value
    if KERAS_3:
        if not isinstance(new, AnyBatchNorm):
            layer.autocast = new.autocast
        # Keras 3 wraps `build` in a closure over `new`, which must now act on `layer`.
        object.__setattr__(new, "__dict__", own)


def level_statistics(layer: Layer) -> None:
    """Gives all replicas the first one's statistics. Keras 3's stock layer lets them drift."""
    for name in _STATISTICS:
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


def _instances(kind: type) -> list[Any]:
    """Nothing points from a layer to its users, so they are found among all live objects."""
    kinds, waiting = set(), [kind]
    while waiting:
        kinds.add(waiting[-1])
        waiting += type.__subclasses__(waiting.pop())
    # What `gc.freeze` has set aside would be missed. To freeze again would leak all newer objects.
    gc.unfreeze()
    return [found for found in gc.get_objects() if type(found) in kinds]


def forget_traces(layers: list[Layer]) -> None:
    """Makes every model and `tf.function` that has traced one of `layers` trace it again."""
    weights = [weight for layer in layers for weight in layer.weights]
    handles = {id(copy.handle) for weight in weights for copy in copies(weight)}
    # A TPU's step captures one handle that packs all the copies.
    packed = (getattr(tf_variable(weight), "_packed_var", None) for weight in weights)
    handles |= {id(variable.packed_handle) for variable in packed if variable is not None}
    for function in _instances(type(tf.function(lambda: None))):
        cache = vars(function).get("_function_cache")
        traces = cache.values() if cache is not None else ()
        if any(id(t) in handles for trace in traces for t in trace.graph.external_captures):
            cache.clear()


def compiled_models(layers: list[Layer]) -> dict[Layer, set[Layer]]:
    """Every compiled model that holds some of `layers`, and which."""
    models = _instances(keras.Model)
    compiled = (
        m for m in models if vars(m).get("compiled") or vars(m).get("_compiled_trainable_state")
    )
    return {m: held for m in compiled if (held := set(m._flatten_layers()).intersection(layers))}


def compiles_whole(model: Layer) -> bool:
    """Whether `compile` asked the model's layers about XLA, as Keras 3's does, and they agreed."""
    return KERAS_3 and bool(vars(model).get("_jit_compile"))


def note_trainable(model: Layer, layers: set[Layer]) -> None:
    """Keras 2's `fit` goes by what `compile` noted about each layer."""
    noted = vars(model).get("_compiled_trainable_state", {})
    for layer in layers.intersection(noted):
        noted[layer] = layer.trainable
