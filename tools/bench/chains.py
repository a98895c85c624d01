"""A chain of our layers beside PyTorch's, forward and backward, in float32 with channels last.

TORCH_PYTHON=... python -m tools.bench.chains

In a chain, the cost of calling a step is spread thin, and each layer's own fixed cost shows.
"""

import json
import os
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

import tf_syncnorm as sn
from tools.bench import timing
from tools.bench.layer import Shape, train_step
from tools.bench.timing import Inputs, Row

LAYERS = 10
KINDS: dict[str, Any] = {
    "batch": sn.SyncBatchNormalization,
    "group": partial(sn.GroupNormalization, 32),
}


def compare(torch: Any, kind: str, shape: Shape) -> Row:
    inputs = Inputs(tf.distribute.get_strategy(), shape, "float32")
    chain = tf.keras.Sequential([KINDS[kind]() for _ in range(LAYERS)])
    chain.build(inputs.known)
    job = inputs.job(partial(train_step, chain))

    def ours() -> float:
        job()
        return timing.seconds(job)

    def theirs() -> float:
        print(json.dumps([kind, shape, LAYERS]), file=torch.stdin, flush=True)
        return float(torch.stdout.readline())

    steps: dict[str, Callable[[], float]] = {"ours": ours, "pytorch": theirs}
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(min(timing.rounds_for(shape) // 2, 31)):
        for name, step in steps.items():
            time.sleep(0.02)  # Each library's threads spin for a while after a step.
            times[name].append(step() / LAYERS)
    return {"shape": shape, "times": {name: timing.quartiles(own) for name, own in times.items()}}


def main() -> Row:
    command = [os.environ["TORCH_PYTHON"], str(Path(__file__).with_name("pytorch.py"))]
    pipe = subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as torch:
        return {kind: [compare(torch, kind, shape) for shape in timing.SHAPES] for kind in KINDS}


if __name__ == "__main__":
    timing.emit(main())
