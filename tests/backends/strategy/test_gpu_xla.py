"""A `jit_compile=True` step under MirroredStrategy on GPUs, executed by tools/tpu_simulator."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import tensorflow as tf

from examples import digits
from tests.support.cases import find, run_on_strategy
from tests.support.compiled import all_reduces, assert_every_replica_matches, stock_network
from tests.support.helpers import distribute
from tf_syncnorm._compat.weights import tf_variable

pytestmark = pytest.mark.newest
once = pytest.mark.once


@functools.cache
def gpus(replicas):
    from tools.tpu_simulator import SimulatedGPUs

    return SimulatedGPUs(replicas)


def check(case, **options):
    strategy = gpus(len(case.xs))
    results = run_on_strategy(strategy, case, **options)
    assert len(results) == len(case.xs)
    for rank, result in results.items():
        case.check(rank, result)
    return all_reduces(strategy.programs[-1])


@pytest.mark.parametrize(
    "name",
    [
        "far_from_zero",
        *(
            pytest.param(name, marks=once)
            for name in ("all_empty", "mask_hides_a_replica", "nan_under_mask_float16", "float64")
        ),
    ],
)
def test_the_compiled_step_holds_one_all_reduce_each_way(name):
    assert check(find(name)) == [[[0, 1]]] * 2


@once
def test_replica_groups_cost_no_more():
    case = replace(find("far_from_zero", 4), options={"replicas_per_group": 2})
    assert check(case) == [[[0, 1, 2, 3]]] * 2


@once
def test_the_check_fails_without_synchronisation():
    with pytest.raises(AssertionError, match="even, replica 0: y"):
        check(find("even"), synchronized=False)
    assert all_reduces(gpus(2).programs[-1]) == []


def test_training_matches_the_stock_layer_on_one_device():
    (images, labels), _ = digits.load()
    strategy = gpus(2)
    with strategy.scope():
        model = digits.network()
    reference = stock_network()

    def train(model, images, labels):
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        variables = list(map(tf_variable, model.trainable_weights))
        for variable, gradient in zip(variables, tape.gradient(loss, variables), strict=True):
            total = tf.distribute.get_replica_context().all_reduce("SUM", gradient)
            variable.assign_sub(0.05 / 16 * total)
        return loss

    compiled = tf.function(functools.partial(train, model), jit_compile=True)
    for batch in np.arange(48).reshape(3, 16):
        shards = [(images[own], labels[own]) for own in np.split(batch, 2)]
        strategy.run(compiled, distribute(strategy, shards))
        train(reference, images[batch], labels[batch])
    assert_every_replica_matches(strategy, model, reference)
    assert len(all_reduces(strategy.programs[-1])) == 3 * 2 + len(model.trainable_weights)
