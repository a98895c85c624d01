"""The host's time for a layer under MirroredStrategy, on simulated GPUs whose kernels take none.

The simulator's calls cost next to nothing, so this is the time of TensorFlow's host code and ours.

    python -m tools.cuda_simulator --gpus 2 python -m tools.bench.simulated [VARIANT ...]
"""

import os
import sys
from collections.abc import Sequence
from unittest import mock

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tf_syncnorm.backends.direct import gpus, switch
from tools import cuda_simulator
from tools.bench import timing
from tools.bench.timing import Job, Row

DEPTH, ROUNDS, SHAPE = 50, 240, (2, 25, 16)
# The layers' `synchronized`, and the switch of the exchange.
VARIANTS = {"no_sync": (False, "1"), "direct": (True, "1"), "nccl": (True, "0")}


def chain(strategy: tf.distribute.Strategy, depth: int, synchronized: bool, direct: str) -> Job:
    with strategy.scope():
        inputs = tf.Variable(np.ones(SHAPE, "f4"))
        layers = [sn.SyncBatchNormalization(synchronized=synchronized) for _ in range(depth)]
        for layer in layers:
            layer.build((None, *SHAPE[1:]))

    def replica() -> tf.Tensor:
        x = tf.identity(inputs)  # Grappler would work out a layer on a constant.
        with tf.GradientTape() as tape:
            tape.watch(y := x)
            for layer in layers:
                y = layer(y, training=True)
        return tape.gradient(y, x, x)

    with mock.patch.dict(os.environ, {switch.SWITCH: direct}):
        return timing.finished(lambda: timing.run_flat(strategy, replica, ()))


def waits(job: Job) -> int:
    job()
    cuda_simulator.take_counts()
    job()
    return cuda_simulator.take_counts()["wait"]


def measure(names: Sequence[str]) -> Row:
    """The times of those variants, and how often a layer makes the host wait for each GPU."""
    strategy = tf.distribute.MirroredStrategy()
    count = strategy.num_replicas_in_sync
    if obstacle := gpus.obstacle(strategy.extended.worker_devices):
        raise SystemExit(obstacle)
    with cuda_simulator.kernels("skip"):
        jobs = {name: chain(strategy, DEPTH, *VARIANTS[name]) for name in names}
        added = {
            name: (waits(job) - waits(chain(strategy, 1, *VARIANTS[name]))) / (DEPTH - 1) / count
            for name, job in jobs.items()
        }
        times = timing.interleave(jobs, ROUNDS // count)
    return {"gpus": count, "layers": DEPTH, "times": times, "waits": added}


if __name__ == "__main__":
    timing.emit(measure(sys.argv[1:] or list(VARIANTS)))
