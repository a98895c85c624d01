"""Which kernels a call uses, and that no saved file holds a native op."""

import sys

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.cases import find, run_on_strategy, step
from tests.support.derivatives import jacobian, penalty_gradient, slope, standardised
from tests.support.helpers import KERAS_3, Counting, small_model, stock_batch_norm, trained
from tf_syncnorm._compat import private
from tf_syncnorm._compat.weights import tf_variable
from tf_syncnorm.core import choice, ordinary
from tf_syncnorm.core.native import ops as native
from tools.bench.timing import heap_mb
from tools.launch import PYTHON, run

NORMS = {"batch": sn.SyncBatchNormalization, "group": lambda **o: sn.GroupNormalization(2, **o)}
each_norm = pytest.mark.parametrize("kind", NORMS)
X = tf.random.stateless_normal((3, 5, 4), (0, 0))


def native_ops(concrete):
    graph = concrete.graph.as_graph_def()
    nodes = (*graph.node, *(node for f in graph.library.function for node in f.node_def))
    return sorted(node.op.removeprefix("SyncNorm") for node in nodes if "SyncNorm" in node.op)


def trace(layer, run=step, x=X, **options):
    layer.build(x.shape)
    return tf.function(
        lambda x: run(layer, x, x), autograph=False, **options
    ).get_concrete_function(x)


@each_norm
def test_a_step_under_a_tape_is_four_native_ops(kind):
    apply = "ApplyAndMove" if kind == "batch" else "Apply"
    assert native_ops(trace(NORMS[kind]())) == [
        apply,
        "BackwardApply",
        "BackwardSums",
        "Statistics",
    ]


@each_norm
def test_all_else_is_ordinary_ops(kind, monkeypatch):
    assert not native_ops(trace(NORMS[kind](), jit_compile=True))
    assert not native_ops(trace(NORMS[kind](dtype="float64"), x=tf.cast(X, tf.float64)))
    assert not native_ops(trace(NORMS[kind](), lambda layer, x, _: layer(x, training=True)))
    monkeypatch.setattr(private, "get_server_def", lambda: "a cluster")
    assert not native_ops(trace(NORMS[kind]()))


@each_norm
def test_a_function_that_ran_under_a_tape_can_be_called_from_a_compiled_one(kind):
    layer = NORMS[kind]()
    layer.build(X.shape)
    inner = function(lambda x: layer(x, training=True))
    wanted = slope(inner)(X)
    assert native_ops(inner.get_concrete_function(X))
    np.testing.assert_allclose(tf.function(slope(inner), jit_compile=True)(X), wanted, atol=1e-5)
    compiled = tf.function(lambda x: inner(x), jit_compile=True)
    np.testing.assert_allclose(compiled(X), inner(X), atol=1e-5)


def test_only_a_function_with_native_ops_is_traced_again_for_xla():
    layer, traces = NORMS["group"](), []
    layer.build(X.shape)
    inner = function(lambda x: layer(x, training=True))
    slope(inner)(X)
    outer = function(lambda x: inner(x))
    assert native_ops(outer.get_concrete_function(X))
    assert not native_ops(tf.function(lambda: outer(X), jit_compile=True).get_concrete_function())

    unrelated = tf.function(lambda x: traces.append(x) or x + 1, jit_compile=True, autograph=False)
    function(lambda x: unrelated(unrelated(unrelated(x)))).get_concrete_function(X)
    assert len(traces) == 1


@each_norm
def test_fit_runs_the_native_ops(kernels, kind):
    trained(small_model(NORMS[kind]), jit_compile=False)


@pytest.mark.once
@pytest.mark.parametrize("name", ["far_from_zero", "groups_of_1", "parallel_lists_float16"])
def test_replicas_with_different_kernels_train_together(mirrored, monkeypatch, name):
    def by_replica(_):
        return (native, ordinary)[int(tf.distribute.get_replica_context().replica_id_in_sync_group)]

    assert choice.obstacle("CPU:0") is None
    monkeypatch.setattr(choice, "kernels_for", by_replica)
    # With headers, as between processes.
    monkeypatch.setattr(sn.backends.strategy.InProcess, "remote", True)
    case = find(name)
    for rank, result in run_on_strategy(mirrored(2), case).items():
        case.check(rank, result)


@pytest.mark.once
def test_a_tensor_that_was_read_from_the_moving_statistics_keeps_its_value():
    case = find("even", 1)
    layer = case.layer()
    before = tf.convert_to_tensor(layer.moving_mean)
    case.check(0, step(layer, *case.inputs(0)))
    np.testing.assert_array_equal(before, case.weights[2])


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no stateless call.")
def test_a_stateless_call_returns_the_moving_statistics_and_leaves_them():
    case = find("even", 1)
    layer = case.layer()
    state = layer.trainable_variables, layer.non_trainable_variables
    _, (mean, _) = layer.stateless_call(*state, case.inputs(0)[0], training=True)
    np.testing.assert_allclose(mean, case.expected()[0]["moving_mean"], rtol=1e-5)
    np.testing.assert_array_equal(layer.moving_mean, case.weights[2])


class Trainer(tf.Module):
    def __init__(self, kind):
        self.layer = NORMS[kind]()
        self.layer.build(X.shape)
        self.variables_ = [tf_variable(weight) for weight in self.layer.weights]

    @tf.function(input_signature=[tf.TensorSpec(X.shape)])
    def train(self, x):
        return step(self.layer, x, x * x)["dx"]


