"""No two layers swap messages, and no wait is nameless. See tests/support/workers/messages.py."""

import copy
import re

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import random_models
from tests.support.helpers import R, built, spread
from tests.support.reports import Reports
from tests.support.workers import checks, messages
from tf_syncnorm.backends import watchdog

ENGINES = ("horovod", "multi_worker")


@pytest.fixture
def world(mirrored):
    return checks.World(None, 0, 2, strategy=mirrored(2))


@pytest.mark.parametrize("check", [*messages.RIGHT, *messages.REFUSED])
def test_in_one_process(world, check):
    (messages.RIGHT | messages.REFUSED)[check](world)


def test_a_replica_that_is_left_waiting_in_one_process_is_named(world, caplog):
    heads = messages.Heads(world)
    with pytest.raises(RuntimeError, match="different number of"):
        world.on_replicas(lambda rank: heads.gradients(rank, [{0: 1, 1: 1}, {1: 1}][rank]))
    assert re.search(f"backward message of 'bn' never had an answer.*{messages.CURE}", caplog.text)


@pytest.mark.parametrize("seed", range(16 if checks.ONCE else 6))
def test_random_models_match_one_device(mirrored, seed):
    world = checks.World(None, 0, 2 + seed % 3, strategy=mirrored(2 + seed % 3))
    random_models.check(world, seed, messages.MODES["eager" if seed % 4 else "function"], sum)


def test_random_models_would_show_a_missing_sync(mirrored, monkeypatch):
    monkeypatch.setattr(sn.backends, "resolve", lambda *_: sn.backends.ReplicaSet())
    with pytest.raises(AssertionError, match="seed 1"):
        random_models.check(checks.World(None, 0, 3, strategy=mirrored(3)), 1, checks.eager, sum)


def test_a_copy_of_a_layer_is_another_layer(mirrored):
    layers = [layer := sn.SyncBatchNormalization(), copy.deepcopy(layer)]
    assert layers[0]._identity is not layers[1]._identity


@pytest.mark.once
def test_a_recomputed_block_claims_no_earlier_weights(world):
    first, second = built(world.strategy), built(world.strategy)

    def replica(x):
        with tf.GradientTape() as tape:
            first(x, training=True)
            y = tf.recompute_grad(lambda x: second(x, training=True))(x)
        assert tape.gradient(y, first.trainable_weights) == [None, None]

    tf.function(lambda: world.strategy.run(replica, (spread(world.strategy, R),)))()


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return Reports(tmp_path_factory, "messages")


@pytest.mark.once
@pytest.mark.processes
@pytest.mark.parametrize(
    "check",
    [f"{engine}/{name}" for engine in ENGINES for job in messages.jobs(engine) for name in job],
)
@pytest.mark.slow
def test_between_processes(reports, check):
    reports.assert_passed(check, ranks=2)


@pytest.mark.once
@pytest.mark.processes
@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.slow
def test_a_layer_that_is_left_waiting_names_itself(reports, engine):
    said = reports.read(f"{engine}/stall", 0)
    assert re.match(f"The backward message of 'boxes' has had no answer.*{messages.CURE}", said)
    assert not reports.failure


@pytest.mark.once
@pytest.mark.parametrize("value", ["5m", "-1", "nan"])
def test_a_mistyped_timeout_is_named(monkeypatch, value):
    monkeypatch.setenv("TF_SYNCNORM_TIMEOUT", value)
    with pytest.raises(ValueError, match=f"number of seconds.*TF_SYNCNORM_TIMEOUT='{value}'"):
        watchdog.Watchdog()


@pytest.mark.once
@pytest.mark.processes
@pytest.mark.slow
def test_the_timeout_ends_a_process_whose_backend_cannot_be_aborted(reports):
    assert reports.read("horovod/timed_out", 0) == 1
