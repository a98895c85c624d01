"""Exported files run in LiteRT and ONNX Runtime, and are held to those of the stock layers."""

import functools
from collections import Counter

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2

import tf_syncnorm as sn
from tests.support import oracle
from tests.support.cases import cases, step
from tests.support.exported import Ran, in_litert, in_onnx_runtime, rms, to_int8
from tests.support.helpers import (
    KERAS_3,
    gathered,
    keras,
    needs_renorm,
    spread,
    stock_batch_norm,
)

newest = pytest.mark.newest
Converter = tf.lite.TFLiteConverter
SHAPE = (1, 16, 16, 3)
# Keras 2's fused kernel exports no training call: TFLite refuses it, and ONNX ignores the batch.
NORMS = {
    "batch": (sn.SyncBatchNormalization, keras.layers.BatchNormalization, False),
    "batch_training": (sn.SyncBatchNormalization, stock_batch_norm, True),
    "group": (lambda: sn.GroupNormalization(4), lambda: keras.layers.GroupNormalization(4), False),
    "group_training": (
        lambda: sn.GroupNormalization(4),
        lambda: keras.layers.GroupNormalization(4),
        True,
    ),
    "renorm_training": (
        lambda: sn.SyncBatchNormalization(renorm=True, momentum=0.9, renorm_momentum=1.0),
        lambda: stock_batch_norm(renorm=True, momentum=0.9, renorm_momentum=1.0),
        True,
    ),
}
# Keras 2's own renorm crashes the converter, so there is nothing to compare with.
COMPARED = [name for name in NORMS if KERAS_3 or name != "renorm_training"]


def samples(shape=SHAPE):
    return list(np.random.default_rng(0).normal(0.5, size=(8, *shape)).astype("f4"))


def seeded(model):
    rng = np.random.default_rng(1)
    model.set_weights(
        [rng.normal(w.ndim == 1, 0.2, w.shape).astype("f4") for w in model.get_weights()]
    )
    return model


def convolved(norm, training=False, shape=SHAPE, channels=16):
    inputs = keras.Input(shape[1:], batch_size=shape[0])
    flag = {"training": True} if training else {}
    return seeded(keras.Model(inputs, norm(keras.layers.Conv2D(channels, 3)(inputs), **flag)))


def results(model, xs):
    """The model's own outputs. It keeps the statistics that it has."""
    weights, ys = model.get_weights(), np.concatenate([model(x) for x in xs])
    model.set_weights(weights)
    return ys


def holding(layer):
    holder = tf.Module()
    holder.weights = [weight.value if KERAS_3 else weight for weight in layer.weights]
    return holder


def traced_by_hand(model, shape, **options):
    """A converter for a trace that was made before any exporter came into it."""
    holder = holding(model)
    trace = tf.function(lambda x: model(x, **options)).get_concrete_function(tf.TensorSpec(shape))
    return Converter.from_concrete_functions([trace], holder)


def to_onnx(model, shape, folder):
    import tf2onnx

    path, specs = folder / "model.onnx", [tf.TensorSpec(shape)]
    if KERAS_3:
        model.export(str(path), format="onnx", input_signature=specs, verbose=False)
    else:
        tf2onnx.convert.from_function(tf.function(lambda x: model(x)), specs, output_path=str(path))
    return path.read_bytes()


def saved_ops(folder):
    """The ops of a SavedModel's functions that compute something."""
    saved = saved_model_pb2.SavedModel.FromString((folder / "saved_model.pb").read_bytes())
    functions = saved.meta_graphs[0].graph_def.library.function
    ops = [n.op for f in functions if "__traced_" not in f.signature.name for n in f.node_def]
    return [op for op in ops if op not in ("Const", "Identity", "NoOp")]


def serve(folder):
    loaded = tf.saved_model.load(str(folder))
    return lambda x: loaded.serve(x).numpy()


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Our model and the stock one, each with its SavedModel; and the stock one's outputs."""

    @functools.cache
    def export(name):
        *kinds, training = NORMS[name]
        pairs = [(convolved(kind(), training), tmp_path_factory.mktemp(name)) for kind in kinds]
        for model, folder in pairs:
            model.export(str(folder))
        return pairs, results(pairs[1][0], samples())

    return export


def run_saved_model(model, folder):
    return Ran(np.concatenate([*map(serve(folder), samples())]), saved_ops(folder))


def run_float(model, folder):
    return in_litert(Converter.from_saved_model(str(folder)), samples())


def run_int8(model, folder):
    return in_litert(to_int8(Converter.from_saved_model(str(folder)), samples()), samples())


def run_onnx(model, folder):
    return in_onnx_runtime(to_onnx(model, SHAPE, folder), samples())


