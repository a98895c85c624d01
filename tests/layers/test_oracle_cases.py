"""The shared cases in one process: MirroredStrategy, and one device compiled whole."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.cases import (
    Case,
    assert_close,
    cases,
    find,
    run_on_strategy,
    step,
    step_with_unknown_sizes,
)
from tests.support.helpers import stock_batch_norm
from tf_syncnorm._commands.steps import COMPACT


def each_case(*counts, only=None, whole_on=None):
    """Keras has no part in the number of replicas, so only 2 are tried on both generations.

    The cases outside the compact set are `slow`, except on `whole_on` replicas.
    """

    def marks(case, n):
        slow = case.name not in COMPACT and n != whole_on
        return [pytest.mark.once] * (n != 2) + [pytest.mark.slow] * slow

    found = [
        pytest.param(case, id=f"{case.name}-{n}", marks=marks(case, n))
        for n in counts
        for case in cases(n)
        if only is None or case.name in only
    ]
    return pytest.mark.parametrize("case", found)


def check(mirrored, case, wrap=lambda function: function, **options):
    results = run_on_strategy(mirrored(len(case.xs)), case, wrap, **options)
    assert len(results) == len(case.xs)
    for rank, result in results.items():
        case.check(rank, result)
        for name in ("moving_mean", "moving_variance"):
            np.testing.assert_array_equal(result[name], results[0][name])
    return results


@each_case(1, 2, 3, 4, whole_on=2)
def test_eager_matches_the_oracle(mirrored, kernels, case):
    check(mirrored, case)


@pytest.mark.once
@each_case(2, only=COMPACT)
def test_a_graph_matches_the_oracle(mirrored, kernels, case):
    check(mirrored, case, tf.function)


@pytest.mark.once
@each_case(2)
def test_a_graph_matches_the_oracle_with_unknown_sizes(mirrored, kernels, case):
    check(mirrored, case, tf.function, step=step_with_unknown_sizes)


@pytest.mark.once
@each_case(4)
def test_the_all_reduce_route_matches_the_oracle(mirrored, as_on_gpus, case):
    check(mirrored, case, tf.function)


@pytest.mark.parametrize("name", ["uneven_batches", "far_from_zero", "groups_of_2_nan"])
def test_the_all_reduce_route_matches_the_oracle_as_fit_traces_it(mirrored, as_on_gpus, name):
    traced = []

    def wrap(run):
        traced.append(tf.function(run))
        return lambda values: (traced.append(values), traced[0](values))[1]

    check(mirrored, find(name, 4), wrap, step=functools.partial(step_with_unknown_sizes, axes=[0]))
    graph = traced[0].get_concrete_function(traced[1]).graph
    assert [op.type for op in graph.get_operations()].count("CollectiveReduceV2") == 2 * 4


@pytest.mark.once
@each_case(1, whole_on=1)
def test_a_step_compiled_whole_matches_the_oracle(case):
    layer = case.layer()
    case.check(0, tf.function(lambda *own: step(layer, *own), jit_compile=True)(*case.inputs(0)))


def test_the_check_fails_without_synchronisation(mirrored):
    with pytest.raises(AssertionError, match="even, replica 0: y"):
        check(mirrored, cases(2)[0], synchronized=False)


@pytest.mark.parametrize("name", ["even", "uneven_batches", "mask", "rank_2", "channels_first"])
@pytest.mark.parametrize("replicas", [1, 2, 3, 4])
def test_replicas_match_the_stock_layer_on_one_device(mirrored, name, replicas):
    case = find(name, replicas)
    stock = case.layer(stock_batch_norm)
    joined = (tf.concat(parts, 0) for parts in zip(*map(case.inputs, range(replicas)), strict=True))
    expected = {key: value.numpy() for key, value in step(stock, *joined).items()}

    shards = list(run_on_strategy(mirrored(replicas), case).values())
    result = shards[-1] | {key: tf.concat([s[key] for s in shards], 0) for key in ("y", "dx")}
    result |= {key: sum(s[key] for s in shards) for key in ("dgamma", "dbeta")}
    assert_close(result, expected)


@st.composite
def random_cases(draw):
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    rank, replicas = draw(st.integers(2, 5)), draw(st.integers(1, 4))
    axis = draw(st.integers(-rank, rank - 1))
    channels, masked = draw(st.integers(1, 4)), draw(st.booleans())
    dtype = draw(st.sampled_from(["float32", "float64", "float16", "bfloat16"]))
    offset = draw(st.sampled_from([0, -30, 1000]))
    xs, masks = [], []
    for replica in range(replicas):
        others = [draw(st.integers(0, 3)), *(draw(st.integers(1, 3)) for _ in range(rank - 2))]
        xs.append(rng.normal(offset + replica, 2, np.insert(others, axis % rank, channels)))
        masks.append(rng.random(others) < 0.6 if masked else None)
    per_group = draw(st.sampled_from([None, *(k for k in (1, 2) if replicas % k == 0)]))
    return Case("random", xs, masks, dtype, {"axis": axis, "replicas_per_group": per_group})


@pytest.mark.once
@settings(max_examples=100)
@given(random_cases())
def test_random_cases_eagerly(mirrored, case):
    check(mirrored, case)


@pytest.mark.once
@settings(max_examples=8)
@given(random_cases())
def test_random_cases_in_a_graph(mirrored, case):
    check(mirrored, case, tf.function)
