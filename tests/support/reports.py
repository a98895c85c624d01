"""Reads what the ranks of a launch in tests/support/workers/ report."""

import fcntl
import json
import os

from tools.launch import PYTHON, run


class Reports:
    """Runs `python -m tests.support.workers.<worker> FOLDER` and reads what its ranks report.

    It runs once in a session, even if xdist spreads the tests that need it.
    """

    def __init__(self, tmp_path_factory, worker, launcher=()):
        base = tmp_path_factory.getbasetemp()
        self.folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / worker
        self.folder.mkdir(exist_ok=True)
        failure = self.folder / "failure"
        with open(self.folder / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not failure.exists():
                try:
                    output = run(
                        *launcher, PYTHON, "-m", f"tests.support.workers.{worker}", self.folder
                    )
                    (self.folder / "output").write_text(output)
                    failure.write_text("")
                except AssertionError as error:
                    failure.write_text(str(error))
        self.failure = failure.read_text()

    def read(self, name, rank):
        path = self.folder / f"{name}.{rank}.json"
        assert path.exists(), f"Rank {rank} never reported {name}. {self.failure}"
        return json.loads(path.read_text())

    def assert_passed(self, name, ranks):
        for rank in range(ranks):
            outcome = self.read(name, rank)
            assert outcome == "passed", f"Rank {rank}: {outcome}"