def assert_as_good(ours, stock, expected):
    """Rounding to 8 bits is a matter of chance to a few per cent."""
    assert rms(stock.outputs, expected) < 0.05
    assert rms(ours.outputs, expected) <= max(1.05 * rms(stock.outputs, expected), 1e-6)
    assert len(ours.ops) <= len(stock.ops), (Counter(ours.ops), Counter(stock.ops))


@newest
@pytest.mark.parametrize("run", [run_saved_model, run_float, run_int8, run_onnx])
@pytest.mark.parametrize("name", COMPARED)
def test_a_file_is_as_good_as_the_stock_layers(exported, name, run):
    pairs, expected = exported(name)
    assert_as_good(*(run(*pair) for pair in pairs), expected)


@newest
@pytest.mark.parametrize("name", ["batch_training", "group", "group_training"])
def test_a_function_that_was_traced_by_hand_converts(exported, name):
    ((model, _), stock), expected = exported(name)
    converter = functools.partial(traced_by_hand, model, SHAPE, training=NORMS[name][2])
    # It may also be called, so it keeps the precision of a live layer, which 8 bits do not reward.
    ours = in_litert(converter(), samples())
    assert rms(ours.outputs, expected) < 1e-6 and len(ours.ops) <= len(run_float(*stock).ops) + 1
    ours = in_litert(to_int8(converter(), samples()), samples())
    assert rms(ours.outputs, expected) < 0.05
    # The layer's own compiled functions have survived the conversion.
    call = tf.function(lambda x: model(x, training=NORMS[name][2]))
    assert rms(call(samples()[0]), expected[:1]) < 1e-6


@newest
@pytest.mark.once
@pytest.mark.parametrize(
    ("shape", "channels", "groups"), [((1, 8, 8, 3), 32, -1), ((2, 40, 40, 3), 8, 1)]
)
def test_group_norm_of_other_shapes_runs_in_8_bits(shape, channels, groups):
    xs, kinds = samples(shape), (sn.GroupNormalization, keras.layers.GroupNormalization)
    models = [convolved(kind(groups), False, shape, channels) for kind in kinds]
    ran = [in_litert(to_int8(Converter.from_keras_model(model), xs), xs) for model in models]
    assert_as_good(*ran, results(models[1], xs))


@newest
@pytest.mark.once
def test_a_training_call_with_channels_first_takes_no_more_ops():
    norms = sn.SyncBatchNormalization(axis=1), stock_batch_norm(axis=1)
    models, xs = [convolved(norm, True) for norm in norms], samples()
    ran = [in_litert(Converter.from_keras_model(model), xs) for model in models]
    assert_as_good(*ran, results(models[1], xs))


def pyramid(training):
    inputs = keras.Input((None, None, 3))
    maps = [keras.layers.Conv2D(4, 1, strides)(inputs) for strides in (1, 2)]
    maps = sn.SyncBatchNormalization()(maps, training=training)
    maps.append(keras.layers.Conv2D(6, 1)(inputs))
    norms = [sn.SyncBatchNormalization(), sn.SyncBatchNormalization(), sn.GroupNormalization(2)]
    maps = sn.Parallel(norms)(maps, training=training)
    pooled = [keras.layers.GlobalMaxPooling2D()(x) for x in maps]
    return keras.Model(inputs, keras.layers.Concatenate()(pooled))


def masked_and_channels_first(training):
    inputs = keras.Input((None, 6, 3))
    x = sn.SyncBatchNormalization(axis=2)(inputs, training=training)
    x = sn.GroupNormalization(2, axis=2)(x)
    x = keras.layers.Masking()(keras.layers.ReLU()(x))
    x = sn.SyncBatchNormalization()(x, training=training)
    return keras.Model(inputs, sn.GroupNormalization(1)(x))


@newest
@pytest.mark.parametrize(
    ("build", "training"), [(pyramid, False), (pyramid, True), (masked_and_channels_first, True)]
)
def test_lists_masks_and_unknown_sizes_export(tmp_path, build, training):
    model, xs = seeded(build(training)), samples((2, 5, 6, 3))
    expected = results(model, xs)
    model.export(str(tmp_path))
    converter = functools.partial(Converter.from_saved_model, str(tmp_path))
    assert rms(in_litert(converter(), xs).outputs, expected) < 1e-5
    onnx = to_onnx(model, model.input_shape, tmp_path)
    assert rms(in_onnx_runtime(onnx, xs).outputs, expected) < 1e-5
    assert rms(in_litert(to_int8(converter(), xs), xs).outputs, expected) < 0.05 * expected.std()


