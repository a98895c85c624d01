"""A random block in a random program gives the same results with `Recompute` as without it."""

import os
import random

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, RENORM, keras, stock_batch_norm

layers = keras.layers
SHAPE = 5, 3, 4
ROUNDS = int(os.environ.get("RECOMPUTE_ROUNDS", "1"))  # Raise it for a longer search.


class Counting(layers.Layer):
    """Its state changes as it runs, and so does what its Python reads."""

    def __init__(self):
        super().__init__()
        self.calls, self.gain = tf.Variable(1.0, trainable=False), 1.0

    def call(self, x):
        self.calls.assign_add(0.25)
        return tf.sin(x * self.calls) * self.gain * random.uniform(0.5, 1.5)


class Noisy(layers.Layer):
    """XLA ignores the seed of a stateful op, so there no two models draw alike."""

    def call(self, x, training=None):
        return tf.tanh(x + tf.random.normal(tf.shape(x), seed=3)) if training else x


class Clipping(layers.Layer):
    """Its gradient is not that of its ops."""

    def call(self, x):
        return tf.custom_gradient(lambda x: (tf.tanh(x), lambda dy: dy * tf.cos(x)))(x)


def kinds(draw, compiled):
    def norm(**options):
        return sn.SyncBatchNormalization(momentum=0.5, epsilon=0.1, **options)

    found = [
        lambda: layers.Dense(4, draw.choice(["tanh", "swish", "softmax"])),
        lambda: norm(activation=draw.choice([None, "swish", "tanh"])),
        lambda: norm(renorm=True) if RENORM else norm(),
        lambda: sn.GroupNormalization(2, epsilon=0.1),
        lambda: stock_batch_norm(momentum=0.5, epsilon=0.1),
        Counting,
        Clipping,
    ]
    if not tf.__version__.startswith("2.15"):  # Its Keras cannot trace this layer.
        found.append(lambda: layers.SpectralNormalization(layers.Dense(4)))
    if KERAS_3 or not compiled:
        found.append(lambda: layers.Dropout(0.3, seed=draw.randrange(1, 99)))
    return found if compiled else [*found, Noisy]


def draw_block(draw, wrap, compiled):
    """It has three outputs. Each layer reads one of the latest maps, and may be called again."""
    maps, made = [keras.Input(SHAPE[1:])], []
    for _ in range(draw.randint(3, 6)):
        x, choice = draw.choice(maps[-2:]), draw.random()
        if choice < 0.15:
            norms = [sn.SyncBatchNormalization(epsilon=0.1) for _ in range(2)]
            maps += sn.Parallel(norms)([x, draw.choice(maps)])
        elif choice < 0.3 and made:
            maps.append(draw.choice(made)(x))
        else:
            layer = draw.choice(kinds(draw, compiled))()
            made.append(wrap(layer) if draw.random() < 0.15 else layer)
            y = made[-1](x)
            maps.append(layers.Multiply()([y, draw.choice(maps)]) if choice > 0.8 else y)
    ends = maps[-1], maps[-2], draw.choice(maps)
    return keras.Model(maps[0], [layers.Activation("tanh")(y) for y in ends])


def results(seed, wrap, mode):
    """Outputs, gradients and state, after two steps of the program that `seed` draws."""
    keras.utils.set_random_seed(seed)
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    block = draw_block(draw, wrap, mode == "compiled")
    wrapped, weights = wrap(block), list(block.trainable_weights)
    counters = [x for x in block._flatten_layers() if isinstance(x, Counting)]
    penalty = mode != "compiled" and draw.random() < 0.4

    def meddle():
        change = draw.choice(["nothing", "freeze", "weight", "attribute"])
        if change == "freeze":
            block.trainable = not block.trainable
        elif change == "weight" and weights:
            (weight := draw.choice(weights)).assign(weight * 1.5 + 0.1)
        elif change == "attribute":
            for layer in counters:
                layer.gain += 0.5

    def step(x):
        ys, loss = [x], 0.0
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape(persistent=True) as tape:
                tape.watch(x)
                for _ in range(draw.randint(1, 3)):
                    outputs = wrapped(draw.choice(ys), training=draw.random() < 0.7)
                    ys += outputs
                    loss += sum(tf.reduce_sum(tf.sin(y + 1)) for y in draw.sample(outputs, 2))
                    meddle()
            slopes = tape.gradient(loss, [x, *weights])
            size = tf.reduce_sum(slopes[0] ** 2)
        meddle()
        again = tape.gradient(ys[-1], [x, *weights])
        return ys, slopes, again, outer.gradient(size, [x, *weights]) if penalty else []

    if mode != "eager":
        step = tf.function(step, autograph=False, jit_compile=mode == "compiled")
    random.seed(seed)
    steps = [step(tf.constant(rng.normal(size=SHAPE), tf.float32)) for _ in range(2)]
    block.trainable = True
    state = [*block.variables, *(layer.calls for layer in counters)]
    return tf.nest.flatten(steps) + [variable.numpy() for variable in state]


SEEDS = {"eager": 8, "traced": 2, "compiled": 1}


@pytest.mark.parametrize(
    ("mode", "seed"),
    [
        (mode, 1000 * index + seed)
        for index, (mode, count) in enumerate(SEEDS.items())
        for seed in range(count * ROUNDS)
    ],
)
def test_outputs_gradients_and_state_are_the_plain_blocks(mode, seed):
    ours, plain = results(seed, sn.Recompute, mode), results(seed, lambda block: block, mode)
    assert [x is None for x in ours] == [x is None for x in plain]
    for own, other in zip(ours, plain, strict=True):
        if other is not None:
            assert np.isfinite(other).all()
            # The ops are the same, but may be fused, and their gradients added in another order.
            tolerance = 2e-5 * max(np.abs(other).max(), 1)
            np.testing.assert_allclose(own, other, rtol=0, atol=tolerance)
