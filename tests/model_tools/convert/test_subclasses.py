"""`convert` on other people's subclasses of BatchNormalization."""

import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, copies, gathered, keras, spread
from tests.support.others import Centred, Freezable, Named, Shifted, Stock, TensorFlag

Sync = sn.SyncBatchNormalization
X = (np.random.default_rng(0).normal(size=(4, 3, 2)) + np.arange(4)[:, None, None]).astype("f4")
NORMAL = (X - X.mean((0, 1), "f8")) / np.sqrt(X.var((0, 1), "f8") + 1e-3)


def around(norm):
    return keras.Sequential([keras.Input(X.shape[1:]), norm])


def on_two_replicas(strategy, model):
    step = tf.function(lambda x: strategy.run(lambda x: model(x, training=True), (x,)))
    return gathered(strategy, step(spread(strategy, np.split(X, 2))))


@pytest.mark.parametrize(
    ("create", "expected"),
    [
        (Named, NORMAL),
        (lambda: Shifted(2.0), NORMAL + 2),
        (lambda: Freezable(False), NORMAL),
        (lambda: Freezable(True), X / np.sqrt(1.001)),
        (TensorFlag, NORMAL),
        (Centred, NORMAL - X.mean(1, keepdims=True)),
    ],
)
def test_a_subclass_is_synchronised_and_keeps_its_behaviour(create, expected, mirrored):
    with mirrored(2).scope():
        model = around(norm := create())
    kind, name = type(norm), norm.name
    sn.convert(model)
    assert isinstance(norm, kind) and isinstance(norm, Sync)
    assert (type(norm).__name__, norm.name) == (kind.__name__, name)
    np.testing.assert_allclose(on_two_replicas(mirrored(2), model), expected, atol=1e-5)


def test_a_subclass_that_is_built_later_is_synchronised(mirrored):
    with mirrored(2).scope():
        norm = sn.convert(Shifted(2.0), momentum=0.0)
    np.testing.assert_allclose(on_two_replicas(mirrored(2), norm), NORMAL + 2, atol=1e-5)
    np.testing.assert_allclose(copies(norm.moving_variance), [X.var((0, 1))] * 2, rtol=1e-5)


@pytest.mark.skipif(KERAS_3, reason="Keras 3 has no such class.")
def test_a_subclass_of_the_experimental_layer_is_synchronised_by_ours():
    class Old(keras.layers.experimental.SyncBatchNormalization):
        def call(self, inputs, training=None):
            return super().call(inputs, training=training) + 1

    model = sn.convert(around(Old()))
    np.testing.assert_allclose(model(X, training=True), NORMAL + 1, atol=1e-5)
    assert sn.profile(model).collectives == 2


class OwnMoments(Stock):
    """As the TPU layers of EfficientDet and the Model Garden."""

    def _moments(self, *args, **kwargs):
        return super()._moments(*args, **kwargs)


class OwnTraining(Stock):
    def call(self, inputs, training=None):
        return tf.tanh(inputs) if training else super().call(inputs, training=False)


class Both(Stock):
    def call(self, inputs, training=None):
        pooled = tf.function(lambda x: tf.reduce_mean(tf.reshape(x, [-1, 2]), 0))(inputs)
        return super().call(inputs, training=training) + (pooled if self.trainable else 0)


class SkipsUs(Stock):
    def call(self, inputs, training=None):
        return Stock.call(self, inputs, training=training)


class Ghost(Stock):
    def call(self, inputs, training=None):
        normalize = super().call
        return tf.concat([normalize(part, training) for part in tf.split(inputs, 2)], 0)


class OwnBackend(Stock):
    backend = "theirs"


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (OwnMoments, "does its own statistics in `_moments`"),
        (OwnTraining, "does not train through `super"),
        (Both, "with a Mean over the batch"),
        (SkipsUs, "does not train through `super"),
        (Ghost, "could not be traced"),
        (OwnBackend, "has its own `backend`"),
    ],
)
def test_a_subclass_with_statistics_of_its_own_is_refused_by_name(kind, reason):
    model = keras.Sequential([Stock(), kind(name="own", trainable=kind is not Both)])
    model.layers[0].build(X.shape)
    model.layers[1].build(X.shape)
    weights = model.layers[1].get_weights()
    with pytest.raises(ValueError, match=f"own: {kind.__name__} is a subclass.*{reason}"):
        sn.convert(model)
    assert type(model.layers[0]) is Stock
    np.testing.assert_equal(model.layers[1].get_weights(), weights)
    sn.convert(sn.convert(model, exclude="own"), "frozen")
    assert [(type(x), x.trainable) for x in model.layers] == [(Sync, False), (kind, False)]


