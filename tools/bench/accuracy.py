"""Test error against images per replica, at a global batch of 32, on real replicas."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from examples import digits
from tools.bench import timing

BATCH, STEPS, SEEDS = 32, 180, 3
NORMS: dict[str, Callable[[], Any]] = {
    "plain": lambda: tf.keras.layers.BatchNormalization(momentum=0.9),
    "ours": lambda: sn.SyncBatchNormalization(momentum=0.9),
    "group": lambda: sn.GroupNormalization(groups=4),
}


def errors(
    norm: Callable[[], Any], strategy: tf.distribute.Strategy, size: int = BATCH, steps: int = STEPS
) -> tuple[list[float], tf.keras.Model]:
    """The error in percent for each seed, and the last model. One traced step serves them all."""
    (images, labels), (test_images, test_labels) = digits.load()
    with strategy.scope():
        model = digits.network(norm, (None, None, 1))
    weights = model.trainable_variables
    sizes = [int(np.prod(weight.shape)) for weight in weights]
    # The optimizer sees all weights as one vector on one device, not 32 copies of each.
    flat = tf.Variable(tf.zeros(sum(sizes)))
    rate = tf.keras.optimizers.schedules.CosineDecay(0.02, steps)
    optimizer = tf.keras.optimizers.Adam(rate)
    optimizer.build([flat])

    def joined(tensors: list[Any]) -> tf.Tensor:
        return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)

    def replica(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        rank = tf.distribute.get_replica_context().replica_id_in_sync_group
        with tf.GradientTape() as tape:
            logits = model(x[rank], training=True)
            loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(y[rank], logits))
        return joined(tape.gradient(loss, weights)) / size

    signature = [tf.TensorSpec((None, None, None, None, 1)), tf.TensorSpec((None, None), "int32")]

    @tf.function(input_signature=signature, autograph=False)
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        shares = strategy.experimental_local_results(strategy.run(replica, (x, y)))
        optimizer.apply_gradients([(tf.add_n(shares), flat)])
        for weight, part in zip(weights, tf.split(flat, sizes), strict=True):
            weight.assign(tf.reshape(part, weight.shape))

    replicas, found = strategy.num_replicas_in_sync, []
    for seed in range(SEEDS):
        model.set_weights(digits.network(norm, seed=seed).get_weights())
        flat.assign(joined(weights))
        for variable in optimizer.variables:
            variable.assign(np.zeros(variable.shape))
        rng = np.random.default_rng(seed)
        order = [rng.permutation(len(labels)) for _ in range(1 + steps * size // len(labels))]
        for batch in np.concatenate(order)[: steps * size].reshape(steps, replicas, -1):
            step(images[batch], labels[batch])
        wrong = np.argmax(model(test_images), axis=1) != test_labels
        found.append(round(100 * float(wrong.mean()), 2))
    return found, model


def main() -> None:
    tf.config.threading.set_intra_op_parallelism_threads(1)  # These ops are too small to share.
    devices, rows = timing.devices(BATCH), []
    for per_replica in (32, 8, 4, 2, 1):
        reduction = tf.distribute.ReductionToOneDevice()
        strategy = tf.distribute.MirroredStrategy(devices[: BATCH // per_replica], reduction)
        for name, norm in NORMS.items():
            found, _ = errors(norm, strategy)
            rows.append({"per_replica": per_replica, "norm": name, "errors": found})
            print(rows[-1], file=sys.stderr)
    timing.emit(rows)


if __name__ == "__main__":
    main()
