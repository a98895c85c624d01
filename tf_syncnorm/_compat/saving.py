"""The places where Keras's saving and loading offer no hook."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from tf_syncnorm._compat import KERAS_3, keras, names, patches
from tf_syncnorm._compat.private import Moved
from tf_syncnorm._compat.stack import called_from
from tf_syncnorm._compat.versions import KERAS_SOURCE

# Takes the model, and whether the file is an `.h5` one. It raises if the file would be wrong.
Check = Callable[[Any, bool], None]


@functools.cache
def before_older_formats(check: Check) -> None:
    """From now on, runs `check` before Keras writes an `.h5` file or a Keras 2 SavedModel.

    A layer could refuse in its `get_config`. But Keras empties the file before it asks for any
    config, so that error would cost the user the older file of the same name.
    """

    def checked(save: Any, _: Any, args: Any, kwargs: Any) -> Any:
        given = dict(zip(("model", "filepath"), args, strict=False)) | kwargs
        path = given["filepath"]
        named_h5 = not isinstance(path, str | os.PathLike) or str(path).endswith((".h5", ".hdf5"))
        check(given["model"], KERAS_3 or named_h5 or given.get("save_format") == "h5")
        return save(*args, **kwargs)

    if KERAS_3:
        module, name = "legacy.saving.legacy_h5_format", "save_model_to_hdf5"
    else:
        module, name = "saving.legacy.save", "save_model"
    patches.wrap(f"{KERAS_SOURCE}.{module}", name, checked)


def _find_ours(find_class: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Makes Keras 2 load our class, and not its own class of the same name.

    In an `.h5` file, the config of a layer inside a wrapper or a nested model has the bare class
    name, with the registered name beside it. Keras 2 looks up only the bare one.
    """
    config, *rest = args or [kwargs.pop("config")]
    if isinstance(config, dict) and (name := config.get("registered_name")):
        ancestors = getattr(keras.utils.get_registered_object(name), "__mro__", ())
        if any(kind.__module__.startswith("tf_syncnorm.") for kind in ancestors):
            config = {**config, "class_name": name}
    return find_class(config, *rest, **kwargs)


class KeepsFrozenLayers:
    """A base for the layers that may hold a frozen layer while they are trainable themselves.

    As Keras 2 loads a SavedModel, it assigns `trainable` to each layer that it has just made from
    its config. The setter hands that value on to the inner layers, which thaws them. So we skip
    that one assignment if it changes nothing.
    """

    if not KERAS_3:

        def __setattr__(self, name: str, value: Any) -> None:
            if not (name == "trainable" and _is_repeated_by_loader(self, value)):
                super().__setattr__(name, value)


@names.in_keras_2("engine.base_layer", "_trainable")
@names.in_keras_2("saving.legacy.saved_model.load", "_revive_layer_or_model_from_config")
def _is_repeated_by_loader(layer: Any, trainable: Any) -> bool:
    same = trainable == vars(layer).get("_trainable")
    return same and called_from("_revive_layer_or_model_from_config")


def layers(model: Any) -> list[Any]:
    """`model` and all layers inside it. Keras 2 also saves objects that are no layers."""
    return list(model._flatten_layers()) if isinstance(model, keras.layers.Layer) else []


@names.in_keras_3("saving.serialization_lib", "shared_objects/id_to_obj_map")
@names.in_keras_2("saving.serialization_lib", "SHARED_OBJECTS", "enabled")
def in_keras_file() -> bool:
    """Whether this thread is writing or reading the config of a `.keras` file or of a pickle.

    Only then does Keras keep a table of the objects that it has met, to mark the shared ones.
    """
    engine: Any = inspect.getmodule(keras.layers.Layer)
    if KERAS_3:
        return engine.global_state.get_global_attribute("shared_objects/id_to_obj_map") is not None
    return bool(getattr(engine.serialization_lib.SHARED_OBJECTS, "enabled", False))


# No code of ours runs before Keras 2 looks a class up, so this patch cannot wait for its feature.
# If it cannot be made, such a file still fails loudly: Keras's class rejects our arguments.
if not KERAS_3:
    with contextlib.suppress(Moved):
        patches.wrap(
            f"{KERAS_SOURCE}.saving.legacy.serialization",
            "class_and_config_for_serialized_keras_object",
            _find_ours,
        )
