"""Every way of differentiating gives what it gives on the textbook formula, and leaks nothing."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.cases import find
from tests.support.derivatives import jacobian, standardised
from tests.support.helpers import (
    KERAS_3,
    Counting,
    R,
    assert_same_weights,
    both_modes,
    built,
    gathered,
    keras,
    keras_3_before,
    small_model,
    spread,
    trained,
)

X, V, W = tf.unstack(tf.random.stateless_normal((3, 9, 3, 4), (0, 0), dtype=tf.float64))
GAMMA = np.linspace(0.5, 2, 4)


def subjects(kind):
    """One of our functions of x, and the textbook's."""
    if kind == "moments":
        return (lambda x: x * sum(sn.ops.moments(x))), (lambda x: x * sum(_moments(x)))
    options = {"dtype": "float64", "gamma_initializer": keras.initializers.Constant(GAMMA.tolist())}
    if kind == "group":
        layer, axes = sn.GroupNormalization(1, **options), (1, 2)
    else:
        Counting()
        backend = "counting" if kind == "with_headers" else "auto"
        layer, axes = sn.SyncBatchNormalization(backend=backend, **options), (0, 1)
    layer.build(X.shape)
    return (lambda x: layer(x, training=True)), (lambda x: standardised(x, axes) * GAMMA)


def _moments(x):
    mean = tf.reduce_mean(x, (0, 1))
    return mean, tf.reduce_mean((x - mean) ** 2, (0, 1))


