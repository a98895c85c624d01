"""MultiWorkerMirroredStrategy on 2 workers with 2 devices each, then a parameter server."""

import functools
import resource
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.cases import assert_close, find, run_on_strategy, step
from tests.support.helpers import (
    RENORM,
    WRAPPERS,
    assert_same_weights,
    copies,
    keras,
    stock_batch_norm,
)
from tests.support.workers import checks, fit
from tests.support.workers.checks import small_model
from tf_syncnorm.backends import local_groups
from tf_syncnorm.backends.direct import workers as direct_workers
from tools import fork, soak_workers


def matches_the_oracle(case, wrap, world):
    results = run_on_strategy(world.strategy, case, wrap)
    assert list(results) == [2 * world.rank, 2 * world.rank + 1]
    for replica, result in results.items():
        case.check(replica, result)


def one_collective_each_way(world):
    # Groups within a worker make only one, for the moving statistics.
    for name, expected in {"even": [0, 2, 4], "groups_of_2": [0, 2, 2]}.items():
        case = find(name, 4)
        with world.strategy.scope():
            layer = case.layer()
        x, dy = case.inputs(0)
        calls = [
            functools.partial(layer, x, training=False),
            functools.partial(layer, x, training=True),
            functools.partial(step, layer, x, dy),
        ]
        runs = (tf.function(functools.partial(world.strategy.run, call)) for call in calls)
        counts = [checks.count_ops(r.get_concrete_function(), "CollectiveReduceV2") for r in runs]
        assert counts == expected, f"{name}: {counts} on two devices"


def branches(norm):
    inputs = keras.Input((3, 4))
    outputs = []
    for i in range(2):
        kernel = keras.initializers.GlorotUniform(seed=i + 1)
        x = keras.layers.Dense(4, "tanh", kernel_initializer=kernel)(inputs)
        outputs.append(norm(momentum=0.5)(x))
    return inputs, keras.layers.Add()(outputs)


def dataset(examples):
    rng = np.random.default_rng(0)
    x, y = rng.normal(np.arange(examples)[:, None, None] / examples, 1, (2, examples, 3, 4))
    return tf.data.Dataset.from_tensor_slices((x.astype("f4"), y.astype("f4"))).batch(8)


def trainer(model):
    optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
    optimizer.build(model.trainable_variables)

    def train(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum((model(x, training=True) - y) ** 2) / 8
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    return train


def parallel_branches_train_until_the_data_runs_out(world):
    """The last batch holds one example, so the second worker has none."""
    strategy, data = world.strategy, dataset(25)
    with strategy.scope():
        model = keras.Model(*branches(sn.SyncBatchNormalization))
        train = trainer(model)
    shards = strategy.experimental_distribute_dataset(data)
    run = tf.function(lambda b: strategy.run(train, b), input_signature=[shards.element_spec])
    sizes = []
    for batch in shards:
        run(batch)
        sizes.append([len(x) for x in strategy.experimental_local_results(batch[0])])

    reference = keras.Model(*branches(stock_batch_norm))
    train = trainer(reference)
    for batch in data:
        train(*batch)
    assert sizes[-1] == [1 - world.rank, 0]
    assert_same_weights(model, reference, 2e-5)


def the_chief_predicts_and_saves_alone(world):
    x, y = find("even", 4).inputs(world.rank)
    with world.strategy.scope():
        model = small_model()
    world.strategy.run(lambda: model(tf.identity(x), training=True))
    if world.rank == 0:
        predicted = model(x).numpy()
        model.save_weights(str(world.folder / "chief.weights.h5"))
        model.save(world.folder / "chief.keras")
        local = keras.models.load_model(world.folder / "chief.keras")
        local.compile("sgd", "mse")
        local.evaluate(x, y, verbose=0)
        assert_close({0: local.predict(x, verbose=0)}, {0: predicted})
    matches_the_oracle(find("even", 4), checks.eager, world)


def training_outside_run_is_refused(world):
    case = find("even", 4)
    with world.strategy.scope():
        layer = case.layer()
    with pytest.raises(RuntimeError, match=r"strategy\.run"):
        step(layer, *case.inputs(world.rank))


def groups_within_a_worker_wait_for_no_other(world):
    """Worker 1 starts its step only once worker 0 has its gradients."""
    case = find("groups_of_2", 4)
    for wrap in (checks.eager, tf.function):
        with world.strategy.scope():
            layers = [case.layer() for _ in range(3)]
        signal = world.folder / f"gradients_{wrap.__name__}"

        def replica(rank, layers=layers, signal=signal):
            results = [step(layer, *case.inputs(rank)) for layer in layers]
            dxs = [result["dx"] for result in results]
            # A stateful op would wait for all that came before it in the program.
            tell = tf.numpy_function(lambda *_: bool(signal.touch()), dxs, tf.bool, stateful=False)
            return results[-1] | {"told": tell}

        deadline = time.monotonic() + 60
        while world.rank and not signal.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        early = signal.exists()
        results = world.on_replicas(replica, wrap)
        assert early or not world.rank
        for index, (rank, result) in enumerate(results.items()):
            for layer in layers:
                moving = {
                    n: copies(getattr(layer, n))[index] for n in ("moving_mean", "moving_variance")
                }
                case.check(rank, result | moving)


def groups_within_a_worker_update_as_the_general_route_does(world):
    """With a shared layer, renorm, inference in the same step, and no backward pass."""
    case = find("groups_of_2", 4)
    options = [{}, {"dtype": "float64"}, *([{"renorm": True}] if RENORM else [])]

    def run(route):
        with world.strategy.scope():
            layers = [
                sn.SyncBatchNormalization(momentum=0.5, replicas_per_group=2, **o) for o in options
            ]
            for layer in layers:
                layer.build((None, 3, 4))

        def replica(rank):
            x = case.inputs(rank)[0] - 1e4
            ys = [layer(x * scale, training=True) for layer in layers for scale in (1, 2)]
            return [*ys, layers[0](x, training=False), layers[0](x + 1, training=True)]

        with mock.patch.object(local_groups, "possible_here", lambda: route == "within"):
            results = world.on_replicas(replica)
        return tf.nest.flatten([results, [copies(w) for layer in layers for w in layer.weights]])

    for within, general in zip(run("within"), run("general"), strict=True):
        np.testing.assert_allclose(within, general, atol=1e-5, rtol=1e-5)


def the_layer_works_in_control_flow(world):
    for name, wrapper in [*(("even", wrapper) for wrapper in WRAPPERS), ("groups_of_2", "cond")]:
        case = find(name, 4)
        inner = functools.partial(step, through=WRAPPERS[wrapper])
        for rank, result in run_on_strategy(world.strategy, case, tf.function, inner).items():
            case.check(rank, result)


def an_rnn_cell_can_hold_the_layer(world):
    x = np.random.default_rng(0).normal(np.arange(8)[:, None, None], 1, (8, 30, 4)).astype("f4")

    class Cell(keras.layers.Layer):
        state_size = output_size = 4

        def __init__(self, norm):
            super().__init__()
            self.norm = norm
            self.norm.build((None, 4))

        def call(self, x, states, training=None):
            y = tf.tanh(self.norm(x + 0.3 * states[0], training=training))
            return y, [y]

    def results(rnn, x):
        with tf.GradientTape() as tape:
            tape.watch(x := tf.constant(x))
            y = rnn(x, training=True)
        return {
            "y": y,
            "dx": tape.gradient(y, x, y),
            "mean": tf.identity(rnn.cell.norm.moving_mean),
        }

    with world.strategy.scope():
        ours = keras.layers.RNN(Cell(sn.SyncBatchNormalization(momentum=0.5)))
        ours.build(x.shape)
    found = world.on_replicas(lambda rank: results(ours, x[2 * rank :][:2]), tf.function)
    expected = results(keras.layers.RNN(Cell(stock_batch_norm(momentum=0.5))), x)
    for rank, result in found.items():
        own = {key: expected[key].numpy()[2 * rank :][:2] for key in ("y", "dx")}
        assert_close(result, own | {"mean": expected["mean"].numpy()})


def eager_replicas_agree_if_only_the_first_has_no_table(world):
    """It learns that at once, and the other replica of its worker only from the first message."""
    direct_workers._links.clear()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))
    try:
        matches_the_oracle(find("even", 4), checks.eager, world)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        routes = {link.route.name for link in direct_workers._links.pop(world.strategy).values()}
    assert routes == {"ALL_REDUCE"}


