"""The route that GPUs take in one process, here on logical CPUs."""

import sys
import threading

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import orders
from tests.support.cases import assert_close, find, run_on_strategy, step
from tests.support.helpers import (
    KERAS_3,
    Counting,
    built,
    distribute,
    keras,
    small_data,
    small_model,
    stock_batch_norm,
)
from tests.support.workers import checks, messages
from tf_syncnorm._commands import clusters
from tf_syncnorm.backends.strategy import devices, private_collectives
from tools.bench.timing import heap_mb

pytestmark = [pytest.mark.once, pytest.mark.private]


@pytest.mark.skipif(sys.platform != "linux", reason="It asks glibc.")
@pytest.mark.parametrize("leaky", [False, True])
@pytest.mark.slow
def test_the_heap_stays_flat(mirrored, as_on_gpus, monkeypatch, leaky):
    """TensorFlow's own keys show that this can see a leak."""
    if leaky:
        monkeypatch.setattr(private_collectives, "kept_key", private_collectives.next_key)
    strategy, x = mirrored(4), tf.ones((2, 1))
    layers = [built(strategy) for _ in range(10)]
    run = tf.function(lambda: strategy.run(lambda: [step(layer, x, x)["dx"] for layer in layers]))
    sizes = []
    for steps in (20, 100):
        for _ in range(steps):
            run()
        sizes.append(heap_mb())
    assert (sizes[1] - sizes[0] > 0.5) == leaky


class Steps:
    def __init__(self, strategy):
        self.strategy, self.case = strategy, find("even", 4)
        with strategy.scope():
            layer = self.case.layer()
        self.inputs = distribute(strategy, list(zip(self.case.xs, self.case.dys, strict=True)))

        def replica(x, dy, factor):
            own = tf.distribute.get_replica_context().replica_id_in_sync_group == 3
            x = tf.debugging.check_numerics(x * tf.where(own, factor, 1.0), "x")
            return step(layer, x, dy)["dx"]

        self.run = tf.function(lambda factor: strategy.run(replica, (*self.inputs, factor)))

    def check(self, dxs):
        for dx, wanted in zip(dxs.values, self.case.expected(), strict=True):
            np.testing.assert_allclose(dx, wanted["dx"], atol=1e-4)


def test_a_step_that_is_called_twice_in_one_function_or_on_two_threads(mirrored, as_on_gpus):
    steps, one = Steps(mirrored(4)), tf.constant(1.0)
    twice = tf.function(lambda: [steps.run(one), steps.run(one)])
    for _ in range(3):
        for dxs in (*twice(), steps.run(one)):
            steps.check(dxs)
    thread = threading.Thread(target=lambda: found.append(steps.run(one)))
    found = []
    thread.start(), thread.join()
    steps.check(found[0])


def test_the_keys_of_a_step_that_failed_serve_again(mirrored, as_on_gpus):
    steps = Steps(mirrored(4))
    for _ in range(3):
        steps.check(steps.run(tf.constant(1.0)))
        with pytest.raises(tf.errors.OpError):
            steps.run(tf.constant(np.nan))


def test_it_trains_through_all_reduce_if_the_strategy_has_no_launcher(
    mirrored, as_on_gpus, monkeypatch
):
    def moved(context):
        raise AttributeError("_launchers")

    contexts = mirrored(4).run(
        lambda: private_collectives.available(tf.distribute.get_replica_context())
    )
    assert all(mirrored(4).experimental_local_results(contexts))
    monkeypatch.setattr(private_collectives, "_launcher", moved)
    case = find("uneven_batches", 4)
    for rank, result in run_on_strategy(mirrored(4), case, tf.function).items():
        case.check(rank, result)


@pytest.mark.parametrize("ordered", [True, False])
def test_a_custom_backends_messages_have_one_order_in_all_graphs(monkeypatch, ordered):
    Counting().all_sum = lambda x: tf.numpy_function(lambda x: x, [x], x.dtype)
    if not ordered:
        monkeypatch.setattr("tf_syncnorm.backends.private_ordering._take_turn", lambda _: None)
    world = checks.World(None, 0, 1, backend="counting")
    for forms in messages.FORMS:
        models = messages.Heads(world).models
        calls = [form(model) for form, model in zip(forms, models, strict=False)]

        def slopes(x, calls=calls):
            with tf.GradientTape() as tape:
                tape.watch(x)
                ys = [call(x) for call in calls]
            return tape.gradient(ys, x)

        concrete = tf.function(slopes, autograph=False).get_concrete_function(tf.ones((2, 3, 4)))
        pairs, senders = orders.unordered(concrete)
        assert senders >= 4 and bool(pairs) != ordered


@pytest.mark.parametrize("form", [messages.in_a_function, messages.in_a_loop])
def test_ordering_the_messages_leaves_second_derivatives_of_inner_graphs_right(form):
    Counting()
    case = find("even", 1)
    ours, stock = form(case.layer(backend="counting")), case.layer(stock_batch_norm)
    x, _ = case.inputs(0)
    found = tf.function(messages.curvature, autograph=False)(ours, x)
    assert_close({0: found}, {0: messages.curvature(messages.plainly(stock), x).numpy()})


@pytest.mark.parametrize(
    ("workers", "parts", "cause"),
    [(True, None, "between workers"), (False, [1, 2], "logical parts"), (False, None, None)],
)
def test_xla_is_refused_on_logical_gpus_and_between_workers(monkeypatch, workers, parts, cause):
    strategy = tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"])
    layer = built(strategy)
    monkeypatch.setattr(devices, "spans_processes", lambda _: workers)
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda _: ["a card"])
    monkeypatch.setattr(tf.config, "get_logical_device_configuration", lambda _: parts)
    compiled = tf.function(lambda: layer(tf.ones((2, 1)), training=True), jit_compile=True)
    trace = tf.function(lambda: strategy.run(compiled)).get_concrete_function
    if cause is None:
        assert trace() and clusters.Cluster(strategy).compiling_obstacle is None
        return
    assert cause in clusters.Cluster(strategy).compiling_obstacle
    with pytest.raises(RuntimeError, match=f"{cause}.*jit_compile=False"):
        trace()


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no such option.")
def test_another_replicas_error_gets_no_false_cause(mirrored, caplog):
    with mirrored(2).scope():
        model = small_model(sn.SyncBatchNormalization)
        model.compile(keras.optimizers.SGD(gradient_accumulation_steps=2), "mse")
    with pytest.raises(RuntimeError, match="merge_call"):
        model.fit(*small_data(), verbose=0)
    assert "reduce_sum" not in caplog.text


def test_check_under_srun_does_not_check_each_task_alone(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setitem(sys.modules, "horovod.tensorflow", None)
    with pytest.raises(SystemExit, match="SLURM_STEP_NUM_TASKS.*install-horovod.*TF_CONFIG"):
        clusters.connect(None, None)
