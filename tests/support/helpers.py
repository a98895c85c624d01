"""Small pieces that several test files share."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn

keras = tf.keras
KERAS_3 = hasattr(keras, "ops")


def keras_3_before(minor):
    return KERAS_3 and int(keras.version().split(".")[1]) < minor


RENORM = not keras_3_before(14)
needs_renorm = pytest.mark.skipif(not RENORM, reason="This Keras has no `renorm`.")
# Whether `layer(x, training=False)` in a functional model outweighs the model's own flag.
PINS_TRAINING = not keras_3_before(16)

# Mean 4, variance 5.
R = [[[1.0], [3.0]], [[5.0], [7.0]]]


both_modes = pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])


def distribute(strategy, shards):
    return strategy.experimental_distribute_values_from_function(
        lambda context: tf.nest.map_structure(tf.constant, shards[context.replica_id_in_sync_group])
    )


def spread(strategy, shards):
    return distribute(strategy, [np.asarray(shard, "f4") for shard in shards])


def gathered(strategy, values):
    return np.concatenate(strategy.experimental_local_results(values))


def built(strategy, shape=(None, 1), **options):
    with strategy.scope():
        layer = sn.SyncBatchNormalization(**options)
        layer.build(shape)
    return layer


def copies(weight):
    """The value of `weight` on each of this process's replicas."""
    variable = weight.value if KERAS_3 else weight
    return np.array([copy.numpy() for copy in getattr(variable, "values", [variable])])


def stock_batch_norm(**options):
    """The stock layer, with Keras 2's Bessel-corrected fused path turned off."""
    return keras.layers.BatchNormalization(**options, **({} if KERAS_3 else {"fused": False}))


def small_model(norm):
    def seeded(seed):
        return keras.initializers.HeNormal(seed=seed)

    x = inputs = keras.Input((4, 4, 2))
    x = keras.layers.Conv2D(4, 3, use_bias=False, kernel_initializer=seeded(1))(x)
    # With oneDNN, TensorFlow 2.15 cannot predict with Conv2D, any batch norm and tanh in a row.
    x = keras.layers.Flatten()(keras.layers.Activation("softsign")(norm()(x)))
    return keras.Model(inputs, keras.layers.Dense(1, kernel_initializer=seeded(2))(x))


def small_data(samples=16):
    rng = np.random.default_rng(0)
    x = rng.normal(rng.normal(size=(samples, 1, 1, 2)), size=(samples, 4, 4, 2))
    return x.astype("f4"), rng.normal(size=(samples, 1)).astype("f4")


def trained(model, batch_size=4, **compile_options):
    model.compile(**{"optimizer": keras.optimizers.SGD(0.05), "loss": "mse"} | compile_options)
    model.fit(*small_data(), batch_size=batch_size, shuffle=False, verbose=0)
    return model


def assert_same_weights(model, other, tolerance=1e-5):
    for mine, theirs in zip(model.get_weights(), other.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, rtol=0, atol=tolerance)


class Counting(sn.Communicator):
    """A world of one replica that notes every message."""

    size, rank = 1, 0

    def __init__(self):
        self.messages = []
        sn.register_backend("counting", lambda: self)

    def all_sum(self, tensor):
        self.messages.append(tensor)
        return tensor


WRAPPERS = {
    "cond": lambda f, x: tf.cond(
        tf.size(x) >= tf.random.uniform([], 0, 1, "int32"), lambda: f(x), lambda: x
    ),
    "while_loop": lambda f, x: tf.while_loop(
        lambda i, _: i < 1, lambda i, _: (i + 1, f(x)), (tf.constant(0), x)
    )[1],
    "function": lambda f, x: tf.function(lambda: f(x))(),
}
