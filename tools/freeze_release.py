"""Saves the small files that every later release must still open, for this Keras.

python -m tools.freeze_release
"""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tests.test_promises import FORMATS, RELEASED, build, observe


def main() -> None:
    folder = RELEASED / sn.__version__ / FORMATS[-1]
    if folder.exists():
        sys.exit(f"{folder} exists, and released files never change. Raise the version first.")
    folder.mkdir(parents=True)
    model, rng = build(folder), np.random.default_rng(0)
    model.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in model.weights])
    model.save(str(folder / "model.keras"))
    model.save_weights(str(folder / "model.weights.h5"))
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    configs = [tf.keras.layers.serialize(layer) for layer in model.layers]
    Path(folder, "layers.json").write_text(json.dumps(configs, indent=1) + "\n")
    x = rng.normal(size=(3, 2, 4)).astype("float32")
    weights = np.array(model.get_weights())
    np.savez(folder / "expected.npz", x=x, weights=weights, **observe(model, x))


if __name__ == "__main__":
    main()
