"""What sync costs a residual network's step on one machine, on each route.

python -m tools.bench.exchange mirrored
python -m tools.bench.exchange workers PROCESSES
horovodrun -np PROCESSES python -m tools.bench.exchange horovod

Each of several processes keeps to one core.
The network has 21 norms, and each replica sees 2 images of 64 × 64.
"""

import contextlib
import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from unittest import mock

import tensorflow as tf

import tf_syncnorm as sn
from tf_syncnorm.backends.direct.switch import SWITCH
from tools import fork
from tools.bench import layer, timing
from tools.bench.timing import Job

layers = tf.keras.layers
AllSum = Callable[[tf.Tensor], tf.Tensor]

NORMS: dict[str, Callable[[], Any]] = {
    "no_sync": partial(sn.SyncBatchNormalization, synchronized=False),
    "direct": sn.SyncBatchNormalization,
    "keras": layers.BatchNormalization,
    "all_reduce": sn.SyncBatchNormalization,
    "keras_sync": partial(layers.BatchNormalization, synchronized=True),
}


def network(norm: Callable[[], Any]) -> Any:
    """Three stages, each of a strided convolution and two bottleneck blocks."""

    def unit(x: Any, width: int, kernel: int, stride: int = 1) -> Any:
        return norm()(layers.Conv2D(width, kernel, stride, "same", use_bias=False)(x))

    x = images = tf.keras.Input((64, 64, 3))
    for width in (64, 128, 256):
        x = layers.ReLU()(unit(x, width, 3, stride=2))
        for _ in range(2):
            y = layers.ReLU()(unit(x, width // 4, 1))
            y = layers.ReLU()(unit(y, width // 4, 3))
            x = layers.ReLU()(layers.Add()([x, unit(y, width, 1)]))
    return tf.keras.Model(images, x)


def step(strategy: tf.distribute.Strategy, all_sum: AllSum, name: str) -> Job:
    """Forward, backward, and one all-reduce of the gradients."""
    with strategy.scope():
        model = network(NORMS[name])

    def replica(images: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = tf.nn.l2_loss(model(images, training=True))
        gradients = tape.gradient(loss, model.trainable_weights)
        return all_sum(tf.concat([tf.reshape(g, [-1]) for g in gradients], 0))

    images = strategy.run(tf.random.normal, ((2, 64, 64, 3),))
    # The switch does not stop the logical CPUs of one process from adding their own messages.
    in_process = layer.as_on_gpus() if name == "all_reduce" else contextlib.nullcontext()
    with mock.patch.dict(os.environ, {SWITCH: str(int(name == "direct"))}), in_process:
        return timing.on_replicas(
            strategy, tf.autograph.experimental.do_not_convert(replica), images
        )


def compare(strategy: tf.distribute.Strategy, all_sum: AllSum, rank: int, names: list[str]) -> None:
    jobs = {name: step(strategy, all_sum, name) for name in names}
    times = timing.interleave(jobs, 101)
    if rank == 0:
        timing.emit(times)


def keep_to_one_core(rank: int) -> None:
    """Threads that start later inherit this, and TensorFlow sizes its pools by it."""
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[rank % len(cores)]})
    tf.config.set_visible_devices([], "GPU")


def strategy_sum(x: tf.Tensor) -> tf.Tensor:
    return tf.distribute.get_replica_context().all_reduce("sum", x)


def one_process(names: list[str]) -> None:
    tf.config.set_visible_devices([], "GPU")
    fork.split_cpu(2)
    compare(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), strategy_sum, 0, names)


def worker(names: list[str], rank: int) -> None:
    keep_to_one_core(rank)
    compare(fork.multi_worker_strategy(devices=1, timeout=0), strategy_sum, rank, names)


def horovod_rank(names: list[str]) -> None:
    import horovod.tensorflow as hvd

    keep_to_one_core(int(os.environ.get("HOROVOD_RANK") or os.environ["OMPI_COMM_WORLD_RANK"]))
    os.environ.pop("HOROVOD_CYCLE_TIME", None)
    hvd.init()
    compare(tf.distribute.get_strategy(), partial(hvd.allreduce, op=hvd.Sum), hvd.rank(), names)


if __name__ == "__main__":
    if sys.argv[1] == "horovod":  # Keras's layer cannot synchronise there.
        horovod_rank(sys.argv[2:] or [name for name in NORMS if name != "keras_sync"])
    elif sys.argv[1] == "mirrored":
        one_process(sys.argv[2:] or list(NORMS))
    else:
        fork.workers(int(sys.argv[2]), partial(worker, sys.argv[3:] or list(NORMS)))
