"""Checks of `recalibrate` and its callback, for tests in one process and in several."""

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import copies, keras
from tests.support.small_models import (
    Stock,
    Sync,
    chain,
    layers,
)


def assert_holds(layer, seen):
    seen = np.asarray(seen, "f8").reshape(-1, seen.shape[-1])
    for weight, wanted in (layer.moving_mean, seen.mean(0)), (layer.moving_variance, seen.var(0)):
        for copy in copies(weight):
            np.testing.assert_allclose(copy, wanted, rtol=2e-5)


def batches_read(data, model=None, **options):
    """What `forward` is given."""
    model, seen = model or chain(Stock()), []
    model.run_eagerly = True

    def forward(batch):
        seen.append(batch)
        model(tf.nest.flatten(batch)[0], training=True)

    sn.recalibrate(model, data, forward=forward, **options)
    return seen


def averaged_model(distribute=lambda optimizer: optimizer, **options):
    start = keras.initializers.GlorotUniform(seed=1)
    model = chain(layers.Dense(3, kernel_initializer=start), Sync(**options))
    optimizer = keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.8)
    model.compile(distribute(optimizer), "mse")
    return model


class Watch(keras.callbacks.Callback):
    """Notes the weights wherever a checkpoint, or validation, would use them."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def note(self, *args, **kwargs):
        self.seen.append(self.model.get_weights())

    on_epoch_end = on_test_batch_end = on_train_end = note


def assert_suits(weights, x):
    kernel, bias, _, _, mean, variance = weights
    inputs = x.astype("f8") @ kernel + bias
    np.testing.assert_allclose([mean, variance], [inputs.mean(0), inputs.var(0)], 1e-4, 1e-5)


def assert_the_callback_measures(model, own, everyones, saves=True):
    watch = Watch()
    callbacks = [*[watch] * saves, sn.Recalibrate(own)]
    model.fit(own, epochs=2, validation_data=own.take(1), callbacks=callbacks, verbose=0)
    assert len(watch.seen) == 5 * saves
    for weights in (*watch.seen, model.get_weights()):
        assert_suits(weights, everyones)
