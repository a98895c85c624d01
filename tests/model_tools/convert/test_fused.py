"""`convert` keeps a layer's activation and shortcut, or refuses."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import keras

X = np.random.default_rng(0).normal(size=(4, 3, 4)).astype("float32")
OURS = {
    "batch": sn.SyncBatchNormalization,
    "keras_group": lambda **options: sn.GroupNormalization(2, **options),
}


def residual(norm, after=None):
    x = keras.Input(X.shape[1:])
    return keras.Model(x, after(keras.layers.Add()([norm(x), x])) if after else norm(x, shortcut=x))


@keras.utils.register_keras_serializable("test_convert_fused")
class Residual(keras.Model):
    activation_in_code = None

    def __init__(self, adds=True, **kwargs):
        super().__init__(**kwargs)
        self.adds, self.norm = adds, sn.SyncBatchNormalization(activation=self.activation_in_code)

    def call(self, x, training=None):
        return self.norm(x, training=training, **{"shortcut": x} if self.adds else {})

    def get_config(self):
        return {"adds": self.adds}


@keras.utils.register_keras_serializable("test_convert_fused")
class Squaring(keras.layers.BatchNormalization):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.activation = tf.square

    def call(self, x, training=None, shortcut=None):
        y = super().call(x, training=training)
        return self.activation(y if shortcut is None else y + shortcut)


@pytest.fixture
def reloaded(tmp_path):
    def reload(model):
        model.save(str(tmp_path / "model.keras"))
        return keras.models.load_model(str(tmp_path / "model.keras"))

    return reload


def assert_alike(model, other):
    for training in (False, True):
        np.testing.assert_allclose(
            model(X, training=training), other(X, training=training), 0, 1e-5
        )


@pytest.mark.parametrize(
    ("to", "options"), [("sync", {"epsilon": 0.5}), ("group", {"groups": 2}), ("frozen", {})]
)
@pytest.mark.parametrize("subclassed", [False, True])
def test_our_layers_keep_the_activation_and_the_shortcut(
    monkeypatch, reloaded, to, options, subclassed
):
    leaky = keras.layers.LeakyReLU(0.1)
    monkeypatch.setattr(Residual, "activation_in_code", leaky)
    model = Residual() if subclassed else residual(sn.SyncBatchNormalization(activation=leaky))
    model(X)
    sn.convert(model, to, **options)
    for each in (reloaded(model), model):
        assert_alike(
            each, sn.convert(residual(keras.layers.BatchNormalization(), leaky), to, **options)
        )


@pytest.mark.parametrize("to", OURS)
@pytest.mark.parametrize("fused", ["activation", "shortcut"])
def test_a_fused_layer_never_becomes_a_stock_one(reloaded, to, fused):
    x = keras.Input(X.shape[1:])
    y = OURS[to]()(x)
    y = OURS[to](activation="relu")(y) if fused == "activation" else OURS[to]()(y, shortcut=x)
    for model in (reloaded(keras.Model(x, y)), keras.Model(x, y)):
        with pytest.raises(ValueError, match=f"`{fused}`.*`exclude`.*`sn.strip"):
            sn.convert(model, to)
        assert all(type(layer) is type(OURS[to]()) for layer in model.layers[1:])


@pytest.mark.once
def test_strip_is_named_wherever_convert_cannot_take_the_package_out():
    x, norm = keras.Input(X.shape[1:]), sn.SyncBatchNormalization
    for y in norm()([x, x]), norm(frozen_statistics=True)(x):
        with pytest.raises(ValueError, match="`sn.strip"):
            sn.convert(keras.Model(x, y), "batch")
    for y in sn.Recompute(norm(), name="ours")(x), sn.Parallel([norm()], name="ours")([x]):
        with pytest.warns(UserWarning, match="needs it: ours.*`sn.strip"):
            sn.convert(keras.Model(x, y), "batch")


def test_a_shortcut_in_a_subclassed_model_is_refused(reloaded):
    model = Residual()
    model(X)
    for each in (model, reloaded(model)):
        with pytest.raises(ValueError, match="`shortcut`"):
            sn.convert(each, "batch")
    with pytest.raises(ValueError, match="`shortcut`"):
        sn.convert(sn.convert(model, "group"), "keras_group")


def test_a_saved_conversion_drops_no_activation_that_the_code_has_gained(monkeypatch, reloaded):
    model = Residual(adds=False)
    model(X)
    sn.convert(model, "batch")
    monkeypatch.setattr(Residual, "activation_in_code", "relu")
    with pytest.raises((TypeError, ValueError), match="has an `activation`"):
        reloaded(model)


def test_a_subclass_applies_its_own_activation_once(reloaded):
    model = residual(Squaring())
    for to in ("sync", "batch"):
        sn.convert(model, to)
        model.set_weights(residual(Squaring()).get_weights())
        for each in (reloaded(model), model):
            assert isinstance(each.layers[1], sn.SyncBatchNormalization) == (to == "sync")
            assert_alike(each, residual(Squaring()))
