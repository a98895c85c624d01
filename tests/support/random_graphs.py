"""Seeded random models for the tools that rebuild a graph.

They have nested models, shared layers, and every kind of container as input and output. Each tensor
has the shape (batch, 3, 4), so a tool that swaps two still runs, and only the values show it.
"""

import os
import random
from collections import OrderedDict, namedtuple

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, keras

layers, Sync = keras.layers, sn.SyncBatchNormalization
SHAPE = (3, 4)
# For a longer search, raise it.
SEEDS = int(os.environ.get("TEST_GRAPHS", 6 if KERAS_3 else 4))
Pair = namedtuple("Pair", "low high")
# The keys are not in sorted order.
CONTAINERS = [
    lambda low, high: [low, high],
    lambda low, high: (low, high),
    lambda low, high: {"low": low, "high": high},
    lambda low, high: OrderedDict(low=low, high=high),
    Pair,
    lambda low, high: [OrderedDict(z=low, a=(high,))],
]
LINEAR = [
    lambda **o: layers.Dense(4, **o),
    lambda **o: layers.Conv1D(4, 2, padding="causal", **o),
    lambda **o: layers.DepthwiseConv1D(3, padding="same", **o),
    lambda **o: layers.SeparableConv1D(4, 3, padding="same", **o),
    lambda **o: layers.Conv1DTranspose(4, 2, padding="same", **o),
]
# Smooth ones come first: next to a corner, rounding would decide a gradient.
ACTIVATIONS = [
    lambda: layers.Activation("swish"),
    lambda: layers.Activation("softsign"),
    layers.ELU,
    layers.ReLU,
    lambda: layers.LeakyReLU(0.1),
]


def shuffle(model, seed=0):
    """Gives each weight values of its own, so that a swap shows."""
    rng = np.random.default_rng(seed)
    for w in model.weights:
        spread = np.prod(w.shape[:-1]) ** -0.5
        kernel = len(w.shape) > 1
        value = rng.normal(0, spread, w.shape) if kernel else rng.uniform(0.5, 1.5, w.shape)
        w.assign(tf.cast(value, w.dtype))
    return model


class Graphs:
    """With `ours`, it also uses `activation=`, `shortcut=`, `Parallel` and `Recompute`."""

    def __init__(self, seed, ours=False):
        self.seed, self.rng, self.ours = seed, random.Random(seed), ours
        self.turn = seed

    def model_and_input(self):
        model, pack = self.model(depth=1)
        x = np.random.default_rng(self.seed).normal(size=(2, 5, *SHAPE)).astype("f4")
        return shuffle(model), pack(*map(tf.constant, x))

    def container(self):
        """They take turns, so that a few seeds put each in every place."""
        self.turn += 1
        return CONTAINERS[self.turn % len(CONTAINERS)]

    def model(self, depth):
        rng, pack = self.rng, self.container()
        inputs = [keras.Input(SHAPE, name=name) for name in ("low", "high")]
        shared = [self.linear(), self.norm(), layers.Add(), rng.choice(ACTIVATIONS)()]
        values = [self.unit([x], shared) for x in inputs]
        ends = list(values)
        if depth:
            inner, pack_inner = self.model(depth - 1)
            for _ in range(rng.choice([1, 1, 2])):
                values += tf.nest.flatten(inner(pack_inner(*rng.sample(values, 2))))
            values.append(self.stack()(rng.choice(values)))
            values += [self.unit(values, shared) for _ in range(2)]
            # Each output depends on everything, and on each value in another way.
            ends = [layers.Dense(4)(layers.Concatenate()(values[2:])), values[0]]
        outputs = [self.unit([y], shared) for y in ends]
        return keras.Model(pack(*inputs), self.container()(*outputs)), pack

    def linear(self):
        return self.rng.choice(LINEAR if self.ours else LINEAR[:1])(use_bias=self.chance(0.5))

    def norm(self):
        options = {"center": self.chance(0.8), "scale": self.chance(0.8)}
        if self.ours and self.chance(0.6):
            options["activation"] = self.rng.choice(ACTIVATIONS)()
        return Sync(**options) if self.chance(0.75) else sn.GroupNormalization(2, **options)

    def stack(self):
        parts = [self.linear(), self.norm(), self.rng.choice(ACTIVATIONS)()]
        stack = keras.Sequential([keras.Input(SHAPE)] * self.chance(0.5) + parts)
        return sn.Recompute(stack) if self.ours and self.chance(0.5) else stack

    def unit(self, values, shared):
        """A linear layer and a norm, and perhaps an addition and an activation."""
        rng, new = (
            self.rng,
            [self.linear(), self.norm(), layers.Add(), self.rng.choice(ACTIVATIONS)()],
        )
        linear, norm, add, activation = (
            old if self.chance(0.25) else own for old, own in zip(shared, new, strict=True)
        )
        x, other = linear(rng.choice(values)), rng.choice(values)
        form = rng.choice(["plain"] * 3 + ["list"] + ["shortcut", "two", "parallel"] * self.ours)
        if form == "list" and isinstance(norm, Sync):
            (y,) = norm([x])
        elif form == "two" and isinstance(norm, Sync) and norm not in shared:
            # Keras 3 takes every call of a layer to have as many outputs as its first.
            y, other = norm([x, other], shortcut=[other, x] if self.chance(0.5) else None)
        elif form == "parallel":
            y, other = sn.Parallel([norm, self.norm()])([x, other], shortcut=[other, None])
        else:
            y = norm(x, shortcut=other) if form == "shortcut" else norm(x)
        if self.chance(0.6):
            y = other + y if self.chance(0.3) else add(rng.sample([y, other], 2))
        return activation(y) if self.chance(0.7) else y

    def chance(self, share):
        return self.rng.random() < share
