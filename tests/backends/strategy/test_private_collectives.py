"""The all-reduce beneath a strategy takes our keys, and a function takes values at its call."""

import itertools

import pytest
import tensorflow as tf

from tf_syncnorm.backends import private_captures
from tf_syncnorm.backends.strategy import padded, private_collectives


@pytest.mark.parametrize("way", ["aside", "in_a_loop"])
def test_the_launcher_beneath_a_strategy_adds_with_no_merge_call(mirrored, way):
    def replica():
        context = tf.distribute.get_replica_context()
        own = tf.cast([context.replica_id_in_sync_group], tf.float32)
        if way == "aside":
            return private_collectives.all_sum_aside(context, own)

        def turn(x):
            return [padded.InnerSum(context).all_reduce_for(x, 0)(x)]

        return tf.while_loop(lambda _: True, turn, [own], maximum_iterations=1)[0]

    totals = tf.function(lambda: mirrored(4).run(replica), autograph=False)()
    assert [float(total[0]) for total in totals.values] == [6] * 4


@pytest.mark.parametrize("nested", [False, True])
def test_a_run_of_keys_holds_those_that_tensorflow_would_draw(mirrored, nested):
    # Other tests share this strategy, and would hang if its replicas had drawn unequal numbers.
    for context in mirrored(4).run(tf.distribute.get_replica_context).values:
        check_a_run_of_keys(context, nested)


def check_a_run_of_keys(context, nested):
    def draw():
        run = private_collectives.KeyRun(context)
        keys, unbroken = [run.take() for _ in range(3)], run.is_unbroken
        keys.append(private_collectives.next_key(context))
        assert unbroken and not run.is_unbroken
        return keys

    traced = inner = tf.function(draw, autograph=False)
    if nested:
        traced = tf.function(lambda: inner(), autograph=False)
    keys = [int(key) for _ in range(2) for key in traced()]
    assert keys == list(range(keys[0], keys[0] + 8))


def test_eager_replicas_add_under_a_key_of_ours(mirrored):
    def replica(key):
        context = tf.distribute.get_replica_context()
        own = tf.cast([context.replica_id_in_sync_group], tf.float32)
        drawn = int(private_collectives.next_key(context))
        total = private_collectives.all_sum_eagerly(context, own, key)
        return float(total[0]), int(private_collectives.next_key(context)) - drawn

    for _ in range(2):
        assert (
            mirrored(4).experimental_local_results(mirrored(4).run(replica, (-2,))) == ((6, 1),) * 4
        )


def test_a_function_takes_a_value_anew_at_each_call_even_in_a_loop():
    values, counts = itertools.count(1), []

    def turn(_):
        counts.append(private_captures.drawn_so_far())
        value = private_captures.at_call(lambda: tf.constant(next(values)), tf.int32)
        counts.append(private_captures.drawn_so_far())
        return [value]

    run = tf.function(lambda: tf.while_loop(lambda x: x == 0, turn, [0])[0], autograph=False)
    first = int(run())
    assert (int(run()) > first > 0) and counts == [0, 1]
