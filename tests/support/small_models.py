"""The small models and the data on which `check`, `prepare` and `recalibrate` are tested."""

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn

keras, layers = tf.keras, tf.keras.layers
Stock, Sync = layers.BatchNormalization, sn.SyncBatchNormalization
X = (np.random.default_rng(0).normal(size=(41, 3)) * np.linspace(1, 4, 41)[:, None]).astype("f4")
X += np.linspace(0, 5, 41, dtype="f4")[:, None]


def chain(*parts, shape=(3,)):
    return keras.Sequential([keras.Input(shape), *parts])


class Noisy(layers.Layer):
    def __init__(self):
        super().__init__()
        self.dropout = layers.Dropout(0.5)

    def call(self, x, training=None):
        return self.dropout(tf.nn.relu(x), training=training)


def deep(kind=Sync, **options):
    return chain(kind(**options), Noisy(), layers.Dropout(0.5), kind(**options))


def hidden(batches):
    """What the second layer of `deep` sees, if the first normalises each of `batches`."""
    batches = [b.astype("f8") for b in batches if len(b)]
    return np.concatenate(
        [np.maximum(b - b.mean(0), 0) / np.sqrt(b.var(0) + 1e-3) for b in batches]
    )


def state(model):
    return [v.numpy() for v in model.variables]


def dataset(x=X, size=32):
    return tf.data.Dataset.from_tensor_slices((x, x)).batch(size)


class Batches(keras.utils.Sequence):
    def __len__(self):
        return 2

    def __getitem__(self, i):
        return X[32 * i : 32 * i + 32], None


class Counts(layers.Layer):
    def __init__(self):
        super().__init__()
        self.samples, self.calls = keras.metrics.Sum(name="samples"), tf.Variable(0, False)

    def call(self, x):
        self.samples.update_state(tf.ones_like(x[:, 0]))
        self.calls.assign_add(1)
        return x


class Gan(keras.Model):
    """It has no `call`, and an optimizer of its own."""

    def __init__(self, kind=Sync):
        super().__init__()
        start = keras.initializers.GlorotUniform(seed=1)
        self.critic = chain(kind(name="norm"), layers.Dense(1, kernel_initializer=start))
        self.own_optimizer = keras.optimizers.Adam(0.01)
        self.tracker = keras.metrics.Mean(name="score")

    def score(self, batch):
        return self.critic(batch[0] + batch[1], training=True)

    def train_step(self, batch):
        with tf.GradientTape() as tape:
            errors = (self.score(batch) - batch[1][:, :1]) ** 2
            loss = tf.nn.compute_average_loss(errors)
        weights = self.critic.trainable_weights
        self.own_optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.tracker.update_state(errors)
        return {"score": self.tracker.result()}
