"""Saves the small files that every later release must still open, for this Keras.

python -m tools.freeze_release
"""

import json
import pickle
import shutil
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tf_syncnorm._compat import KERAS_3
from tools import released


def write_keras_files(folder: Path) -> None:
    """A `.keras` file, a weights file, a checkpoint and the layers' configs."""
    model, rng = released.every_setting(folder), np.random.default_rng(0)
    model.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in model.weights])
    model.save(str(folder / "model.keras"))
    model.save_weights(str(folder / "model.weights.h5"))
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    configs = [tf.keras.layers.serialize(layer) for layer in model.layers]
    Path(folder, "layers.json").write_text(json.dumps(configs, indent=1) + "\n")
    x = rng.normal(size=(3, 2, 4)).astype("float32")
    weights = np.array(model.get_weights())
    np.savez(folder / "expected.npz", x=x, weights=weights, **released.observe(model, x))


def write_trained_files(folder: Path) -> None:
    """Pickles, an `.h5` file and a SavedModel of a model that has taken a step."""
    model = released.trainable()
    x, y = trained(model)
    Path(folder, "model.pickle").write_bytes(pickle.dumps(model))
    model.save(str(folder / "model.h5"))
    with tempfile.TemporaryDirectory() as saved_model:
        (model.export if KERAS_3 else model.save)(saved_model)
        shutil.make_archive(str(folder / "saved_model"), "zip", saved_model)
    # Keras 2 pickles a layer's attributes, which works only outside a model.
    layers = {
        state: [type(layer).from_config(layer.get_config()) for layer in model.layers]
        for state in (["built"] if KERAS_3 else ["built", "unbuilt"])
    }
    for copy, layer in zip(layers["built"], model.layers, strict=True):
        copy(tf.constant(x), training=True)
        copy.set_weights(layer.get_weights())
    Path(folder, "layers.pickle").write_bytes(pickle.dumps(layers))
    Path(folder, "settings.json").write_text(json.dumps(released.settings(model)) + "\n")
    write_expected(folder, model, x, y)


def write_model(folder: Path, model: tf.keras.Model) -> np.ndarray:
    x, y = trained(released.compiled(model))
    model.save(str(folder / "model.keras"))
    write_expected(folder, model, x, y)
    return x


def write_reports(folder: Path) -> None:
    model = released.trainable()
    reports = [
        sn.check(model, np.random.default_rng(0).random((8, *released.SHAPE))),
        sn.profile(model),
    ]
    Path(folder, "reports.pickle").write_bytes(pickle.dumps(reports))


def write_detector(folder: Path) -> None:
    x = write_model(folder, released.detector())
    if not KERAS_3:  # These pickles name the functions that derive a converted layer's class.
        layers: list[tf.keras.layers.Layer] = [released.Doubled(), released.Block()]
        for layer in layers:
            layer(tf.constant(x), training=True)
        outputs = [sn.convert(layer, momentum=0.5)(x).numpy() for layer in layers]
        Path(folder, "layers.pickle").write_bytes(pickle.dumps((layers, x, outputs)))


def write_sixteen_bits(folder: Path) -> None:
    model, rng = released.sixteen_bits(), np.random.default_rng(0)
    model.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in model.weights])
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    model.save(str(folder / "model.keras"))
    model.save_weights(str(folder / "model.weights.h5"))
    Path(folder, "layers.pickle").write_bytes(pickle.dumps(model.layers))
    np.save(folder / "weights.npy", [w.astype("float32") for w in model.get_weights()])


def write_recomputed(folder: Path) -> None:
    model, rng = released.recomputed(), np.random.default_rng(0)
    model.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in model.weights])
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    model.save_weights(str(folder / "model.weights.h5"))
    np.save(folder / "weights.npy", model.get_weights())


def trained(model: tf.keras.Model) -> tuple[np.ndarray, np.ndarray]:
    """Takes a step from random weights, and returns its data."""
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in model.weights])
    x, y = rng.normal(size=(2, 4, *released.SHAPE)).astype("float32")
    x[2:] += 3  # Two replicas that did not synchronise would then be far off.
    released.step(model, x, y)
    return x, y


def write_expected(folder: Path, model: tf.keras.Model, x: np.ndarray, y: np.ndarray) -> None:
    saved = {"x": x, "y": y, "weights": model.get_weights(), "predictions": model(x).numpy()}
    released.step(model, x, y)
    np.savez(folder / "expected.npz", **saved, weights_after_a_step=model.get_weights())


def main() -> None:
    release = released.FOLDER / sn.__version__
    writers: dict[Path, Callable[[Path], object]] = {
        release / released.FORMATS[-1]: write_keras_files,
        release / "trained" / released.WRITER: write_trained_files,
        release / "detector" / released.WRITER: write_detector,
        release / "fused" / released.WRITER: lambda folder: write_model(folder, released.fused()),
        release / "recomputed" / released.FORMATS[-1]: write_recomputed,
        release / "reports": write_reports,
    }
    # Keras 2 keeps every weight of a 16-bit batch norm in float32.
    if released.WRITER == "keras3":
        writers[release / "sixteen_bits"] = write_sixteen_bits
    missing = [folder for folder in writers if not folder.exists()]
    if not missing:
        sys.exit(
            f"{release} has this Keras's files, and released files never change. "
            "Raise the version first."
        )
    for folder in missing:
        folder.mkdir(parents=True)
        writers[folder](folder)
        print(f"Wrote {folder}")


if __name__ == "__main__":
    main()
