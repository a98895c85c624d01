"""Horovod's usual Keras recipe on 2 ranks, against one process on the joined batches."""

import functools
import itertools
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, assert_same_weights, keras, small_data, stock_batch_norm
from tests.support.workers import checks, recalibrate
from tests.support.workers.gloo import horovod
from tools import fork

X, Y = small_data(16)
SGD = keras.optimizers.SGD
LossScale = keras.mixed_precision.LossScaleOptimizer


def horovod_keras():
    import horovod.tensorflow.keras as hvd

    return hvd


def network(seed, norm=sn.SyncBatchNormalization):
    """The ranks' models differ in their weights and in the names of their layers."""
    first, last = (keras.initializers.HeNormal(seed=10 * seed + i) for i in (1, 2))
    x = inputs = keras.Input(X.shape[1:])
    x = keras.layers.Dense(3, use_bias=False, kernel_initializer=first, name=f"first{seed}")(x)
    x = keras.layers.Flatten()(norm(name=f"norm{seed}", momentum=0.5)(x))
    return keras.Model(inputs, keras.layers.Dense(1, kernel_initializer=last)(x))


def gradients(model, x, y, wrap=lambda tape: tape):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
    return wrap(tape).gradient(loss, model.trainable_variables)


def one_process(rates):
    """Rank 0's model after a step at each rate. The rate scales the whole velocity, which is
    what Horovod's momentum correction is for."""
    model = network(0, stock_batch_norm)
    velocities = [0] * len(model.trainable_variables)
    for rate, rows in zip(rates, itertools.cycle([slice(8), slice(8, 16)]), strict=False):
        for i, gradient in enumerate(gradients(model, X[rows], Y[rows])):
            velocities[i] = 0.9 * velocities[i] + gradient
            model.trainable_variables[i].assign_sub(rate * velocities[i])
    return model


def fit(model, world, *callbacks, **options):
    """Two steps in each epoch."""
    own = X[world.rank :: 2], Y[world.rank :: 2]
    callbacks = [horovod_keras().callbacks.BroadcastGlobalVariablesCallback(0), *callbacks]
    return model.fit(*own, batch_size=4, shuffle=False, verbose=0, callbacks=callbacks, **options)


def fit_trains_validates_and_resumes_like_one_process(world):
    hvd, path = horovod_keras(), str(world.folder / "checkpoint.keras")
    model = network(world.rank)
    model.compile(hvd.DistributedOptimizer(SGD(0.02, momentum=0.9)), "mse")
    history = fit(
        model,
        world,
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(0.02, warmup_epochs=2),
        *([keras.callbacks.ModelCheckpoint(path)] if world.rank == 0 else []),
        validation_data=(X[world.rank :: 2], Y[world.rank :: 2]),
        epochs=2,
    ).history
    if world.rank == 0:
        resumed = hvd.load_model(path)
    else:
        resumed = network(world.rank)
        resumed.compile(hvd.DistributedOptimizer(SGD(0.5, momentum=0.9)), "mse")
    fit(resumed, world)

    rates = [0.0125, 0.015, 0.0175, 0.02]
    reference = one_process(rates)
    assert_same_weights(model, reference)
    assert history["lr"] == pytest.approx(rates[1::2])
    assert history["val_loss"][-1] == pytest.approx(np.mean((reference(X) - Y) ** 2), rel=1e-5)
    assert_same_weights(resumed, one_process([*rates, 0.02, 0.02]))
    plain = keras.models.load_model(path)
    assert type(plain.optimizer) is SGD
    with pytest.raises(RuntimeError, match="does not average.*hvd.load_model"):
        plain.fit(X, Y, verbose=0)
    assert_same_weights(plain, reference)


def a_tape_trains_like_one_process(world):
    hvd, model, optimizer = horovod(), network(world.rank), SGD(0.02, momentum=0.9)
    hvd.broadcast_variables(model.variables, root_rank=0)

    def step(x, y):
        averaged = gradients(model, x, y, hvd.DistributedGradientTape)
        optimizer.apply_gradients(zip(averaged, model.trainable_variables, strict=True))

    step(X[world.rank : 8 : 2], Y[world.rank : 8 : 2])
    hvd.broadcast_variables(optimizer.variables, root_rank=0)
    tf.function(step, autograph=False)(X[8 + world.rank :: 2], Y[8 + world.rank :: 2])
    assert_same_weights(model, one_process([0.02, 0.02]))


def a_late_built_float16_model_ends_the_same_on_all_ranks(world):
    """`compile` adds the loss scaling, and only rank 1 overflows, in its second step."""
    hvd = horovod_keras()
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = keras.Sequential([keras.layers.Dropout(0.1), keras.layers.Dense(1)])
    finally:
        keras.mixed_precision.set_global_policy("float32")
    model.compile(hvd.DistributedOptimizer(SGD(0.1)), lambda y, z: 1e-3 * (y - z) ** 2)
    x = X[world.rank :: 2, 0, 0].copy()
    x[2:4] *= 1e4**world.rank
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0)]
    model.fit(x, Y[world.rank :: 2], batch_size=2, shuffle=False, verbose=0, callbacks=callbacks)
    scale = model.optimizer.dynamic_scale if KERAS_3 else model.optimizer.loss_scale
    states = horovod().allgather_object([*model.get_weights(), scale.numpy()])
    np.testing.assert_equal(*states)
    assert scale.numpy() == 2**14


def weights(count=1):
    """Zeros, which all have the same name."""
    layers = [keras.layers.Layer(name="same") for _ in range(count)]
    return [layer.add_weight(name="w", shape=(2,), initializer="zeros") for layer in layers]