@newest
@pytest.mark.once
def test_a_function_that_takes_gradients_exports(tmp_path):
    norms = sn.SyncBatchNormalization(), sn.GroupNormalization(2)
    model = seeded(keras.Sequential([keras.Input((3, 4)), *norms]))

    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.reduce_sum(model(x, training=True) ** 3)
        return tape.gradient(loss, x)

    xs, holder = samples((2, 3, 4)), holding(model)
    holder.slope = tf.function(slope, [tf.TensorSpec(xs[0].shape)])
    expected = np.concatenate([holder.slope(x) for x in xs])
    tf.saved_model.save(holder, str(tmp_path), signatures=holder.slope)
    found = in_litert(Converter.from_saved_model(str(tmp_path)), xs).outputs
    assert rms(found, expected) < 1e-5 * expected.std()


@pytest.mark.parametrize(
    "options", [{}, {"axis": 1, "scale": False}, pytest.param({"renorm": True}, marks=needs_renorm)]
)
@pytest.mark.parametrize("form", ["one", "masked", "list"])
def test_a_saved_training_call_does_what_the_layer_does(tmp_path, options, form):
    rng = np.random.default_rng(0)
    x = rng.normal(1, 2, (4, 3, 5, 3)).astype("f4")
    mask = tf.constant(rng.random(np.delete(x.shape, options.get("axis", -1))) < 0.7)
    if form == "masked":
        x[np.broadcast_to(np.expand_dims(~mask, options.get("axis", -1)), x.shape)] = np.nan
    elif "renorm" not in options:
        x[0, 0, 0, 0] = np.nan  # This channel keeps its moving statistics.
    layer = sn.SyncBatchNormalization(momentum=0.75, **options)
    layer.build(x.shape)

    def call(x):
        inputs = [x[:1], x[1:, :, :2]] if form == "list" else x
        return tf.nest.flatten(
            layer(inputs, training=True, mask=mask if form == "masked" else None)
        )

    holder = holding(seeded(layer))
    holder.call = tf.function(call, [tf.TensorSpec((None, 3, 5, 3))])
    tf.saved_model.save(holder, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    assert "Rsqrt" in saved_ops(tmp_path)
    assert "XlaOptimizationBarrier" not in saved_ops(tmp_path)
    for found, expected in zip(loaded.call(x), call(tf.constant(x)), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    np.testing.assert_allclose([w.numpy() for w in loaded.weights], layer.get_weights(), atol=1e-5)


@pytest.mark.once
@pytest.mark.parametrize("case", cases(1), ids=lambda case: case.name)
def test_a_function_that_was_traced_with_no_tape_matches_the_oracle(case):
    layer, (x, dy, *mask) = case.layer(), case.inputs(0)
    options = {"mask": mask[0]} if mask else {}
    trace = tf.function(lambda x: layer(x, training=True, **options)).get_concrete_function(x)
    case.check(0, step(layer, x, dy, through=lambda _, x: trace(x)))


each_norm = pytest.mark.parametrize(
    "kind", [sn.SyncBatchNormalization, functools.partial(sn.GroupNormalization, -1)]
)


@pytest.mark.once
@each_norm
def test_with_no_tape_a_long_axis_does_not_drift(kind):
    x, layer = np.random.default_rng(0).random((1, 2**24 + 2**23, 1), "f4"), kind(epsilon=1e-9)
    x = np.concatenate([x, x[:, ::-1]], -1)
    layer.build(x.shape)
    y = tf.function(lambda x: layer(x, training=True))(x).numpy()
    np.testing.assert_allclose([channel.std(dtype="f8") for channel in y[0].T], 1, atol=1e-5)


@each_norm
def test_with_no_tape_a_variance_that_overflows_gives_nan(kind):
    x, layer = tf.constant([[[1e20], [-1e20]]]), kind()
    assert np.isnan(layer(x, training=True)).all()
    assert np.isnan(tf.function(lambda x: layer(x, training=True))(x)).all()


def test_group_norm_keeps_its_precision_however_a_function_is_first_traced():
    x = np.random.default_rng(0).normal(1e4, 1, (2, 6, 3)).astype("f4")
    exact = oracle.group_norm(x, np.zeros_like(x), None, np.ones(3), np.zeros(3), groups=1)["y"]
    layer, inner = sn.GroupNormalization(1), tf.function(lambda x: layer(x))
    layer.build(x.shape)
    called = tf.function(lambda x: layer(x))(x)
    mapped = tf.data.Dataset.from_tensors(x).map(lambda x: layer(x)).get_single_element()
    nested = tf.function(lambda x: inner(x)).get_concrete_function(x)(x)
    asked = tf.function(lambda x: layer(x)).get_concrete_function(x)(x)
    np.testing.assert_allclose([called, mapped, nested, asked], [exact] * 4, atol=2e-6)


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no stateless call.")
def test_a_stateless_call_with_no_tape_returns_the_new_statistics():
    layer = sn.SyncBatchNormalization(momentum=0.0)
    layer.build(X.shape)
    weights = layer.trainable_variables, layer.non_trainable_variables
    _, moved = tf.function(lambda x: layer.stateless_call(*weights, x, training=True))(X)
    np.testing.assert_allclose(moved, [[2], [1]])


class Peer(sn.Communicator):
    """Two replicas, of which the other holds the same data. It counts the messages that are run."""

    size, rank = 2, 0

    def __init__(self):
        self.sent = tf.Variable(0)
        sn.register_backend("peer", lambda: self)

    def all_sum(self, tensor):
        with tf.control_dependencies([self.sent.assign_add(1)]):
            return 2 * tensor


X = np.float32([[1], [3]])


class AlwaysTraining(keras.layers.Layer):
    def __init__(self, wrap):
        super().__init__()
        self.norm = sn.SyncBatchNormalization(backend="peer")
        self.norm.build(X.shape)
        self.run = wrap(lambda x: self.norm(x, training=True))

    def compute_output_shape(self, input_shape):
        return input_shape

    def call(self, x):
        return self.run(x)


def with_peer(wrap=lambda f: f):
    peer = Peer()
    return peer, keras.Sequential([keras.Input((1,)), AlwaysTraining(wrap)])


def test_an_exported_model_needs_no_backend(tmp_path):
    _, model = with_peer()
    model.layers[0].norm.backend = "not registered here"
    model.export(str(tmp_path))
    np.testing.assert_allclose(serve(tmp_path)(X), [[-1], [1]], atol=1e-3)


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["plain", "own_function"])
def test_a_model_is_still_synchronised_after_an_export(tmp_path, wrap):
    peer, model = with_peer(wrap)
    model.layers[0].sent = peer.sent
    model.export(str(tmp_path))
    peer.sent.assign(0)
    tf.function(lambda x: model(x), [tf.TensorSpec((None, 1))])(X)
    assert peer.sent == 1


def test_an_export_leaves_the_precision_of_a_function_inside_the_model(tmp_path):
    Peer()
    block = AlwaysTraining(lambda f: tf.function(f, [tf.TensorSpec((None, 1))]))
    block.norm.backend = "auto"
    keras.Sequential([keras.Input((1,)), block]).export(str(tmp_path))
    assert "XlaOptimizationBarrier" not in saved_ops(tmp_path)
    x = np.random.default_rng(0).normal(1e4, 1, (8, 1)).astype("f4")
    found = tf.function(lambda x: block(x))(x)
    np.testing.assert_allclose(found, block.norm(x, training=True), atol=2e-6)


@pytest.mark.parametrize("tape", [False, True])
def test_a_saved_function_keeps_its_messages_if_it_takes_gradients(tmp_path, tape):
    peer, model = with_peer()

    def run(x):
        if not tape:
            return model(x)
        with tf.GradientTape() as recorder:
            recorder.watch(x)
            y = model(x)
        return recorder.gradient(y, x)

    holder = holding(model)
    holder.sent, holder.step = peer.sent, tf.function(run, [tf.TensorSpec(X.shape)])
    tf.saved_model.save(holder, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    loaded.step(X)
    assert loaded.sent == 2 * tape


def test_a_model_of_a_strategy_exports_and_stays_synchronised(mirrored, tmp_path):
    strategy = mirrored(2)
    with strategy.scope():
        inputs = keras.Input((1,))
        model = keras.Model(inputs, sn.SyncBatchNormalization()(inputs, training=True))
    model.export(str(tmp_path))
    np.testing.assert_allclose(serve(tmp_path)(X), [[-1], [1]], atol=1e-3)
    y = tf.function(lambda: strategy.run(model, (spread(strategy, X[:, None]),)))()
    np.testing.assert_allclose(gathered(strategy, y), [[-1], [1]], atol=1e-3)


@newest
def test_a_model_of_a_strategy_that_always_trains_exports_to_onnx(mirrored, tmp_path):
    # Keras 2 wants a batch size that the replicas can share.
    shape = SHAPE if KERAS_3 else (None, *SHAPE[1:])
    with mirrored(2).scope():
        model = convolved(sn.SyncBatchNormalization(), training=True, shape=shape)
    expected = results(convolved(stock_batch_norm(), training=True), samples())
    assert rms(run_onnx(model, tmp_path).outputs, expected) < 1e-5
