import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import tf_syncnorm as sn
from tests.support import oracle
from tests.support.cases import assert_close, policy, rounded, step
from tests.support.helpers import KERAS_3, both_modes, gathered, keras, spread

MODES = {
    "eager": lambda run, shapes: run,
    "graph": lambda run, shapes: tf.function(run),
    "unknown_batch": lambda run, shapes: tf.function(
        run, [tf.TensorSpec((None, *s.shape[1:]), s.dtype) for s in shapes]
    ),
    "unknown_sizes": lambda run, shapes: tf.function(
        run, [tf.TensorSpec((None, None, *s.shape[2:]), s.dtype) for s in shapes]
    ),
    "xla": lambda run, shapes: tf.function(run, jit_compile=True),
}


def check(shape, groups, axis=-1, dtype="float32", offset=0, masked=False, mode="eager"):
    rng = np.random.default_rng(0)
    x = rng.normal(offset + rng.normal(size=shape), 2)
    dy, mask = rng.normal(size=shape), None
    if masked:
        mask = rng.random(np.delete(shape, axis)) < 0.7
        x = np.where(np.expand_dims(mask, axis), x, np.nan)
        dy = dy * np.expand_dims(mask, axis)
    x, dy = rounded(x, dtype), rounded(dy, dtype)
    weights = list(rng.uniform(0.5, 1.5, (2, shape[axis])).astype("f4"))
    layer = sn.GroupNormalization(groups, axis, dtype=policy(dtype))
    layer.build(shape)
    layer.set_weights(weights)
    inputs = [tf.constant(a) for a in (x, dy, mask) if a is not None]
    result = MODES[mode](lambda *own: step(layer, *own), inputs)(*inputs)
    expected = oracle.group_norm(x, dy, mask, *weights, groups, axis)
    assert_close(result, expected, dtype)
    infer = MODES[mode](lambda x, _, mask=None: layer(x, mask=mask), inputs)
    assert_close({"y": infer(*inputs)}, {"y": expected["y"]}, dtype)


@pytest.mark.once
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "options",
    [{"offset": 1e4}, {"masked": True, "dtype": "bfloat16"}, {"axis": 2, "dtype": "float16"}],
    ids=str,
)
def test_matches_the_oracle(mode, options):
    check((2, 3, 4, 6), 2, mode=mode, **options)


@settings(max_examples=60)
@given(st.data())
def test_random_cases(data):
    rank = data.draw(st.integers(2, 5))
    axis = data.draw(st.integers(1, rank - 1))
    groups, size = data.draw(st.integers(1, 3)), data.draw(st.integers(1, 3))
    shape = [data.draw(st.integers(0, 3)), *(data.draw(st.integers(1, 3)) for _ in range(rank - 1))]
    shape[axis] = groups * size
    check(
        tuple(shape),
        groups,
        axis - rank * data.draw(st.booleans()),
        data.draw(st.sampled_from(["float32", "float64", "float16", "bfloat16"])),
        data.draw(st.sampled_from([0, 1000])),
        data.draw(st.booleans()),
    )


@pytest.mark.parametrize("options", [{}, {"groups": -1}, {"groups": 4, "axis": 1}], ids=str)
def test_matches_the_stock_layer(options):
    x, dy = tf.unstack(tf.random.stateless_normal((2, 2, 8, 3, 64), (0, 0)))
    ours, stock = (
        step(kind(**options), x, dy)
        for kind in (sn.GroupNormalization, keras.layers.GroupNormalization)
    )
    assert_close(ours, {key: value.numpy() for key, value in stock.items()})


def test_inference_on_a_large_image_does_not_drift():
    x = np.random.default_rng(0).normal(3, 2, (1, 512, 512, 4)).astype("f4")
    grouped = x.astype("f8").reshape(-1, 2, 2)
    mean, variance = grouped.mean((0, 2), keepdims=True), grouped.var((0, 2), keepdims=True)
    layer = sn.GroupNormalization(2)
    layer.build(x.shape)
    expected = ((grouped - mean) / np.sqrt(variance + 1e-3)).reshape(x.shape)
    np.testing.assert_allclose(tf.function(lambda x: layer(x))(x), expected, rtol=0, atol=1e-5)


def test_the_stock_layers_arguments_can_be_given_by_position():
    given = 2, 1, 0.1, False, True, "ones", "zeros", "l1", "l2", "non_neg", "unit_norm"
    ours, stock = (
        kind(*given, name="norm").get_config()
        for kind in (sn.GroupNormalization, keras.layers.GroupNormalization)
    )
    assert ours == stock | {"channels_per_group": None}


def test_channels_per_group_sets_the_number_of_groups():
    x = tf.random.stateless_normal((2, 3, 12), (0, 0))
    by_size = sn.GroupNormalization(channels_per_group=4)
    np.testing.assert_array_equal(by_size(x), sn.GroupNormalization(3)(x))
    assert sn.GroupNormalization.from_config(by_size.get_config()).channels_per_group == 4


