"""`strip` leaves nothing of ours, and changes no output at inference. The model is the oracle."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, PINS_TRAINING, keras, keras_3_before, needs_renorm
from tests.support.others import Block, Named, Net
from tests.support.random_graphs import SEEDS, SHAPE, Graphs, shuffle
from tf_syncnorm._compat.models import descendants
from tools import launch

layers, Sync, Group = keras.layers, sn.SyncBatchNormalization, sn.GroupNormalization
Dense, Stock = layers.Dense, layers.BatchNormalization
X = np.random.default_rng(0).normal(size=(4, *SHAPE)).astype("f4")
X[0, 1:] = X[2, 2] = 0


def graph(function, shape=SHAPE, **options):
    x = keras.Input(shape, **options)
    return shuffle(keras.Model(x, function(x)))


def norms(model):
    return sum(isinstance(layer, Stock) for layer in descendants(model))


def stripped(model, x=X, fold=False, tolerance=2e-5):
    """It has been checked against `model`."""
    before, plain = model.get_weights(), sn.strip(model, fold=fold)
    assert not [own for own in descendants(plain) if "tf_syncnorm" in repr(type(own).__mro__)]
    assert not {*map(id, plain.weights)} & {*map(id, model.weights)}
    assert getattr(plain, "output_names", None) == getattr(model, "output_names", None)
    np.testing.assert_equal(model.get_weights(), before)
    found, wanted = plain(x), model(x)
    tf.nest.assert_same_structure(found, wanted)
    for mine, theirs in zip(tf.nest.flatten(found), tf.nest.flatten(wanted), strict=True):
        assert mine.dtype == theirs.dtype
        np.testing.assert_allclose(mine, theirs, 0, tolerance * max(1, np.abs(theirs).max()))
    return plain


@pytest.mark.filterwarnings("ignore:These parts are not fully fused")
def test_random_graphs_keep_their_outputs():
    kept = left = 0
    for seed in range(SEEDS):
        model, x = Graphs(seed, ours=True).model_and_input()
        model = sn.fuse(model) if seed % 3 == 2 else model
        plain = stripped(model, x, fold=bool(seed % 2))
        if seed % 2:
            kept, left = kept + norms(model), left + norms(plain)
        else:
            # A shared layer stays one. A layer in a `Parallel` may go, if nothing reads it.
            assert plain.count_params() <= model.count_params()
    assert left < 0.6 * kept


def masked(x):
    return layers.Masking()(x)


def pooled(y):
    """The first shows the values under the mask, and the second the mask."""
    return [y, layers.GlobalAveragePooling1D()(y)]


def real(x):
    return x[:, :, 0] > 0


def cube(x):
    return x * x * x


class Scale(layers.Layer):
    """A user's layer that is not registered."""

    def build(self, shape):
        self.first, self.second = Dense(4, cube), Dense(4)
        for dense in (self.first, self.second):
            dense.build(shape)
            dense.built = True

    def call(self, x):
        return self.second(self.first(x))


def partly_frozen(x):
    y = (scale := Scale())(x)
    scale.first.trainable = False
    return Sync()(y)


class Projection(layers.Layer):
    """Neither its config nor, on Keras 3, its weights hold these numbers."""

    def build(self, shape):
        self.offset = self.add_weight(name="offset", shape=[4])
        self.directions, self.temperature = tf.random.normal([4]), 1.0
        self.gain = tf.Variable(tf.random.normal([4]))

    def call(self, x):
        return x * self.directions * self.gain / self.temperature + self.offset


def annealed(x):
    y = (projection := Projection())(x)
    projection.temperature = 0.5
    return Sync()(y)


def adapted(x):
    (normalization := layers.Normalization()).adapt(X)
    y = normalization(x)
    return Sync()(y)


def reused(x):
    norm, dense = Sync(activation="relu"), Dense(4)
    return [norm(dense(x)), norm(x), Sync()(dense(x)), dense(x)]


