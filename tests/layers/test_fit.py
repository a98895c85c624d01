"""Keras's own training loop."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import (
    KERAS_3,
    assert_same_weights,
    copies,
    keras,
    keras_3_before,
    small_data,
    small_model,
    stock_batch_norm,
    trained,
)


def sync(**options):
    return lambda: sn.SyncBatchNormalization(momentum=0.5, **options)


@pytest.fixture(scope="module")
def reference():
    return trained(small_model(lambda: stock_batch_norm(momentum=0.5)))


def test_fit_on_four_replicas_matches_the_stock_layer_on_one_device(
    mirrored, as_on_gpus, reference
):
    with mirrored(4).scope():
        model = trained(small_model(sync()))
    assert_same_weights(model, reference)
    x, y = small_data()
    # Over several batches, Keras 3.8's own `evaluate` is wrong on replicas, with any model.
    quiet = {"batch_size": 16 if keras_3_before(10) else 8, "verbose": 0}
    np.testing.assert_allclose(model.predict(x, **quiet), reference.predict(x, **quiet), atol=1e-4)
    assert model.evaluate(x, y, **quiet) == pytest.approx(reference.evaluate(x, y, **quiet), 1e-4)


def test_fit_without_synchronisation_does_not(mirrored, reference):
    with mirrored(2).scope():
        model = trained(small_model(sync(synchronized=False)))
    with pytest.raises(AssertionError, match="Not equal"):
        assert_same_weights(model, reference, 1e-2)


@pytest.mark.parametrize("option", ["jit_compile", "run_eagerly"])
def test_fit_on_one_device(reference, option):
    model = trained(small_model(sync()), **{option: True})
    assert getattr(model, option)
    assert_same_weights(model, reference)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_compiled_fit_matches_eager_fit_in_half_precision_with_a_mask(policy):
    x, y = small_data()
    x = x.reshape(16, 8, 4)
    x[::2, 5:] = 0

    def fitted(**options):
        layers = [keras.Input((8, 4)), keras.layers.Masking(), sync(dtype=policy)()]
        model = keras.Sequential([*layers, keras.layers.GlobalAveragePooling1D()])
        model.compile(keras.optimizers.SGD(0.05), "mse", **options)
        model.fit(x, np.tile(y, 4), batch_size=8, shuffle=False, verbose=0)
        return model

    assert_same_weights(fitted(jit_compile=True), fitted(run_eagerly=True), 1e-3)


def test_jit_compile_under_a_strategy_falls_back_or_names_the_cure(mirrored, reference):
    with mirrored(2).scope():
        model = small_model(sync())
        if KERAS_3 and not keras_3_before(16):
            with pytest.warns(UserWarning, match="jit_compile"):
                assert_same_weights(trained(model, jit_compile=True), reference)
        else:
            with pytest.raises(RuntimeError, match="Use `jit_compile=False`"):
                trained(model, jit_compile=True)


def test_a_short_last_batch_leaves_a_replica_empty(mirrored):
    x = np.arange(10, dtype="f4").reshape(5, 2) ** 2
    with mirrored(2).scope():
        model = keras.Sequential([keras.Input((2,)), sync()()])
        model.compile(keras.optimizers.SGD(0.01), "mse")
    model.fit(tf.data.Dataset.from_tensor_slices((x, x)).batch(4), verbose=0)
    assert np.isfinite(model.get_weights()).all()
    expected = (0.5 + x[:4].var(0) / 2) / 2
    np.testing.assert_allclose(copies(model.weights[3]), [expected] * 2, rtol=1e-6)


def test_a_mask_that_keras_propagates_is_used_and_passed_on(mirrored):
    x = small_data(4)[0].reshape(4, 8, 4) + 5
    x[0, 2:] = x[3, 7:] = 0
    with mirrored(2).scope():
        layers = [keras.layers.Masking(), sn.SyncBatchNormalization(momentum=0.0)]
        model = keras.Sequential([keras.Input((8, 4)), *layers])
        model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(x, x, batch_size=4, verbose=0)
    kept = x[x.any(-1)].astype("f8")
    np.testing.assert_allclose(model.get_weights()[2:], [kept.mean(0), kept.var(0)], rtol=1e-5)
    np.testing.assert_array_equal(model(x)._keras_mask, x.any(-1))


def test_an_overflow_under_loss_scaling_spoils_nothing(mirrored):
    x, y = (a.reshape(8, -1)[:, :2] for a in small_data(16))
    x[0] = 1e6  # Beyond float16.
    with mirrored(2).scope():
        model = keras.Sequential([keras.Input((2,)), sync(dtype="mixed_float16")()])
        scaling = {"initial_scale": 128.0}
        sgd = keras.optimizers.SGD(0.1)
        model.compile(keras.mixed_precision.LossScaleOptimizer(sgd, **scaling), "mse")
    model.fit(x, y, batch_size=4, shuffle=False, verbose=0)

    second = keras.Sequential([keras.Input((2,)), stock_batch_norm(momentum=0.5)])
    second.compile(keras.optimizers.SGD(0.1), "mse")
    second.train_on_batch(x[4:], y[4:])
    assert_same_weights(model, second, 2e-3)


def test_fit_on_images_of_changing_sizes_matches_the_stock_layer_on_one_device(mirrored):
    rng = np.random.default_rng(0)
    batches = [rng.normal(3, 2, (2, 2, *size, 2)).astype("f4") for size in [(3, 3), (5, 7), (4, 9)]]
    spec = (tf.TensorSpec((None, None, None, 2)),) * 2

    # On CPU replicas, TensorFlow 2.19 may overwrite an array that a generator yields, with any
    # model, if it is aligned to 64 bytes. The second `fit` would then get other targets.
    def copied():
        return (tuple(batch.copy()) for batch in batches)

    data = tf.data.Dataset.from_generator(copied, output_signature=spec)
    # At the end of data of unknown length, Keras 3.8 takes one more step, with any model.
    data = data.apply(tf.data.experimental.assert_cardinality(len(batches)))

    def fitted(norm):
        kernel = keras.initializers.HeNormal(seed=1)
        convolution = keras.layers.Conv2D(2, 3, padding="same", kernel_initializer=kernel)
        model = keras.Sequential([keras.Input((None, None, 2)), convolution, norm(momentum=0.5)])
        model.compile(keras.optimizers.SGD(0.05), "mse")
        model.fit(data, verbose=0)
        return model

    with mirrored(2).scope():
        model = fitted(sn.SyncBatchNormalization)
    assert_same_weights(model, fitted(stock_batch_norm))


def test_a_subclassed_model_builds_during_fit(mirrored):
    class Block(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = sn.SyncBatchNormalization(momentum=0.0)

        def call(self, x, training=None):
            return self.norm(x)

    x = np.array([[1], [3], [5], [7]], "f4")
    with mirrored(2).scope():
        model = Block()
        model.compile("sgd", "mse")
    model.fit(x, x, batch_size=4, verbose=0)
    assert copies(model.norm.moving_variance).tolist() == [[5], [5]]
