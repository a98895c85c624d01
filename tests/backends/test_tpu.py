"""The layers under a real TPUStrategy, executed by tools/tpu_simulator."""

import functools
import re
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from examples import digits
from tests.support import oracle
from tests.support.cases import (
    Case,
    assert_close,
    cases,
    depends_on_the_count,
    find,
    run_on_strategy,
    step,
)
from tests.support.compiled import all_reduces, assert_every_replica_matches, stock_network
from tests.support.findings import spread_of, states
from tests.support.helpers import distribute, small_data
from tests.support.recalibration import assert_holds
from tests.support.residual import network
from tests.support.small_models import X, chain, dataset, deep, hidden

pytestmark = pytest.mark.newest
once = pytest.mark.once
EXAMPLE = Path(__file__).parents[2] / "examples/tpu.py"


@functools.cache
def tpu(replicas):
    from tools.tpu_simulator import SimulatedTPU

    return SimulatedTPU(replicas)


def is_padded(program):
    return "#stablehlo.bounds" in program


def run(strategy, function, shards, padded=False):
    """`function` on each replica's arguments. `padded` hides the batch size from the trace."""

    def hide(x):
        return tf.compat.v1.placeholder_with_default(x, [None, *x.shape[1:]]) if padded else x

    def replicate(values):
        return strategy.run(function, tf.nest.map_structure(hide, values, expand_composites=True))

    results = tf.function(replicate, autograph=False)(distribute(strategy, shards))
    return strategy.experimental_local_results(results)


def check(case, **options):
    strategy = tpu(len(case.xs))
    results = run_on_strategy(strategy, case, tf.function, **options)
    assert len(results) == len(case.xs)
    for rank, result in results.items():
        case.check(rank, result)
        for name in ("moving_mean", "moving_variance"):
            np.testing.assert_array_equal(result[name], results[0][name])
    return strategy.programs[-1]


def each_case():
    both_generations = {"even", "last_replica_empty", "mask", "nan", "bfloat16", "groups_of_1"}
    for case in cases(2):
        marks = [] if case.name in both_generations else [once]
        yield pytest.param(case, id=f"{case.name}-2", marks=marks)
    for case in filter(depends_on_the_count, cases(8)):
        marks = [once] if case.name == "groups_of_2_nan" else [once, pytest.mark.slow]
        yield pytest.param(case, id=f"{case.name}-8", marks=marks)


@pytest.mark.parametrize("case", list(each_case()))
def test_matches_the_oracle_with_the_fewest_all_reduces(case):
    program = check(case)
    ranks = np.arange(len(case.xs))
    groups = ranks.reshape(-1, case.options.get("replicas_per_group", len(ranks))).tolist()
    for_moving_statistics = [[ranks.tolist()]] if len(groups) > 1 else []
    assert sorted(all_reduces(program)) == sorted([groups] * 3 + for_moving_statistics)
    assert ("f64" in program) == (case.dtype == "float64")
    assert is_padded(program) == (len({x.shape for x in case.xs}) > 1)


@once
def test_the_check_fails_without_synchronisation():
    with pytest.raises(AssertionError, match="even, replica 0: y"):
        check(find("even"), synchronized=False)
    assert all_reduces(tpu(2).programs[-1]) == []


@once
def test_one_group_of_all_replicas_costs_no_extra_all_reduce():
    assert all_reduces(check(find("even"), replicas_per_group=2)) == [[[0, 1]]] * 3


@once
def test_a_group_size_that_does_not_divide_the_replicas_is_refused():
    with pytest.raises(ValueError, match="replicas_per_group=3"):
        check(find("even", 8), replicas_per_group=3)


@once
@pytest.mark.parametrize(
    "name",
    ["far_from_zero", "mask", "mask_broadcast", "nan_under_mask_bfloat16", "channels_first"],
)
def test_padding_counts_for_nothing(name):
    case, sizes = find(name, 4), (2, 2, 1, 0)

    def short(arrays):
        # With an unknown batch, a compiled step refuses a mask that might cover either end.
        pairs = zip(arrays, sizes, strict=True)
        return [a if a is None else a[:n] if np.ndim(a) > 1 else a[None] for a, n in pairs]

    assert is_padded(check(replace(case, xs=short(case.xs), masks=short(case.masks))))


@once
def test_a_batch_of_padding_alone_leaves_the_statistics_unchanged():
    case = find("all_empty")
    with tpu(2).scope():
        layer = case.layer()
    results = run(tpu(2), lambda *own: step(layer, *own), [case.inputs(0)] * 2, padded=True)
    assert is_padded(tpu(2).programs[-1])
    for rank, result in enumerate(results):
        case.check(rank, result)


@once
def test_the_simulator_fills_the_padding_with_nan():
    from tensorflow.compiler.tf2xla.python import xla

    def sums(x):
        return tf.reduce_sum(x), tf.reduce_sum(xla.remove_dynamic_dimension_size(x, 0))

    results = run(tpu(2), sums, [(np.ones(3, "f4"),), (np.ones(1, "f4"),)])
    np.testing.assert_array_equal(results, [[3, 3], [1, np.nan]])