@each_norm
def test_a_training_step_that_has_run_is_saved_in_ordinary_ops(kind, tmp_path):
    trainer = Trainer(kind)
    expected = trainer.train(X)
    assert native_ops(trainer.train.get_concrete_function())
    tf.saved_model.save(trainer, str(tmp_path), signatures={"train": trainer.train})
    assert b"SyncNorm" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(loaded.train(X), expected, atol=1e-5)


@each_norm
def test_a_trace_with_native_ops_is_refused_with_the_cure(kind, tmp_path):
    trainer = Trainer(kind)
    with pytest.raises(ValueError, match="Save the `tf.function` itself"):
        tf.saved_model.save(trainer, str(tmp_path), trainer.train.get_concrete_function())
    assert not (tmp_path / "saved_model.pb").exists()


@each_norm
def test_a_recomputed_block_takes_native_ops_only_under_a_tape(kind, tmp_path):
    holder = tf.Module()
    holder.layer = NORMS[kind]()
    block = tf.recompute_grad(lambda x: holder.layer(x, training=True))
    taped = trace(holder.layer, lambda *args: step(*args, through=lambda _, x: block(x)))
    assert native_ops(taped).count("Statistics") == 2
    serve = tf.function(block, autograph=False).get_concrete_function(X)
    assert not native_ops(serve)
    if KERAS_3:  # A `tf.Module` does not find the variables of its layers.
        holder.weights = list(map(tf_variable, holder.layer.weights))
    tf.saved_model.save(holder, str(tmp_path), serve)
    (y,) = tf.saved_model.load(str(tmp_path)).signatures["serving_default"](X).values()
    np.testing.assert_allclose(y, block(X), atol=1e-5)


def pushed(f):
    def run(x):
        with tf.autodiff.ForwardAccumulator(x, tf.cos(x)) as accumulator:
            y = f(x)
        return accumulator.jvp(y)

    return run


def function(f):
    return tf.function(f, autograph=False)


HIGHER = {
    "eager": lambda f: penalty_gradient(f, slope),
    "graph": lambda f: function(penalty_gradient(f, slope)),
    "around_a_function": lambda f: penalty_gradient(function(f), slope),
    "forward_over_reverse": lambda f: function(pushed(slope(f))),
    "forward": lambda f: function(pushed(f)),
    "jacobian": lambda f: function(penalty_gradient(f, jacobian)),
    "jacobian_compiled": lambda f: tf.function(penalty_gradient(f, jacobian), jit_compile=True),
}
SAME_AS = {"graph": "eager", "around_a_function": "eager", "jacobian_compiled": "jacobian"}


@pytest.mark.once
@pytest.mark.parametrize(
    ("kind", "way"),
    [(k, w) for k in (*NORMS, "with_headers") for w in HIGHER if k in NORMS or "jacobian" not in w],
)
def test_higher_derivatives_in_float32(kind, way):
    Counting()
    layer = NORMS.get(kind, lambda: sn.SyncBatchNormalization(backend="counting"))()
    layer.build(X.shape)

    def textbook(x):
        if kind != "group":
            return standardised(x, (0, 1))
        return tf.reshape(standardised(tf.reshape(x, (3, 5, 2, 2)), (1, 3)), x.shape)

    expected = HIGHER[SAME_AS.get(way, way)](textbook)(tf.cast(X, tf.float64))
    found = HIGHER[way](lambda x: layer(x, training=True))(X)
    np.testing.assert_allclose(found, expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.once
@pytest.mark.skipif(sys.platform != "linux", reason="It asks glibc.")
@pytest.mark.slow
def test_traces_with_new_shapes_leave_no_more_behind_than_the_stock_layers():
    def growth(layer):
        layer.build((None, None, 4))
        for width in range(1, 46):
            function(lambda x: step(layer, x, x))(tf.ones((2, width, 4)))
            if width == 5:
                start = heap_mb()
        return heap_mb() - start

    ours, stock = growth(sn.SyncBatchNormalization()), growth(stock_batch_norm())
    assert ours < stock + 1


NUMPY_BEHAVIOUR = """
import os, tensorflow as tf
tf.experimental.numpy.experimental_enable_numpy_behavior(dtype_conversion_mode="all")
from tests.support.cases import find, step_with_unknown_sizes
from tests.support.helpers import Counting
Counting()
for os.environ["TF_SYNCNORM_COMPILE"] in "10":
    for name, backend in ("even", "auto"), ("mask", "counting"), ("float16", "counting"):
        case = find(name, 1)
        layer = case.layer(backend=backend)
        case.check(0, tf.function(step_with_unknown_sizes)(layer, *case.inputs(0)))
"""


@pytest.mark.once
@pytest.mark.processes
@pytest.mark.slow
def test_it_trains_under_numpy_behaviour():
    assert "without its native ops" not in run(PYTHON, "-c", NUMPY_BEHAVIOUR)


def test_check_says_which_kernels_run_and_why(monkeypatch):
    def said(model):
        report = sn.check(model)
        return report.kernels, str(report)

    model = small_model(NORMS["batch"])
    assert said(model)[0] == "native" and "Kernels: native. They are built" in said(model)[1]
    assert said(small_model(stock_batch_norm))[0] == "ordinary"
    model.compile("sgd", "mse", jit_compile=True)
    assert "Kernels: ordinary. XLA compiles" in said(model)[1]
    monkeypatch.setenv("TF_SYNCNORM_COMPILE", "0")
    assert "Kernels: ordinary. TF_SYNCNORM_COMPILE=0" in said(small_model(NORMS["group"]))[1]