def through_apply_gradients(optimizer, variable, gradient):
    optimizer.apply_gradients([(gradient * scale_of(optimizer), variable)])


def through_apply(optimizer, variable, gradient):
    if not optimizer.built:
        optimizer.build([variable])
    optimizer.apply([gradient * scale_of(optimizer)])


def through_minimize(optimizer, variable, gradient):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(variable * gradient)
    optimizer.minimize(loss, [variable], tape=tape)


def scale_of(optimizer):
    """Keras 3's loss scaling expects scaled gradients, and Keras 2's unscaled ones."""
    return optimizer.scale_loss(1.0) if KERAS_3 else 1.0


ROUTES = [through_apply_gradients, through_apply if KERAS_3 else through_minimize]
KINDS = [SGD] if KERAS_3 else [SGD, keras.optimizers.legacy.SGD]


def every_route_reduces_once_and_skips_an_overflow_on_all_ranks(world):
    """A sum shows a second reduction, which an average would hide."""
    distribute = functools.partial(horovod_keras().DistributedOptimizer, op=horovod().Sum)
    wrappers = {
        "plain": distribute,
        "scaled outside": lambda optimizer: LossScale(distribute(optimizer)),
        "scaled inside": lambda optimizer: distribute(LossScale(optimizer)),
    }
    own, results = tf.constant([1.0, 2.0]) * 10**world.rank, {}
    overflow = own * (np.inf if world.rank else 1)
    traced = functools.partial(tf.function, autograph=False)
    for name, kind, route, wrap in itertools.product(
        wrappers, KINDS, ROUTES, [checks.eager, traced]
    ):
        (variable,) = weights()
        step = wrap(functools.partial(route, wrappers[name](kind(1.0)), variable))
        for gradient in [own, own] if name == "plain" else [own, overflow, own]:
            step(gradient)
        results[name, kind, route, wrap] = variable.numpy().tolist()
    assert results == dict.fromkeys(results, [-22, -44])


def groups_and_local_sparse_and_missing_gradients_are_kept_apart(world):
    variables = first, second, local, _, _ = weights(5)
    own = tf.constant([2.0, 4.0]) * (1 + 2 * world.rank)
    sparse = tf.IndexedSlices(own[:1], tf.constant([world.rank]), tf.constant([2]))
    for groups in ([[first, second]], None):
        optimizer = horovod_keras().DistributedOptimizer(SGD(0.5), groups=groups)
        optimizer.register_local_var(local)
        optimizer.apply_gradients(zip([own, -own, own, sparse, None], variables, strict=True))
    expected = [[-4, -8], [4, 8], -own / 2, [-1, -3], [0, 0]]
    np.testing.assert_array_equal([variable.numpy() for variable in variables], expected)


def accumulated_gradients_are_averaged(world):
    distribute, (variable,) = horovod_keras().DistributedOptimizer, weights()
    options = {"backward_passes_per_step": 2, "average_aggregated_gradients": True}
    if KERAS_3:
        with pytest.raises(ValueError, match="gradient_accumulation_steps=2"):
            distribute(SGD(1.0), **options)
    for route, wrap in itertools.product(ROUTES, [lambda optimizer: optimizer, LossScale]):
        optimizer = wrap(
            distribute(SGD(1.0, gradient_accumulation_steps=2))
            if KERAS_3
            else distribute(SGD(1.0), **options)
        )
        for size in (1, 3):
            route(optimizer, variable, tf.constant([1.0, 2.0]) * size * (1 + 2 * world.rank))
    np.testing.assert_array_equal(variable.numpy(), [-16, -32])


def two_optimizers_share_a_step_and_clip_after_averaging(world):
    variables = weights(2)
    optimizers = [horovod_keras().DistributedOptimizer(SGD(1.0, clipvalue=3)) for _ in variables]

    @tf.function(autograph=False)
    def step(own):
        for optimizer, variable, sign in zip(optimizers, variables, (1, -1), strict=True):
            optimizer.apply_gradients([(sign * own, variable)])

    step(tf.constant([4.0, 8.0]) * world.rank)
    np.testing.assert_array_equal([variable.numpy() for variable in variables], [[-2, -3], [2, 3]])


def the_elastic_state_comes_from_rank_0(world):
    model, optimizer = network(world.rank), SGD()
    optimizer.iterations.assign(5 + world.rank)
    state = horovod_keras().elastic.KerasState(model, optimizer)
    state.sync()
    optimizer.iterations.assign(9)
    state.restore()
    assert_same_weights(model, network(0), 0)
    assert optimizer.iterations.numpy() == 5


CHECKS = checks.named(
    fit_trains_validates_and_resumes_like_one_process,
    a_tape_trains_like_one_process,
    a_late_built_float16_model_ends_the_same_on_all_ranks,
    every_route_reduces_once_and_skips_an_overflow_on_all_ranks,
    groups_and_local_sparse_and_missing_gradients_are_kept_apart,
    accumulated_gradients_are_averaged,
    two_optimizers_share_a_step_and_clip_after_averaging,
    the_elastic_state_comes_from_rank_0,
    recalibrate.the_tools_pool_the_data_of_horovod_ranks,
)


def main(folder, rank):
    horovod_keras().init()
    checks.World(folder, rank, 2).run(CHECKS)
    horovod().allreduce(tf.zeros([]))  # a barrier: the NCCL build can `join` only on a GPU
    horovod().shutdown()


if __name__ == "__main__":
    horovod_keras()
    fork.horovod(2, functools.partial(main, Path(sys.argv[1])))
