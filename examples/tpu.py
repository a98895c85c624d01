"""Trains the digits network on a Cloud TPU VM, in bfloat16.

python examples/tpu.py              # on the TPU VM, with tensorflow-tpu
python examples/tpu.py --simulate   # anywhere, with plain TensorFlow 2.20 or 2.22, and jax
"""

import argparse
import sys
from pathlib import Path

import digits
import tensorflow as tf

import tf_syncnorm as sn


def connect(name: str) -> tf.distribute.TPUStrategy:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except Exception as error:
        raise RuntimeError(
            f"TensorFlow {tf.__version__} could not start the TPU {name!r}, for the reason above. "
            "The plain `tensorflow` package cannot drive a TPU: on a TPU VM, install "
            "`tensorflow-tpu` (2.20 or older) in its place. With no TPU, pass --simulate."
        ) from error
    return tf.distribute.TPUStrategy(resolver)


def simulate() -> tf.distribute.TPUStrategy:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tools.tpu_simulator import SimulatedTPU

    return SimulatedTPU(replicas=8)


def train(strategy: tf.distribute.TPUStrategy, epochs: int, per_group: int | None) -> float:
    training, test = map(tf.data.Dataset.from_tensor_slices, digits.load())

    tf.keras.mixed_precision.set_global_policy("mixed_bfloat16")
    with strategy.scope():
        model = digits.network(
            lambda: sn.SyncBatchNormalization(momentum=0.8, replicas_per_group=per_group)
        )
        model.compile(
            optimizer=tf.keras.optimizers.Adam(0.01),
            loss=tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True),
            metrics=["accuracy"],
            jit_compile=False,  # TPUStrategy compiles the step itself.
            steps_per_execution=4,  # With 1, Keras 3 fails on a short last batch.
        )
    # No `drop_remainder`: the padding of the short last batch counts for nothing.
    model.fit(training.shuffle(1440, seed=0).batch(128), epochs=epochs, verbose=2)
    return float(model.evaluate(test.batch(128), verbose=0, return_dict=True)["accuracy"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains the digits network on a TPU.")
    parser.add_argument("--tpu", default="local", help="the TPU's name; 'local' on a TPU VM")
    parser.add_argument("--simulate", action="store_true", help="run 8 replicas on the CPU")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--replicas-per-group", type=int)
    flags = parser.parse_args()
    strategy = simulate() if flags.simulate else connect(flags.tpu)
    print(f"Test accuracy: {train(strategy, flags.epochs, flags.replicas_per_group):.3f}")
