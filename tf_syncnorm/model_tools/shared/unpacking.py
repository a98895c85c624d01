"""Tells a model's inputs from the targets and weights that may come with them.

`fit` has separate arguments `x` and `y`, but the tools have only `data`. So `[a, b]` could be two
inputs, an input and its targets, or two batches. The number and the shapes of the model's inputs
decide, and where they cannot, the data is refused.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat.models import Layer
from tf_syncnorm.model_tools.shared import private_calls


def preprocesses(model: Layer) -> bool:
    """Whether `model` is a KerasHub task whose data must go through `preprocess_samples` first.

    Such a model does that in `fit`, and not in `call` (keras_hub/src/utils/pipeline_model.py), so a
    tool that calls the model must do it too.
    """
    return hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", 1) is not None


def inputs_among(model: Layer, data: Any) -> Any:
    """The model's inputs, out of arrays that may be (x,), (x, y) or (x, y, sample_weight)."""
    if not isinstance(data, list | tuple):
        return data
    refuse_batches(model, data)
    alone = isinstance(data, tuple) and len(data) == 1
    return data[0] if alone or _has_targets(model, data) else data


def refuse_batches(model: Layer, data: Any) -> None:
    """Refuses a list or tuple that looks like several batches, and not like arrays of samples.

    We would take the first batch for `x` and the others for targets, and so silently drop them.
    """
    specs = private_calls.input_specs(model)
    if isinstance(data, list) and data and isinstance(data[0], tuple):
        unclear = True
    elif specs is None or not _has_targets(model, data):
        unclear = False
    else:
        # Only the shapes can tell [x, y] from two batches.
        forms = [[np.shape(a)[1:] for a in tf.nest.flatten(entry)] for entry in data[1:]]
        wanted = [spec.shape[1:] for spec in tf.nest.flatten(specs)]
        like_inputs = any(
            len(form) == len(wanted) and all(map(tf.TensorShape.is_compatible_with, wanted, form))
            for form in forms
        )
        unclear = len(data) > 3 or (isinstance(data, list) and like_inputs)
    if unclear:
        raise ValueError(
            "A list holds one array for each input of the model, and a tuple is (x, y) or (x, y, "
            "sample_weight). For a list of batches, pass `iter(data)`. "
            f"Received: a {type(data).__name__} of {len(data)}"
        )


def lists_targets(model: Layer, batch: list[Any]) -> bool:
    """Whether a list is [x, y], as a PyTorch loader gives it, and not the model's inputs."""
    if preprocesses(model):  # A flat list may be one batch of texts.
        return len(batch) in (2, 3) and not isinstance(batch[0], str | bytes)
    return _has_targets(model, batch)


def _has_targets(model: Layer, data: Any) -> bool:
    """Whether `data` has more arrays than the model has inputs. In doubt, a tuple is (x, y)."""
    specs = private_calls.input_specs(model)
    if specs is None:
        return isinstance(data, tuple)
    return len(tf.nest.flatten(data)) > len(tf.nest.flatten(specs))