@once
def test_the_simulator_refuses_a_round_trip_to_the_host():
    with pytest.raises(ValueError, match="round trip to the host"):
        run(tpu(2), lambda x: tf.compat.v1.tpu.outside_compilation(tf.square, x), [(1.0,)] * 2)


@once
def test_second_derivatives_match_one_device():
    case = find("uneven_batches")

    def penalty_gradient(layer, x, dy):
        with tf.GradientTape() as tape:
            tape.watch(x)
            penalty = tf.reduce_sum(step(layer, x, dy)["dx"] ** 2)
        return tape.gradient(penalty, x)

    with tpu(2).scope():
        layer = case.layer()
    shards = [case.inputs(0), case.inputs(1)]
    results = run(tpu(2), lambda *own: penalty_gradient(layer, *own), shards)
    stock = replace(case, dtype="float64").layer(tf.keras.layers.BatchNormalization)
    whole = (tf.cast(tf.concat(parts, 0), tf.float64) for parts in zip(*shards, strict=True))
    assert_close({"dx": tf.concat(results, 0)}, {"dx": penalty_gradient(stock, *whole).numpy()})


def test_the_layer_synchronises_inside_control_flow():
    with tpu(2).scope():
        layer = sn.SyncBatchNormalization(momentum=0.5)
        layer.build((None, 1))

    @tf.function
    def twice(x):
        y = x
        for i in tf.range(3):
            if i > 0:
                y = layer(x, training=True)
        return y

    results = run(tpu(2), twice, [(np.float32([[1], [3]]),), (np.float32([[5], [7]]),)])
    np.testing.assert_allclose(np.ravel(results), [-1.342, -0.447, 0.447, 1.342], atol=1e-3)
    np.testing.assert_allclose(np.ravel(layer.get_weights()[2:]), [3, 4])


def test_inference_runs_no_collective():
    case = find("even")
    with tpu(2).scope():
        layer = case.layer()
    results = run(tpu(2), lambda x: layer(x, training=False), [(x,) for x in case.xs])
    gamma, beta, mean, variance = case.weights
    expected = (np.stack(case.xs) - mean) / np.sqrt(variance + 1e-3) * gamma + beta
    assert_close({"y": results}, {"y": expected})
    assert all_reduces(tpu(2).programs[-1]) == []


@pytest.mark.parametrize(
    ("sizes", "masked", "dtype"),
    [
        pytest.param((2, 2), False, "float32", marks=once),
        pytest.param((3, 1, 0, 2), False, "float32", marks=once),
        ((3, 1), True, "bfloat16"),
    ],
)
def test_group_norm_matches_the_oracle_with_no_collective(sizes, masked, dtype):
    rng, strategy = np.random.default_rng(0), tpu(len(sizes))
    masks = [rng.random((n, 5)) < 0.7 for n in sizes] if masked else None
    case = Case(
        "group_norm",
        [rng.normal(100 if masked else 1e4, 2, (n, 5, 6)) for n in sizes],
        masks,
        dtype,
    )
    with strategy.scope():
        layer = sn.GroupNormalization(2, dtype="mixed_bfloat16" if masked else dtype)
        layer.build((None, 5, 6))
    layer.set_weights(case.weights[:2])
    shards = list(map(case.inputs, range(len(sizes))))
    results = run(strategy, lambda *own: step(layer, *own), shards)
    for result, *shard in zip(results, case.xs, case.dys, case.masks, strict=True):
        assert_close(result, oracle.group_norm(*shard, *case.weights[:2], 2), dtype)
    assert all_reduces(strategy.programs[-1]) == []
    assert "f64" not in strategy.programs[-1]


def test_fit_matches_the_stock_layer_on_one_device():
    (images, labels), _ = digits.load()
    strategy, sizes = tpu(8), np.array([4, 4, 1])
    # Keras averages the loss within each replica. These weights undo that for the last batch,
    # whose shards hold 4, 4, 1, 0, 0, 0, 0 and 0 images.
    weights = np.concatenate([np.ones(96), np.repeat(sizes * 8 / 9, sizes)]).astype("f4")

    def batches(weights):
        data = images[:105], labels[:105], weights
        return tf.data.Dataset.from_tensor_slices(data)

    def fit(model, data):
        loss = tf.keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(tf.keras.optimizers.SGD(0.05), loss, jit_compile=False, steps_per_execution=2)
        model.fit(data, steps_per_epoch=4, verbose=0)
        return model

    with strategy.scope():
        shards = strategy.distribute_datasets_from_function(lambda _: batches(weights).batch(4))
        model = fit(digits.network(), shards)
    reference = fit(stock_network(), batches(np.ones_like(weights)).batch(32))
    assert int(model.optimizer.iterations.numpy()) == 4
    assert_every_replica_matches(strategy, model, reference)
    program = strategy.programs[-1]
    assert is_padded(program)
    assert "f64" not in program
    # Three for each layer and one for each gradient. Keras's counters and loss add scalar ones.
    types = re.findall(r'"stablehlo\.all_reduce".*?\}\) : \(tensor<(.*?)>', program, re.DOTALL)
    floating = [kind for kind in types if kind.endswith("xf32")]
    assert len(floating) == 3 * 3 + len(model.trainable_weights)
    assert all(groups == [list(range(8))] for groups in all_reduces(program))


