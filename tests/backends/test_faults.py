"""A rank that dies, stops or skips a layer. See tests/support/workers/faults.py."""

import re

import numpy as np
import psutil
import pytest

from tests.support.reports import Reports
from tests.support.workers.faults import FAULTS, TIMEOUT
from tools import launch

pytestmark = [pytest.mark.processes, pytest.mark.once]

# For tracing and exiting on a loaded machine. Without our settings the wait is 180 s or more.
SLACK = 40


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return Reports(tmp_path_factory, "faults")


@pytest.mark.parametrize(("engine", "fault"), [(e, f) for e in FAULTS for f in FAULTS[e]])
def test_the_other_rank_fails_within_the_timeout(reports, engine, fault):
    print(reports.failure or (reports.folder / "output").read_text())  # Shown if the test fails.
    began = reports.read(f"{engine}-{fault}-began", 0)
    ended, status = reports.read(f"{engine}-{fault}-ended", 0)
    assert status not in (0, None)
    # A rank that skips a layer must fail in the same way, and not by a crash of its own.
    for rank in range(2 if fault == "skips" else 1):
        assert re.search(FAULTS[engine][fault], reports.read(f"{engine}-{fault}-error", rank))
    assert ended - began < TIMEOUT + SLACK


@pytest.mark.parametrize("engine", FAULTS)
def test_the_last_checkpoint_resumes_to_the_weights_of_an_unbroken_run(reports, engine):
    for rank in range(2):
        resumed, unbroken = (
            reports.read(f"{engine}-{run}", rank) for run in ("resumed", "unbroken")
        )
        assert resumed == unbroken == reports.read(f"{engine}-unbroken", 0)
        assert all(np.isfinite(weight).all() for weight in resumed)


def test_no_process_outlives_the_faults(reports):
    assert not reports.failure


@pytest.mark.parametrize(
    ("seconds", "limits", "message"),
    [(600, {"deadline": 5}, "deadline"), (3, {"grace": 0}, "Left processes behind")],
)
def test_the_launcher_ends_a_stray_child(tmp_path, seconds, limits, message):
    script = f"setsid sleep 600 & echo $! > {tmp_path}/pid; sleep {seconds}"
    with pytest.raises(AssertionError, match=message):
        launch.run("sh", "-c", script, **limits)
    pid = int((tmp_path / "pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
