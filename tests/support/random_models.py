"""Small random models, each held on N replicas against the stock layer on one device.

They have branches, shared layers, nested models whose layers repeat a name, masks, uneven and
empty shards, and outputs that no loss uses. Each replica has a loss of its own.
"""

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import keras, stock_batch_norm
from tf_syncnorm._compat.weights import tf_variable

WIDTH = 4


def build(seed, norm, dtype):
    rng = np.random.default_rng([seed, 0])
    inputs = keras.Input((3, WIDTH), dtype=dtype)
    tensors = [keras.layers.Masking(dtype=dtype)(inputs) if rng.random() < 0.5 else inputs]
    norms = []

    def dense():
        return keras.layers.Dense(WIDTH, "tanh", dtype=dtype)

    def nested():
        block = keras.Sequential([dense(), norm(momentum=0.5, dtype=dtype, name="bn")])
        block.autocast = False  # Keras 3.8's cast to float32 would drop the reference's mask.
        return block

    for _ in range(rng.integers(3, 8)):
        x, other = (tensors[i] for i in rng.integers(len(tensors), size=2))
        kind = rng.choice(["norm", "nested", "shared", "add"]) if norms else "norm"
        if kind == "add":
            tensors.append(keras.layers.Add(dtype=dtype)([dense()(x), other]))
            continue
        if kind != "shared":
            norms.append(nested() if kind == "nested" else norm(momentum=0.5, dtype=dtype))
        tensors.append(norms[rng.integers(len(norms)) if kind == "shared" else -1](dense()(x)))
    model = keras.Model(inputs, tensors[1:])
    model.set_weights([rng.uniform(0.2, 1, w.shape).astype("f4") for w in model.get_weights()])
    return model


def shards(seed, replicas, outputs):
    """Each replica's input, and its loss as (index of an output, its weights) in order of use."""
    rng = np.random.default_rng([seed, 1])
    used = rng.permutation(outputs)[: rng.integers(1, outputs + 1)]
    found = []
    for rank in range(replicas):
        x = rng.normal(0.3 * rank, 1, (rng.integers(0 if rank else 3, 5), 3, WIDTH))
        x[:, 1:][rng.random((len(x), 2)) < 0.3] = 0
        # A factor of 0 is the documented way to leave an output out.
        terms = [
            (i, rng.normal(size=x.shape) * (rng.random() < 0.8)) for i in rng.permutation(used)
        ]
        found.append((x.astype("f4"), [(int(i), weights.astype("f4")) for i, weights in terms]))
    return found


def check(world, seed, wrap, add_up):
    """`add_up` adds a list of tensors, one from each of this process's replicas, over all."""

    def norm(**options):
        return sn.SyncBatchNormalization(backend=world.backend, **options)

    with world.strategy.scope():
        model = build(seed, norm, "float32")
    reference = build(seed, stock_batch_norm, "float64")
    data = shards(seed, max(world.size, world.strategy.num_replicas_in_sync), len(model.outputs))

    def gradients(model, x, terms):
        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(x))
            ys = tf.nest.flatten(model(x, training=True))
            loss = sum(tf.reduce_sum(ys[i] * weights) for i, weights in terms)
        sources = [x, *map(tf_variable, model.trainable_weights)]
        found = tape.gradient(loss, sources, unconnected_gradients="zero")
        return {"y": tf.stack(ys, 1), "dx": found[0], "dweights": flat(found[1:])}

    results = world.on_replicas(lambda rank: gradients(model, *data[rank]), wrap)
    total = add_up([result["dweights"] for result in results.values()])

    terms = [(i, np.concatenate([dict(t)[i] for _, t in data]).astype("f8")) for i, _ in data[0][1]]
    expected = gradients(reference, np.concatenate([x for x, _ in data]).astype("f8"), terms)
    ends = np.cumsum([0, *(len(x) for x, _ in data)])
    pairs = {
        "dweights": (total, expected["dweights"]),
        "weights": (flat(model.get_weights()), flat(reference.get_weights())),
    }
    for rank, result in results.items():
        for key in ("y", "dx"):
            pairs[f"{key} of {rank}"] = result[key], expected[key][ends[rank] : ends[rank + 1]]
    for key, (got, wanted) in pairs.items():
        # A chain of layers in float32, where each may magnify an error 30 times.
        limit = 1e-3 * np.abs(wanted).max(initial=1)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=limit, err_msg=f"seed {seed}: {key}")


def flat(tensors):
    return tf.concat([tf.reshape(t, [-1]) for t in tensors], 0)
