"""How full the launches of ResNet-50's norms are. It needs no GPU."""

import itertools
from collections.abc import Iterator
from ctypes import byref, c_longlong

from tools.gpu_check import harness
from tools.gpu_check.harness import Layer

# The side and the channels of each map, for images of 224 × 224.
RESNET_50 = [
    (112, 64),
    *((56, channels) for channels in (64, 256)),
    *((28, channels) for channels in (128, 512)),
    *((14, channels) for channels in (256, 1024)),
    *((7, channels) for channels in (512, 2048)),
]
STATISTICS, APPLY = 0, 1  # The backward steps are cut as these are.


def measure(layer: Layer, step: int, multiprocessors: int = 132) -> tuple[float, int]:
    """The share of the threads that are at work, and the number of blocks."""
    blocks = c_longlong()
    arguments = byref(layer.shard()), step, multiprocessors, byref(blocks)
    return harness.library().share_at_work(*arguments), blocks.value


def resnet_50(axis: int, groups: int) -> Iterator[Layer]:
    for (side, channels), batch, dtype in itertools.product(RESNET_50, (2, 32), harness.DTYPES[:2]):
        shape = (batch, channels, side, side) if axis == 1 else (batch, side, side, channels)
        yield Layer(shape, axis, dtype, groups)


def lines() -> Iterator[str]:
    yield "| Threads at work | Channels | Least | Mean |"
    yield "| --- " * 4 + "|"
    for groups, axis in itertools.product((0, 32), (-1, 1)):
        pairs = itertools.product(resnet_50(axis, groups), (STATISTICS, APPLY))
        shares = [measure(*pair)[0] for pair in pairs]
        names = f"{'Group' if groups else 'Batch'} norm | {'first' if axis == 1 else 'last'}"
        yield f"| {names} | {min(shares):.0%} | {sum(shares) / len(shares):.0%} |"
