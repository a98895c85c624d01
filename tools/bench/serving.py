"""Serves MobileNetV2 from a SavedModel, as it was trained and after `strip`."""

import contextlib
import functools
import io
import tempfile
from typing import Any

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tools.bench import timing

SIDE, ROUNDS = 224, {1: 101, 8: 25}


def network() -> Any:
    """A fused MobileNetV2. The graph optimiser would drop a scale of 1 or a shift of 0."""
    model = tf.keras.applications.MobileNetV2((SIDE, SIDE, 3), weights=None)
    rng = np.random.default_rng(0)
    for layer in sn.convert(model).layers:
        if isinstance(layer, sn.SyncBatchNormalization):
            layer.set_weights([rng.uniform(0.5, 1.5, weight.shape) for weight in layer.weights])
    return sn.fuse(model)


def served(model: Any) -> Any:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        model.export(folder)
        return tf.saved_model.load(folder)


def main() -> None:
    model = network()
    models = {"ours": model, "stripped": sn.strip(model), "folded": sn.strip(model, fold=True)}
    files, rows = {name: served(own) for name, own in models.items()}, []
    for size, rounds in ROUNDS.items():
        x = tf.random.stateless_uniform((size, SIDE, SIDE, 3), (0, 0), -1, 1)
        jobs = {name: functools.partial(file.serve, x) for name, file in files.items()}
        for job in jobs.values():
            np.testing.assert_allclose(job(), jobs["ours"](), rtol=1e-3)
        rows.append({"batch": size, "times": timing.interleave(jobs, rounds)})
    timing.emit(rows)


if __name__ == "__main__":
    main()
