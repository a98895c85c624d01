"""Trains the digits network with `fit` under MultiWorkerMirroredStrategy.

    python examples/multi_worker.py

With TF_CONFIG set, this is one worker of that cluster. Without, it starts two local workers.
With --checkpoints, a run that was stopped resumes when you start it again.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
from typing import Any


def connect() -> Any:
    import tensorflow as tf

    # Unless it is asked for NCCL, TensorFlow sends even a GPU's tensors over gRPC.
    kinds = tf.distribute.experimental.CommunicationImplementation
    kind = kinds.NCCL if tf.config.get_visible_devices("GPU") else kinds.AUTO
    options = tf.distribute.experimental.CommunicationOptions(implementation=kind)
    return tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)


def train(arguments: argparse.Namespace) -> None:
    # A short batch may leave a replica empty. On a CPU, oneDNN's convolutions fail on that.
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    import digits
    import tensorflow as tf

    import tf_syncnorm as sn

    os.environ.setdefault("TF_SYNCNORM_TIMEOUT", "300")  # seconds; turns a hang into an error
    strategy = connect()
    chief = strategy.extended.should_checkpoint

    training, test = digits.load()
    size = 8 * strategy.num_replicas_in_sync
    data = tf.data.Dataset.from_tensor_slices(training).take(arguments.images)

    with strategy.scope():
        model = sn.prepare(digits.network())
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(tf.keras.optimizers.SGD(0.05, momentum=0.9), loss, metrics=["accuracy"])

    callbacks = []
    if folder := arguments.checkpoints:
        os.makedirs(folder, exist_ok=True)
        callbacks += [
            tf.keras.callbacks.CSVLogger(os.path.join(folder, "log.csv"), append=True),
            tf.keras.callbacks.ModelCheckpoint(os.path.join(folder, "epoch-{epoch}.keras")),
            tf.keras.callbacks.BackupAndRestore(os.path.join(folder, "backup")),
        ]
    model.fit(
        data.batch(size, drop_remainder=True),
        validation_data=tf.data.Dataset.from_tensor_slices(test).batch(size),
        epochs=arguments.epochs,
        callbacks=callbacks,
        shuffle=False,
        verbose=2 if chief else 0,
    )

    if chief:
        # A copy outside the strategy involves no other worker, whatever is done with it.
        local = digits.network()
        local.set_weights(model.get_weights())
        print(f"Test accuracy: {(local(test[0]).numpy().argmax(-1) == test[1]).mean():.3f}")
        if arguments.save:
            local.save_weights(arguments.save)


def launch() -> int:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}
    workers = []
    for index in range(2):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        environment = os.environ | {"TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": "-1"}
        workers.append(subprocess.Popen([sys.executable, *sys.argv], env=environment))
    return max(abs(worker.wait()) for worker in workers)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--images", type=int, default=1440, help="how many to train on")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--save", help="a .weights.h5 file to write")
    parser.add_argument("--checkpoints", help="a folder for .keras files, a log and a backup")
    arguments = parser.parse_args()
    if "TF_CONFIG" in os.environ:
        train(arguments)
    else:
        sys.exit(launch())
