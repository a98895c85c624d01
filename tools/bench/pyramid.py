"""A RetinaNet-like head across processes: what one message for all levels saves.

python -m tools.bench.pyramid workers      # 2 workers with a logical CPU each
horovodrun -np 2 python -m tools.bench.pyramid horovod
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

import tf_syncnorm as sn
from tools import fork
from tools.bench import timing
from tools.bench.timing import Job

TOWERS, DEPTH, WIDTH, SIDES = 2, 2, 32, (32, 16, 8, 4, 2)
Levels = list[tf.Tensor]
FORMS = ("each_level", "parallel", "list")


def norms(form: str, synchronized: bool) -> Callable[[Levels], Levels]:
    if form == "list":
        return partial(sn.SyncBatchNormalization(synchronized=synchronized), training=True)
    layers = [sn.SyncBatchNormalization(synchronized=synchronized) for _ in SIDES]
    if form == "parallel":
        return partial(sn.Parallel(layers), training=True)
    return lambda levels: [norm(x, training=True) for norm, x in zip(layers, levels, strict=True)]


def step(strategy: tf.distribute.Strategy, all_sum: Any, form: str, synchronized: bool) -> Job:
    """Forward, backward, and one all-reduce of the gradients, at 1 image a replica."""
    with strategy.scope():
        inputs, outputs = [tf.keras.Input((side, side, WIDTH)) for side in SIDES], []
        for _ in range(TOWERS):
            levels = inputs
            for _ in range(DEPTH):
                conv = tf.keras.layers.Conv2D(WIDTH, 3, padding="same", use_bias=False)
                levels = norms(form, synchronized)([conv(x) for x in levels])
                levels = [tf.keras.layers.ReLU()(x) for x in levels]
            outputs += levels
        head = tf.keras.Model(inputs, outputs)

    def replica(levels: Levels) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(levels)
            loss = tf.add_n([tf.nn.l2_loss(y) for y in head(levels, training=True)])
        dxs, gradients = tape.gradient(loss, [levels, head.trainable_weights])
        return dxs, all_sum(tf.concat([tf.reshape(g, [-1]) for g in gradients], 0))

    levels = [strategy.run(tf.random.normal, ((1, side, side, WIDTH),)) for side in SIDES]
    return timing.on_replicas(strategy, tf.autograph.experimental.do_not_convert(replica), levels)


def compare(strategy: tf.distribute.Strategy, all_sum: Any, first: bool) -> None:
    jobs = {
        f"{form}{'' if on else '_no_sync'}": step(strategy, all_sum, form, on)
        for form in FORMS
        for on in (True, False)
    }
    times = timing.interleave(jobs, 101)
    if first:
        timing.emit(times)


def worker(index: int) -> None:
    tf.config.set_visible_devices([], "GPU")
    strategy = fork.multi_worker_strategy(devices=1, timeout=0)
    compare(
        strategy, lambda x: tf.distribute.get_replica_context().all_reduce("sum", x), index == 0
    )


def rank() -> None:
    import horovod.tensorflow as hvd

    os.environ["HOROVOD_CYCLE_TIME"] = "0.1"
    hvd.init()
    tf.config.set_visible_devices([], "GPU")
    compare(tf.distribute.get_strategy(), partial(hvd.allreduce, op=hvd.Sum), hvd.rank() == 0)


if __name__ == "__main__":
    if sys.argv[1] == "horovod":
        rank()
    else:
        fork.with_views([{"worker": fork.addresses(2)}] * 2, worker, fork.join)
