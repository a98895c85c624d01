"""`python -m tf_syncnorm check`. Its jobs are in support/workers/command.py."""

import json
import os
import re
import sys

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.workers.command import (
    QUICK,
    drop_a_rank,
    shorten,
)
from tf_syncnorm.__main__ import main
from tf_syncnorm._commands import cases, clusters, steps, timing
from tools import launch

once = pytest.mark.once


def status(*arguments):
    with pytest.raises(SystemExit) as end:
        main(list(map(str, arguments)))
    return end.value.code


@pytest.fixture
def check(mirrored, monkeypatch, tmp_path):
    """Runs the command on CPUs that are split already. Returns its exit status and its report."""
    strategies = {1: tf.distribute.get_strategy(), 2: mirrored(2)}
    monkeypatch.setattr(clusters, "local", lambda count: clusters.Cluster(strategies[count]))
    monkeypatch.setattr(os, "_exit", sys.exit)

    def check(*arguments):
        path = tmp_path / "report.json"
        return status("check", "--json", path, *arguments), json.loads(path.read_text())

    return check


def test_it_prints_and_saves_versions_devices_cases_and_times(check, monkeypatch, capsys):
    shorten(monkeypatch, "unknown batch")
    monkeypatch.setenv("HOROVOD_SECRET_KEY", "hunter2")
    code, report = check("--only", "rank_2")
    assert (code, report["ok"], report["replicas"]) == (0, True, 2)
    assert report["cases"] == [
        {"name": "rank_2", "mode": "unknown batch", "faults": [], "errors": []}
    ]
    times = report["layer"][0]["times"]
    assert list(times) == ["ours", "keras", "keras_sync"]
    assert all(0 < t["q1"] <= t["ms"] <= t["q3"] for t in (*times.values(), report["collective"]))
    output = capsys.readouterr().out
    for part in (f"TensorFlow {tf.__version__}", "CPU:0, CPU:1", "(2, 3, 3, 4)", "PASSED"):
        assert part in output
    assert "1 of 1 cases pass\njit_compile: skipped." in output
    assert "hunter2" not in output + json.dumps(report)


@once
def test_the_layers_are_timed_without_their_batch_size(mirrored, monkeypatch):
    shapes = set()
    monkeypatch.setattr(steps, "train", lambda _, x, dy: shapes.add(tuple(x.shape)) or x)
    timing.layers(clusters.Cluster(mirrored(2)), (2, 3, 3, 4))
    assert shapes == {(None, 3, 3, 4)}


@once
def test_one_device_runs_each_mode_as_it_is_named(check, monkeypatch):
    seen, train = {}, steps.train

    def spy(layer, x, dy):
        compiled = sn._compat.tracing.in_xla()
        seen[tuple(x.shape), tf.executing_eagerly(), compiled] = None
        return train(layer, x, dy)

    monkeypatch.setattr(steps, "train", spy)
    code, report = check("--replicas", 1, "--only", "group_norm", "--no-benchmark")
    assert (code, report["cluster"]) == (0, "One device")
    assert dict(zip((case["mode"] for case in report["cases"]), seen, strict=True)) == {
        "unknown batch": ((None, 3, 5, 6), False, False),
        "unknown sizes": ((None, None, None, 6), False, False),
        "tf.function": ((2, 3, 5, 6), False, False),
        "eager": ((2, 3, 5, 6), True, False),
        "jit_compile": ((2, 3, 5, 6), False, True),
    }


@once
def test_the_compact_set_passes_and_each_case_needs_the_sync(check, monkeypatch):
    shorten(monkeypatch, "eager")
    code, report = check("--no-benchmark")
    assert (code, {case["name"] for case in report["cases"]}) == (0, steps.COMPACT)

    drop_a_rank(monkeypatch)
    code, report = check()
    assert (code, report["ok"], "layer" in report) == (1, False, False)
    faults = {case["name"]: "".join(case["faults"]) for case in report["cases"]}
    # A group norm sends nothing, and the last replica has nothing to lose when it is empty.
    assert {n for n in faults if " is off by " not in faults[n]} == {
        "group_norm",
        "last_replica_empty",
    }


@once
def test_an_error_fails_the_check_and_reaches_the_report(check, monkeypatch):
    shorten(monkeypatch, "eager")
    monkeypatch.setattr(timing, "layers", lambda *_: 1 / 0)
    code, report = check("--only", "rank_2")
    assert (code, report["ok"], report["stage"]) == (1, False, "timing the layers on (2, 3, 3, 4)")
    assert report["error"] == "ZeroDivisionError: division by zero"

    monkeypatch.setattr(steps, "train", lambda *_: 1 / 0)
    code, report = check(*QUICK)
    assert (code, report["cases"][0]["faults"]) == (1, ["ZeroDivisionError: division by zero"])


