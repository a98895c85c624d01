"""Checks of a prepared `fit`, for tests in one process and on several workers."""

import pickle
import zipfile

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import (
    KERAS_3,
    assert_same_weights,
    copies,
    keras,
    stock_batch_norm,
)
from tests.support.small_models import X, chain, layers

Y = np.sin(X[:, :2])


def network(norm=sn.SyncBatchNormalization):
    def dense(units, **options):
        start = keras.initializers.GlorotUniform(seed=units)
        return layers.Dense(units, kernel_initializer=start, name=f"dense_{units}", **options)

    parts = dense(4, use_bias=False), norm(momentum=0.5, name="norm"), dense(2, activation="tanh")
    return keras.Sequential([keras.Input([3], name="x"), *parts], name="network")


def data(count=40, size=8):
    return tf.data.Dataset.from_tensor_slices((X[:count], Y[:count])).batch(size)


def assert_same_logs(logs, wanted):
    assert logs.keys() == wanted.keys()
    for name in logs:
        np.testing.assert_allclose(logs[name], wanted[name], rtol=1e-4, err_msg=name)


def assert_fits_like_one_device(strategy, optimizer, **options):
    with strategy.scope():
        model = sn.prepare(network())
        model.compile(optimizer(), "mse", metrics=[keras.metrics.MeanAbsoluteError(), "mse"])
    reference = network(stock_batch_norm)
    reference.compile(optimizer(), "mse", metrics=[keras.metrics.MeanAbsoluteError(), "mse"])
    logs, wanted = (
        each.fit(data(), epochs=2, verbose=0, **options).history for each in (model, reference)
    )
    assert_same_logs(logs, wanted)
    assert_same_weights(model, reference, 2e-5)
    for variable in (*model.weights, *model.optimizer.variables):
        assert (copies(variable) == copies(variable)[0]).all()
    return model, reference


def accumulating():
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)
    options = {"weight_decay": 0.1, "global_clipnorm": 0.5, "use_ema": True, "ema_momentum": 0.5}
    return keras.optimizers.AdamW(rate, gradient_accumulation_steps=3, **options)


def assert_an_overflow_on_the_last_replica_skips_the_step(strategy):
    with strategy.scope():
        model = sn.prepare(chain(layers.Dense(2)))
        model.compile(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD()), "mse")
    before, y = model.get_weights(), Y[:8].copy()
    y[-1] = 1e38
    model.fit(tf.data.Dataset.from_tensor_slices((X[:8], y)).batch(8), verbose=0)
    np.testing.assert_equal(model.get_weights(), before)


def assert_saves_no_trace(strategy, folder):
    def saved(name):
        model.save(folder / name)
        with zipfile.ZipFile(folder / name) as archive:
            return [archive.read(part) for part in ("config.json", "model.weights.h5")]

    with strategy.scope():
        model = network()
        model.compile(accumulating() if KERAS_3 else "adam", "mse")
        model.optimizer.build(model.trainable_variables)
    plain = saved("plain.keras")
    sn.prepare(sn.prepare(model))
    assert saved("prepared.keras") == plain
    assert vars(pickle.loads(pickle.dumps(model))).keys().isdisjoint({"fit", "_make_function"})
