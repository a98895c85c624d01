"""A small residual network, whose blocks a test may wrap in `Recompute`."""

import tf_syncnorm as sn
from tests.support.helpers import (
    keras,
)

layers = keras.layers


def block(norm=sn.SyncBatchNormalization, seed=0, channels=2, activation="softsign"):
    def convolution(index):
        initializer = keras.initializers.HeNormal(seed=10 * seed + index)
        return layers.Conv2D(channels, 3, padding="same", kernel_initializer=initializer)

    inputs = keras.Input((4, 4, channels))
    y = layers.Activation(activation)(norm(momentum=0.5)(convolution(0)(inputs)))
    y = sn.GroupNormalization(1, activation="swish")(convolution(1)(y), shortcut=inputs)
    return keras.Model(inputs, y)


def network(wrap, **options):
    head = layers.Dense(1, kernel_initializer=keras.initializers.HeNormal(seed=9))
    blocks = (wrap(block(seed=seed, **options)) for seed in range(2))
    return keras.Sequential([keras.Input((4, 4, 2)), *blocks, layers.Flatten(), head])
