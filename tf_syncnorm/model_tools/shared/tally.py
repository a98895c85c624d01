"""Adds up the moments of many shards on the host."""

import math

import numpy as np

from tf_syncnorm._compat.models import Layer
from tf_syncnorm.model_tools.shared.job import Job


class Tally:
    """The moments of all that one layer has seen so far, for each channel, in float64.

    Attributes:
        count, mean: The number of values, and their mean.
        squares: The sum of their squared deviations from `mean`.
    """

    def __init__(self, layer: Layer) -> None:
        self.layer = layer
        self.count, self.mean, self.squares = np.zeros((3, math.prod(layer.moving_mean.shape)))

    @property
    def variance(self) -> np.ndarray:
        return self.squares / np.maximum(self.count, 1)

    def add(self, moments: np.ndarray) -> None:
        """Merges in a stack of `Moments`, with the pairwise update of Chan, Golub and LeVeque.

        It adds up deviations, and never raw squares, which would lose the variance of data whose
        mean is far from zero.
        """
        count, mean, residual, variance = moments.astype("float64").reshape(4, -1)
        with np.errstate(invalid="ignore"):
            offset = (mean - self.mean) + residual
            share = count / np.maximum(self.count + count, 1)
            self.squares += count * variance + self.count * share * offset**2
            self.mean += share * offset
        self.count += count


def pool(tallies: list[Tally], job: Job) -> None:
    """Replaces each of `tallies` by its total over all processes, which must all call this.

    The first exchange finds the common mean, and the second adds the squared deviations from it.
    """
    count, mean, squares = np.concatenate([(t.count, t.mean, t.squares) for t in tallies], 1)
    with np.errstate(invalid="ignore"):
        all_count, weighted = job.total(np.stack([count, count * mean]), "means")
        all_mean = weighted / np.maximum(all_count, 1)
        all_squares = job.total(squares + count * (mean - all_mean) ** 2, "squares")
    ends = np.cumsum([tally.count.size for tally in tallies])[:-1]
    parts = np.split(np.stack([all_count, all_mean, all_squares]), ends, 1)
    for tally, part in zip(tallies, parts, strict=True):
        tally.count, tally.mean, tally.squares = part
