"""Each private part of TensorFlow that the layers lean on still says what we take it to say."""

import functools
import re

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, keras
from tf_syncnorm._compat import effects, gradients, placement, private, stack, tracing
from tools.launch import PYTHON, ROOT, run


def under_a_tape(f):
    with tf.GradientTape():
        f()


def recomputed(f):
    with tf.GradientTape() as tape:
        tape.watch(x := tf.ones(1))
        y = tf.recompute_grad(lambda x: (f(), x * x)[1])(x)
    tape.gradient(y, x)


@pytest.mark.parametrize(
    ("question", "situation"),
    [
        (tracing.in_xla, lambda f: tf.function(f, jit_compile=True).get_concrete_function()),
        (tracing.recording, under_a_tape),
        (
            tracing.under_tape,
            lambda f: under_a_tape(tf.recompute_grad(lambda: (f(), tf.ones(1))[1])),
        ),
        (stack.recomputing, recomputed),
        (
            stack.in_custom_gradient,
            lambda f: tf.function(tf.recompute_grad(lambda x: (f(), x)[1]))(tf.ones(1)),
        ),
        (
            stack.reuses_trace,
            lambda f: tf.recompute_grad(tf.function(lambda x: (f(), x)[1]))(tf.ones(1)),
        ),
        (stack.vectorizing, lambda f: tf.vectorized_map(lambda x: (f(), x)[1], tf.ones(2))),
    ],
)
def test_a_situation_is_recognised(question, situation):
    answers = []

    def ask():
        answers.append(question())

    tf.function(ask)()
    situation(ask)
    assert (answers[0], answers[-1]) == (False, True)


def move(monkeypatch, *names):
    for name in names:
        monkeypatch.delitem(vars(private), name, raising=False)
        monkeypatch.setitem(private.PATHS, name, "tensorflow:moved")


@pytest.mark.parametrize("name", ["tapes_paused", "resume_tapes", "pause_tapes"])
def test_group_norm_infers_under_a_paused_tape_if_one_private_part_has_moved(monkeypatch, name):
    move(monkeypatch, name)
    layer, x = sn.GroupNormalization(1, epsilon=1e-9), tf.constant([[1.0, 3.0]])
    with tf.GradientTape(), effects.unrecorded():
        assert not tracing.under_tape()
        np.testing.assert_allclose(layer(x), [[-1, 1]], atol=1e-6)


def infer(layer, x, jit_compile=None, **arguments):
    signature = [tf.TensorSpec([None, *x.shape[1:]])]
    return tf.function(lambda x: layer(x, **arguments), signature, jit_compile=jit_compile)(x)


@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("rows", [4, 2**20 + 2])
def test_each_layer_infers_if_every_private_part_has_moved(monkeypatch, rows, jit_compile):
    move(monkeypatch, *private.PATHS)
    x = np.resize(np.float32([1, 3]), (1, rows, 1))
    batch = functools.partial(sn.SyncBatchNormalization, epsilon=1e-9)
    for layer, arguments, expected in [
        (sn.GroupNormalization(1, epsilon=1e-9), {}, x - 2),
        (sn.GroupNormalization(1, epsilon=1e-9), {"mask": tf.ones((1, rows), tf.bool)}, x - 2),
        (batch(activation="relu"), {}, x),
        (sn.Recompute(batch()), {}, x),
    ]:
        layer(x[:, :2])
        np.testing.assert_allclose(infer(layer, x, jit_compile, **arguments), expected, 1e-5)
    np.testing.assert_allclose(sn.Parallel([batch(), batch()])([x, x]), [x, x], 1e-5)


def test_a_mask_in_doubt_is_refused_if_xla_cannot_be_recognised(monkeypatch):
    """XLA would drop the assertion that otherwise guards it."""
    move(monkeypatch, *private.PATHS)
    layer, x = sn.GroupNormalization(1), tf.ones((2, 3, 1))
    with pytest.raises(ValueError, match="fits both the leading and the trailing axes"):
        infer(layer, x, mask=tf.ones(3, tf.bool))