@pytest.mark.parametrize("flag", [bool, tf.constant])
def test_a_positional_training_flag_is_not_a_mask(flag):
    x = tf.random.stateless_normal((2, 3, 4), (0, 0))
    layer = sn.GroupNormalization(2)
    np.testing.assert_array_equal(layer(x), layer.call(x, flag(False)))


def test_padding_changes_nothing():
    x = tf.random.stateless_normal((1, 3, 4), (0, 0))
    padded = tf.pad(x, [[0, 0], [0, 2], [0, 0]])
    layer = sn.GroupNormalization(2)
    model = keras.Sequential([keras.Input((None, 4)), keras.layers.Masking(), layer])
    np.testing.assert_allclose(model(padded)[:, :3], layer(x), atol=1e-6)
    np.testing.assert_allclose(layer(padded, mask=padded != 0)[:, :3], layer(x), atol=1e-6)


def test_a_sample_depends_on_neither_its_batch_nor_the_replicas(mirrored):
    strategy = mirrored(4)
    x = np.random.default_rng(0).normal(size=(4, 1, 3, 6)).astype("f4")
    x[0] = np.nan
    with strategy.scope():
        layer = sn.GroupNormalization(2)
        layer.build((None, 3, 6))
    # A nested function cannot hold a collective, so this also shows that there is none.
    inner = tf.function(lambda x: layer(x))
    y = tf.function(lambda: strategy.run(lambda x: inner(x), (spread(strategy, x),)))()
    together = layer(tf.concat(list(x), 0)).numpy()
    assert np.isfinite(together[1:]).all()
    np.testing.assert_allclose(gathered(strategy, y), together, atol=1e-6)


@both_modes
def test_second_derivatives_match_automatic_differentiation(wrap):
    x, dy = tf.unstack(tf.random.stateless_normal((2, 2, 3, 4), (0, 0), dtype=tf.float64))
    layer = sn.GroupNormalization(2, dtype="float64")
    layer.build(x.shape)

    def textbook(x):
        centred = tf.reshape(x, (2, 3, 2, 2))
        centred -= tf.reduce_mean(centred, (1, 3), True)
        return tf.reshape(
            centred / (tf.reduce_mean(centred**2, (1, 3), True) + 1e-3) ** 0.5, x.shape
        )

    def curvature(function):
        with tf.GradientTape() as outer:
            outer.watch(x)
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(tf.sin(function(x)) * dy)
            penalty = tf.reduce_sum(inner.gradient(loss, x) ** 2)
        return outer.gradient(penalty, x)

    np.testing.assert_allclose(wrap(lambda: curvature(layer))(), curvature(textbook), atol=1e-10)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": 5}, r"`groups` must divide the 12 channels: use one of \[1, 2, 3, 4, 6, 12\]"),
        ({}, "Received: groups=32"),
        ({"channels_per_group": 8}, r"`channels_per_group` must divide.*\[1, 2, 3, 4, 6, 12\]"),
        ({"groups": 2, "channels_per_group": 6}, "not both"),
        ({"groups": 0}, "`groups` must be a positive integer"),
        ({"channels_per_group": -1}, "`channels_per_group` must be a positive integer"),
        ({"groups": 2, "axis": 0}, "not the batch axis"),
        ({"groups": 2, "axis": 3}, "`axis` must lie between"),
        ({"groups": 2, "epsilon": 0}, "`epsilon`"),
        ({"groups": 2, "center": "false"}, "`center` must be True or False"),
        ({"groups": 2, "scale": None}, "`scale` must be True or False"),
    ],
)
def test_a_bad_argument_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        sn.GroupNormalization(**options).build((2, 3, 12))


class Positional(keras.Model):
    def __init__(self, form):
        super().__init__()
        self.form, self.masking = form, keras.layers.Masking()
        self.norm = sn.SyncBatchNormalization()

    def call(self, x, training=None):
        mask = tf.reduce_any(x != 0, -1)
        if self.form == "propagated":
            return self.norm(self.masking(x), training)
        if self.form == "keyword":
            return self.norm(x, training, mask=mask)
        return self.norm(x, training, mask)


@pytest.mark.parametrize("form", ["positional", "keyword", "propagated"])
def test_code_that_was_written_for_a_batch_norm_keeps_its_mask(form):
    mask = np.array([[1, 1, 0], [1, 0, 0]], bool)
    x = np.random.default_rng(0).normal(3, 1, (2, 3, 4)).astype("f4") * mask[..., None]
    model = Positional(form)
    model.norm.build(x.shape)
    model.norm.built = True
    sn.convert(model, "group", groups=2)
    wanted = oracle.group_norm(x, x, mask, np.ones(4), np.zeros(4), 2)["y"]
    for training in (None, False, True) if KERAS_3 else (None, False, True, tf.constant(True)):
        np.testing.assert_allclose(model.call(tf.constant(x), training), wanted, 1e-4, 1e-5)
    np.testing.assert_allclose(model.norm(x, tf.constant(mask), None), wanted, 1e-4, 1e-5)


def test_such_code_is_not_handed_to_the_stock_group_norm():
    norm = sn.GroupNormalization(2)
    norm(tf.ones((2, 3, 4)), False)
    with pytest.raises(ValueError, match="`training` in the mask's position"):
        sn.convert(norm, "keras_group")
