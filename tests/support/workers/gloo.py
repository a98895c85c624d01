"""Horovod over Gloo, on 2 ranks and then on 4."""

import dataclasses
import functools
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.cases import assert_close, depends_on_the_count, find, step
from tests.support.helpers import KERAS_3, assert_same_weights, keras, spread
from tests.support.workers import checks
from tests.support.workers.checks import small_model
from tools import fork
from tools.fork import split_cpu


def horovod():
    """Imported late, to keep it out of the process that collects the tests."""
    import horovod.tensorflow as hvd

    return hvd


def a_forgotten_init_is_an_error(world):
    case = find("even", world.size)
    for backend in ("auto", "horovod"):
        with pytest.raises(RuntimeError, match=r"hvd\.init\(\)"):
            step(case.layer(backend=backend, name="early"), *case.inputs(world.rank))


def the_backend_can_be_named(world):
    named = dataclasses.replace(world, backend="horovod")
    checks.matches_the_oracle(find("even", world.size), checks.eager, named)


def a_compiled_step_is_refused(world):
    case = find("even", world.size)
    for backend in ("auto", "horovod"):
        run = functools.partial(step, case.layer(backend=backend))
        with pytest.raises(RuntimeError, match="jit_compile=False"):
            tf.function(run, jit_compile=True)(*case.inputs(world.rank))
    # A trace made earlier escapes our check, and XLA refuses it instead.
    traced = tf.function(run).get_concrete_function(*case.inputs(world.rank))
    with pytest.raises(tf.errors.InvalidArgumentError, match="needs_jit_compile_False"):
        tf.function(lambda *own: traced(*own), jit_compile=True)(*case.inputs(world.rank))


def a_compiled_fit_falls_back_or_is_refused(world):
    from horovod.tensorflow.keras import DistributedOptimizer

    optimizer = DistributedOptimizer(keras.optimizers.SGD())
    case = find("even", world.size)
    layer = case.layer()
    model = keras.Sequential([keras.Input((3, 4)), layer])
    x, y = case.inputs(world.rank)
    if KERAS_3:
        with pytest.warns(UserWarning, match="jit_compile=False"):
            model.compile(optimizer, "mse", jit_compile=True)
        model.fit(x, y, verbose=0)
        assert_close({0: layer.moving_mean}, {0: case.expected()[0]["moving_mean"]})
    else:
        model.compile(optimizer, "mse", jit_compile=True)
        with pytest.raises(RuntimeError, match="jit_compile=False"):
            model.fit(x, y, verbose=0)


def one_rank_evaluates_predicts_and_saves_alone(world):
    case = find("even", world.size)
    x, y = case.inputs(world.rank)
    model = small_model()
    model.compile("sgd", "mse")
    model(x, training=True)
    if world.rank == 0:
        model.summary(print_fn=lambda *_, **__: None)
        model.evaluate(x, y, verbose=0)
        predicted = model.predict(x, verbose=0)
        model.save_weights(str(world.folder / "alone.weights.h5"))
        model.save(world.folder / "alone.keras")
        loaded = keras.models.load_model(world.folder / "alone.keras")
        assert_close({0: loaded(x)}, {0: predicted})
    the_backend_can_be_named(world)


def a_saved_model_holds_no_horovod_op(world):
    x, _ = find("even", world.size).inputs(world.rank)
    model = small_model()
    model(x, training=True)
    if world.rank == 0:
        path = world.folder / "saved"
        model.export(str(path)) if KERAS_3 else model.save(path, save_format="tf")
        graph = (path / "saved_model.pb").read_bytes()
        assert b"Rsqrt" in graph
        assert b"Horovod" not in graph
    the_backend_can_be_named(world)


def a_joined_rank_adds_nothing(world):
    case = find("last_replica_empty", world.size)
    layer = case.layer()
    result = None if world.rank == world.size - 1 else step(layer, *case.inputs(world.rank))
    horovod().join()
    if result:
        case.check(world.rank, result)


def a_second_join_is_as_good_as_the_first(world):
    for _ in range(2):
        a_joined_rank_adds_nothing(world)


def a_mirrored_checkpoint_resumes(world):
    case = find("uneven_batches", world.size)
    layer = case.layer(name="norm")
    model = keras.Sequential([keras.Input((3, 4)), layer])
    model.load_weights(str(world.folder / "mirrored.weights.h5"))
    result = step(layer, *case.inputs(world.rank))
    before = case.expected()[0]
    case.weights[2:] = before["moving_mean"], before["moving_variance"]
    case.check(world.rank, result)


