"""The places where Keras's saving and loading offer no hook."""

import contextlib
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import wrapt

from tf_syncnorm._compat import KERAS_3, keras
from tf_syncnorm._compat.stack import called_from

# Takes the model, and whether the file is an `.h5` one.
Check = Callable[[Any, bool], None]
_SOURCE = keras.layers.Layer.__module__.partition(".")[0] + ".src"


def patch(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Wraps a private function, unless it has moved: that must not stop the import."""
    with contextlib.suppress(ImportError, AttributeError):
        wrapt.wrap_function_wrapper(module, name, wrapper)


def before_older_formats(check: Check) -> Check:
    """Runs `check` before Keras writes an `.h5` file or a Keras 2 SavedModel.

    Keras empties the file before it asks for a config, so an error there would lose the old one.
    """

    def checked(save: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip(("model", "filepath"), args, strict=False)) | kwargs
        path = given["filepath"]
        named_h5 = not isinstance(path, str | os.PathLike) or str(path).endswith((".h5", ".hdf5"))
        check(given["model"], KERAS_3 or named_h5 or given.get("save_format") == "h5")
        return save(*args, **kwargs)

    if KERAS_3:
        patch(f"{_SOURCE}.legacy.saving.legacy_h5_format", "save_model_to_hdf5", checked)
    else:
        patch(f"{_SOURCE}.saving.legacy.save", "save_model", checked)
    return check


def load_ours_inside(module: str, wrapper: str) -> None:
    """Keras 2's wrappers find their layer by its bare class name, which for ours is Keras's."""

    def load(from_config: Any, _: Any, args: Any, kwargs: Any) -> Any:
        config, *rest = args or [kwargs.pop("config")]
        if "layer" in config:
            config = {**config, "layer": _by_registered_name(config["layer"])}
        return from_config(config, *rest, **kwargs)

    patch(module, f"{wrapper}.from_config", load)


def _find_ours(find_class: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """In an `.h5` file, Keras 2 names a layer inside a wrapper or a nested model by its bare class
    name, and looks only that up. For ours it would find Keras's own class."""
    config, *rest = args or [kwargs.pop("config")]
    return find_class(_by_registered_name(config), *rest, **kwargs)


def _by_registered_name(config: Any) -> Any:
    if isinstance(config, dict) and (name := config.get("registered_name")):
        ancestors = getattr(keras.utils.get_registered_object(name), "__mro__", ())
        if any(kind.__module__.startswith("tf_syncnorm.") for kind in ancestors):
            return {**config, "class_name": name}
    return config


class KeepsFrozenLayers:
    """Keras 2 repeats `trainable = True` as it loads a SavedModel, which thaws the inner layers."""

    if not KERAS_3:

        def __setattr__(self, name: str, value: Any) -> None:
            same = name == "trainable" and value == vars(self).get("_trainable")
            if not (same and called_from("_revive_layer_or_model_from_config")):
                super().__setattr__(name, value)


def keep_lists_of_one(layer: Any) -> None:
    """Keras 2 would call a loaded or cloned `layer` on `x`, where the model called it on `[x]`."""
    layer._preserve_input_structure_in_config = True


def writing_preset() -> bool:
    """Whether KerasHub is asking for a config, which it does before it writes anything."""
    return called_from("save_to_preset")


def layers(model: Any) -> list[Any]:
    return list(model._flatten_layers()) if isinstance(model, keras.layers.Layer) else []


def being_copied() -> set[Any]:
    """The models that Keras is cloning or writing in this thread. It does not tell their layers."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    in_keras = (f for f in frames if f.f_globals.get("__name__", "").startswith(_SOURCE))
    held = (frame.f_locals.get(name) for frame in in_keras for name in ("self", "model"))
    return {model for model in held if isinstance(model, keras.Model)}


def in_a_graph(layer: Any) -> bool:
    """Whether `layer` has been called on the symbolic tensors of a functional model."""
    return bool(layer._inbound_nodes) and not isinstance(layer, keras.Model)


if not KERAS_3:
    patch(
        f"{_SOURCE}.saving.legacy.serialization",
        "class_and_config_for_serialized_keras_object",
        _find_ours,
    )
