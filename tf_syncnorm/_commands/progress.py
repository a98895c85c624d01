"""What the check has found so far, and the limit on how long it waits."""

import faulthandler
import json
from pathlib import Path
from typing import Any


class Progress:
    """The report so far.

    Only the first process prints and saves it. It is saved at the start of each stage, so that
    after a crash the file still says how far the check came.
    """

    def __init__(self, path: Path | None = None, timeout: float | None = None) -> None:
        self.path, self.timeout, self.first = path, timeout, True
        self.data: dict[str, Any] = {"ok": False}

    def say(self, line: str = "") -> None:
        if self.first:
            # `mpirun` tags each write with its rank, so a line and its end go out in one write.
            print(f"{line}\n", end="", flush=True)

    def begin(self, stage: str, **entries: Any) -> None:
        """Unless another stage begins in time, prints the stacks and exits with status 1."""
        self.save(stage=stage, **entries)
        if self.timeout:
            # TensorFlow holds the GIL while it waits for other workers, so a timer in Python would
            # never run. That of `faulthandler` needs no GIL.
            faulthandler.dump_traceback_later(self.timeout, exit=True, file=2)

    def save(self, **entries: Any) -> None:
        self.data |= entries
        if self.path and self.first:
            self.path.write_text(json.dumps(self.data, indent=1) + "\n")

    def close(self) -> None:
        faulthandler.cancel_dump_traceback_later()
