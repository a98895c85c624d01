"""The pickles, `.h5` files and SavedModels of a release open whole, and go on training.

`tools/freeze_release.py` wrote the files and the expected values, with that release on one device.
"""

import json
import pickle
import shutil
import tempfile

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, copies, keras
from tools.released import (
    FOLDER,
    FORMATS,
    RELEASES,
    WRITER,
    compiled,
    recomputed,
    settings,
    sixteen_bits,
    stacked,
    step,
    trainable,
)


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    """Compiling would take most of the time, and does not depend on the file."""


@pytest.fixture(params=RELEASES)
def folder(request):
    if (request.param, WRITER) == ("0.1.0", "keras3.8"):
        pytest.skip("The first release's files need Keras 2, or Keras 3.14 or newer.")
    return FOLDER / request.param / "trained" / WRITER


@pytest.fixture
def expected(folder):
    return dict(np.load(folder / "expected.npz"))


def from_pickled_model(folder):
    return pickle.loads((folder / "model.pickle").read_bytes())


def from_pickled_layers(folder):
    return stacked(pickle.loads((folder / "layers.pickle").read_bytes())["built"])


def from_unbuilt_layers(folder):
    model = stacked(pickle.loads((folder / "layers.pickle").read_bytes())["unbuilt"])
    model.set_weights(list(np.load(folder / "expected.npz")["weights"]))
    return model


def from_h5(folder):
    model = keras.models.load_model(str(folder / "model.h5"))
    # The optimizer that Keras 3 reads from an `.h5` file cannot train, with stock layers either.
    return compiled(model) if KERAS_3 else model


def from_saved_model(folder, load=keras.models.load_model):
    with tempfile.TemporaryDirectory() as unpacked:
        shutil.unpack_archive(folder / "saved_model.zip", unpacked)
        return load(unpacked)


# Keras 3 cannot load a SavedModel as a model. Keras 2 unpickles a built layer's variables
# outside any strategy, so that layer trains on one device.
LOADS = [(from_pickled_model, 2), (from_pickled_layers, 2 if KERAS_3 else 1), (from_h5, 2)]
LOADS += [] if KERAS_3 else [(from_unbuilt_layers, 2), (from_saved_model, 2)]


@pytest.mark.parametrize(("load", "replicas"), LOADS)
def test_a_released_model_opens_whole_and_trains_on(mirrored, folder, expected, load, replicas):
    with (mirrored(2) if replicas == 2 else tf.distribute.get_strategy()).scope():
        model = load(folder)
    assert [type(layer) for layer in model.layers] == [type(layer) for layer in trainable().layers]
    released = json.loads((folder / "settings.json").read_text())
    for now, then in zip(settings(model), released, strict=True):
        assert {name: now[name] for name in then} == then  # A later release may add settings.
    np.testing.assert_array_equal(model.get_weights(), expected["weights"])
    np.testing.assert_allclose(model(expected["x"]), expected["predictions"], atol=1e-5)

    step(model, expected["x"], expected["y"])
    for weight, value in zip(model.weights, expected["weights_after_a_step"], strict=True):
        np.testing.assert_allclose(copies(weight), [value] * replicas, atol=1e-5)


def test_a_released_saved_model_serves(folder, expected):
    loaded = from_saved_model(folder, tf.saved_model.load)
    (y,) = loaded.signatures["serving_default"](tf.constant(expected["x"])).values()
    np.testing.assert_allclose(y, expected["predictions"], atol=1e-5)
    weights = [variable.numpy().tolist() for variable in loaded.variables]
    assert sorted(weights) == sorted(expected["weights"].tolist())


@pytest.mark.skipif(KERAS_3, reason="Its pickles hold a `.keras` file, as the detector's is.")
@pytest.mark.parametrize("release", RELEASES[1:])
def test_released_pickles_of_a_converted_subclass_and_block_open(release):
    path = FOLDER / release / "detector" / WRITER / "layers.pickle"
    layers, x, outputs = pickle.loads(path.read_bytes())
    for layer, y in zip(layers, outputs, strict=True):
        twin = type(layer).from_config(layer.get_config())
        twin(x)
        for norm in (getattr(each, "norm", each) for each in (layer, twin)):
            assert isinstance(norm, sn.SyncBatchNormalization) and norm.momentum == 0.5
        np.testing.assert_allclose(layer(x), y, atol=1e-5)