def save_under_a_strategy(folder):
    split_cpu(4)
    strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(4)])
    case = find("uneven_batches", 2)
    shards = np.array_split(np.concatenate(case.xs), 4)
    with strategy.scope():
        model = keras.Sequential([keras.Input((3, 4)), case.layer(name="norm")])
    strategy.run(lambda x: model(x, training=True), (spread(strategy, shards),))
    model.save_weights(str(folder / "mirrored.weights.h5"))


def checkpoints_of_horovods_layer_load_and_back(world):
    kinds = [horovod().SyncBatchNormalization, sn.SyncBatchNormalization]
    x, _ = find("even", world.size).inputs(world.rank)
    pairs = [(small_model(a), b) for a, b in (kinds, kinds[::-1])]
    for source, _ in pairs:
        source(x, training=True)
    for source, kind in pairs:
        for suffix in ("ckpt", "h5"):
            path = str(world.folder / f"exchange_{world.rank}.{suffix}")
            source.save_weights(path)
            target = small_model(kind)
            target.load_weights(path)
            assert_same_weights(target, source, 0)
            assert_close({0: target(x)}, {0: source(x).numpy()})


def horovods_layer_converts(world):
    """This is the way in for `.keras` and `.weights.h5` files, whose keys hold the class's name."""
    case, path = find("uneven_batches", world.size), world.folder / f"{world.rank}.weights.h5"
    kind, theirs = horovod().SyncBatchNormalization, str(world.folder / f"{world.rank}.keras")
    model = keras.Sequential([keras.Input((3, 4)), case.layer(kind)])
    model.save(theirs)
    for tool in (sn.profile, lambda model: sn.recalibrate(model, case.xs[0])):
        with pytest.raises(ValueError, match="Horovod's own layer.*sn.convert"):
            tool(keras.Sequential([keras.Input((3, 4)), kind(name="refused")]))
    sn.convert(model).save_weights(path)
    fresh = sn.SyncBatchNormalization(momentum=model.layers[0].momentum, name="fresh")
    keras.Sequential([keras.Input((3, 4)), fresh]).load_weights(path)
    for layer in (*model.layers, *sn.convert(keras.models.load_model(theirs)).layers, fresh):
        assert type(layer) is sn.SyncBatchNormalization
        case.check(world.rank, step(layer, *case.inputs(world.rank)))


BEFORE_INIT = checks.named(a_forgotten_init_is_an_error)
TWO = (
    checks.oracle_checks(2, ["even", "last_replica_empty"])
    | checks.SHARED
    | checks.named(
        the_backend_can_be_named,
        a_compiled_step_is_refused,
        a_compiled_fit_falls_back_or_is_refused,
        a_second_join_is_as_good_as_the_first,
        a_mirrored_checkpoint_resumes,
        *(
            []
            if KERAS_3
            else [checkpoints_of_horovods_layer_load_and_back, horovods_layer_converts]
        ),
        one_rank_evaluates_predicts_and_saves_alone,
        a_saved_model_holds_no_horovod_op,
    )
)
FOUR = {}
if checks.ONCE:
    TWO |= checks.named(
        checks.second_derivatives_in_a_function,
        checks.jacobians_and_forward_mode,
        checks.a_layer_called_five_times_in_a_step,
        checks.a_layer_in_a_while_loop,
        checks.one_rank_retraces_or_runs_eagerly,
    )
    FOUR = checks.oracle_checks(4, ["groups_of_2_nan"], only=depends_on_the_count)
    FOUR["second_derivatives_in_groups-4"] = checks.second_derivatives_in_groups
    FOUR["one_collective_each_way-4"] = checks.one_collective_each_way
    TWO |= checks.with_the_exchange_off(TWO)
    FOUR |= checks.with_the_exchange_off(FOUR)
CHECKS = {2: TWO, 4: FOUR}


def main(folder, size, rank):
    world = checks.World(folder, rank, size)
    if size == 2:
        world.run(BEFORE_INIT)
    horovod().init()
    assert horovod().gloo_enabled()
    world.run(CHECKS[size])
    horovod().join()
    horovod().shutdown()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    fork.workers(1, lambda _: save_under_a_strategy(folder))
    for size in filter(CHECKS.get, CHECKS):
        fork.horovod(size, functools.partial(main, folder, size))
