"""Times a layer in float16, forward and backward, beside PyTorch's and the bandwidth floor."""

import importlib.util
import statistics
import time
from collections.abc import Callable, Iterator
from ctypes import c_size_t

import numpy as np

from tools.gpu_check import harness
from tools.gpu_check.harness import Layer

SHAPES = [
    (2, 7, 7, 512),
    (2, 32, 32, 1024),
    (8, 56, 56, 64),
    (2, 128, 128, 256),
    (2, 200, 336, 256),
]
# Statistics read x; apply reads x and writes y; the backward sums read x and dy; and the backward
# apply reads those two and writes dx.
PASSES = 8

Job = Callable[[int], object]  # Queues its work so many times.


def microseconds(job: Job, finish: Callable[[], object], repeats: int) -> float:
    """The median of five runs, after one to warm up. The host's time counts, if it is longer."""
    times = []
    for _ in range(6 if repeats > 1 else 2):
        start = time.perf_counter()
        job(repeats), finish()
        times.append((time.perf_counter() - start) / repeats * 1e6)
    return statistics.median(times[1:])


def ours(layer: Layer, replicas: int, shared: bool, repeats: int) -> float:
    streams, rng = harness.streams()[:replicas], np.random.default_rng(0)
    x = harness.encode(rng.standard_normal(layer.shape, np.float32), layer.dtype)
    ones = np.ones(layer.shape[layer.axis], "f4")
    with harness.allocations():
        inputs = {"x": x, "dy": x, "gamma": ones, "beta": ones}
        job = harness.runner([harness.place(layer, own, inputs) for own in streams], shared)
        return microseconds(job, lambda: list(map(harness.Stream.finish, streams)), repeats)


def pytorch(layer: Layer, repeats: int, device: str = "cuda") -> float:
    """Eagerly, as its users run it, so Python's time counts on small maps."""
    import torch

    channels = layer.shape[layer.axis]
    norm = (
        torch.nn.GroupNorm(layer.groups, channels)
        if layer.groups
        else torch.nn.BatchNorm2d(channels)
    )
    # Its batch norm takes float32 weights with float16 maps, but its group norm does not.
    norm.to(device, torch.float16 if layer.groups else torch.float32)
    x = torch.randn(layer.shape, dtype=torch.float16, device=device).movedim(layer.axis, 1)
    wanted, dy = [x.requires_grad_(), *norm.parameters()], torch.randn_like(x)

    def job(count: int) -> None:
        for _ in range(count):
            torch.autograd.grad(norm(x), wanted, dy)

    return microseconds(job, getattr(torch, device).synchronize, repeats)


def microseconds_for_a_byte(size: int, repeats: int) -> float:
    """Read or written, by the driver's copy within the GPU. No cache may hold `size` bytes."""
    stream = harness.streams()[0]
    with harness.allocations():
        arguments = stream.allocate(size), stream.allocate(size), c_size_t(size), stream.handle

        def job(count: int) -> None:
            for _ in range(count):
                harness.call("cuMemcpyDtoDAsync_v2", *arguments)

        return microseconds(job, stream.finish, repeats) / (2 * size)


def _has_pytorch() -> bool:
    if not importlib.util.find_spec("torch"):
        return False
    import torch

    return bool(torch.cuda.is_available())


def lines(quick: bool) -> Iterator[str]:
    """A table. A `quick` one only shows that all runs."""
    repeats, compare, count = 1 if quick else 100, _has_pytorch(), len(harness.streams())
    byte = microseconds_for_a_byte(2**20 if quick else 2**29, repeats)
    if not compare:
        yield "PyTorch is missing, or sees no GPU."
    yield f"| Layer; µs | Shape | Ours | PyTorch | Floor | {count} streams | With the exchange |"
    yield "| --- " * 7 + "|"
    for batch, *image, channels in [(2, 3, 3, 64)] if quick else SHAPES:
        for axis, shape in (-1, (batch, *image, channels)), (1, (batch, channels, *image)):
            for groups in 0, 32:
                layer = Layer(shape, axis, groups=groups)
                cells = [ours(layer, 1, False, repeats), compare and pytorch(layer, repeats)]
                cells.append(PASSES * layer.bytes * byte)
                cells += [not groups and ours(layer, count, s, repeats) for s in (False, True)]
                name = "Group norm" if groups else "Batch norm"
                name += ", channels first" if axis == 1 else ", channels last"
                figures = ("-" if cell is False else f"{cell:.1f}" for cell in cells)
                yield f"| {name} | {shape} | {' | '.join(figures)} |"
