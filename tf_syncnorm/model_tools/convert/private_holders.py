"""Finds the live models and traces that hold a layer, and tells them that it has changed."""

import gc
import itertools
import sys
import traceback
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, names, stack
from tf_syncnorm._compat.models import Layer, is_stock
from tf_syncnorm._compat.weights import copies, tf_variable
from tf_syncnorm.layers import tied

_Function = type(tf.function(lambda: None))


def alive() -> list[Any]:
    """Every layer and `tf.function`. Nothing points from a layer to its users, so we search.

    A process can hold millions of objects, so this walks them once.
    """
    roots = keras.layers.Layer, _Function
    kinds = {kind for root in roots for kind in _family(root)}
    found = gc.get_objects()
    try:
        # `gc.get_objects` leaves out what `gc.freeze` has set aside. An object is younger than its
        # class, so if the base classes are in the list, no instance was frozen, and we can skip the
        # slow search.
        if gc.get_freeze_count() and not all(id(root) in map(id, found) for root in roots):
            _add_frozen(found)
        return list(itertools.compress(found, map(kinds.__contains__, map(type, found))))
    finally:
        # The list can reach this frame, which holds the list. That cycle would keep every object in
        # the process alive until the next collection.
        found.clear()


def _family(kind: type) -> list[type]:
    children: list[type] = kind.__subclasses__()
    return [kind, *(own for child in children for own in _family(child))]


def _add_frozen(found: list[Any]) -> None:
    """Adds the objects that `gc.freeze` has set aside, by following references from modules and
    stacks.

    To call `gc.unfreeze` and then `gc.freeze` would be quicker, but would freeze all newer objects
    too.
    """
    found.append(sys.modules)
    for top in stack.top_frames():
        found += [frame.f_locals for frame, _ in traceback.walk_stack(top)]
    seen, done = set(map(id, found)), 0
    while done < len(found):
        held = filter(gc.is_tracked, gc.get_referents(*found[done:]))
        new, done = {id(x): x for x in held if id(x) not in seen}, len(found)
        seen.update(new)
        found += new.values()


@names.in_tensorflow("eager.polymorphic_function.polymorphic_function", "_function_cache")
@names.in_tensorflow("distribute.values", "_packed_var")
def forget_traces(layers: Iterable[Layer], among: list[Any]) -> None:
    """Makes every model and `tf.function` that has traced one of `layers` trace it again."""
    weights = [weight for layer in layers for weight in layer.weights]
    handles = {id(copy.handle) for weight in weights for copy in copies(weight)}
    # A TPU's step captures one handle that packs all the copies.
    packed = (getattr(tf_variable(weight), "_packed_var", None) for weight in weights)
    handles |= {id(variable.packed_handle) for variable in packed if variable is not None}
    for function in (x for x in among if isinstance(x, _Function)):
        cache = vars(function).get("_function_cache")
        traces = cache.values() if cache is not None else ()
        if any(id(t) in handles for trace in traces for t in trace.graph.external_captures):
            cache.clear()


@names.in_keras_3("layers.layer", "_layers")
@names.in_keras_2("engine.base_layer", "_self_tracked_trackables")
def held(layers: Iterable[Layer], among: list[Any]) -> dict[Layer, set[Layer]]:
    """For each compiled model and each user's layer, which of `layers`, or of those tied to them,
    it holds.
    """
    wanted = {own for layer in layers for own in (layer, *tied.of(layer))}
    tracked = "_layers" if KERAS_3 else "_self_tracked_trackables"
    parents = (x for x in among if isinstance(x, keras.layers.Layer) and vars(x).get(tracked))
    found = (x for x in parents if _is_compiled(x) or not is_stock(type(x)))
    return {x: own for x in found if (own := wanted.intersection(x._flatten_layers()))}


@names.in_keras_3("trainers.trainer", "compiled")
@names.in_keras_2("engine.training", "_compiled_trainable_state")
def _is_compiled(model: Layer) -> bool:
    return bool(vars(model).get("compiled") or vars(model).get("_compiled_trainable_state"))


@names.in_keras_3("trainers.trainer", "_jit_compile")
def compiles_whole(model: Layer) -> bool:
    """Whether `compile` asked the model's layers about XLA, as Keras 3's does, and they agreed."""
    return KERAS_3 and _is_compiled(model) and bool(vars(model).get("_jit_compile"))


@names.in_keras_2("engine.training", "_compiled_trainable_state")
def mark_frozen(model: Layer, layers: set[Layer]) -> None:
    """Tells Keras 2 that `layers` are frozen. Its `fit` restores the flags that `compile` saw."""
    noted = vars(model).get("_compiled_trainable_state", {})
    for layer in layers.intersection(noted):
        noted[layer] = False