def reverse(f):
    def pulled(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(f(x))
        return tape.gradient(y, x, V)

    return pulled


def forward(f):
    def pushed(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ensure_shape(W + 0 * x, x.shape)) as accumulator:
            y = tf.sin(f(x))
        return accumulator.jvp(y)

    return pushed


def mapped(f):
    return lambda x: tf.vectorized_map(f, tf.stack([x, x * x]))[1]


def inner_function(f):
    return tf.function(f, [tf.TensorSpec((None, None, 4), tf.float64)], autograph=False)


WAYS = {
    "forward": forward,
    "jacobian": jacobian,
    "reverse_over_reverse": lambda f: reverse(reverse(f)),
    "forward_over_reverse": lambda f: forward(reverse(f)),
    "reverse_over_forward": lambda f: reverse(forward(f)),
    "forward_over_forward": lambda f: forward(forward(f)),
    "third_order": lambda f: reverse(reverse(reverse(f))),
    "around_vectorized_map": lambda f: reverse(mapped(f)),
    "inside_vectorized_map": lambda f: mapped(reverse(f)),
}
each_kind = pytest.mark.parametrize("kind", ["batch", "group", "moments"])


def assert_like_the_textbook(kind, way, wrap):
    ours, textbook = subjects(kind)
    expected = way(textbook)(X)
    assert np.abs(expected).max() > 0.1
    np.testing.assert_allclose(wrap(way(ours))(X), expected, rtol=1e-7, atol=1e-9)


@pytest.mark.once
@each_kind
@pytest.mark.parametrize("way", WAYS)
def test_eagerly(kind, way):
    assert_like_the_textbook(kind, WAYS[way], lambda f: f)


@pytest.mark.once
@pytest.mark.parametrize("kind", ["batch", "group"])
@pytest.mark.parametrize(
    "way", [w for w in WAYS if w not in ("third_order", "forward_over_forward")]
)
def test_in_a_function_with_unknown_sizes(kind, way):
    assert_like_the_textbook(kind, WAYS[way], inner_function)


@pytest.mark.once
@pytest.mark.parametrize("way", ["forward", "jacobian", "around_vectorized_map"])
def test_from_outside_a_function(way):
    assert_like_the_textbook("group", lambda f: WAYS[way](inner_function(f)), lambda f: f)


@pytest.mark.once
@pytest.mark.parametrize("way", ["forward", "reverse_over_reverse"])
def test_from_outside_a_function_with_headers(way):
    assert_like_the_textbook("with_headers", lambda f: WAYS[way](inner_function(f)), lambda f: f)


@pytest.mark.once
@pytest.mark.parametrize("way", ["forward", "reverse_over_reverse", "around_vectorized_map"])
def test_in_a_step_compiled_whole(way):
    assert_like_the_textbook("group", WAYS[way], lambda f: tf.function(f, jit_compile=True))


@pytest.mark.once
def test_symbolic_gradients():
    ours, textbook = subjects("batch")
    (dx,) = tf.function(lambda x: tf.gradients(tf.sin(ours(x)), x, V))(X)
    np.testing.assert_allclose(dx, reverse(textbook)(X), atol=1e-9)


@pytest.mark.once
def test_a_loaded_graph_is_differentiated_through_its_ops(tmp_path):
    module = tf.Module()
    module.run = inner_function(lambda x: sn.ops.batch_norm(x, GAMMA)[0])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(reverse(loaded.run)(X), reverse(subjects("batch")[1])(X), atol=1e-9)


@both_modes
def test_forward_mode_spans_the_replicas(mirrored, wrap):
    strategy, case = mirrored(2), find("uneven_batches")
    layer = built(strategy, (None, 3, 4))

    def push(f, x, tangent):
        with tf.autodiff.ForwardAccumulator(x, tangent) as accumulator:
            y = f(x)
        return accumulator.jvp(y)

    inputs = spread(strategy, case.xs), spread(strategy, case.dys)
    got = wrap(lambda: strategy.run(push, (lambda x: layer(x, training=True), *inputs)))()
    whole = (tf.constant(np.concatenate(a), tf.float64) for a in (case.xs, case.dys))
    expected = push(lambda x: standardised(x, (0, 1)), *whole)
    np.testing.assert_allclose(gathered(strategy, got), expected, atol=1e-5)


def test_vectorising_under_a_strategy_names_the_cure(mirrored):
    strategy = mirrored(2)
    layer = built(strategy)
    rows = jacobian(lambda x: layer(x, training=True)[None])
    with pytest.raises(RuntimeError, match="once for each row"):
        tf.function(lambda: strategy.run(rows, (spread(strategy, R),)))()


def test_a_collective_that_has_lost_its_gradient_is_an_error():
    Counting()
    with pytest.raises(LookupError, match="Open the tape inside the mapped function"):
        reverse(mapped(lambda x: sn.ops.batch_norm(x, backend="counting")[0]))(X)


NORMS = {"batch": sn.SyncBatchNormalization, "group": lambda: sn.GroupNormalization(2)}


NORMS["with_headers"] = lambda: sn.SyncBatchNormalization(backend="counting")


@pytest.mark.parametrize("kind", NORMS)
def test_fit_trains_under_check_numerics(kind):
    Counting()
    tf.debugging.enable_check_numerics()
    try:
        checked = trained(small_model(NORMS[kind]))
        with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
            checked(np.full((4, 4, 4, 2), np.nan, "f4"))
    finally:
        tf.debugging.disable_check_numerics()
    assert_same_weights(checked, trained(small_model(NORMS[kind])))


@pytest.mark.parametrize(
    ("kind", "replicas", "jit_compile"),
    [("batch", 1, False), ("batch", 1, True), ("batch", 2, False), ("group", 1, False)],
)
@pytest.mark.slow
def test_a_deleted_model_is_freed(mirrored, kind, replicas, jit_compile):
    def slopes(model):
        with tf.GradientTape() as tape:
            y = model(tf.ones((2, 4, 4, 2)), training=True)
        return tape.gradient(y, model.trainable_weights)

    def train():
        with (mirrored(2) if replicas == 2 else tf.distribute.get_strategy()).scope():
            model = small_model(NORMS[kind])
            if keras_3_before(16) or (replicas == 1 and tf.__version__.startswith("2.15.")):
                # There, `fit` itself keeps the model, with the stock layer too.
                run = tf.function(slopes, autograph=False, jit_compile=jit_compile)
                run = run if replicas == 1 else slopes
                tf.distribute.get_strategy().run(run, (model,))
            else:
                trained(model, jit_compile=jit_compile)
        kernel = model.weights[0].value if KERAS_3 else model.weights[0]
        return weakref.ref(getattr(kernel, "values", [kernel])[0].handle)

    handle = train()
    keras.backend.clear_session()
    for _ in range(3):
        gc.collect()
    assert handle() is None