@pytest.mark.parametrize(
    ("per_group", "form", "rows", "ends"),
    [
        # After a batch of 16, the last one's shards hold 4, 4, 4 and 2 rows, or 1, 1, 1 and 0.
        pytest.param(None, "dataset", 30, [16], id="one_short_shard"),
        pytest.param(2, "generator", 30, [8, 16, 24], id="groups", marks=once),
        pytest.param(2, "dataset", 19, [8, 16, 18], id="groups_with_an_empty_shard", marks=once),
    ],
)
def test_recalibrate_matches_numpy_with_a_short_last_batch(per_group, form, rows, ends):
    x = X[:rows]
    with tpu(4).scope():
        model = deep(replicas_per_group=per_group)
    sn.recalibrate(model, dataset(x, 16) if form == "dataset" else iter([x[:16], x[16:]]))
    assert is_padded(tpu(4).programs[-1])
    assert "f64" not in tpu(4).programs[-1]
    assert_holds(model.layers[0], x)
    assert_holds(model.layers[-1], hidden(np.split(x, ends)))


def test_check_counts_the_replicas_and_measures_a_short_batch_without_float64():
    with tpu(4).scope():
        model = chain(
            sn.SyncBatchNormalization(),
            sn.SyncBatchNormalization(replicas_per_group=2),
            tf.keras.layers.BatchNormalization(synchronized=True),
            tf.keras.layers.BatchNormalization(),
        )
    earlier = len(tpu(4).programs)
    report = sn.check(model, dataset(X[:30], 16))
    assert [replicas for _, replicas in states(report).values()] == [4, 2, 4, 1]
    assert len(report.findings) == 1
    wanted = spread_of([np.split(X[:16], 4), np.split(X[16:30], [4, 8, 12])])
    assert report.layers[0].spread == pytest.approx(wanted, rel=1e-4)
    programs = tpu(4).programs[earlier:]
    assert all(all_reduces(program) and "f64" not in program for program in programs)
    assert is_padded(programs[-1])


def test_recalibrate_names_what_it_cannot_trace():
    class Twice(tf.keras.layers.Wrapper):
        def call(self, x, training=None):
            def turn(x):
                return [self.layer(x, training=training)]

            return tf.while_loop(lambda _: True, turn, [x], maximum_iterations=2)[0]

    with tpu(2).scope():
        looped, plain = chain(Twice(sn.SyncBatchNormalization(name="inner"))), deep()
    with pytest.raises(ValueError, match="'inner' sees inside.*unroll=True"):
        sn.recalibrate(looped, X)
    with pytest.raises(ValueError, match="incompatible with the layer"):
        sn.recalibrate(plain, X[:, :2])


@once
def test_the_example_names_the_package_that_a_tpu_needs(monkeypatch):
    def no_tpu(name):
        raise ValueError("No TPU.")

    # The real resolver would look for a cloud's metadata server.
    monkeypatch.setattr(tf.distribute.cluster_resolver, "TPUClusterResolver", no_tpu)
    monkeypatch.setitem(sys.modules, "digits", digits)
    connect = runpy.run_path(str(EXAMPLE))["connect"]
    with pytest.raises(RuntimeError, match="install `tensorflow-tpu`.*--simulate"):
        connect("local")


@pytest.mark.slow
@once
def test_the_example_learns_in_the_simulator(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--simulate", "--epochs", "3"])
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    monkeypatch.setitem(sys.modules, "digits", digits)
    policy = tf.keras.mixed_precision.global_policy()
    try:
        program = runpy.run_path(str(EXAMPLE), run_name="__main__")["strategy"].programs[0]
    finally:
        tf.keras.mixed_precision.set_global_policy(policy)
    assert float(capsys.readouterr().out.rpartition("Test accuracy:")[2]) > 0.85
    assert "bf16" in program
    assert "f64" not in program


@once
def test_fit_with_recomputed_fused_blocks_matches_the_plain_model_on_one_device():
    strategy, data = tpu(2), tf.data.Dataset.from_tensor_slices(small_data(8))

    def fit(model, data):
        model.compile(tf.keras.optimizers.SGD(0.05), "mse", jit_compile=False)
        model.fit(data.batch(4, drop_remainder=True), verbose=0)
        return model

    with strategy.scope():
        model = fit(network(sn.Recompute), data)
    assert_every_replica_matches(strategy, model, fit(network(lambda block: block), data))
    assert "f64" not in strategy.programs[-1]
