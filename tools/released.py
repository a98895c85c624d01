"""The small models that each release saves, and that every later one must open."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tf_syncnorm._compat import KERAS_3, keras
from tf_syncnorm._compat.stock import RENORM

FOLDER = Path(__file__).parent.parent / "tests/released"
RELEASES = ["0.1.0", "0.2.0", "0.3.0", "0.4.0"]
# The folders that this Keras can open. It writes the last one itself.
FORMATS = ["keras2"] if not KERAS_3 else ["keras3.8", "keras3"] if RENORM else ["keras3.8"]
# A pickle names Keras's own modules, which differ between tf-keras and Keras 2.
WRITER = "tf-keras" if keras.Model.__module__.startswith("tf_keras") else FORMATS[-1]
SHAPE = (2, 4)


def every_setting(folder: Path) -> tf.keras.Model:
    renorm: dict[str, Any] = {"renorm": True, "renorm_clipping": {"dmax": 0.5}}
    layers = [
        keras.Input(SHAPE),
        sn.SyncBatchNormalization(momentum=0.9, backend="strategy", replicas_per_group=1),
        sn.GroupNormalization(channels_per_group=2),
        sn.SyncBatchNormalization(**({} if folder.name == "keras3.8" else renorm), scale=False),
        sn.GroupNormalization(1, epsilon=0.1),
        sn.SyncBatchNormalization(synchronized=False),
        sn.SyncBatchNormalization(trainable=False),
    ]
    return keras.Sequential(layers)


def sixteen_bits() -> tf.keras.Model:
    layers = [sn.SyncBatchNormalization(dtype=dtype) for dtype in ("float16", "bfloat16")]
    return keras.Sequential([keras.Input(SHAPE), *layers])


def trainable() -> tf.keras.Model:
    """The frozen layers carry the settings with which 2 replicas would differ from one device."""
    layers = [
        sn.SyncBatchNormalization(momentum=0.5, epsilon=0.01, backend="strategy"),
        sn.GroupNormalization(channels_per_group=2, epsilon=0.1),
        sn.SyncBatchNormalization(replicas_per_group=4, scale=False, trainable=False),
        sn.SyncBatchNormalization(synchronized=False, center=False, trainable=False),
    ]
    return stacked(layers)


@keras.utils.register_keras_serializable("released")
class Doubled(tf.keras.layers.BatchNormalization):
    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return 2 * super().call(inputs, training=training)


@keras.utils.register_keras_serializable("released")
class Block(tf.keras.layers.Layer):
    def build(self, shape: Any) -> None:
        self.norm = keras.layers.BatchNormalization()
        self.norm.build(shape)

    def call(self, inputs: tf.Tensor, training: bool | None = None) -> tf.Tensor:
        return self.norm(inputs, training=training)


def detector() -> tf.keras.Model:
    """Lists, `Parallel`, frozen statistics, and a converted subclass and block."""
    x = keras.Input(SHAPE)
    levels = [Doubled()(x), Block()(keras.layers.Softmax()(x))]
    norms = [sn.SyncBatchNormalization(frozen_statistics=frozen) for frozen in (False, True)]
    levels = sn.SyncBatchNormalization()(sn.Parallel(norms)(levels))
    return sn.convert(keras.Model(x, keras.layers.Multiply()(levels)), momentum=0.5)


def fused() -> tf.keras.Model:
    """Activations, a shortcut, `Recompute`, and blocks whose conversion is in their configs."""
    x = keras.Input(SHAPE)
    y = sn.SyncBatchNormalization(activation=keras.layers.LeakyReLU(0.1))(x)
    y = sn.GroupNormalization(2, activation="swish")(y, shortcut=x)
    block = keras.Sequential([keras.Input(SHAPE), sn.SyncBatchNormalization(activation="tanh")])
    y = Block(name="grouped")(Block(name="fixed")(sn.Recompute(block)(y)))
    model = sn.convert(keras.Model(x, y), "group", include="grouped", groups=2)
    return sn.convert(model, "frozen", include="fixed")


def recomputed() -> tf.keras.Model:
    """`Recompute` around a layer and around a model, called twice, and inside another."""
    x, norms = keras.Input(SHAPE), [sn.SyncBatchNormalization(), sn.GroupNormalization(2)]
    twice = sn.Recompute(keras.Sequential([keras.Input(SHAPE), sn.Recompute(norms[0]), norms[1]]))
    return keras.Model(x, sn.Recompute(sn.SyncBatchNormalization())(twice(twice(x))))


def stacked(layers: list[Any]) -> tf.keras.Model:
    return compiled(keras.Sequential([keras.Input(SHAPE), *layers]))


def compiled(model: tf.keras.Model) -> tf.keras.Model:
    model.compile(keras.optimizers.SGD(0.1), keras.losses.MeanSquaredError(), jit_compile=False)
    return model


def settings(model: tf.keras.Model) -> list[dict[str, Any]]:
    return json.loads(json.dumps([layer.get_config() for layer in model.layers]))


def observe(model: tf.keras.Model, x: np.ndarray) -> dict[str, Any]:
    """Outputs before, during and after a training call."""
    modes = {"before": False, "training": True, "after": False}
    return {name: model(x, training=training).numpy() for name, training in modes.items()}


def step(model: tf.keras.Model, x: np.ndarray, y: np.ndarray) -> None:
    model.fit(x, y, batch_size=len(x), shuffle=False, verbose=0)
