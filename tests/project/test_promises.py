"""What users saved or wrote against a release keeps working."""

import importlib
import inspect
import json

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import keras
from tools.released import FOLDER, FORMATS, RELEASES, every_setting, observe


def from_keras_file(folder):
    return keras.models.load_model(str(folder / "model.keras"))


def from_weights_file(folder):
    model = every_setting(folder)
    model.load_weights(str(folder / "model.weights.h5"))
    return model


def from_checkpoint(folder):
    model = every_setting(folder)
    tf.train.Checkpoint(model=model).read(str(folder / "checkpoint")).assert_consumed()
    return model


def from_configs(folder):
    layers = map(keras.layers.deserialize, json.loads((folder / "layers.json").read_text()))
    model = keras.Sequential([keras.Input((2, 4)), *layers])
    model.set_weights(list(np.load(folder / "expected.npz")["weights"]))
    return model


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("written_by", FORMATS)
@pytest.mark.parametrize(
    "load", [from_keras_file, from_weights_file, from_checkpoint, from_configs]
)
def test_released_files_open_whole(release, written_by, load):
    folder = FOLDER / release / written_by
    model, expected = load(folder), np.load(folder / "expected.npz")
    for layer, original in zip(model.layers, every_setting(folder).layers, strict=True):
        assert type(layer) is type(original)
        for name in ("backend", "replicas_per_group", "synchronized", "channels_per_group"):
            assert getattr(layer, name, None) == getattr(original, name, None)
    np.testing.assert_array_equal(model.get_weights(), expected["weights"])
    for name, y in observe(model, expected["x"]).items():
        np.testing.assert_allclose(y, expected[name], atol=1e-5)


SIGNATURES = {
    "SyncBatchNormalization": "(axis=-1, momentum=0.99, epsilon=0.001, *args, synchronized=True, "
    "backend='auto', replicas_per_group=None, **kwargs)",
    "GroupNormalization": "(groups=None, axis=-1, epsilon=0.001, *args, channels_per_group=None, "
    "**kwargs)",
    "Parallel": "(layers, **kwargs)",
    "Recompute": "(block, **kwargs)",
    "Parallel.call": "(self, inputs, training=None, mask=None)",
    "SyncBatchNormalization.call": "(self, inputs, training=None, mask=None)",
    "GroupNormalization.call": "(self, inputs, mask=None, training=None)",
    "check": "(model, data=None, forward=None)",
    "convert": "(model, to='sync', *, include=None, exclude=None, **options)",
    "create": "(kind, **options)",
    "fuse": "(model)",
    "strip": "(model, fold=False)",
    "recalibrate": "(model, data, steps=None, batch_size=32, include=None, exclude=None, "
    "forward=None, verbose='auto')",
    "Recalibrate": "(data, steps=None, batch_size=32, include=None, exclude=None, forward=None, "
    "verbose=0)",
    "prepare": "(model)",
    "profile": "(model)",
    "register_backend": "(name, factory)",
    "Communicator.all_sum": "(self, tensor)",
    "ops.moments": "(x, axis=-1, *, mask=None, backend='auto', replicas_per_group=None, "
    "name='moments')",
    "ops.batch_norm": "(x, gamma=None, beta=None, axis=-1, *, epsilon=0.001, mask=None, "
    "backend='auto', replicas_per_group=None, name='batch_norm')",
}


def test_the_public_names():
    assert set(sn.__all__) == {name.split(".")[0] for name in SIGNATURES}
    assert {f"ops.{name}" for name in sn.ops.__all__} == {n for n in SIGNATURES if "ops." in n}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_public_signatures(name):
    target = sn
    for part in name.split("."):
        target = getattr(target, part)
    if inspect.isclass(target):
        parameters = list(inspect.signature(target.__init__).parameters.values())[1:]
    else:
        parameters = inspect.signature(target).parameters.values()
    now = {p.name: p.replace(annotation=p.empty) for p in parameters}
    pinned = inspect.signature(eval(f"lambda {SIGNATURES[name][1:-1]}: None")).parameters
    assert {name: now.get(name) for name in pinned} == dict(pinned)
    positional = [p.name for p in pinned.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert list(now)[: len(positional)] == positional
    assert all(now[name].default is not inspect.Parameter.empty for name in now.keys() - pinned)


@pytest.mark.parametrize("kind", [sn.SyncBatchNormalization, sn.GroupNormalization])
def test_positional_arguments_are_in_the_order_of_the_stock_layer(kind):
    def positional(layer):
        parameters = inspect.signature(layer.__init__).parameters.values()
        return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert (
        positional(kind)
        == positional(getattr(keras.layers, kind.__name__))[: len(positional(kind))]
    )


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        ("batch_norm", "BatchNormalization", sn.SyncBatchNormalization),
        ("group_norm", "GroupNormalization", sn.GroupNormalization),
    ],
)
def test_the_modules_that_stored_configs_name_can_be_imported(module, name, value):
    assert getattr(importlib.import_module(f"tf_syncnorm.{module}"), name) is value
    assert all(callable(getattr(sn, public)) for public in set(sn.__all__) - {"ops"})


def test_the_fields_of_a_check():
    report = sn.check(keras.Sequential([keras.Input((2,)), sn.SyncBatchNormalization()]))
    assert set(vars(report)) == {
        "backend",
        "replicas",
        "layers",
        "findings",
        "advice",
        "kernels",
        "_why",
        "exchange",
        "_why_exchange",
    }
    figures = {"replicas", "values", "spread", "lag"}
    assert set(vars(report.layers[0])) == figures | {"name", "state", "backend", "agree"}


def test_the_fields_of_a_profile():
    report = sn.profile(keras.Sequential([keras.Input((2,)), sn.SyncBatchNormalization()]))
    figures = {"parameters", "flops", "collectives", "bytes"}
    assert set(vars(report)) == figures | {"layers", "independent"}
    assert set(vars(report.layers[0])) == figures | {"name", "kind"}
