"""A long run on 4 replicas with uneven batches: the heap stays flat, statistics identical.

Logical CPUs all-reduce here, as GPUs must.

python -m tools.soak [--steps 10000]
"""

import argparse
import os
import sys

# Some replicas get an empty batch, on which oneDNN's convolutions give the wrong shape.
os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"

import numpy as np
import tensorflow as tf

from examples import digits
from tools.bench import layer, timing

REPLICAS, LARGEST, CHECKS = 4, 3, 10
# TensorFlow keeps about 1 kB a step for the optimizer's own all-reduce, on each replica or less.
ALLOWED_KB_A_STEP = 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10_000)
    steps = parser.parse_args().steps // CHECKS
    strategy = tf.distribute.MirroredStrategy(timing.devices(REPLICAS))
    (images, labels), (test_images, test_labels) = digits.load()
    with strategy.scope():
        model = digits.network()
        optimizer = tf.keras.optimizers.SGD(0.01)
        optimizer.build(model.trainable_variables)

    def replica(chosen: tf.Tensor, sizes: tf.Tensor) -> None:
        rank = tf.distribute.get_replica_context().replica_id_in_sync_group
        x, y = (tf.gather(data, chosen[rank][: sizes[rank]]) for data in (images, labels))
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.reduce_sum(losses) / (REPLICAS * LARGEST)
        weights = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

    step = tf.function(lambda *batch: strategy.run(replica, batch), autograph=False)
    read = tf.function(lambda: strategy.run(lambda: tf.concat(model.non_trainable_weights, 0)))
    rng, memory = np.random.default_rng(0), []
    for check in range(1, CHECKS + 1):
        for _ in range(steps):
            chosen = rng.integers(len(labels), size=(REPLICAS, LARGEST))
            step(tf.constant(chosen), tf.constant(rng.integers(LARGEST + 1, size=REPLICAS)))
        statistics = np.array(strategy.experimental_local_results(read()))
        accuracy = np.mean(np.argmax(model(test_images), axis=1) == test_labels)
        memory.append(timing.heap_mb())
        print(f"step {check * steps:6}  {memory[-1]:.1f} MB  test accuracy {accuracy:.3f}")
        if not (statistics == statistics[0]).all():
            sys.exit("FAILED: the replicas' moving statistics differ, or hold NaN.")
    growth = (memory[-1] - memory[1]) * 1024 / (steps * (CHECKS - 2))
    print(f"The heap grew by {growth:.2f} kB a step.")
    if growth > ALLOWED_KB_A_STEP:
        sys.exit("FAILED: the layers leak.")
    print("Passed: memory is flat and the replicas' statistics are identical, bit for bit.")


if __name__ == "__main__":
    with layer.as_on_gpus():
        main()