def the_timeout_starts_no_threads(world):
    """`make soak-workers` is the long form. TensorFlow's own timeout would add a thousand."""
    soak_workers.assert_flat(world.strategy, steps=50, layers=4)


def a_parameter_server_is_refused(world):
    resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    case = find("even", 1)
    with strategy.scope():
        layer = case.layer()
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    train = tf.function(lambda: strategy.run(step, (layer, *case.inputs(0))))
    with pytest.raises(RuntimeError, match="ParameterServerStrategy.*MultiWorkerMirroredStrategy"):
        coordinator.schedule(train)


CHECKS = checks.oracle_checks(4, ["groups_of_2_nan"], matches_the_oracle) | checks.named(
    one_collective_each_way,
    parallel_branches_train_until_the_data_runs_out,
    training_outside_run_is_refused,
    the_chief_predicts_and_saves_alone,
    groups_within_a_worker_update_as_the_general_route_does,
    an_rnn_cell_can_hold_the_layer,
)
if checks.ONCE:
    CHECKS |= checks.named(
        groups_within_a_worker_wait_for_no_other,
        the_layer_works_in_control_flow,
        the_timeout_starts_no_threads,
    )
    CHECKS |= checks.with_the_exchange_off(CHECKS)
    CHECKS |= checks.named(eager_replicas_agree_if_only_the_first_has_no_table)
CHECKS |= checks.CHECK | fit.CHECKS


def worker(folder, rank):
    world = checks.World(folder, rank, 2)
    world.strategy = fork.multi_worker_strategy(devices=2, timeout=120)
    world.run(CHECKS)


def chief_or_server(folder, index):
    if index == 0:
        checks.World(folder, 0, 1).run(checks.named(a_parameter_server_is_refused))
        return
    task = tf.distribute.cluster_resolver.TFConfigClusterResolver()
    tf.distribute.Server(task.cluster_spec(), task.task_type, task.task_id, "grpc").join()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    fork.workers(2, functools.partial(worker, folder))
    fit.kill_and_resume(folder)
    roles = dict(zip(["chief", "worker", "ps"], ([a] for a in fork.addresses(3)), strict=True))
    fork.cluster(roles, functools.partial(chief_or_server, folder), fork.join_the_first)
