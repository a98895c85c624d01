"""Runs a command on simulated GPUs."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tools.cuda_simulator import build

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, choices=range(1, 9), default=2)
    parser.add_argument("--seed", type=int, default=0, help="of the order in which work runs")
    parser.add_argument("program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        settings = build(Path(folder), given.gpus) | {"CUDA_SIMULATOR_SEED": str(given.seed)}
        command = [given.program, *given.arguments]
        sys.exit(subprocess.run(command, env=os.environ | settings).returncode)
