"""Checks that the layers give right values on your devices, and times them.

It uses all GPUs of this machine, or 2 logical CPUs if there is none. To check a job, start it
as you start the job:

    horovodrun -np 4 python -m tf_syncnorm check
    TF_CONFIG=... python -m tf_syncnorm check       # on every worker
    python -m tf_syncnorm check --tpu               # on a TPU VM, with tensorflow-tpu

If any value on any replica is wrong, every process exits with status 1.
"""

import argparse
import contextlib
import os
import sys
import traceback
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_syncnorm._commands import clusters, steps, timing
from tf_syncnorm._commands.cases import Case
from tf_syncnorm._commands.clusters import Cluster
from tf_syncnorm._commands.progress import Progress

_TITLES = {"ours": "tf_syncnorm", "keras": "Keras, no sync", "keras_sync": "Keras, sync"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "--tpu", nargs="?", const="local", metavar="NAME", help="use this TPU (default: local)"
    )
    where.add_argument(
        "--replicas",
        type=_positive,
        metavar="N",
        help="use N devices of this machine; if it has fewer, one is split",
    )
    parser.add_argument(
        "--json", type=_file, metavar="FILE", help="where the first process writes a report"
    )
    parser.add_argument(
        "--only",
        metavar="TEXT",
        help="in place of the compact set, run every case with TEXT in its name ('' for all)",
    )
    parser.add_argument("--no-benchmark", action="store_true", help="time nothing")
    parser.add_argument(
        "--timeout",
        type=_positive,
        default=300,
        metavar="SECONDS",
        help="fail if connecting, or one case, takes longer (default: %(default)s)",
    )


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number, 1 or more. Received: {text!r}")
    return int(text)


def _file(text: str) -> Path:
    if Path(text).is_dir() or not Path(text).parent.is_dir():
        raise argparse.ArgumentTypeError(
            f"must name a file in a folder that exists. Received: {text!r}"
        )
    return Path(text)


def run(arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    tf.get_logger().setLevel("ERROR")
    progress = Progress(arguments.json, arguments.timeout)
    try:
        progress.begin("connecting", **clusters.software())
        cluster = clusters.connect(arguments.tpu, arguments.replicas)
        announce(cluster, progress)
        ok = compare(cluster, steps.select(cluster, arguments.only), progress)
        if ok and not arguments.no_benchmark:
            measure(cluster, progress)
        progress.begin("finishing", ok=ok)
        progress.say()
        print(f"{_verdict(progress.data['cases'])}\n", end="", flush=True)
        # A launcher ends all processes when one exits with an error. This is a barrier, so that
        # none exits before the first has printed the report.
        cluster.gather(None)
        return int(not ok)
    except Exception as error:
        traceback.print_exc()
        print(f"FAILED while {progress.data.get('stage')}.", file=sys.stderr, flush=True)
        with contextlib.suppress(OSError):
            progress.save(ok=False, error=_one_line(error))
        # In their exit handlers, TensorFlow and Horovod would wait for the other processes.
        os._exit(1)
    finally:
        progress.close()


def announce(cluster: Cluster, progress: Progress) -> None:
    progress.first = 0 in cluster.ranks
    processes = cluster.gather(cluster.facts())
    progress.data |= {"cluster": cluster.name, "replicas": cluster.size, "processes": processes}
    progress.say(f"{cluster.name}, {cluster.size} replica{'s' * (cluster.size > 1)}")
    for index, process in enumerate(processes):
        hardware = ", ".join([*dict.fromkeys(process["gpus"]), f"{process['cores']} cores"])
        progress.say(f"Process {index}: {', '.join(process['devices'])} ({hardware})")
        unsaid = {key for key in process if not index or process[key] != processes[0][key]}
        for key in ("kernels", "exchange"):
            if process[key] and key in unsaid:
                progress.say("  {}: {}. {}".format(key.capitalize(), *process[key]))
        for key, sign in (("versions", " "), ("environment", "=")):
            if process[key] and key in unsaid:
                progress.say("  " + ", ".join(map(sign.join, process[key].items())))


def compare(cluster: Cluster, selected: dict[str, list[Case]], progress: Progress) -> bool:
    """Whether every case passes on every replica. All processes get the same answer."""
    results = progress.data["cases"] = []
    progress.say("\nOutputs, gradients and moving statistics, against float64:")
    for mode, chosen in selected.items():
        passed = 0
        for case in chosen:
            progress.begin(f"running {case.name} ({mode})")
            errors = []
            try:
                own = list(steps.faults(cluster, case, mode))
            except Exception as error:
                # Other processes may still be waiting in this case's all-reduce, and would never
                # reach the `gather` below. So only a process on its own can go on to the next case.
                if len(cluster.ranks) < cluster.size:
                    raise
                own = errors = [_one_line(error)]
            faults = [fault for found in cluster.gather(own) for fault in found]
            results.append({"name": case.name, "mode": mode, "faults": faults, "errors": errors})
            passed += not faults
            if faults:
                more = f" (and {len(faults) - 1} more)" * (len(faults) > 1)
                progress.say(f"FAILED {case.name} ({mode}): {faults[0]}{more}")
        progress.say(f"{mode}: {passed} of {len(chosen)} cases pass")
    if cluster.compiling_obstacle and not cluster.tpu:
        progress.say(
            f"jit_compile: skipped. The layer refuses it here: {cluster.compiling_obstacle}."
        )
    return not any(result["faults"] for result in results)


def measure(cluster: Cluster, progress: Progress) -> None:
    rows = progress.data["layer"] = []
    progress.say(
        "\nOne layer, forward and backward, in ms (median ± half the interquartile range):"
    )
    for shape in timing.SHAPES:
        progress.begin(f"timing the layers on {shape}")
        times = timing.layers(cluster, shape)
        if not rows:
            progress.say(_columns("Shape on a replica", *map(_TITLES.get, times)))
        rows.append({"shape": shape, "times": times})
        progress.say(_columns(shape, *map(_ms, times.values())))
    if cluster.size > 1:
        progress.begin("timing a collective")
        time = progress.data["collective"] = timing.collective(cluster)
        progress.say(f"\nOne collective, for the statistics of {timing.CHANNELS} channels:")
        progress.say(f"{_ms(time)} ms. A layer needs one forward and one backward.")


def _verdict(results: list[dict[str, Any]]) -> str:
    if any(result["faults"] and not result["errors"] for result in results):
        return "FAILED: some values are wrong."
    if any(result["faults"] for result in results):
        return "FAILED: some cases raised an error."
    return "PASSED: every value is right."


def _columns(first: Any, *rest: Any) -> str:
    return f"{first!s:<20}" + "".join(f"{cell:>18}" for cell in rest)


def _ms(time: timing.Row) -> str:
    return f"{time['ms']:.2f} ±{(time['q3'] - time['q1']) / 2:.2f}"


def _one_line(error: Exception) -> str:
    """A long error is cut to its end, since TensorFlow puts a stack trace before the cause."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text if len(text) < 600 else '... ' + text[-600:]}"
