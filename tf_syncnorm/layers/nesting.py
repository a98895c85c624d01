"""Writes and reads the config of a layer that `Parallel` or `Recompute` holds."""

from typing import Any

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.models import Layer


def serialize(layer: Layer) -> dict[str, Any]:
    """The config of an inner layer, marked so that it loads as one layer wherever it is used.

    Keras loads two configs as one object only if both have a `shared_object_id`. It adds that id
    when it meets the object for the second time, to the new config and to the dict that it returned
    the first time (keras/src/saving/serialization_lib.py, `record_object_after_serialization`). But
    Keras copies the outer layer's config as soon as `get_config` returns, so an id that comes later
    would miss the file. Serializing twice makes this the second meeting, whose config has the id
    from the start.
    """
    keras.layers.serialize(layer)
    return keras.layers.serialize(layer)


def deserialize(entry: dict[str, Any]) -> Layer:
    return keras.layers.deserialize(_by_registered_names(entry))


def _by_registered_names(config: Any) -> Any:
    """A copy of `config` in which each registered class goes by its full name, "package>Class".

    Keras 2's `.h5` loader looks a class up by `class_name` alone
    (tf_keras/src/saving/legacy/serialization.py, `class_and_config_for_serialized_keras_object`).
    Our norms have the class names of the stock layers, so it would find those, and they would
    reject our arguments.
    """
    if isinstance(config, list):
        return list(map(_by_registered_names, config))
    if not isinstance(config, dict):
        return config
    found = {key: _by_registered_names(value) for key, value in config.items()}
    name = found.get("registered_name") or ""
    return (
        found | {"class_name": name} if ">" in name and found["class_name"] != "function" else found
    )
