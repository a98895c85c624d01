"""Takes frozen weights out of a compiled model's optimizer.

`load_model` builds the optimizer for the trainable weights alone, and skips a saved state that
holds more than that. An optimizer that averages weights would pair the wrong ones, too.
"""

import sys
from collections.abc import Iterable, Iterator
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, names
from tf_syncnorm._compat.models import Layer
from tf_syncnorm._compat.weights import plain_variable

_INDEX = "_trainable_variables_indices" if KERAS_3 else "_index_dict"


def check(model: Layer, layers: Iterable[Layer]) -> None:
    """Refuses an optimizer whose state is not one entry of a list for each weight."""
    for optimizer in _optimizers(model):
        if _positions(optimizer, layers):
            listed = {id(entry) for column in _columns(optimizer).values() for entry in column}
            if any(len(own.shape) and id(own) not in listed for own in optimizer._variables):
                raise ValueError(
                    f"The optimizer of '{model.name}', {type(optimizer).__name__}, would keep "
                    "state for the frozen weights, and a saved file would then lose all of it. "
                    "Compile with a new optimizer first, or convert with `frozen_statistics=True`."
                )


@names.in_keras_2("optimizers.legacy.optimizer_v2", "_slots", "_weights")
def forget(model: Layer, layers: Iterable[Layer]) -> None:
    """Leaves the optimizer as if it had been built without the weights of `layers`."""
    for optimizer in _optimizers(model):
        if "_slots" in vars(optimizer):
            _forget_slots(optimizer, layers)
        elif gone := _positions(optimizer, layers):
            columns, index = _columns(optimizer), vars(optimizer)[_INDEX]
            dropped = {id(column[at]) for column in columns.values() for at in gone}
            for name, column in columns.items():
                _set(optimizer, name, [own for at, own in enumerate(column) if at not in gone])
            _set(optimizer, "_variables", [v for v in optimizer._variables if id(v) not in dropped])
            kept = [key for key in sorted(index, key=index.get) if index[key] not in gone]
            _set(optimizer, _INDEX, {key: at for at, key in enumerate(kept)})


def _forget_slots(optimizer: Any, layers: Iterable[Layer]) -> None:
    """Keras 2's legacy optimizers keep a dict for each weight."""
    key = sys.modules[keras.optimizers.legacy.Optimizer.__module__]._var_key
    slots = [optimizer._slots.pop(key(w), {}) for layer in layers for w in layer.weights]
    dropped = {id(slot) for own in slots for slot in own.values()}
    _set(optimizer, "_weights", [own for own in optimizer._weights if id(own) not in dropped])


def _optimizers(model: Layer) -> Iterator[Any]:
    optimizer = vars(model).get("optimizer")
    while hasattr(optimizer, "apply_gradients"):
        yield optimizer
        optimizer = getattr(optimizer, "inner_optimizer", None)


@names.in_keras_3("optimizers.base_optimizer", "_trainable_variables_indices", "_variables")
@names.in_keras_2("optimizers.optimizer", "_index_dict", "_variables")
def _positions(optimizer: Any, layers: Iterable[Layer]) -> set[int]:
    index = vars(optimizer).get(_INDEX) or {}
    keys = (optimizer._var_key(w) for layer in layers for w in layer.weights) if index else ()
    return {index[key] for key in keys if key in index}


def _columns(optimizer: Any) -> dict[str, list[Any]]:
    """The optimizer's lists that have a variable, or None, for each weight."""
    return {
        name: list(value)
        for name, value in vars(optimizer).items()
        if name != "_variables"
        and isinstance(value, list)
        and len(value) == len(vars(optimizer)[_INDEX])
        and all(own is None or isinstance(plain_variable(own), tf.Variable) for own in value)
    }


def _set(optimizer: Any, name: str, values: Any) -> None:
    """Replaces the content of one of the optimizer's containers."""
    old = vars(optimizer)[name]
    if isinstance(old, tf.__internal__.tracking.Trackable):
        # A checkpoint refuses one of TensorFlow's containers once it has shrunk.
        vars(optimizer)[name] = new = type(old)(values)
        optimizer._track_trackable(new, name, overwrite=True)
    elif isinstance(old, dict):
        old.clear()
        old.update(values)
    else:
        old[:] = values