@pytest.mark.parametrize("release", RELEASES[1:])
def test_released_reports_open_and_print(release):
    checked, profiled = pickle.loads((FOLDER / release / "reports/reports.pickle").read_bytes())
    assert checked.ok and checked.layers[0].name in str(checked)
    assert profiled.parameters == 48 and profiled.layers[0].name in str(profiled)


@pytest.mark.parametrize(
    "model", [*(f"{r}/detector" for r in RELEASES[1:]), *(f"{r}/fused" for r in RELEASES[2:])]
)
def test_a_released_model_with_converted_blocks_resumes_synchronised(mirrored, model):
    folder = FOLDER / model / WRITER
    expected = np.load(folder / "expected.npz")
    with mirrored(2).scope():
        model = keras.models.load_model(str(folder / "model.keras"))
    np.testing.assert_allclose(model(expected["x"]), expected["predictions"], atol=1e-5)
    step(model, expected["x"], expected["y"])
    for weight, value in zip(model.weights, expected["weights_after_a_step"], strict=True):
        np.testing.assert_allclose(copies(weight), [value] * 2, atol=1e-5)


def from_checkpoint(folder, model=None):
    model = model or sixteen_bits()
    tf.train.Checkpoint(model=model).read(str(folder / "checkpoint")).assert_consumed()
    return model


def from_checkpoint_into_converted_layers(folder):
    norms = [keras.layers.BatchNormalization(dtype=dtype) for dtype in ("float16", "bfloat16")]
    return from_checkpoint(folder, sn.convert(keras.Sequential([keras.Input((2, 4)), *norms])))


def from_checkpoint_before_building(folder):
    norms = [sn.SyncBatchNormalization(dtype=dtype) for dtype in ("float16", "bfloat16")]
    model = keras.Sequential(norms)
    status = tf.train.Checkpoint(model=model).read(str(folder / "checkpoint"))
    model.build((None, 2, 4))
    status.assert_consumed()
    return model


def from_keras_file(folder):
    return keras.models.load_model(folder / "model.keras")


def from_pickles(folder):
    return stacked(pickle.loads((folder / "layers.pickle").read_bytes()))


def from_weights_file(folder, model=None):
    model = model or sixteen_bits()
    model.load_weights(folder / "model.weights.h5")
    return model


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has always kept the statistics in float32.")
@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(
    "load",
    [
        from_weights_file,
        from_checkpoint,
        from_checkpoint_into_converted_layers,
        from_checkpoint_before_building,
        from_keras_file,
        from_pickles,
    ][: None if WRITER == "keras3" else 1],  # Keras 3.8 opens no other file of Keras 3.16.
)
@pytest.mark.parametrize("release", RELEASES[1:])
def test_the_statistics_of_16_bit_layers_open_in_float32(mirrored, release, load, replicas):
    folder = FOLDER / release / "sixteen_bits"
    with (mirrored(2) if replicas == 2 else tf.distribute.get_strategy()).scope():
        model = load(folder)
    assert [layer.moving_variance.dtype for layer in model.layers] == ["float32"] * 2
    for weight, value in zip(model.weights, np.load(folder / "weights.npy"), strict=True):
        np.testing.assert_array_equal(np.float32(copies(weight)), [value] * replicas)


@pytest.mark.parametrize("load", [from_checkpoint, from_weights_file])
@pytest.mark.parametrize("release", RELEASES[2:])
def test_the_weights_of_recomputed_blocks_are_all_restored(release, load):
    if (release, WRITER) == ("0.3.0", "keras3.8"):
        pytest.skip("These files of that release were not written with Keras 3.8.")
    folder = FOLDER / release / "recomputed" / FORMATS[-1]
    model = load(folder, recomputed())
    np.testing.assert_array_equal(model.get_weights(), np.load(folder / "weights.npy"))
