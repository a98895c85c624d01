"""Measures the moving statistics of a model's batch norm layers afresh."""

import contextlib
import warnings
from typing import Any

import numpy as np
import tensorflow as tf  # noqa: F401 (for the example)

from tf_syncnorm import arguments, backends
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers.shards import uses_batch
from tf_syncnorm.model_tools import lockstep, probing, tree
from tf_syncnorm.model_tools.forward import Forward, snapshot
from tf_syncnorm.model_tools.tally import Tally, pool


def recalibrate(model: Layer, data: Any, steps: int | None = None) -> None:
    """Sets the moving statistics to the mean and variance of each layer's inputs over `data`.

    The model runs once over the data. Its batch norm layers normalise each batch as they do
    in training, and dropout is off. Every element counts once, on whichever replica or rank
    it is, so every worker or rank must make this call. Frozen layers and all other weights
    stay as they are, and a call that raises has changed nothing.

    >>> model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.BatchNormalization()])
    >>> print("progress:"); recalibrate(model, np.array([[1.0], [3.0]]))  # doctest: +ELLIPSIS
    progress:...
    >>> [weight.item() for weight in model.get_weights()[2:]]
    [2.0, 1.0]

    Args:
        model: A built model, with stock or synchronised batch norm layers.
        data: What `fit` takes: a dataset, a `PyDataset`, a generator, or arrays, which are
            read in order in batches of 32. Targets and sample weights are not used.
        steps: The most batches to read. None reads them all.
    """
    steps = arguments.check_count("steps", steps)
    found = tree.routes(model)
    layers = [x for x in found if isinstance(x, compat.AnyBatchNorm) and uses_batch(x)]
    if not layers:
        message = f"'{model.name}' has no batch normalisation layer that is not frozen"
        warnings.warn(f"{message}, so there is nothing to recalibrate.", stacklevel=2)
        return
    with probing.already_built(model):
        layers = [layer for layer in layers if layer.built] or layers

    backends.horovod.warn_of_own_layer(layers, "recalibrate")
    forward = Forward(model, layers, "recalibrate")
    with forward.intercepting(found):
        tallies = _measure(forward, data, steps)

    seen = {layer: tally for layer, tally in zip(layers, tallies, strict=True) if tally.count.any()}
    if not seen:
        raise ValueError(
            "No element of `data` reached a batch normalisation layer: it is empty or wholly "
            "masked, or the model calls every such layer with `training=False`."
        )
    if spoilt := [x.name for x, tally in seen.items() if not np.isfinite(tally.squares).all()]:
        raise ValueError(
            f"NaN or Inf reached {tree.some(spoilt)}, so nothing was changed. Check `data` and "
            "the model's weights."
        )
    if missed := [layer.name for layer in layers if layer not in seen]:
        message = f"These layers saw no data in training mode: {tree.some(missed)}."
        warnings.warn(f"{message} They keep their statistics.", stacklevel=2)
    with contextlib.ExitStack() as stack:
        stack.callback(snapshot([model, *layers]))
        for layer, tally in seen.items():
            _write(layer, tally.mean, tally.squares / tally.count)
        stack.pop_all()


def _measure(forward: Forward, data: Any, steps: int | None) -> list[Tally]:
    """Each layer's tally, over all processes."""
    total = lockstep.adder(forward.strategy, forward.layers)
    tallies = [Tally.of(layer) for layer in forward.layers]
    for x, counts in lockstep.read(forward.model, data, steps, forward.strategy, total):
        for replica in forward(x, counts):
            for index, calls in replica.items():
                for moments in calls:
                    tallies[index].add(moments)

    pool(tallies, total)
    return tallies


def _write(layer: Layer, mean: np.ndarray, variance: np.ndarray) -> None:
    values = {"moving_mean": mean, "moving_variance": variance}
    if getattr(layer, "renorm", False):
        stddev = np.sqrt(variance + layer.epsilon)
        values |= {"moving_stddev": stddev, "renorm_mean": mean, "renorm_stddev": stddev}
    for name, value in values.items():
        for copy in compat.copies(getattr(layer, name)):
            copy.assign(value.reshape(copy.shape).astype(copy.dtype.as_numpy_dtype))
