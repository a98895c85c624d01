"""The places where Keras's saving and loading offer no hook."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

from tf_syncnorm._compat import KERAS_3, keras
from tf_syncnorm._compat.patches import patch
from tf_syncnorm._compat.stack import called_from

# Takes the model, and whether the file is an `.h5` one.
Check = Callable[[Any, bool], None]
_SOURCE = keras.layers.Layer.__module__.partition(".")[0] + ".src"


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


def layers(model: Any) -> list[Any]:
    return list(model._flatten_layers()) if isinstance(model, keras.layers.Layer) else []


def being_copied() -> set[Any]:
    """The models that Keras is cloning or writing in this thread. It does not tell their layers."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    in_keras = (f for f in frames if f.f_globals.get("__name__", "").startswith(_SOURCE))
    held = (frame.f_locals.get(name) for frame in in_keras for name in ("self", "model"))
    return {model for model in held if isinstance(model, keras.Model)}


if not KERAS_3:
    patch(
        f"{_SOURCE}.saving.legacy.serialization",
        "class_and_config_for_serialized_keras_object",
        _find_ours,
    )


def in_keras_file() -> bool:
    """Whether this thread is writing or reading the config of a `.keras` file or of a pickle."""
    engine: Any = inspect.getmodule(keras.layers.Layer)
    if KERAS_3:
        return engine.global_state.get_global_attribute("shared_objects/id_to_obj_map") is not None
    return bool(getattr(engine.serialization_lib.SHARED_OBJECTS, "enabled", False))
