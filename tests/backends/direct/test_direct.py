"""The direct exchange between processes. The checks themselves are in support/workers/direct.py."""

import re
import shutil
import subprocess

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import built
from tests.support.reports import Reports
from tests.support.workers import direct
from tf_syncnorm.backends.direct import switch
from tf_syncnorm.core.native.cache import SOURCES
from tools.launch import ROOT

pytestmark = [pytest.mark.once, pytest.mark.processes]


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return Reports(tmp_path_factory, "direct")


@pytest.mark.parametrize(
    ("job", "check"), [(job, check) for job, (*_, found) in direct.JOBS.items() for check in found]
)
def test_between_processes(reports, job, check):
    reports.assert_passed(f"{job}/{check}", ranks=direct.JOBS[job][1])


@pytest.mark.parametrize("job", direct.JOBS)
def test_every_rank_gets_the_same_bits(reports, job):
    size = direct.JOBS[job][1]
    for name in ["moving"] if size == 4 else [f"bits_{width}" for width in direct.LONG]:
        assert len({reports.read(f"{job}/{name}", rank) for rank in range(size)}) == 1


def test_the_jobs_end_cleanly(reports):
    assert not reports.failure


def stress(sources, *arguments):
    """Builds support/exchange_stress.cc against `sources` under ThreadSanitizer, and runs it."""
    program, flags = sources / "stress", ["-O1", "-fsanitize=thread", "-Wall", "-Wextra", "-Werror"]
    source = ROOT / "tests/support/exchange_stress.cc"
    subprocess.run(["c++", "-std=c++17", *flags, "-I", sources, source, "-o", program], check=True)
    # ThreadSanitizer cannot run under the wider address randomisation of new kernels.
    command = [
        "setarch",
        "-R",
        "env",
        "TSAN_OPTIONS=halt_on_error=1",
        program,
        *map(str, arguments),
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=600)


@pytest.mark.parametrize("turns", [100_000, pytest.param(1_000_000, marks=pytest.mark.slow)])
def test_turns_with_random_delays_have_no_race_and_no_wrong_total(tmp_path, turns):
    done = stress(shutil.copytree(SOURCES, tmp_path / "src"), 3, turns, 0)
    assert done.returncode == 0, done.stderr
    slept, withdrawn = map(int, re.findall(r"\d+", done.stdout))
    assert slept > 100 and withdrawn > 100


def test_the_stress_would_show_a_table_whose_rows_did_not_take_turns(tmp_path):
    sources = shutil.copytree(SOURCES, tmp_path / "src")
    for file in sources.glob("exchange_*.h"):
        file.write_text(file.read_text().replace("turn % 2]", "turn % 1]"))
    assert re.search("data race|Message", stress(sources, 3, 100_000, 0).stderr)


def test_a_mistyped_switch_is_named(monkeypatch):
    monkeypatch.setenv(switch.SWITCH, "off")
    with pytest.raises(ValueError, match="must be 0, .* direct exchange.*TF_SYNCNORM_DIRECT='off'"):
        switch.switched_on()


def test_check_names_the_route_in_one_process(mirrored):
    assert sn.check(built(tf.distribute.get_strategy())).exchange is None
    report = sn.check(built(mirrored(2)))
    assert report.exchange == "direct" and "Exchange: direct. The replicas lie in one" in str(
        report
    )