@once
@pytest.mark.newest
def test_a_simulated_tpu_runs_cases_and_timings_without_float64(check, monkeypatch):
    from tools.tpu_simulator import SimulatedTPU

    tpu = clusters.Cluster(SimulatedTPU(2))
    monkeypatch.setattr(clusters, "tpu", {"local": tpu}.get)
    shorten(monkeypatch, *steps.modes(tpu))
    assert {c.name for c in steps.select(tpu, None)["tf.function"]} == steps.COMPACT - {"float64"}
    code, report = check("--tpu", "--only", "uneven_images")
    assert (code, len(report["cases"]), len(report["layer"])) == (0, 1, 1)
    assert tpu.strategy.programs and not any("f64" in text for text in tpu.strategy.programs)


@once
def test_lists_and_parallel_layers_are_checked_too(check, monkeypatch):
    shorten(monkeypatch, "eager")
    code, report = check("--only", "pyramid", "--no-benchmark")
    assert (code, [case["name"] for case in report["cases"]]) == (0, ["groups_of_1_pyramid"])


@once
@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (lambda a: a + 1e-3, "is off by 1.0e-03"),
        (lambda a: a * np.nan, "has NaN or Inf"),
        (lambda a: a[None], "is float32 (1, "),
        (lambda a: a.astype("f8"), "is float64"),
    ],
)
def test_each_kind_of_wrong_value_is_named(spoil, complaint):
    case = cases.cases(2)[0]
    right = {name: value.astype("f4") for name, value in case.expected()[1].items()}
    assert len(right) == 6
    case.check(1, right)
    for name in right:
        with pytest.raises(AssertionError, match=re.escape(f"replica 1: {name} {complaint}")):
            case.check(1, right | {name: spoil(right[name])})


@once
@pytest.mark.parametrize(
    ("arguments", "environment", "complaint"),
    [
        ([], {}, "required: command"),
        (["check", "--only", "nothing"], {}, "There are: even, .*--only='nothing'"),
        (["check", "--replicas", "0"], {}, "--replicas: must be a whole number"),
        (["check", "--json", "no/such/folder.json"], {}, "in a folder that exists"),
        (["check", "--replicas", "2"], {"HOROVOD_SIZE": "2"}, "HOROVOD_SIZE makes this one part"),
        (["check"], {"OMPI_COMM_WORLD_SIZE": "2"}, "python -m tf_syncnorm install-horovod"),
        (["check"], {"TF_CONFIG": "worker0"}, "must be a JSON object"),
        (["check"], {"TF_CONFIG": '{"cluster": {"ps": []}}'}, "no parameter server"),
    ],
)
def test_bad_input_is_explained(check, monkeypatch, capsys, arguments, environment, complaint):
    monkeypatch.setitem(sys.modules, "horovod.tensorflow", None)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    code = status(*arguments)
    assert code and re.search(complaint, f"{code} {capsys.readouterr().err}")


@once
@pytest.mark.parametrize(
    ("command", "text"),
    [([], "install-horovod"), (["check"], "--tpu [NAME]"), (["install-horovod"], "--replace")],
)
def test_help(capsys, command, text):
    assert status(*command, "--help") == 0
    assert text in capsys.readouterr().out


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """`job(name)` is the exit status of each process, the report, and the job's folder."""
    root = tmp_path_factory.mktemp("jobs")
    launch.run(launch.PYTHON, "-m", "tests.support.workers.command", root, deadline=240)

    def job(name):
        files = (root / name / f"{file}.json" for file in ("codes", "report"))
        return *(json.loads(file.read_text()) for file in files), root / name

    return job


@once
@pytest.mark.processes
class TestJobs:
    @pytest.mark.parametrize(
        ("name", "cluster", "rivals"),
        [
            ("workers", "MultiWorkerMirroredStrategy", ["keras", "keras_sync"]),
            ("horovod", "Horovod over Gloo", ["keras"]),
        ],
    )
    def test_a_sound_job_passes_and_its_first_process_reports(self, job, name, cluster, rivals):
        codes, report, folder = job(name)
        assert (codes, report["ok"], report["cluster"]) == ([0, 0], True, cluster)
        assert [process["replicas"] for process in report["processes"]] == [[0], [1]]
        assert list(report["layer"][0]["times"]) == ["ours", *rivals]
        assert report["collective"]["ms"] > 0
        assert "Process 1: CPU:0" in (folder / "0.txt").read_text()
        assert (folder / "1.txt").read_text() == "PASSED: every value is right.\n"

    @pytest.mark.parametrize(
        ("name", "wrong"),
        [("workers_one_wrong", [1]), ("horovod_drops_a_rank", [0, 1])],
    )
    def test_a_wrong_value_fails_every_process(self, job, name, wrong):
        codes, report, _ = job(name)
        assert (codes, report["ok"]) == ([1, 1], False)
        starts = [fault.partition(" by")[0] for fault in report["cases"][0]["faults"]]
        assert starts == [f"replica {rank}: y is off" for rank in wrong]

    def test_an_error_in_one_process_ends_the_others(self, job):
        codes, report, _ = job("horovod_one_crashes")
        assert (codes, report["ok"], report["stage"]) == ([1, 1], False, "running rank_2 (eager)")

    def test_a_worker_that_never_comes_is_not_waited_for(self, job):
        codes, report, _ = job("workers_one_absent")
        assert (codes, report["ok"], report["stage"]) == ([1], False, "connecting")
