"""Weights move between our layers and the stock ones, and between replica counts."""

import sys
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import (
    KERAS_3,
    assert_same_weights,
    copies,
    keras,
    small_model,
    stock_batch_norm,
    trained,
)
from tf_syncnorm.layers import private_tfmot

PAIRS = {
    "batch": (sn.SyncBatchNormalization, keras.layers.BatchNormalization),
    "synchronized": (
        sn.SyncBatchNormalization,
        lambda: keras.layers.BatchNormalization(synchronized=True),
    ),
    "group": (lambda: sn.GroupNormalization(2), lambda: keras.layers.GroupNormalization(2)),
}


def through_weights_file(source, target, folder):
    source.save_weights(str(folder / "model.weights.h5"))
    target.load_weights(str(folder / "model.weights.h5"))


def through_checkpoint(source, target, folder):
    path = tf.train.Checkpoint(model=source).write(str(folder / "checkpoint"))
    tf.train.Checkpoint(model=target).read(path).assert_consumed()


@pytest.mark.parametrize("pair", PAIRS)
@pytest.mark.parametrize("direction", [1, -1], ids=["to_stock", "from_stock"])
@pytest.mark.parametrize("move", [through_weights_file, through_checkpoint])
def test_weights_go_both_ways(mirrored, tmp_path, pair, direction, move):
    with mirrored(2).scope():
        source, target = (small_model(norm) for norm in PAIRS[pair][::direction])
    rng = np.random.default_rng(0)
    source.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in source.weights])
    move(source, target, tmp_path)
    for mine, theirs in zip(target.weights, source.get_weights(), strict=True):
        np.testing.assert_array_equal(copies(mine), [theirs] * 2)


@pytest.fixture(scope="module")
def saved_on_four(mirrored, tmp_path_factory):
    path = str(tmp_path_factory.mktemp("saved") / "model.keras")
    with mirrored(4).scope():
        trained(small_model(sn.SyncBatchNormalization)).save(path)
    return path, trained(trained(small_model(stock_batch_norm)))


@pytest.mark.parametrize("replicas", [1, 2])
def test_training_resumes_on_another_number_of_replicas(mirrored, saved_on_four, replicas):
    path, unbroken = saved_on_four
    with (mirrored(2) if replicas == 2 else tf.distribute.get_strategy()).scope():
        model = trained(keras.models.load_model(path))
    assert type(model.layers[2]) is sn.SyncBatchNormalization
    assert_same_weights(model, unbroken)


def test_groups_that_no_longer_fit_are_refused_until_converted(mirrored, tmp_path):
    path = str(tmp_path / "model.keras")
    with mirrored(4).scope():
        saved = trained(small_model(lambda: sn.SyncBatchNormalization(replicas_per_group=2)))
        saved.save(path)
    model, reference = keras.models.load_model(path), small_model(stock_batch_norm)
    with pytest.raises(ValueError, match=r"sn.convert\(model, replicas_per_group="):
        trained(model)
    reference.set_weights(saved.get_weights())
    assert_same_weights(trained(sn.convert(model, replicas_per_group=None)), trained(reference))


def test_an_exported_graph_keeps_a_fixed_training_flag(tmp_path):
    inputs = keras.Input((1,))
    model = keras.Model(inputs, sn.SyncBatchNormalization()(inputs, training=True))
    x = tf.constant([[1.0], [3.0]])
    if KERAS_3:
        model.export(str(tmp_path))
    else:
        model.save(str(tmp_path))
    serve = tf.saved_model.load(str(tmp_path)).signatures["serving_default"]
    (y,) = serve(x).values()
    np.testing.assert_allclose(y, [[-1], [1]], atol=1e-3)


def test_the_toolkit_is_refused_if_the_function_that_we_patch_has_moved(monkeypatch):
    monkeypatch.setattr(private_tfmot, "_TRANSFORMER", "moved.model_transformer")
    with pytest.raises(ImportError, match="moved.model_transformer.*has moved"):
        private_tfmot._introduce(type("Norm", (), {}), tfmot=mock.Mock())


def test_without_the_toolkit_inference_needs_no_private_context(monkeypatch):
    monkeypatch.delitem(sys.modules, "tensorflow_model_optimization", raising=False)
    monkeypatch.setattr(private_tfmot, "call_context", None)
    np.testing.assert_allclose(sn.SyncBatchNormalization()(tf.ones((1, 1))), [[1]], atol=1e-3)