def test_one_that_was_not_built_is_refused_whenever_it_is_called():
    norm = sn.convert(OwnTraining(name="own"))
    for _ in range(2):
        with pytest.raises(ValueError, match="could not synchronise 'own': OwnTraining"):
            norm(X, training=True)


def test_there_and_back_gives_the_subclass_and_its_weights_in_order(mirrored):
    with mirrored(2).scope():
        model = around(norm := Shifted(2.0))
    y, weights = model(X), model.get_weights()
    np.testing.assert_equal(sn.convert(model).get_weights(), weights)
    sn.convert(model, "batch")
    assert type(norm) is Shifted and not norm.synchronized and not hasattr(norm, "backend")
    np.testing.assert_array_equal(model(X), y)


def test_only_a_subclass_with_no_behaviour_becomes_group_norm():
    assert type(sn.convert(Named(), "group")) is sn.GroupNormalization
    with pytest.raises(ValueError, match="Shifted is a subclass.*would lose its own behaviour"):
        sn.convert(sn.convert(Shifted(2.0)), "group")


def test_a_subclass_of_our_layer_takes_options_and_keeps_its_class():
    class Mine(Freezable, Sync):
        pass

    norm = sn.convert(Mine(False), replicas_per_group=2)
    assert (type(norm), norm.replicas_per_group) == (Mine, 2)
    with pytest.raises(ValueError, match="Mine is a subclass of SyncBatchNormalization"):
        sn.convert(norm, "batch")


def through(suffix):
    def save_and_load(model, folder):
        model.save(folder / f"model.{suffix}")
        return keras.models.load_model(folder / f"model.{suffix}")

    return save_and_load


def cloned(model, _):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    return clone


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize(
    "duplicate",
    [
        pytest.param(through("keras"), id="keras"),
        pytest.param(through("h5"), id="h5"),
        pytest.param(lambda model, _: pickle.loads(pickle.dumps(model)), id="pickle"),
        pytest.param(lambda m, _: around(pickle.loads(pickle.dumps(m.layers[0]))), id="layer"),
        pytest.param(lambda m, _: around(copy.deepcopy(m.layers[0])), id="deepcopy"),
        cloned,
    ],
)
def test_a_converted_subclass_comes_back_converted(duplicate, tmp_path):
    model = sn.convert(around(Shifted(2.0)), momentum=0.5, replicas_per_group=1)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    twin = duplicate(model, tmp_path)
    (norm,) = twin.layers
    assert type(norm) is type(model.layers[0])
    assert (norm.momentum, norm.replicas_per_group, norm.synchronized) == (0.5, 1, True)
    np.testing.assert_allclose(twin(X), model(X), atol=1e-6)


def test_a_class_that_is_not_registered_loads_with_custom_objects(tmp_path):
    sn.convert(around(Centred())).save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras", {"Centred": Centred})
    assert isinstance(loaded.layers[0], Centred) and isinstance(loaded.layers[0], Sync)


def test_weights_files_go_between_the_converted_and_the_original(tmp_path):
    converted, original = sn.convert(around(Shifted(2.0))), around(Shifted(0.0))
    converted(X, training=True)
    converted.save_weights(tmp_path / "model.weights.h5")
    original.load_weights(tmp_path / "model.weights.h5")
    np.testing.assert_equal(original.get_weights(), converted.get_weights())


def test_the_other_tools_and_export_take_a_converted_subclass(tmp_path):
    model = sn.convert(around(Shifted(2.0)))
    assert sn.profile(model).collectives == 2
    sn.recalibrate(model, X)
    model.export(str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.serve(X), NORMAL + 2, atol=1e-5)