def same_names(x):
    first, second = (sn.Parallel([Sync(name="norm")]) for _ in range(2))
    return Dense(4, name="norm")(second(first([x]))[0])


class Backbone(keras.Model):
    def __init__(self):
        x = keras.Input(SHAPE)
        super().__init__(x, Sync(activation="relu")(Dense(4)(x)))


# Each graph, and the number of batch norms that folding must leave.
GRAPHS = {
    "tf_function": (lambda x: Sync(activation=tf.nn.relu)(Dense(4)(x)), 0),
    "own_function": (lambda x: Sync(activation=cube)(Dense(4)(x)), 0),
    "frozen_statistics": (lambda x: sn.create("frozen", epsilon=0)(Dense(4)(x)), 0),
    "variable_momentum": (lambda x: Sync(momentum=tf.Variable(0.5, False))(x), 1),
    "instance_norm": (lambda x: sn.create("IN", activation="relu")(Dense(4)(x), shortcut=x), 0),
    "channels_per_group": (lambda x: Group(channels_per_group=2)(x), 0),
    "other_axis": (lambda x: Sync(axis=1)(Dense(3)(x)), 1),
    "not_linear": (lambda x: Sync()(Dense(4, "relu")(x)), 1),
    "read_twice": (lambda x: Sync()(y := Dense(4)(x), shortcut=y), 1),
    "linear_is_an_output": (lambda x: [y := Dense(4)(x), Sync()(y)], 1),
    "other_dtype": (lambda x: Sync(dtype="float64")(Dense(4)(x)), 1),
    "reused": (reused, 1),
    "same_names": (same_names, 2),
    "own_layer": (partly_frozen, 1),
    "numbers_outside_the_config": (annealed, 1),
    "lambda": (lambda x: Sync()(layers.Lambda(lambda x: 2 * x)(x)), 1),
    "subclass_with_a_graph": (lambda x: Backbone()(x), 0),
    "recomputed_layer": (lambda x: sn.Recompute(Sync(activation="elu"))(Dense(4)(x)), 0),
    "recomputed_with_arguments": (
        lambda x: pooled(sn.Recompute(Sync())(Dense(4)(x), mask=real(x), shortcut=x)),
        0,
    ),
    "recomputed_dense": (lambda x: Sync()(sn.Recompute(Dense(4))(masked(x))), 0),
    "after_recompute": (lambda x: Group(2)(sn.Recompute(Dense(4))(x)), 0),
    "propagated_mask": (lambda x: pooled(Sync(activation="elu")(Dense(4)(masked(x)))), 0),
    "given_mask": (lambda x: pooled(Sync()(Dense(4)(x), mask=real(x))), 0),
    "mask_and_shortcut": (lambda x: pooled(Sync()(Dense(4)(masked(x)), shortcut=x)), 0),
    "masked_shortcut": (lambda x: pooled(Sync()(x + 1, shortcut=masked(x))), 1),
    "two_masks": (lambda x: pooled(Sync()(x + 1, mask=real(x), shortcut=masked(x))), 1),
    "masks_in_parallel": (
        lambda x: pooled(sn.Parallel([Sync(), Group(2)])([x + 1, x], mask=[real(x), None])[0]),
        1,
    ),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_it_gives_the_same_outputs_and_folds_what_it_can(name):
    function, left = GRAPHS[name]
    model = graph(function)
    stripped(model)
    assert norms(stripped(model, fold=True)) == left


def test_a_layer_that_has_adapted_to_data_keeps_what_it_found():
    x = keras.Input(SHAPE)
    stripped(keras.Model(x, adapted(x)))


@pytest.mark.parametrize("nested", [False, True])
def test_a_norm_that_trains_at_inference_is_not_folded(nested):
    norm = keras.Sequential([Dense(4), Sync()]) if nested else Sync()
    model = graph(lambda x: norm(Dense(4)(x), training=True))
    assert norms(stripped(model, fold=True)) == 1
    if PINS_TRAINING and not nested:
        with pytest.raises(ValueError, match="one batch even at inference"):
            sn.strip(graph(lambda x: Sync()([x, x + 1], training=True)))


@pytest.mark.parametrize(
    ("linear", "shape"),
    [
        (lambda **o: layers.Conv2D(6, 2, groups=2, **o), (4, 4, 4)),
        (lambda **o: layers.Conv3D(3, 2, **o), (3, 3, 3, 3)),
        (lambda **o: layers.DepthwiseConv2D(2, depth_multiplier=3, **o), (4, 4, 3)),
        (lambda **o: layers.SeparableConv2D(3, 2, depth_multiplier=2, **o), (4, 4, 3)),
        (lambda **o: layers.Conv2DTranspose(3, 2, 2, **o), (4, 4, 3)),
        (lambda **o: layers.Conv3DTranspose(3, 2, **o), (2, 2, 2, 3)),
    ],
)
def test_each_kind_of_convolution_takes_its_norm_in(linear, shape):
    x = np.random.default_rng(0).normal(size=(2, *shape)).astype("f4")
    parts = [keras.Input(shape), linear(use_bias=len(shape) == 4), Stock(epsilon=0.1), layers.ELU()]
    plain = stripped(shuffle(keras.Sequential(parts)), x, fold=True)
    assert type(plain) is keras.Sequential
    assert [layer.name for layer in plain.layers] == [parts[1].name, parts[3].name]


def test_a_convolution_with_channels_first_takes_in_only_a_norm_of_its_channels():
    """TensorFlow cannot run such a convolution on every CPU, so this compares the weights."""

    def folded(axis):
        convolution = layers.Conv2D(3, 1, data_format="channels_first")
        model = graph(lambda x: Sync(axis)(convolution(x)), (3, 3, 3))
        return model.get_weights(), sn.strip(model, fold=True).get_weights()

    (kernel, _, gamma, _, _, variance), (found, _) = folded(1)
    np.testing.assert_allclose(found, kernel * gamma / np.sqrt(variance + 1e-3), 1e-6)
    np.testing.assert_equal(*folded(-1))


@needs_renorm
def test_renorm():
    model = graph(lambda x: Sync(renorm=True)(Dense(4)(x)))
    np.testing.assert_equal(stripped(model).get_weights(), model.get_weights())
    assert not norms(stripped(model, fold=True))


def test_dtypes_stay_and_no_folded_weight_overflows():
    half = {"dtype": "mixed_float16"}
    norm = Sync(activation="relu", **half)
    model = graph(lambda x: norm(Dense(4, **half)(x), shortcut=x))
    assert not norms(stripped(model, fold=True, tolerance=5e-3))
    norm.gamma.assign([1e6] * 4)
    assert norms(sn.strip(model, fold=True)) == 1


@pytest.mark.parametrize("activation", [None, "relu"])
def test_a_group_norm_in_float16_takes_inputs_whose_squares_overflow(activation):
    norm = Group(2, activation=activation, dtype="mixed_float16")
    for model in graph(norm), keras.Sequential([keras.Input(SHAPE), norm]):
        stripped(model, 1000 * X, tolerance=5e-3)


def test_the_copy_is_independent_and_keeps_what_is_frozen(mirrored):
    with mirrored(2).scope():
        parts = [Dense(4, trainable=False), Sync(frozen_statistics=True), Sync(activation="relu")]
        model = shuffle(keras.Sequential([keras.Input(SHAPE), *parts]))
    plain, before = stripped(model), model.get_weights()
    assert [layer.trainable for layer in plain.layers[:3]] == [False, False, True]
    assert not plain.layers[2].synchronized
    plain.compile("sgd", "mse")
    plain.train_on_batch(X, X)
    np.testing.assert_equal(model.get_weights(), before)
    np.testing.assert_equal(plain.get_weights()[:6], before[:6])


def converted(layer):
    layer(X)
    return sn.convert(layer)


def uses_ops(x):
    return sn.ops.batch_norm(x)


REFUSED = {
    "part/.*lies in 'part'": lambda x: converted(Block(True, name="part"))(x),
    "part/inner: It lies in": lambda x: layers.TimeDistributed(Sync(name="inner"), name="part")(x),
    "named: Its class is derived": lambda x: converted(Named())(x),
    "part: Its code uses this": lambda x: layers.Lambda(uses_ops, SHAPE, name="part")(x),
    "part: It may be given a mask": lambda x: Group(2, name="part")(masked(x)),
    "/part: It may be given a mask": lambda x: sn.Recompute(graph(Group(2, name="part")))(
        masked(x)
    ),
    "part: Its `Softmax`": lambda x: Sync(activation=layers.Softmax(), name="part")(masked(x)),
}
if KERAS_3:
    REFUSED |= {
        "one axis fewer": lambda x: Sync()(x, mask=x[:, 0, 0] > 0),
        "cannot see": lambda x: Sync()(graph(masked)(x), shortcut=x),
    }


@pytest.mark.parametrize("why", REFUSED)
def test_what_would_remain_or_change_is_refused_by_name(why):
    with pytest.raises(ValueError, match=why):
        sn.strip(graph(REFUSED[why]))


def test_the_advised_conversion_lets_it_strip_a_block():
    model = graph(lambda x: sn.Recompute(converted(Block(True)))(converted(Named())(x)))
    stripped(sn.convert(model, "batch"))


@pytest.mark.skipif(keras_3_before(9), reason="Its `Input` cannot be ragged.")
def test_a_ragged_input_is_refused():
    with pytest.raises(ValueError, match="part: Its input is ragged"):
        sn.strip(graph(Sync(name="part"), (None, 4), ragged=True))


def test_a_model_without_a_graph_and_a_wrong_flag_are_refused():
    with pytest.raises(ValueError, match="in its own code.*`model.export`"):
        sn.strip(converted(Net(4)))
    with pytest.raises(ValueError, match="`fold` must be True or False"):
        sn.strip(graph(Sync()), "no")


@pytest.mark.skipif(not KERAS_3, reason="Keras 2's layer keeps its statistics in float32.")
def test_statistics_that_keras_could_not_hold_are_refused():
    model = graph(norm := Sync(dtype="float16"))
    norm.moving_variance.assign([1e6] * 4)
    with pytest.raises(ValueError, match="overflows the float16"):
        sn.strip(model)


WITHOUT_THE_PACKAGE = """
import sys
sys.modules["tf_syncnorm"] = None  # Now no import can find it.
import tests, numpy as np, tensorflow as tf

folder = sys.argv[1]
x, y = np.load(f"{folder}/x.npy"), np.load(f"{folder}/y.npy")
for name in ("stripped", "folded"):
    np.testing.assert_allclose(tf.keras.models.load_model(f"{folder}/{name}.keras")(x), y, 0, 1e-5)
try:
    tf.keras.models.load_model(f"{folder}/original.keras")
except (TypeError, ValueError, ImportError):
    print("Only the original needs the package.")
"""


@pytest.mark.processes
def test_its_file_opens_where_the_package_cannot_be_imported(tmp_path):
    def network(x):
        y = Sync(activation=tf.nn.relu)(Dense(4)(x), shortcut=x)
        y = sn.Recompute(keras.Sequential([Dense(4), Sync(activation=layers.LeakyReLU(0.1))]))(y)
        ys = sn.Parallel([Sync(), Group(2, activation="swish")])(Sync()([y, Dense(4)(y)]))
        return pooled(Sync()(Dense(4)(ys[0]), mask=real(x), shortcut=ys[1]))[1]

    model = graph(network)
    np.save(tmp_path / "x.npy", X)
    np.save(tmp_path / "y.npy", model(X))
    models = {"original": model, "stripped": sn.strip(model), "folded": sn.strip(model, fold=True)}
    for name, own in models.items():
        own.save(str(tmp_path / f"{name}.keras"))
    assert "Only the original" in launch.run(launch.PYTHON, "-c", WITHOUT_THE_PACKAGE, tmp_path)
