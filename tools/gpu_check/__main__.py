"""Tests and times the kernels and the exchange on this machine's GPUs, without TensorFlow.

values      every kernel, and layers that take the exchange, against the oracle
times       beside PyTorch's batch and group norm, and the bandwidth floor
sanitizers  the small cases of `values` under each tool of compute-sanitizer
launches    the share of threads at work, for ResNet-50's shapes; it needs no GPU
code        the loads that each kernel has in flight on an H100; it needs no GPU
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

from tf_syncnorm.core.native import nvrtc
from tf_syncnorm.core.native.cache import Unavailable
from tools.gpu_check import harness, launches, sass, times, values

PARTS = "values", "times", "sanitizers", "launches", "code"
SANITIZERS = "memcheck", "racecheck", "synccheck", "initcheck"


def sanitize() -> bool:
    program = shutil.which("compute-sanitizer") or shutil.which(
        "/usr/local/cuda/bin/compute-sanitizer"
    )
    if not program:
        raise Unavailable("`compute-sanitizer` is missing. It comes with the CUDA toolkit.")
    check = sys.executable, "-m", "tools.gpu_check", "values", "--quick"
    commands = ([program, "--tool", tool, "--error-exitcode", "1", *check] for tool in SANITIZERS)
    return not sum(
        subprocess.run(c, cwd=Path(__file__).parents[2]).returncode != 0 for c in commands
    )


def run(part: str, quick: bool) -> bool:
    """Whether it found nothing wrong."""
    if part == "values":
        print("Streams on", ", ".join(stream.name for stream in harness.streams()))
        return values.check(large=not quick)
    if part == "sanitizers":
        return sanitize()
    if part == "code":
        lines = sass.lines(nvrtc.image(90))
    else:
        lines = times.lines(quick) if part == "times" else launches.lines()
    for line in lines:
        print(line, flush=True)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help="all by default")
    parser.add_argument("--quick", action="store_true", help="take only small maps")
    arguments, failed = parser.parse_args(), []
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"choose parts from {PARTS}. Received: {sorted(unknown)}")
    for part in arguments.parts or PARTS:
        print(f"\n## {part}\n", flush=True)
        try:
            failed += [] if run(part, arguments.quick) else [part]
        except RuntimeError as error:  # Time on a GPU is scarce, so the other parts still run.
            print(error, flush=True)
            failed.append(part)
    sys.exit(f"\nFAILED: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
