"""Runs the benchmarks, and writes their JSON, plots and tables.

python -m tools.bench [PART ...] [--out FOLDER]
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import Any

from tools import launch
from tools.bench import plots, report, timing

PACKAGES = ("tensorflow", "keras", "tf_keras", "horovod", "numpy")


ALL_REDUCE = "TF_SYNCNORM_DIRECT=0"  # For the benchmarks that stand for a job on several machines.


def run(name: str, *arguments: object, launcher: tuple[object, ...] = ()) -> Any:
    # oneDNN is on for some CPUs only. It speeds up the stock layers, and hides a step's memory.
    command = ["TF_ENABLE_ONEDNN_OPTS=0", *launcher, *timing.module(name, *arguments)]
    # The launcher's one thread a process suits tests, and not timing.
    return timing.parse(launch.run("env", "-u", "OMP_NUM_THREADS", *command, deadline=3600))


def horovodrun(transport: str, ranks: int) -> tuple[object, ...]:
    unbound = ["--mpi-args=--oversubscribe"] if transport == "mpi" else []
    return (*launch.HOROVODRUN, f"--{transport}", *unbound, "-np", ranks)


def horovod() -> timing.Row:
    """Horovod's layer needs Keras 2. Its cycle time is read at start-up, and is 1 by default."""
    launcher = (ALL_REDUCE, "TF_USE_LEGACY_KERAS=1", *horovodrun("gloo", 2))
    default = run("horovod", 1, "--layer", launcher=launcher)
    short = run("horovod", 0.1, launcher=launcher)
    return {"layer": default["layer"], "cycle": {"1": default["cycle"], "0.1": short["cycle"]}}


def serving() -> timing.Row:
    """oneDNN joins a convolution with its bias and its activation, which folding makes possible."""
    return {
        label: run("serving", launcher=(f"TF_ENABLE_ONEDNN_OPTS={value}",))
        for label, value in (("on", 1), ("off", 0))
    }


def workers() -> timing.Row:
    return {
        "2 workers × 2 devices": run("workers", 0, launcher=(ALL_REDUCE,)),
        "The same, 3 ms apart": run("workers", 3, launcher=(ALL_REDUCE,)),
        "2 Horovod ranks": run("workers", "horovod", launcher=(ALL_REDUCE, *horovodrun("gloo", 2))),
    }


def exchange() -> timing.Row:
    def ranks(transport: str) -> Any:
        return run("exchange", "horovod", launcher=horovodrun(transport, 2))

    return {
        "2 replicas in one process": run("exchange", "mirrored"),
        "2 workers": run("exchange", "workers", 2),
        "2 Horovod ranks, MPI": ranks("mpi"),
        "2 Horovod ranks, Gloo": ranks("gloo"),
        "4 workers on 2 cores": run("exchange", "workers", 4, "no_sync", "direct", "all_reduce"),
    }


def pyramid() -> timing.Row:
    return {
        "2 Horovod ranks": run("pyramid", "horovod", launcher=(ALL_REDUCE, *horovodrun("gloo", 2))),
        "2 workers": run("pyramid", "workers", launcher=(ALL_REDUCE,)),
    }


def simulated() -> list[timing.Row]:
    simulator = launch.PYTHON, "-m", "tools.cuda_simulator", "--gpus"
    pairs = {2: ("direct", "no_sync"), 8: ("direct", "nccl")}
    return [run("simulated", *pair, launcher=(*simulator, gpus)) for gpus, pair in pairs.items()]


def collectives() -> list[timing.Row]:
    rows = []
    for backend in ("mirrored", "workers", "gloo", "mpi"):
        for workers in (2, 4):
            launcher = (
                (ALL_REDUCE, *horovodrun(backend, workers)) if backend in ("gloo", "mpi") else ()
            )
            found = run("collectives", backend, workers, launcher=launcher)
            rows += [{"backend": k, "workers": workers, "times": v} for k, v in found.items()]
    return rows


PARTS: dict[str, Callable[[], Any]] = {
    "layer": lambda: run("layer", launcher=("TF_ENABLE_ONEDNN_OPTS=1",)),
    "chains": lambda: run("chains"),
    "exchange": exchange,
    "models": lambda: run("models"),
    "serving": serving,
    "scaling": lambda: run("scaling"),
    "horovod": horovod,
    "workers": workers,
    "pyramid": pyramid,
    "collectives": collectives,
    "accuracy": lambda: run("accuracy"),
    "advice": lambda: run("advice"),
    "simulated": simulated,
    "gpu": lambda: run("gpu"),
}


def machine() -> dict[str, Any]:
    gpus = subprocess.getoutput("nvidia-smi -L") if shutil.which("nvidia-smi") else ""
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    installed = {d.name.replace("-", "_"): d.version for d in metadata.distributions()}
    return {
        "cpu": models[0] if models else platform.machine(),
        "cores": os.cpu_count(),
        "gpus": re.findall(r"GPU \d+: (.*) \(UUID", gpus),
        "python": platform.python_version(),
        **{name: installed.get(name) for name in PACKAGES},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"some of {list(PARTS)}; all but gpu by default")
    parser.add_argument("--out", type=Path, default=Path("docs/benchmarks"))
    parser.add_argument("--redraw", action="store_true", help="use the JSON that is there")
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"choose parts from {list(PARTS)}. Received: {sorted(unknown)}")
    arguments.out.mkdir(parents=True, exist_ok=True)
    for part in arguments.parts or [part for part in PARTS if part != "gpu"]:
        print(f"\n## {part}\n", flush=True)
        path = arguments.out / f"{part}.json"
        if not arguments.redraw:
            path.write_text(json.dumps({"machine": machine(), "results": PARTS[part]()}) + "\n")
        results = json.loads(path.read_text())["results"]
        print(getattr(report, part)(results))
        if draw := getattr(plots, part, None):
            draw(results).savefig(path.with_suffix(".png"), dpi=100)


if __name__ == "__main__":
    main()
