"""What gets compiled, that it stays bounded, and that it can be turned off."""

import functools
import gc

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests import oracle
from tests.cases import Case, assert_close, find, step
from tf_syncnorm.core import context, frames

pytestmark = pytest.mark.once


def compiled_functions(function):
    library = function.graph.as_graph_def().library
    return {f.signature.name for f in library.function if f.attr["_XlaMustCompile"].b}


def traced(shape, layers=1):
    stack = [sn.SyncBatchNormalization() for _ in range(layers)]
    for layer in stack:
        layer.build(shape)
    run = tf.function(lambda x: [step(layer, x, x) for layer in stack], autograph=False)
    return run.get_concrete_function(tf.TensorSpec(shape))


@pytest.mark.parametrize("shape", [(2, 5, 5, 6), (None, 5, 5, 6), (None, None, None, 6)])
def test_layers_of_one_shape_share_four_islands(shape):
    assert len(compiled_functions(traced(shape, layers=3))) == 4


def seen_by_xla(signature, shapes):
    """The shapes that the kernels get, which XLA compiles once each."""

    def pieces(x):
        frame = frames.Frame(x, (0, 1, 2), (3,), compiled=True)
        return [tf.shape(piece) for piece in frame.pad(x)]

    run = tf.function(pieces, signature and [tf.TensorSpec(signature)], autograph=False)
    return {tuple(tuple(piece.numpy()) for piece in run(tf.zeros(shape))) for shape in shapes}


def test_an_unknown_batch_is_rounded_up_to_a_few_sizes():
    seen = seen_by_xla((None, 1, 1, 1), [(n, 1, 1, 1) for n in range(65)])
    expected = [*range(9), 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64]
    assert sorted(shape[0] for (shape,) in seen) == expected


def test_a_thousand_image_sizes_make_few_shapes():
    shapes = [(2, height, width, 1) for height in range(32, 64) for width in range(32, 64)]
    seen = seen_by_xla((None, None, None, 1), shapes)
    assert len(seen) <= 16  # Two doublings of four buckets, each with and without a rest.
    assert all(4 * rest[0] <= head[0] for head, rest in seen)


def test_a_new_trace_for_each_size_soon_stops_making_new_shapes():
    seen = seen_by_xla(None, [(1, 1, width, 7) for width in range(65, 128)])
    assert len(seen) <= frames.EXACT_SHAPES + 8


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("signature", "axis"),
    [((None, 3, 4), 2), ((None, None, 4), 2), ((None, 3, None), 1), (None, 2)],
    ids=["batch", "rows", "channels_first", "retraced"],
)
def test_padding_changes_nothing(monkeypatch, signature, axis, masked):
    monkeypatch.setattr(frames, "EXACT_SHAPES", 0)
    rng = np.random.default_rng(0)
    xs = [rng.normal(1e4, 2, (n, 3, 4 if axis == 2 else n + 2)) for n in (0, 9, 11)]
    masks = [[rng.random(np.delete(x.shape, axis)) < 0.7] if masked else None for x in xs]
    found = [Case("", [x], m, options={"axis": axis}) for x, m in zip(xs, masks, strict=True)]
    layer = found[0].layer()
    specs = [tf.TensorSpec(signature)] * 2 + [tf.TensorSpec([None] * 2, tf.bool)] * masked
    run = tf.function(lambda *own: step(layer, *own), signature and specs)
    for case in found:
        layer.set_weights(case.weights)
        case.check(0, run(*case.inputs(0)))


@pytest.mark.parametrize("signature", [(None, 3, 5, 4), (None, None, None, 4)])
def test_padding_changes_nothing_in_group_norm(signature):
    case = Case("", [np.random.default_rng(0).normal(1e4, 2, (9, 3, 5, 4))])
    layer = sn.GroupNormalization(2)
    layer.build(signature)
    layer.set_weights(case.weights[:2])
    run = tf.function(functools.partial(step, layer), autograph=False)
    result = run.get_concrete_function(*[tf.TensorSpec(signature)] * 2)(*case.inputs(0))
    assert_close(result, oracle.group_norm(*case.xs, *case.dys, None, *case.weights[:2], 2))


def assert_right_and_uncompiled():
    case = find("far_from_zero", 1)
    run = tf.function(functools.partial(step, case.layer()), autograph=False)
    case.check(0, run(*case.inputs(0)))
    assert not compiled_functions(run.get_concrete_function(*case.inputs(0)))


@pytest.mark.parametrize("value", ["0", "False "])
def test_compilation_can_be_turned_off(monkeypatch, value):
    monkeypatch.setenv("TF_SYNCNORM_COMPILE", value)
    assert_right_and_uncompiled()


def test_a_mistyped_switch_is_named(monkeypatch):
    monkeypatch.setenv("TF_SYNCNORM_COMPILE", "nope")
    with pytest.raises(ValueError, match="must be 0.*or 1.*TF_SYNCNORM_COMPILE='nope'"):
        sn.ops.moments([[1.0]])


def test_compilation_turns_itself_off_where_xla_cannot_run(monkeypatch):
    def beyond_xla(kind):
        tf.function(tf.strings.as_string, jit_compile=True)(tf.ones(2))

    monkeypatch.setattr(context, "_try_xla", beyond_xla)
    monkeypatch.setattr(context, "_compiles", functools.cache(context._compiles.__wrapped__))
    with pytest.warns(UserWarning, match="XLA cannot run on this CPU.*AsString") as caught:
        assert_right_and_uncompiled()
        assert_right_and_uncompiled()
    assert len(caught) == 1


def fail_to_freeze(layer, x):
    call = tf.function(lambda x: layer(x, training=True)).get_concrete_function(x)
    with pytest.raises(ValueError, match="AssignVariableOp"):
        tf.lite.TFLiteConverter.from_concrete_functions([call]).convert()


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_training_goes_on_after_an_exporter_has_failed_to_freeze_a_graph():
    case = Case("frozen", [np.random.default_rng(0).normal(size=(3, 13))])
    layer = case.layer()
    fail_to_freeze(layer, case.inputs(0)[0])
    case.check(0, tf.function(step)(layer, *case.inputs(0)))
    # The graph that failed is now freed, and no finaliser may raise.
    for _ in range(3):  # Each round frees the functions that those of the last one call.
        gc.collect()