@pytest.mark.parametrize("name", private.PATHS)
def test_a_private_part_is_where_it_was(name):
    if KERAS_3 or not private.PATHS[name].startswith("keras"):
        assert getattr(private, name) is not None


@pytest.mark.parametrize("how", ["keras", "saved_model"])
def test_the_trace_for_a_file_is_recognised_and_serves_no_call(how, tmp_path):
    holder, spec = tf.Module(), [tf.TensorSpec([])]
    holder.serve = tf.function(lambda x: x + float(tracing.saving()), spec)
    if how == "keras":
        archive = keras.export.ExportArchive()
        archive.add_endpoint("serve", holder.serve, spec)
        archive.write_out(str(tmp_path))
    else:
        tf.saved_model.save(holder, str(tmp_path))
    assert (tf.saved_model.load(str(tmp_path)).serve(0.0), holder.serve(0.0)) == (1, 0)


WITHOUT_PRIVATE_PARTS = """
import sys, numpy as np, pytest, tensorflow as tf

tf.keras.Sequential  # Keras has imported what it needs.
for path in sys.argv[1:]:
    sys.modules[path] = None
import tf_syncnorm as sn
from tools.released import FOLDER, FORMATS, RELEASES

folder = FOLDER / RELEASES[-1] / FORMATS[-1]
model = tf.keras.models.load_model(str(folder / "model.keras"))
expected = np.load(folder / "expected.npz")
for run in model, model.predict:
    np.testing.assert_allclose(run(expected["x"]), expected["before"], atol=1e-5)
with pytest.raises(ImportError, match="has moved. Upgrade tf_syncnorm"):
    model(expected["x"], training=True)
assert sn.SyncBatchNormalization(dtype="float16")(expected["x"]).dtype == tf.float16
"""


def test_importing_loading_and_inference_need_no_private_part_of_tensorflow():
    paths = [path.partition(":")[0] for path in private.PATHS.values()]
    paths.append("tensorflow.python.checkpoint.restore")
    run(PYTHON, "-c", WITHOUT_PRIVATE_PARTS, *{p for p in paths if p.startswith("tensorflow.")})


@pytest.mark.parametrize("how", ["eager", "tape_in_graph", "tape_around_graph"])
def test_an_attached_gradient_replaces_the_ops_own(how):
    def square(x):
        return gradients.attach(
            lambda: [x * x, None], [x, None], lambda y, dy: [y[0] * dy[0], None]
        )

    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y, absent = (tf.function(square) if how == "tape_around_graph" else square)(x)
        assert absent is None
        return tape.gradient(y, x)

    assert (tf.function(slope) if how == "tape_in_graph" else slope)(tf.constant(3.0)) == 9


def test_the_device_of_a_new_op_is_known():
    def places():
        with tf.device("CPU:3"):
            found.append(placement.device())
        found.append(placement.device())

    found = []
    places(), tf.function(places)()
    assert found == ["CPU:3", "CPU:0"] * 2
    with tf.device("CPU:1"):
        variable = tf.Variable(1.0)
        assert placement.handles_here([variable])[0] is variable.handle
    assert not placement.handles_here([variable]) and not placement.has_remote_devices()


def test_an_op_that_must_run_does_so_in_the_backward_graph_of_a_tape():
    def backward(_, dys):
        effects.must_run(tf.raw_ops.Assert(condition=dys[0] < 0, data=["It ran."]))
        return dys

    with tf.GradientTape() as tape:
        tape.watch(x := tf.ones([]))
        (y,) = tf.function(lambda x: gradients.attach(lambda: [x], [x], backward))(x)
    with pytest.raises(tf.errors.InvalidArgumentError, match="It ran"):
        tape.gradient(y, x)


def test_no_module_imports_a_private_part_but_through_the_table_of_paths():
    private_import = r"^ *(from|import) (tensorflow\.(python|core)|\w*keras\.src)"
    for path in (ROOT / "tf_syncnorm").rglob("*.py"):
        assert not re.search(private_import, path.read_text(), re.MULTILINE), path
