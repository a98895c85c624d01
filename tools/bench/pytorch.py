"""PyTorch's side of the layer's benchmark. It runs in an environment and a process of its own.

For each line of JSON on its input, `[kind, shape, layers]`, it prints the seconds of one step.
"""

import functools
import json
import sys
import time
from collections.abc import Callable

import torch

KINDS = {"batch": torch.nn.BatchNorm2d, "group": functools.partial(torch.nn.GroupNorm, 32)}


@functools.cache
def step(kind: str, shape: tuple[int, ...], layers: int) -> Callable[[], object]:
    chain = torch.nn.Sequential(*(KINDS[kind](shape[-1]) for _ in range(layers)))
    # Channels last in memory, and first in the shape, which is how PyTorch writes that layout.
    x, dy = (torch.randn(shape).permute(0, 3, 1, 2) for _ in range(2))
    sources = [x.requires_grad_(), *chain.parameters()]
    return lambda: torch.autograd.grad(chain(x), sources, dy)


if __name__ == "__main__":
    for line in sys.stdin:
        kind, shape, layers = json.loads(line)
        job = step(kind, tuple(shape), layers)
        job()  # It wakes the threads and fills the caches, as the last step of a training does.
        start = time.perf_counter()
        job()
        print(time.perf_counter() - start, flush=True)
