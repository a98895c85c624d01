"""Masks, and ragged batches."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import oracle
from tests.support.cases import assert_close, step
from tests.support.helpers import KERAS_3, both_modes, built, copies, keras, keras_3_before

RNG = np.random.default_rng(0)
RAGGED = tf.ragged.constant([[[1.0], [2.0]], [[6.0]]], ragged_rank=1)


class Attaching(keras.layers.Layer):
    """Gives its input a mask, as `Masking` and `Embedding` do."""

    def __init__(self, mask):
        super().__init__()
        self.given = np.asarray(mask)

    def call(self, x):
        return tf.identity(x)

    def compute_mask(self, x, mask=None):
        return (
            keras.ops.any(x < np.inf, (2, 3)) & self.given if KERAS_3 else tf.constant(self.given)
        )


def moments(x, keep, axis):
    rows, keep = (
        np.moveaxis(a, axis, -1).reshape(-1, x.shape[axis]) for a in np.broadcast_arrays(x, keep)
    )
    masked = np.ma.array(rows.astype("f8"), mask=~keep)
    return masked.mean(0).filled(0), masked.var(0).filled(1)


@both_modes
@pytest.mark.parametrize("functional", [False, True])
@pytest.mark.parametrize(("shape", "axis"), [((5, 2, 3), 1), ((3, 3, 3, 2), 1), ((3, 3, 3, 2), 2)])
def test_a_propagated_mask_covers_the_leading_axes_whatever_the_axis(wrap, functional, shape, axis):
    x = RNG.normal(5, 2, shape).astype("f4")
    x[0, 1] = x[2, 0] = 0
    masking, layer = keras.layers.Masking(), sn.SyncBatchNormalization(axis, momentum=0.0)

    def model(x, training):
        return layer(masking(x), training=training)

    inputs = keras.Input(shape[1:])
    whole = keras.Model(inputs, layer(masking(inputs)))
    wrap(lambda x: (whole if functional else model)(x, training=True))(x)
    np.testing.assert_allclose(
        layer.get_weights()[2:], moments(x, x.any(-1, keepdims=True), axis), 1e-5
    )


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_a_short_mask_is_read_by_where_it_came_from(dtype):
    x = np.float32([1, 1, 100, 100, 3, 3, 5, 5]).reshape(2, 2, 2, 1)
    mask = [[True, False], [True, True]]
    layer = sn.SyncBatchNormalization(momentum=0.0, dtype=dtype)
    keras.Sequential([keras.Input((2, 2, 1)), Attaching(mask), layer])(x, training=True)
    assert layer.moving_mean.numpy().tolist() == [3]
    layer(tf.constant(x), mask=tf.constant([mask]), training=True)
    np.testing.assert_allclose(layer.moving_mean.numpy(), 214 / 6, rtol=1e-6)


CALLS = {
    "batch": lambda x, mask: sn.SyncBatchNormalization()(x, mask=mask, training=True),
    "group": lambda x, mask: sn.GroupNormalization(1)(x, mask=mask),
    "ops": lambda x, mask: sn.ops.moments(x, mask=mask),
}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize(("shape", "short"), [((1, 3, 3, 1), (1, 3)), ((2, 2, 1), (2,))])
def test_a_mask_that_fits_both_ends_is_refused(kind, shape, short):
    with pytest.raises(ValueError, match=r"`mask\[..., None\]` for the leading.*`mask\[None\]`"):
        CALLS[kind](tf.ones(shape), tf.ones(short, tf.bool))


def test_no_batch_size_changes_what_a_mask_means():
    x, keep = RNG.normal(size=(4, 3, 1)).astype("f4"), tf.constant([True, False, True])
    spec = tf.TensorSpec((None, 3, 1))
    traced = tf.function(lambda x: sn.ops.moments(x, mask=keep), [spec])
    np.testing.assert_allclose(traced(x), moments(x, keep.numpy()[:, None], -1), 1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="fits both"):
        traced(x[:3])
    with pytest.raises(ValueError, match="fits both"):  # XLA would drop the assertion.
        tf.function(traced.python_function, [spec], jit_compile=True)(x)
    given = tf.function(lambda x, mask: sn.ops.moments(x, mask=mask))
    with pytest.raises(ValueError, match="fits both"):
        given.get_concrete_function(spec, tf.TensorSpec([None], tf.bool))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        given.get_concrete_function(spec, tf.TensorSpec(None, tf.bool))(tf.constant(x[:3]), keep)


def test_a_mask_by_hand_that_fits_only_the_leading_axes_is_read_as_keras_does():
    x, mask = RNG.normal(size=(5, 2, 3)).astype("f4"), RNG.random((5, 2)) < 0.7
    expected = moments(x, mask[..., None], 1)
    np.testing.assert_allclose(sn.ops.moments(x, 1, mask=mask), expected, 1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_group_norm_reads_a_propagated_mask_the_same_way(dtype):
    x, layer = RNG.normal(size=(2, 2, 2, 2)).astype("f4"), sn.GroupNormalization(1, dtype=dtype)
    mask = np.array([[True, False], [True, True]])
    model = keras.Sequential([keras.Input((2, 2, 2)), Attaching(mask), layer])
    expected = oracle.group_norm(x, x, mask[..., None], np.ones(2), np.zeros(2), 1)
    assert_close({"y": model(x)}, {"y": expected["y"]}, dtype)


@pytest.mark.skipif(KERAS_3, reason="Only Keras 2's layers read a mask as weights.")
@both_modes
@pytest.mark.parametrize("scale", [1, 0.001])
def test_group_norm_reads_numbers_as_weights_where_the_stock_layer_does(wrap, scale):
    x, dy = RNG.normal(size=(2, 9, 3, 4)).astype("f4")
    weights = tf.constant(
        scale * RNG.choice([0, 1, 2], (9, 3, 1)) + [[scale], [0], [0]], tf.float32
    )

    def results(layer):
        def run(x):
            with tf.GradientTape() as tape:
                tape.watch(weights)
                found = step(layer, x, tf.constant(dy), weights)
            return found | {"dweights": scale * tape.gradient(found["y"], weights, tf.constant(dy))}

        layer.build(x.shape)
        return wrap(run)(tf.constant(x))

    expected = results(keras.layers.GroupNormalization(2))
    assert_close(results(sn.GroupNormalization(2)), {k: v.numpy() for k, v in expected.items()})


@both_modes
def test_batch_norm_refuses_weights_where_the_stock_layer_reads_them(wrap):
    layer, x = sn.SyncBatchNormalization(momentum=0.0), tf.constant([[1.0], [4.0], [9.0]])
    train = wrap(lambda mask: layer(x, mask=mask, training=True))
    train(tf.constant([1.0, 1.0, 0.0]))
    assert layer.moving_mean.numpy().tolist() == [2.5]
    if KERAS_3 and not keras_3_before(15):
        train(tf.constant([0.0, 0.9, 0.1]))
        assert layer.moving_mean.numpy().tolist() == [6.5]
    else:
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="Pass `mask != 0`"):
            train(tf.constant([0.0, 0.9, 0.1]))
        assert layer.moving_mean.numpy().tolist() == [2.5]


LAYERS = {
    "batch": lambda: sn.SyncBatchNormalization(momentum=0.0),
    "group": lambda: sn.GroupNormalization(1),
}


def standardised(x, kind):
    axis = 0 if kind == "batch" else 1
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-3)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_built_layer_knows_the_channels_that_its_input_does_not(kind):
    x, layer = RNG.normal(size=(4, 3)).astype("f4"), LAYERS[kind]()
    model = keras.Sequential([keras.Input((3,)), layer])
    call = tf.function(lambda x: layer(x, training=True), [tf.TensorSpec([None, None])])
    np.testing.assert_allclose(call(x), standardised(x, kind), atol=1e-5)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not compatible"):
        call(x[:, :1])
    model.compile("sgd", "mse")
    specs = (tf.TensorSpec([None, None]),) * 2
    data = tf.data.Dataset.from_generator(lambda: [(x, x + 1)], output_signature=specs)
    model.fit(data.repeat(), steps_per_epoch=1, verbose=0)
    assert layer.beta.numpy().all()


@pytest.mark.parametrize("kind", LAYERS)
def test_a_weight_is_normalised_like_any_tensor(kind):
    (dense := keras.layers.Dense(3)).build((None, 4))
    with tf.GradientTape() as tape:
        y = LAYERS[kind]()(dense.kernel, training=True)
    np.testing.assert_allclose(y, standardised(dense.kernel.numpy(), kind), atol=1e-5)
    assert tape.gradient(y, dense.trainable_weights)[0] is not None


@both_modes
def test_a_ragged_batch_trains_and_predicts(wrap):
    layer = sn.SyncBatchNormalization(momentum=0.0)
    for training in (True, False):
        y = wrap(lambda x, training=training: layer(x, training=training))(RAGGED)
        assert y.row_lengths().numpy().tolist() == [2, 1]
        np.testing.assert_allclose(
            y.flat_values, (RAGGED.flat_values - 3) / np.sqrt(14 / 3 + 1e-3), 1e-5, 1e-6
        )
    assert layer.moving_mean.numpy().tolist() == [3]
    assert sn.ops.batch_norm(RAGGED)[0].shape == RAGGED.shape


def test_a_last_axis_that_is_ragged_in_name_only_is_the_channels():
    x, layer = tf.ragged.constant(RAGGED.to_list()), sn.SyncBatchNormalization(momentum=0.0)
    for call in (layer, tf.function(layer)):
        assert call(x, training=True).row_lengths().numpy().tolist() == [2, 1]
        assert layer.moving_mean.numpy().tolist() == [3]
    assert sn.GroupNormalization(1)(x).shape[-1] == sn.ops.batch_norm(x)[0].shape[-1] == 1
    with pytest.raises(tf.errors.InvalidArgumentError, match="same number of channels"):
        layer(tf.ragged.constant([[[1.0, 2.0], []]]), training=True)


@both_modes
def test_ragged_shards_and_masks_match_the_oracle(mirrored, wrap):
    strategy, lengths = mirrored(2), [[2, 0, 3], [1]]
    xs, dys = (
        [RNG.normal(r, 2, (sum(n), 4)).astype("f4") for r, n in enumerate(lengths)] for _ in "xy"
    )
    masks = [np.arange(len(x)) != 1 for x in xs]
    layer = built(strategy, (None, None, 4), momentum=0.0)

    def replica():
        rank = int(
            tf.get_static_value(tf.distribute.get_replica_context().replica_id_in_sync_group)
        )
        mask = tf.RaggedTensor.from_row_lengths(masks[rank], lengths[rank])

        def through(_, x):
            return layer(mask.with_flat_values(x), mask=mask, training=True).flat_values

        return step(layer, tf.constant(xs[rank]), tf.constant(dys[rank]), through=through)

    results = strategy.experimental_local_results(wrap(lambda: strategy.run(replica))())
    shards, (_, mean, _) = oracle.batch_norm(xs, dys, masks, np.ones(4), np.zeros(4))
    for result, expected in zip(results, shards, strict=True):
        assert_close(result, expected)
    np.testing.assert_allclose(copies(layer.moving_mean), [mean] * 2, atol=1e-6)


@pytest.mark.skipif(keras_3_before(9), reason="Its `Input` cannot be ragged.")
def test_fit_and_recalibrate_take_a_ragged_batch():
    class Mean(keras.layers.Layer):
        def call(self, x):
            return tf.reduce_mean(x, 1)

        def compute_output_shape(self, shape):
            return shape[0], shape[2]

    layer = sn.SyncBatchNormalization(momentum=0.0)
    inputs = (
        keras.Input((None, 1), ragged=True)
        if KERAS_3
        else keras.Input(type_spec=tf.RaggedTensorSpec((None, None, 1), ragged_rank=1))
    )
    model = keras.Model(inputs, Mean()(layer(inputs)))
    model.compile("sgd", "mse")
    model.fit(tf.data.Dataset.from_tensors((RAGGED, tf.ones((2, 1)))), verbose=0)
    assert layer.moving_mean.numpy().tolist() == [3] and layer.beta.numpy().all()
    sn.recalibrate(model, tf.data.Dataset.from_tensors(2 * RAGGED))
    assert layer.moving_mean.numpy().tolist() == [6]


@both_modes
def test_group_norm_takes_each_ragged_sample_alone(wrap):
    values, layer = RNG.normal(size=(5, 4)).astype("f4"), sn.GroupNormalization(2)
    y = wrap(layer)(tf.RaggedTensor.from_row_lengths(values, [2, 0, 3]))
    alone = [layer(part[None])[0] for part in (values[:2], values[2:])]
    np.testing.assert_allclose(y.flat_values, np.concatenate(alone), atol=1e-5)
    assert y.row_lengths().numpy().tolist() == [2, 0, 3]


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (RAGGED, {"axis": 0}, "after its ragged axes"),
        (RAGGED, {"mask": np.ones((2, 2), bool)}, "ragged in the same way"),
    ],
    ids=["axis", "dense_mask"],
)
def test_a_ragged_batch_that_does_not_fit_names_the_cure(x, options, message):
    with pytest.raises(ValueError, match=message):
        sn.ops.moments(x, **options)
