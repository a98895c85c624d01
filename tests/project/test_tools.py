"""The tools that run outside CI still start, and the docs show what the benchmarks wrote."""

import contextlib
import json
import re
from functools import partial

import pytest

from tests.support.helpers import built
from tools import launch
from tools.bench import layer, plots, report, timing
from tools.bench.__main__ import PARTS

pytestmark = pytest.mark.once
TABLE = re.compile(r"(?:^\|.*\n)+", re.MULTILINE)


def test_the_layer_benchmark_times_each_layer(mirrored):
    rows = [
        layer.compare(mirrored(2), (2, 3, 3, 4), layer.NAMES[:3]),
        layer.compare_fused((2, 3, 4)),
    ]
    assert [list(row["times"]) for row in rows] == [[*layer.NAMES[:3]], ["ours", "ours_fused"]]
    assert all(0 < t["q1"] <= t["ms"] <= t["q3"] for row in rows for t in row["times"].values())


def test_the_documented_figures_are_the_measured_ones():
    docs, measured = launch.ROOT / "docs", []
    for part in PARTS.keys() - {"gpu"}:
        results = json.loads((docs / f"benchmarks/{part}.json").read_text())["results"]
        measured += TABLE.findall(getattr(report, part)(results))
        assert not hasattr(plots, part) or getattr(plots, part)(results).axes
    documented = TABLE.findall((docs / "performance.md").read_text())
    assert documented
    for table in documented:
        assert table in measured, f"`make bench ARGS=--redraw` does not print:\n{table}"


@pytest.mark.parametrize(("sends_as_gpus", "collectives"), [(True, 2 * 4), (False, 0)])
def test_the_benchmarks_replicas_all_reduce_as_gpus_do(mirrored, sends_as_gpus, collectives):
    inputs = timing.Inputs(mirrored(4), (2, 3, 4), "float32")
    with layer.as_on_gpus() if sends_as_gpus else contextlib.nullcontext():
        job = inputs.job(partial(layer.train_step, built(mirrored(4), inputs.known)))
    assert [op.type for op in job.graph.get_operations()].count("CollectiveReduceV2") == collectives
