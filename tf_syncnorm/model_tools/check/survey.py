"""Measures, on data, how much each layer's statistics depend on who shares them.

The distance between two sets of statistics is the root mean square by which the normalised values
would change, if a layer used one set in place of the other. Its unit is a standard deviation.

Two such distances are reported. The spread goes from a replica's own statistics to those of the
whole batch, and so says what sync changes. The lag goes from the statistics of all the data to the
moving ones, and so says what `recalibrate` would change.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat.models import Layer
from tf_syncnorm._compat.tracing import building
from tf_syncnorm.core import passes
from tf_syncnorm.layers.shards import Shard, uses_batch
from tf_syncnorm.model_tools.check.agreement import moving_statistics
from tf_syncnorm.model_tools.shared import batches, probing
from tf_syncnorm.model_tools.shared.forward import Forward, Measurements
from tf_syncnorm.model_tools.shared.job import Job
from tf_syncnorm.model_tools.shared.tally import Tally, pool


class Figures(NamedTuple):
    """What the data showed about one layer. The first three go into its `CheckRow`.

    Attributes:
        values: How many values one replica sees for each channel in one call, on average.
        spread, lag: The two distances that the module describes.
        seen: How many values each channel had in all the data.
        masked: Whether any call had a mask.
    """

    values: float
    spread: float
    lag: float
    seen: float
    masked: bool


class Survey(Forward):
    """Normalises as training does, but records the moments of each replica's shard alone."""

    tool = "check"

    def run(self, job: Job, data: Any) -> tuple[dict[Layer, Figures], list[Layer]]:
        """The figures of the layers that the data reaches, and the trainable ones that only infer.

        Both are the same in every process.
        """
        self.called: set[Layer] = set()
        self.measured: set[Layer] = set()
        self.masked: set[Layer] = set()
        # For each layer: the shards that held a value, and their values' squared distances.
        self.sums = np.zeros((len(self.layers), 2))
        source = batches.Source(data, batches.SURVEYED, whole=bool(self.function))
        tallies = self.measure(job, source, verbose=1)

        rows = []
        for layer, tally, sums in zip(self.layers, tallies, self.sums, strict=True):
            # The tallies cover all processes already, so the sum below must not count them again.
            lag = _squared_distance(tally, *moving_statistics(job, layer)[0]) / job.processes
            flags = (layer in each for each in (self.called, self.measured, self.masked))
            rows.append([*sums, lag, *flags])
        totals = job.total(np.array(rows), "figures")
        figures, inferring = {}, []
        for layer, tally, row in zip(self.layers, tallies, totals, strict=True):
            shards, apart, lag, called, measured, masked = row
            if count := tally.count.sum():
                seen = float(tally.count.mean())
                spread, lag = np.sqrt([apart / count, lag / count]).tolist()
                figures[layer] = Figures(seen / round(shards), spread, lag, seen, masked > 0)
            elif called and not measured and uses_batch(layer):
                inferring.append(layer)
        return figures, inferring

    def after_batch(self, job: Job, calls: Measurements) -> None:
        """Adds to `sums` the distance from each shard of this batch to the whole batch."""
        # We pool a layer's first calls on all replicas, its second calls, and so on. A layer that
        # is not synchronised may be called more often in one process than in another. The exchange
        # needs one size, so all processes make room for the greatest number of calls.
        made = np.bincount([index for index, _, _ in calls], minlength=len(self.layers))
        most = np.rint(job.gather(made / len(job.ranks), "calls").max(0)).astype(int)
        wholes = [[Tally(x) for _ in range(n)] for x, n in zip(self.layers, most, strict=True)]
        for index, call_number, moments in calls:
            wholes[index][call_number].add(moments)
        if most.any():
            pool([whole for own in wholes for whole in own], job)
        for index, call_number, moments in calls:
            shard, whole = Tally(self.layers[index]), wholes[index][call_number]
            shard.add(moments)
            apart = _squared_distance(shard, whole.mean, whole.variance)
            self.sums[index] += shard.count.any(), apart

    def intercept(self, exits: contextlib.ExitStack) -> None:
        super().intercept(exits)
        for layer in self.layers:
            exits.enter_context(probing.around(layer, self._watch))

    def _watch(self, layer: Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs around each layer's `call`, to learn that it was called.

        A frozen layer has no training pass in which to measure it, so that is done here. Its lag
        shows whether the data is like that which its statistics came from.
        """
        self.called.add(layer)
        if args and not (uses_batch(layer) or building() or self.obstacle(layer)):
            shard = self.shard(layer, args[0], kwargs.get("mask"))
            super().record(shard, _own_moments(shard))
        return call(*args, **kwargs)

    def shard(self, layer: Layer, inputs: Any, mask: Any, shortcut: Any = None) -> Shard:
        self.measured.add(layer)
        if mask is not None:
            self.masked.add(layer)
        return super().shard(layer, inputs, mask, shortcut)

    def record(self, shard: Shard, moments: tf.Tensor) -> None:
        super().record(shard, _own_moments(shard) if shard.layer.synchronized else moments)


def _own_moments(shard: Shard) -> tf.Tensor:
    """The moments of this replica's shard, without those of any other replica."""
    return shard.normalize(passes.ReplicaSet()).moments


def _squared_distance(own: Tally, mean: np.ndarray, variance: np.ndarray) -> float:
    """The squared change of each normalised value in `own`, summed over all of them.

    The change is from normalising with the values' own statistics, to using `mean` and `variance`.
    It has a part from the shift of the mean, and a part from the change of scale. Their product
    sums to zero, so the moments in `own` are enough to compute it.
    """
    with np.errstate(invalid="ignore", divide="ignore"):
        scale, own_scale = ((x + own.layer.epsilon) ** -0.5 for x in (variance, own.variance))
        shifted = own.count * ((own.mean - mean) * scale) ** 2
        return float(np.sum(shifted + own.squares * (scale - own_scale) ** 2))
