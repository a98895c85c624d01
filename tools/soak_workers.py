"""Trains on 2 workers with a timeout set, and fails if threads or memory grow.

python -m tools.soak_workers [--steps 2000] [--layers 50]

They use the direct exchange, or with TF_SYNCNORM_DIRECT=0 the all-reduce.
"""

import argparse
from functools import partial

import psutil
import tensorflow as tf

import tf_syncnorm as sn
from tools import fork

CHECKS = 10


def growth(strategy: tf.distribute.Strategy, steps: int, layers: int) -> tuple[int, float]:
    """The most threads that were added, and the factor of memory, after the first fifth."""
    with strategy.scope():
        norms = [sn.SyncBatchNormalization() for _ in range(layers)]
        model = tf.keras.Sequential([tf.keras.Input((8,)), *norms])
        optimizer = tf.keras.optimizers.SGD(1e-3)
        optimizer.build(model.trainable_variables)

    def train() -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(model(tf.random.normal((2, 8)), training=True)))
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    run, process, seen = tf.function(lambda: strategy.run(train)), psutil.Process(), []
    for check in range(1, CHECKS + 1):
        for _ in range(steps // CHECKS):
            run()
        seen.append((process.num_threads(), process.memory_info().rss / 2**20))
        print(f"Step {check * steps // CHECKS}: {seen[-1][0]} threads, {seen[-1][1]:.0f} MB")
    threads, memory = zip(*seen[1:], strict=True)
    return max(threads) - threads[0], max(memory) / memory[0]


def assert_flat(strategy: tf.distribute.Strategy, steps: int, layers: int) -> None:
    threads, memory = growth(strategy, steps, layers)
    # gRPC starts and ends a few threads of its own.
    assert threads <= 10 and memory <= 1.02, f"{threads} more threads, {memory:.3f}x the memory"


def worker(steps: int, layers: int, index: int) -> None:
    assert_flat(fork.multi_worker_strategy(devices=1, timeout=300), steps, layers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--layers", type=int, default=50)
    flags = parser.parse_args()
    fork.workers(2, partial(worker, flags.steps, flags.layers))
