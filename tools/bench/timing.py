"""What the benchmarks share: devices, interleaved timing, peak memory."""

import ctypes
import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

Row = dict[str, Any]
Job = Callable[[], Any]

SHAPES = [(2, 128, 128, 256), (8, 56, 56, 64), (8, 28, 28, 128), (8, 14, 14, 256), (2, 7, 7, 512)]


def devices(count: int) -> list[str]:
    """`count` GPUs, which may be logical parts of one; or logical CPUs if there is none."""
    import tensorflow as tf

    tf.get_logger().setLevel("ERROR")
    gpus = tf.config.list_physical_devices("GPU")
    if len(gpus) >= count:
        for gpu in gpus:  # Rivals in other processes need room too.
            tf.config.experimental.set_memory_growth(gpu, True)
    elif not gpus:
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(
            cpu, [tf.config.LogicalDeviceConfiguration()] * count
        )
    else:
        query = "nvidia-smi --id=0 --query-gpu=memory.total --format=csv,noheader,nounits"
        part = tf.config.LogicalDeviceConfiguration(int(subprocess.getoutput(query)) / 4 / count)
        tf.config.set_logical_device_configuration(gpus[0], [part] * count)
    return [f"{'GPU' if gpus else 'CPU'}:{i}" for i in range(count)]


def finished(function: Job) -> Job:
    """Traces `function`. The job runs it, and returns when the devices have finished."""
    import tensorflow as tf

    concrete = tf.function(function, autograph=False).get_concrete_function()
    if all(device.device_type == "CPU" for device in tf.config.list_logical_devices()):
        return concrete
    return lambda: (concrete(), tf.test.experimental.sync_devices())


def on_replicas(strategy: Any, function: Callable[..., Any], *inputs: Any) -> Job:
    """Inputs are captured and outputs flat, which keeps Python's share of the time small."""
    import tensorflow as tf

    def run() -> Any:
        return tf.nest.flatten(strategy.experimental_local_results(strategy.run(function, inputs)))

    return finished(run)


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def rounds_for(shape: tuple[int, ...]) -> int:
    return int(np.clip(6e7 / np.prod(shape), 9, 100))


def interleave(jobs: Mapping[str, Job], rounds: int, before: Job = lambda: None) -> dict[str, Row]:
    """Runs every job once a round, in shuffled order, so that drift hits them all alike.

    A first round warms up, and does not count. `before` runs ahead of each round.
    """
    times: dict[str, list[float]] = {name: [] for name in jobs}
    rng = np.random.default_rng(0)
    for _ in range(1 + rounds):
        before()
        for name in rng.permutation(list(jobs)):
            times[name].append(seconds(jobs[name]))
    return {name: quartiles(values[1:]) for name, values in times.items()}


def quartiles(times: list[float]) -> Row:
    values = np.percentile(times, [25, 50, 75]) * 1e3
    return dict(zip(("q1", "ms", "q3"), values.round(4).tolist(), strict=True))


def resident_mb(field: str = "VmRSS") -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def step_memory_mb(job: Job) -> float:
    """How far memory rises above its resting level during `job`: a median of three."""
    import tensorflow as tf

    rises = []
    for _ in range(3):
        if tf.config.list_logical_devices("GPU"):
            tf.config.experimental.reset_memory_stats("GPU:0")
            job()
            info = tf.config.experimental.get_memory_info("GPU:0")
            rises.append((info["peak"] - info["current"]) / 2**20)
        else:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # Resets this process's peak.
            resting = resident_mb()
            job()
            rises.append(resident_mb("VmHWM") - resting)
    return round(float(np.median(rises)), 1)


def module(name: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", f"tools.bench.{name}", *map(str, arguments)]


def emit(rows: Any) -> None:
    print("RESULT", json.dumps(rows), flush=True)


def parse(output: str) -> Any:
    # A launcher may split a long line, and tag each piece with its rank.
    output = re.sub(r"\[[\d,]+\]<stdout>:", "", output)
    return json.loads(output.rpartition("RESULT ")[2].splitlines()[0])
