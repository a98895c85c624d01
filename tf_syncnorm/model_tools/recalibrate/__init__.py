"""Measures the moving statistics of a model's batch norm layers afresh.

A moving average lags behind weights that are still changing, and is simply wrong once they have
been replaced, as by their own average. One pass over the data gives the true statistics.
"""

import contextlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf  # noqa: F401 (for the example)

from tf_syncnorm import backends
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.models import Layer
from tf_syncnorm._compat.weights import copies
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.shards import uses_batch
from tf_syncnorm.model_tools.shared import batches, order, probing, tree, variables
from tf_syncnorm.model_tools.shared.forward import Forward, Function, check_function
from tf_syncnorm.model_tools.shared.job import Job
from tf_syncnorm.model_tools.shared.tally import Tally

Patterns = str | Sequence[str] | None


def recalibrate(
    model: Layer,
    data: Any,
    steps: int | None = None,
    batch_size: int = 32,
    include: Patterns = None,
    exclude: Patterns = None,
    forward: Function | None = None,
    verbose: int | str = "auto",
) -> None:
    """Sets the moving statistics to the mean and variance of each layer's inputs over `data`.

    The model runs once over the data. Its batch norm layers normalise each batch as they do
    in training, and dropout is off. Every element counts once, on whichever replica or rank
    it is, so every worker or rank must make this call. Frozen layers and all other weights
    stay as they are, and a call that raises has changed nothing.

    >>> model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.BatchNormalization()])
    >>> recalibrate(model, np.array([[1.0], [3.0]]), verbose=0)
    >>> [weight.item() for weight in model.get_weights()[2:]]
    [2.0, 1.0]

    Args:
        model: A built model, with stock or synchronised batch norm layers.
        data: What `fit` takes: a dataset, a `PyDataset`, a generator, or arrays. As in `fit`, a
            KerasHub task's preprocessor runs on it, and arrays are shuffled. The seed is fixed.
        steps: The most batches to read. None reads them all.
        batch_size: For arrays, the number of samples in a batch, as in `fit`.
        include: Names or patterns of the layers to measure, as for `convert`. None means all.
        exclude: Those of the layers to leave out. They keep their statistics, and normalise
            with them.
        forward: A function that runs the model with `training=True`, for one that has no `call`.
            It gets each replica's share of a batch, with any targets, as `train_step` does.
        verbose: 0 is silent, 1 or "auto" shows a progress bar, and 2 one line. Only the job's
            first process shows anything.
    """
    source = batches.Source(data, steps, batch_size, whole=forward is not None)
    recalibration, verbose = Recalibration(model, include, exclude, forward), check_verbose(verbose)
    check_order(model, source)
    recalibration.run(source, verbose)


def check_order(model: Layer, source: batches.Source) -> None:
    """Refuses a dataset that the workers read in different orders: some samples would count twice.

    With `steps`, the batches are only a sample of the data, and any order gives a fair one.
    """
    if source.steps is None and batches.is_dataset(source.data):
        order.require(compat.strategy_of(model), source.data, "data")


def check_verbose(verbose: Any) -> int:
    if verbose not in ("auto", 0, 1, 2):
        raise ValueError(f"`verbose` must be 'auto', 0, 1 or 2. Received: verbose={verbose!r}")
    return 1 if verbose == "auto" else int(verbose)


def chosen(found: tree.Found, include: Patterns, exclude: Patterns) -> list[Layer]:
    """The batch norms to measure: those that the patterns select, and that are not frozen."""
    norms = tree.of_kind(found, compat.AnyBatchNorm)
    wanted = set(norms) if include is None else tree.matching(norms, "include", include)
    wanted -= set() if exclude is None else tree.matching(norms, "exclude", exclude)
    return [layer for layer in norms if layer in wanted and uses_batch(layer)]


class Recalibration(Forward):
    """Measures the chosen layers of a model, and gives them the statistics."""

    tool = "recalibrate"

    def __init__(
        self, model: Layer, include: Patterns, exclude: Patterns, function: Function | None
    ) -> None:
        found = tree.layer_paths(model)
        check_function(model, function)
        layers = chosen(found, include, exclude)
        # A built model may hold layers that it never calls, and so has never built. We skip those.
        with probing.already_built(model, called=bool(layers) and not function):
            layers = [layer for layer in layers if layer.built] or layers
        if (hvd := backends.horovod.running()) and hvd.size() > 1:
            backends.horovod.refuse_own_layer(layers, self.tool)
        super().__init__(model, found, layers, function)

    def run(self, source: batches.Source, verbose: int) -> None:
        if self.layers:
            _adopt(self.measure(self.job(), source, verbose))
        else:
            warnings.warn(
                f"'{self.model.name}' has no batch normalisation layer that is not frozen or left "
                "out, so there is nothing to recalibrate.",
                stacklevel=3,
            )

    def job(self) -> Job:
        return Job(self.strategy, self._backend(), self.tool)

    def _backend(self) -> str:
        """The backend that reaches the processes with which the layers synchronise."""
        named = {x.backend for x in self.layers if isinstance(x, BatchNormalization)} or {"auto"}
        built_in = named.intersection(backends.BUILT_IN)
        if len({backends.engine_for(b, self.strategy) for b in built_in} | (named - built_in)) > 1:
            raise ValueError(
                f"The layers use different backends, {sorted(named)}, so it is not clear whose "
                "data counts. Freeze those of all but one, and recalibrate each set in turn."
            )
        return min(named)


def reached(tallies: list[Tally]) -> list[Tally]:
    """The tallies of the layers that saw any data. It raises if there is none."""
    if not (seen := [tally for tally in tallies if tally.count.any()]):
        raise ValueError(
            "No element of `data` reached a batch normalisation layer: it is empty or wholly "
            "masked, or the model calls every such layer with `training=False`."
        )
    return seen


def _adopt(tallies: list[Tally]) -> None:
    """Writes the measured statistics into the layers: into all of them, or after an error none."""
    seen = reached(tallies)
    if spoilt := [tally.layer.name for tally in seen if not np.isfinite(tally.squares).all()]:
        raise ValueError(
            f"NaN or Inf reached {tree.some(spoilt)}, so nothing was changed. Check `data` and "
            "the model's weights."
        )
    if missed := [tally.layer.name for tally in tallies if not tally.count.any()]:
        message = f"These layers saw no data in training mode: {tree.some(missed)}."
        warnings.warn(f"{message} They keep their statistics.", stacklevel=4)
    with contextlib.ExitStack() as stack:
        stack.callback(variables.snapshot(variables.untrained(tally.layer for tally in seen)))
        for tally in seen:
            _write(tally)
        stack.pop_all()


def _write(tally: Tally) -> None:
    """Assigns the statistics to each local copy of the weights, which needs no collective.

    A channel that saw no value keeps its statistics.
    """
    layer, mean, variance = tally.layer, tally.mean, tally.variance
    values = {"moving_mean": mean, "moving_variance": variance}
    if getattr(layer, "renorm", False):
        stddev = np.sqrt(variance + layer.epsilon)
        values |= {"moving_stddev": stddev, "renorm_mean": mean, "renorm_stddev": stddev}
    for name, value in values.items():
        for copy in copies(getattr(layer, name)):
            new = np.where(tally.count > 0, value, copy.numpy().ravel().astype("float64"))
            copy.assign(new.reshape(copy.shape).astype(copy.dtype.as_numpy_dtype))
