"""Opens each `.keras` file of a folder on two replicas, and saves its weights after a step."""

import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.support import others
from tests.support.helpers import keras
from tools.fork import split_cpu

RNG = np.random.default_rng(0)
X = (RNG.normal(size=(4, 4, 4, 3)) + np.arange(4)[:, None, None, None]).astype("f4")


def step(model):
    targets = np.random.default_rng(1).normal(size=model(X).shape).astype("f4")
    model.fit(X, targets, batch_size=4, shuffle=False, verbose=0)
    return model.get_weights()


if __name__ == "__main__":
    split_cpu(2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for path in Path(sys.argv[1]).glob("*.keras"):
        if path.stem == "hub":
            others.import_keras_hub()
        with strategy.scope():
            loaded = keras.models.load_model(path)
        path.with_suffix(".pickle").write_bytes(pickle.dumps(step(loaded)))
