"""What the layers must give, in float64 NumPy. It shares no code with them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
Shards = Sequence[Any]  # An array for each replica. A mask may be None.


def batch_norm(
    xs: Shards, dys: Shards, masks: Shards, gamma: Any, beta: Any, axis: int = -1
) -> tuple[list[Arrays], list[np.ndarray]]:
    """The shards as one batch. Returns each shard's results, and (count, mean, variance)."""
    shards = [_channels_last(*shard, axis) for shard in zip(xs, dys, masks, strict=True)]
    x, dy, keep = (
        np.concatenate([array.reshape(-1, len(gamma)) for array in arrays])
        for arrays in zip(*shards, strict=True)
    )
    whole, statistics = _normalise(x, dy, keep, gamma, beta, (0,))
    results, end = [], 0
    for own, *_ in shards:
        rows = slice(end, end := end + own.size // len(gamma))
        results.append(_shaped({name: whole[name][rows] for name in whole}, own.shape, axis))
    return results, [statistic[0] for statistic in statistics]


def group_norm(
    x: Any, dy: Any, mask: Any, gamma: Any, beta: Any, groups: int, axis: int = -1
) -> Arrays:
    x, dy, keep = _channels_last(x, dy, mask, axis)
    gamma, beta = (weight.reshape(groups, -1) for weight in (gamma, beta))
    grouped = len(x), np.prod(x.shape[1:-1], dtype=int), *gamma.shape
    found, _ = _normalise(*(a.reshape(grouped) for a in (x, dy, keep)), gamma, beta, (1, 3))
    return _shaped(found, x.shape, axis)


@np.errstate(invalid="ignore")
def _normalise(
    x: Any, dy: Any, keep: Any, gamma: Any, beta: Any, axes: tuple[int, ...]
) -> tuple[Arrays, list[np.ndarray]]:
    """Over `axes`, with the statistics of the elements that `keep` marks."""
    count = keep.sum(axes, keepdims=True)

    def average(values: np.ndarray) -> Any:
        return values.sum(axes, keepdims=True) / np.maximum(count, 1)

    mean = average(np.where(keep, x, 0))
    variance = average(np.where(keep, (x - mean) ** 2, 0))
    deviation = np.sqrt(variance + 1e-3)  # The layers' default epsilon.
    normal = (x - mean) / deviation
    # Padding may hold NaN, which reaches no gradient.
    usable, dnormal = np.where(keep | np.isfinite(x), normal, 0), dy * gamma
    through_statistics = average(dnormal) + usable * average(dnormal * usable)
    dx = (dnormal - np.where(keep, through_statistics, 0)) / deviation
    each_element = {"y": normal * gamma + beta, "dx": dx, "dgamma": dy * usable, "dbeta": dy}
    return each_element, [count, mean, variance]


def _channels_last(x: Any, dy: Any, mask: Any, axis: int) -> list[np.ndarray]:
    """x, dy and the mask, all in one shape."""
    x, dy = (np.moveaxis(array, axis, -1).astype("f8") for array in (x, dy))
    keep = True if mask is None else np.asarray(mask, bool)[..., None]
    return [x, dy, np.broadcast_to(keep, x.shape)]


def _shaped(each_element: Arrays, shape: tuple[int, ...], axis: int) -> Arrays:
    """Puts the channels of y and dx back at `axis`, and sums the weights' gradients."""
    maps = {name: np.moveaxis(each_element[name].reshape(shape), -1, axis) for name in ("y", "dx")}
    sums = {name: each_element[name].reshape(-1, shape[-1]).sum(0) for name in ("dgamma", "dbeta")}
    return maps | sums
