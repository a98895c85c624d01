"""Introduces our layers to TensorFlow's Model Optimization Toolkit, which runs on Keras 2."""

import functools
import sys
from typing import Any

import wrapt

from tf_syncnorm._compat import KERAS_3, keras, patches
from tf_syncnorm._compat.models import call_context

_PACKAGE = "tensorflow_model_optimization"
_TRANSFORMER = f"{_PACKAGE}.python.core.quantization.keras.graph_transformations.model_transformer"
# What `introduce` adds to a class. A user's subclass may have its own.
METHODS = {"get_prunable_weights", "get_clusterable_weights"}


@functools.cache
def introduce(kind: type) -> None:
    """Makes the toolkit take layers of this class, whether it is imported before or after."""
    if not KERAS_3:
        wrapt.register_post_import_hook(functools.partial(_introduce, kind), _PACKAGE)


def is_wrapper(layer: Any) -> bool:
    """Whether `layer` is one of the toolkit's wrappers."""
    theirs = any(kind.__module__.startswith(_PACKAGE) for kind in type(layer).__mro__)
    return theirs and isinstance(layer, keras.layers.Wrapper)


def training_flag(layer: Any, training: Any) -> Any:
    """The `training` flag for `layer`, which one of the toolkit's wrappers may have dropped.

    A wrapper goes straight to its layer's `call`, past the `__call__` in which Keras fills in the
    flag. Our layer would then never train, so we read the flag that the wrapper itself was given.
    """
    if KERAS_3 or _PACKAGE not in sys.modules or not is_wrapper(caller := call_context().layer):
        return training
    # A subclass's `call` may have chosen the flag itself.
    if training is not None and not type(layer).call.__module__.startswith("tf_syncnorm."):
        return training
    return call_context().training if caller.layer is layer else training


def _introduce(kind: Any, tfmot: Any) -> None:
    def match_as_stock(match: Any, _: Any, args: Any, kwargs: Any) -> Any:
        config, *rest = args
        if kind in getattr(keras.utils.get_registered_object(config["class_name"]), "__mro__", ()):
            config = {**config, "class_name": kind.__name__}
        return match(config, *rest, **kwargs)

    # As in the stock batch norm, gamma and beta are neither pruned nor clustered.
    for method in METHODS:
        setattr(kind, method, lambda _: [])
    tfmot.clustering.keras.ClusterableLayer.register(kind)
    # To fold a batch norm into the convolution before it, quantisation looks for the class name
    # "BatchNormalization" in the model's config. Ours is "tf_syncnorm>BatchNormalization".
    patches.wrap(_TRANSFORMER, "ModelTransformer._match_layer", match_as_stock)
