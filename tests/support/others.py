"""Layers and models in the styles that other people write them."""

import pytest
import tensorflow as tf

keras, layers = tf.keras, tf.keras.layers
Stock = layers.BatchNormalization
registered = keras.utils.register_keras_serializable("others")


@registered
class Named(Stock):
    """As in EfficientNetV2."""

    def __init__(self, **kwargs):
        super().__init__(**{"name": "named"} | kwargs)


@registered
class Shifted(Stock):
    """It wraps `call`, as in EfficientDet, and has an argument and a weight of its own."""

    def __init__(self, shift, name=None):
        super().__init__(momentum=0.9, name=name)
        self.shift = shift

    def build(self, input_shape):
        super().build(input_shape)
        start = keras.initializers.Constant(self.shift)
        self.offset = self.add_weight(
            name="offset", shape=input_shape[-1:], initializer=start, trainable=False
        )

    def call(self, inputs, training=None):
        return super().call(inputs, training) + self.offset

    def get_config(self):
        return {"shift": self.shift, "name": self.name}


class Freezable(Stock):
    """The constructor can pin inference mode, as in the Object Detection API."""

    def __init__(self, pinned, **kwargs):
        super().__init__(**kwargs)
        self.pinned = pinned

    def call(self, inputs, training=None):
        return super().call(inputs, training=False if self.pinned else training)


class TensorFlag(Stock):
    """It passes `training` on as a tensor, as many ports of YOLO do."""

    def call(self, x, training=False):
        return super().call(x, tf.logical_and(bool(training), self.trainable))


class Centred(Stock):
    """It takes statistics of each sample, which need no sync."""

    def call(self, inputs, training=None):
        return super().call(inputs, training=training) - tf.reduce_mean(inputs, 1, keepdims=True)


@registered
class Block(layers.Layer):
    """It creates its norm when it is built, and leaves it to Keras to write its config."""

    def __init__(self, center, **kwargs):
        super().__init__(**kwargs)
        self.center = center

    def build(self, input_shape):
        self.norm = Stock(center=self.center)
        self.norm.build(input_shape)

    def call(self, x, training=None):
        return self.norm(x, training=training)


@registered
class Net(keras.Model):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        self.first, self.dense = Stock(name="first"), layers.Dense(width)
        self.second, self.block = Shifted(1.0, name="second"), Block(True, name="block")

    def call(self, x, training=None):
        x = self.dense(self.first(x, training=training))
        return self.block(self.second(x, training=training), training=training)

    def get_config(self):
        return {"width": self.dense.units, "name": self.name}


def import_keras_hub():
    from keras.src import backend
    from keras.src.backend.common import masking

    # KerasHub 0.32's text layers import these from where Keras 3.16 no longer has them.
    with pytest.MonkeyPatch.context() as patch:
        for name in ("get_keras_mask", "set_keras_mask"):
            patch.setattr(backend, name, getattr(masking, name), raising=False)
        import keras_hub

    return keras_hub


def hub_backbone(**_):
    return import_keras_hub().models.ResNetBackbone(
        input_conv_filters=[64],
        input_conv_kernel_sizes=[3],
        stackwise_num_filters=[64, 16],
        stackwise_num_blocks=[1, 1],
        stackwise_num_strides=[1, 2],
        block_type="basic_block",
    )
