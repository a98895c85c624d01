import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import oracle
from tests.support.cases import assert_close, find
from tests.support.helpers import both_modes, gathered, spread

pytestmark = pytest.mark.once


@pytest.mark.parametrize("name", ["uneven_batches", "mask_far_from_zero", "channels_first"])
def test_batch_norm_matches_the_oracle(mirrored, name):
    strategy, case = mirrored(2), find(name)
    weights = [tf.constant(w) for w in case.weights[:2]]

    def replica(x, dy, mask=None):
        with tf.GradientTape() as tape:
            tape.watch([x, weights])
            y, mean, variance = sn.ops.batch_norm(x, *weights, case.axis, mask=mask)
        values = [y, mean, variance, *tape.gradient(y, [x, *weights], dy)]
        return dict(zip(["y", "mean", "variance", "dx", "dgamma", "dbeta"], values, strict=True))

    inputs = strategy.experimental_distribute_values_from_function(
        lambda context: case.inputs(context.replica_id_in_sync_group)
    )
    results = strategy.experimental_local_results(strategy.run(replica, inputs))
    shards, (_, mean, variance) = oracle.batch_norm(
        case.xs, case.dys, case.masks, *case.weights[:2], case.axis
    )
    for result, expected in zip(results, shards, strict=True):
        assert_close(result, expected | {"mean": mean, "variance": variance})


@both_modes
@pytest.mark.parametrize(
    "moments", [sn.ops.moments, lambda x: sn.ops.batch_norm(x)[1:]], ids=["moments", "batch_norm"]
)
def test_moments_have_first_and_second_derivatives(mirrored, wrap, moments):
    strategy, case = mirrored(2), find("uneven_batches")

    def derivatives(moments, x, share):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                mean, variance = moments(x)
                loss = share * tf.reduce_sum(mean**2 * variance)
            first = inner.gradient(loss, x)
            penalty = tf.reduce_sum(first**2)
        return first, outer.gradient(penalty, x)

    xs = spread(strategy, case.xs)
    got = wrap(lambda: strategy.run(lambda x: derivatives(moments, x, 0.5), (xs,)))()

    def textbook(x):
        mean = tf.reduce_mean(x, (0, 1))
        return mean, tf.reduce_mean((x - mean) ** 2, (0, 1))

    expected = derivatives(textbook, tf.constant(np.concatenate(case.xs), tf.float64), 1.0)
    for mine, theirs in zip(got, expected, strict=True):
        np.testing.assert_allclose(gathered(strategy, mine), theirs, atol=1e-5)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="`x` must be floating point"):
        sn.ops.moments([[1, 2]])
    with pytest.raises(ValueError, match="`gamma` needs one value for each of the 2 channels"):
        sn.ops.batch_norm([[1.0, 2.0]], [1.0, 1.0, 1.0])
    with pytest.raises(ValueError, match="`epsilon`"):
        sn.ops.batch_norm([[1.0, 2.0]], epsilon=-1)
    with pytest.raises(ValueError, match="`backend`"):
        sn.ops.moments([[1.0, 2.0]], backend="gloo")
