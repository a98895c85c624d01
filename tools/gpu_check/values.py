"""Compares each kernel, and layers that take the exchange, with the float64 oracle."""

import dataclasses
import itertools
from collections.abc import Iterator

import numpy as np

from tf_syncnorm._commands import oracle
from tools.gpu_check import harness
from tools.gpu_check.harness import DTYPES, Layer

# Relative to the largest value, as in the tests.
TOLERANCES = {"float32": 2e-5, "float16": 1e-3, "bfloat16": 8e-3}
# Each way of reading a map, with long and with short columns.
LAYOUTS = [((2, 9, 11, 72), -1), ((3, 4, 40, 64), 1), ((2, 36, 7, 7), 1), ((2, 19, 36), -1)]
LARGE = [((2, 200, 336, 64), -1), ((8, 64, 56, 56), 1), ((32, 2048, 7, 7), 1)]


def layers(large: bool) -> Iterator[Layer]:
    for dtype, (shape, axis) in itertools.product(DTYPES, LAYOUTS + LARGE * large):
        yield Layer(shape, axis, dtype)
        yield Layer(shape, axis, dtype, masked=True, fused=True)
        yield Layer(shape, axis, dtype, groups=4)


def _inputs(layer: Layer, rank: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(rank)
    means = {"x": 50 + rank, "dy": 0} | ({"shortcut": 0} if layer.fused else {})
    found = {
        n: harness.encode(rng.normal(m, 3, layer.shape), layer.dtype) for n, m in means.items()
    }
    if layer.masked:
        found["mask"] = rng.random(np.delete(layer.shape, layer.axis)) < 0.7
    weights = np.random.default_rng(0).uniform(0.5, 1.5, (2, layer.shape[layer.axis]))
    return found | dict(zip(("gamma", "beta"), weights.astype("f4"), strict=True))


def _expected(layer: Layer, shards: list[dict[str, np.ndarray]]) -> list[oracle.Arrays]:
    """It also clears dy where rounding could put a value on the other side of the ReLU's kink."""
    xs, masks = [harness.decode(s["x"]) for s in shards], [s.get("mask") for s in shards]
    gamma, beta = (shards[0][name].astype("f8") for name in ("gamma", "beta"))

    def normalised(dys: list[np.ndarray]) -> list[oracle.Arrays]:
        if not layer.groups:
            return oracle.batch_norm(xs, dys, masks, gamma, beta, layer.axis)[0]
        return [oracle.group_norm(xs[0], dys[0], masks[0], gamma, beta, layer.groups, layer.axis)]

    plain = normalised([harness.decode(s["dy"]) for s in shards])
    if not layer.fused:
        return plain
    zs = [own["y"] + harness.decode(s["shortcut"]) for own, s in zip(plain, shards, strict=True)]
    for z, shard in zip(zs, shards, strict=True):
        shard["dy"][np.abs(z) < 1e-3] = 0
    dzs = [harness.decode(s["dy"]) * (z > 0) for z, s in zip(zs, shards, strict=True)]
    parts = zip(normalised(dzs), zs, dzs, strict=True)
    return [own | {"y": np.maximum(z, 0), "dshortcut": dz} for own, z, dz in parts]


def faults(layer: Layer, streams: list[harness.Stream], late: int | None = None) -> list[str]:
    """What is wrong with the layer on those streams, of which the one at `late` lags."""
    sizes = ((layer.shape[0] + rank % 2, *layer.shape[1:]) for rank in range(len(streams)))
    own = [dataclasses.replace(layer, shape=shape) for shape in sizes]
    inputs = [_inputs(part, rank) for rank, part in enumerate(own)]
    expected, found = _expected(layer, inputs), []
    with harness.allocations():
        shards = [
            harness.place(own[rank], stream, inputs[rank], delay_ms=5 * (rank == late))
            for rank, stream in enumerate(streams)
        ]
        harness.runner(shards, shared=len(shards) > 1)(1 if late is None else 3)
        for rank, (stream, shard) in enumerate(zip(streams, shards, strict=True)):
            if not stream.get(shard.fresh, (), bool):
                found.append(f"replica {rank} read a stale row")
            for name, wanted in expected[rank].items():
                weight = name in ("dgamma", "dbeta")
                stored = np.float32 if weight else inputs[rank]["x"].dtype
                got = harness.decode(stream.get(getattr(shard, name), wanted.shape, stored))
                error = np.abs(got - wanted).max() / np.abs(wanted).max()
                if not error <= TOLERANCES["float32" if weight else layer.dtype]:
                    found.append(f"replica {rank}'s {name} is off by {error:.1e}")
    return found


def check(large: bool) -> bool:
    """Prints each fault, and returns whether there was none."""
    streams = harness.streams()
    trials: list[tuple[Layer, list[harness.Stream], int | None]]
    trials = [(layer, streams[:1], None) for layer in layers(large)]
    for late, (shape, axis) in itertools.product(range(len(streams)), LAYOUTS[::2]):
        trials.append((Layer(shape, axis, DTYPES[late % 3]), streams, late))
    wrong = 0
    for layer, used, lagging in trials:
        if found := faults(layer, used, lagging):
            print(f"WRONG: {layer} on {len(used)} stream(s): {'; '.join(found)}", flush=True)
            wrong += 1
    print(f"{len(trials) - wrong} of {len(trials)} layers meet the oracle.")
    return not wrong
