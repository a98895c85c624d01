"""`activation=` and `shortcut=` give what separate layers give, wherever the layers run."""

import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import oracle
from tests.support.helpers import (
    KERAS_3,
    both_modes,
    distribute,
    gathered,
    keras,
    needs_renorm,
    stock_batch_norm,
)

layers, Sync = keras.layers, sn.SyncBatchNormalization
X, S, DY = np.random.default_rng(0).normal(0, 3, (3, 4, 3, 4)).astype("f4")
GAMMA, BETA, MEAN, VARIANCE = np.random.default_rng(1).uniform(0.5, 2, (4, 4)).astype("f4")
MASK = np.array([[1, 0, 0], [1, 1, 1], [1, 1, 0], [1, 1, 1]], bool)


def group_norm(**options):
    return sn.GroupNormalization(2, **options)


STOCK = {Sync: stock_batch_norm, group_norm: lambda **o: layers.GroupNormalization(2, **o)}
both_layers = pytest.mark.parametrize("kind", STOCK, ids=["batch", "group"])


@keras.utils.register_keras_serializable("tests")
def cube(x):
    return x * x * x / 50


ACTIVATIONS = {
    **{name: lambda name=name: name for name in ("relu", "relu6", "leaky_relu", "swish", "gelu")},
    "none": lambda: None,
    "keras_function": lambda: keras.activations.relu,
    "tf_function": lambda: tf.nn.silu,
    "own_function": lambda: cube,
    "LeakyReLU": lambda: layers.LeakyReLU(0.1),
    "steep_LeakyReLU": lambda: layers.LeakyReLU(2.0),
    "ReLU6": lambda: layers.ReLU(6),
    "leaky_capped_ReLU": lambda: layers.ReLU(2, 0.3),
    "ReLU_with_threshold": lambda: layers.ReLU(threshold=1.0),
    "Activation": lambda: layers.Activation("swish"),
    "Softmax": lambda: layers.Softmax(axis=1),
}


def ready(layer, shape=X.shape):
    if not layer.built:
        layer.build((None, *shape[1:]))
        layer.built = True
    for weight, value in zip(layer.weights, (GAMMA, BETA, MEAN, VARIANCE), strict=False):
        weight.assign(tf.cast(value, weight.dtype))
    return layer


def separately(norm, activation):
    """`norm`, an addition and an activation, one after the other."""
    activation = activation if callable(activation) else layers.Activation(activation)
    return lambda x, shortcut, **options: activation(norm(x, **options) + shortcut)


def observe(call, layer, x=X, s=S, wrap=lambda f: f, **options):
    """The output, the gradients, and the layer's weights afterwards."""

    def step(x, s):
        with tf.GradientTape() as tape:
            tape.watch([x, s])
            y = call(x, shortcut=s, **options)
            loss = sum(tf.reduce_sum(tf.sin(tf.cast(own, "float32"))) for own in flat(y))
        return y, tape.gradient(loss, [x, s, layer.trainable_weights])

    found = wrap(step)(*tf.nest.map_structure(as_tensor, (x, s)))
    return [np.asarray(value) for value in flat([found, layer.get_weights()])]


def as_tensor(x):
    return tf.constant(x) if isinstance(x, np.ndarray) else x


def flat(values):
    return [getattr(value, "flat_values", value) for value in tf.nest.flatten(values)]


def assert_close(found, wanted, tolerance=2e-5):
    for mine, theirs in zip(found, wanted, strict=True):
        mine, theirs = np.asarray(mine, "f8"), np.asarray(theirs, "f8")
        assert mine.shape == theirs.shape
        np.testing.assert_allclose(mine, theirs, 0, tolerance * max(1, np.abs(theirs).max()))


def compare(layer, norm, activation="relu", tolerance=2e-5, **options):
    found = observe(layer, layer, **options)
    assert_close(found, observe(separately(norm, activation), norm, **options), tolerance)
    return found


def by_the_oracle(kind, activation, mask=None):
    """y, dx, dshortcut, dgamma and dbeta for the upstream gradient DY."""

    def norm(dy):
        if kind is Sync:
            return oracle.batch_norm([X], [dy], [mask], GAMMA, BETA)[0][0]
        return oracle.group_norm(X, dy, mask, GAMMA, BETA, 2)

    function, slope = oracle.ACTIVATIONS[activation]
    z = norm(DY)["y"] + S
    found = norm(dz := DY * slope(z))
    return function(z), found["dx"], dz, found["dgamma"], found["dbeta"]


def train_step(layer, x, s, dy, mask=None):
    with tf.GradientTape() as tape:
        tape.watch([x, s])
        y = layer(x, shortcut=s, mask=mask, training=True)
    return y, *tape.gradient(y, [x, s, *layer.trainable_weights], dy)


@both_layers
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_each_kind_of_activation_matches_the_stock_layers(kind, name):
    layer, stock = ready(kind(activation=ACTIVATIONS[name]())), ready(STOCK[kind]())
    for training in (True, False):
        compare(layer, stock, ACTIVATIONS[name](), training=training)


# Those that run in the kernels, and their nearest kin.
RECTIFIERS = {
    **{name: ACTIVATIONS[name] for name in ("relu", "relu6", "leaky_relu", "swish")},
    **{name: ACTIVATIONS[name] for name in ("LeakyReLU", "ReLU6", "leaky_capped_ReLU")},
    "leaky_ReLU": lambda: layers.ReLU(None, 0.1),
    "capped_ReLU": lambda: layers.ReLU(2.0),
    "leaky_ReLU6": lambda: layers.ReLU(6.0, 0.1),
    "ReLU0": lambda: layers.ReLU(0.0),
}
EDGES = [-np.inf, -1e38, -100, -1, 0, 2, 6, 7, 100, 1e38, np.inf]


@pytest.mark.parametrize("name", RECTIFIERS)
def test_values_and_gradients_at_the_edges_are_those_of_keras(name, kernels):
    def value_and_slope(function):
        with tf.GradientTape() as tape:
            tape.watch(z := tf.constant([EDGES], "float32"))
            y = function(z)
        return y, tape.gradient(y, z)

    # The norm of zeros is zero, so the activation gets exactly the shortcut.
    layer, activation = Sync(activation=RECTIFIERS[name]()), RECTIFIERS[name]()
    found = value_and_slope(lambda z: layer(tf.zeros_like(z), shortcut=z, training=True))
    wanted = value_and_slope(activation if callable(activation) else layers.Activation(activation))
    np.testing.assert_allclose(found, wanted, rtol=1e-5, atol=1e-30)


@both_layers
@pytest.mark.parametrize("activation", ["relu", "softsign"])
def test_a_mask_beside_a_shortcut(kind, activation, kernels):
    found = train_step(ready(kind(activation=activation)), *map(tf.constant, (X, S, DY, MASK)))
    assert_close(found, by_the_oracle(kind, activation, MASK))


@both_layers
@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
@pytest.mark.parametrize("holder", ["layer", "parallel"])
def test_keras_propagates_the_mask_of_the_input_and_not_that_of_the_shortcut(kind, dtype, holder):
    x, s = keras.Input((3, 4)), keras.Input((3, 4))
    layer, masking = ready(kind(activation="relu", dtype=dtype)), layers.Masking()
    if holder == "layer":
        y = layer(masking(x), shortcut=masking(s))
    else:
        (y,) = sn.Parallel([layer])([masking(x)], shortcut=[masking(s)])
    shortcut = S * MASK[::-1, :, None]
    y = keras.Model([x, s], [y])([X * MASK[..., None], shortcut], training=True)
    y = tf.nest.flatten(y)[0]
    z = ready(kind())(X * MASK[..., None], mask=tf.constant(MASK), training=True) + shortcut
    assert_close([y], [np.maximum(z, 0)], 2e-5 if dtype == "float32" else 2e-3)
    np.testing.assert_array_equal(y._keras_mask, MASK)


def ragged(x, mask=MASK):
    return tf.ragged.boolean_mask(x, mask)


@both_layers
@pytest.mark.parametrize("training", [True, False])
def test_ragged_inputs(kind, training):
    layer, norm = (ready(kind(**o), (4, None, 4)) for o in ({"activation": "relu"}, {}))
    compare(layer, norm, tf.nn.relu, x=ragged(X), s=ragged(S), training=training)
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match="`shortcut`"):
        layer(ragged(X), shortcut=ragged(S, MASK[::-1]), training=training)


@both_modes
@pytest.mark.parametrize("training", [True, False])
def test_a_list_of_maps_takes_a_list_of_shortcuts(wrap, training):
    layer, stock = ready(Sync(activation="swish")), ready(stock_batch_norm())

    def joined(xs, shortcut, training):
        y = separately(stock, "swish")(tf.concat(xs, 1), tf.concat(shortcut, 1), training=training)
        return tf.split(y, [1, 2], 1)

    options = {"x": np.split(X, [1], 1), "s": np.split(S, [1], 1), "training": training}
    assert_close(observe(layer, layer, wrap=wrap, **options), observe(joined, stock, **options))


@pytest.mark.parametrize("training", [True, False])
def test_parallel_gives_each_layer_its_own_shortcut_and_activation(training):
    kinds, activations = (Sync, Sync, group_norm), ("relu", "gelu", "swish")
    pairs = list(zip(kinds, activations, strict=True))
    parallel = sn.Parallel([ready(kind(activation=activation)) for kind, activation in pairs])
    stock = sn.Parallel([ready(STOCK[kind]()) for kind in kinds])

    def together(xs, shortcut, training):
        return parallel(xs, shortcut=[shortcut[0], None, shortcut[1]], training=training)

    def apart(xs, shortcut, training):
        entries = zip(stock.layers, activations, xs, [shortcut[0], 0, shortcut[1]], strict=True)
        return [separately(norm, a)(x, s, training=training) for norm, a, x, s in entries]

    options = {"x": [X, DY, S], "s": [S, X], "training": training}
    assert_close(observe(together, parallel, **options), observe(apart, stock, **options))


def test_a_parallel_with_a_gap_in_its_shortcuts_builds_saves_and_loads(tmp_path):
    x, parallel = keras.Input(X.shape[1:]), sn.Parallel([Sync(activation="relu"), Sync()])
    keras.Model(x, parallel([x, x], shortcut=[x, None])).save(path := str(tmp_path / "m.keras"))
    y = X / np.sqrt(1.001)
    assert_close(keras.models.load_model(path)(X), [np.maximum(y + X, 0), y])


@needs_renorm
def test_renorm():
    options = {"renorm": True, "momentum": 0.5}
    layer, norm = ready(Sync(activation="relu", **options)), ready(Sync(**options))
    for training in (True, True, False):
        compare(layer, norm, training=training)


@pytest.mark.parametrize("options", [{"frozen_statistics": True}, {"trainable": False}])
def test_frozen_statistics(options):
    layer, stock = ready(Sync(activation="relu", **options)), ready(stock_batch_norm())
    stock.trainable = layer.trainable
    wanted = observe(separately(stock, "relu"), stock, training=False)
    assert_close(observe(layer, layer, training=True), wanted)


@both_layers
@pytest.mark.parametrize("activation", ["swish", "gelu"])
@pytest.mark.parametrize(("dtype", "error"), [("mixed_float16", 2e-2), ("mixed_bfloat16", 2e-1)])
def test_mixed_precision(kind, activation, dtype, error):
    layer, stock = ready(kind(activation=activation, dtype=dtype)), ready(STOCK[kind]())
    for training in (True, False):
        y, *_ = compare(layer, stock, activation, error, training=training)
        assert y.dtype.name == layer.compute_dtype


@both_layers
def test_an_activation_layer_computes_in_the_dtype_of_the_norm(kind):
    layer = ready(kind(activation=layers.LeakyReLU(0.25), dtype="float64"))
    for training in (False, True):
        z = ready(kind(dtype="float64"))(X.astype("f8"), training=training).numpy() + S
        y = layer(X.astype("f8"), shortcut=S, training=training)
        assert_close([y], [np.where(z > 0, z, z / 4)], 1e-13)


@both_modes
@pytest.mark.parametrize("activation", ["relu", "softsign"])
def test_two_replicas_are_one_batch(mirrored, wrap, activation):
    strategy = mirrored(2)
    with strategy.scope():
        layer = ready(Sync(activation=activation))
    shards = distribute(strategy, [[a[own] for a in (X, S, DY, MASK)] for own in np.s_[:1, 1:]])
    found = wrap(lambda: strategy.run(lambda own: train_step(layer, *own), (shards,)))()
    sums = [sum(strategy.experimental_local_results(own)) for own in found[3:]]
    found = [*(gathered(strategy, own) for own in found[:3]), *sums]
    assert_close(found, by_the_oracle(Sync, activation, MASK))


def test_two_ranks_of_a_custom_backend_are_one_batch(monkeypatch):
    monkeypatch.setattr(sn.backends, "_factories", {})
    barrier, posted = threading.Barrier(2, timeout=60), {}

    class Threads(sn.Communicator):
        size = 2
        rank = property(lambda _: here.rank)

        def all_sum(self, tensor):
            posted[self.rank] = tensor
            barrier.wait()
            total = posted[0] + posted[1]
            barrier.wait()
            return total

    def run(rank, own):
        here.rank = rank
        return train_step(layer, *(tf.constant(a[own]) for a in (X, S, DY)))

    here = threading.local()
    sn.register_backend("threads", Threads)
    layer = ready(Sync(activation="swish", backend="threads"))
    layer._identity.fingerprints  # noqa: B018 (both threads would otherwise count as its first use)
    with ThreadPoolExecutor(2) as pool:
        found = list(zip(*pool.map(run, (0, 1), np.s_[:1, 1:]), strict=True))
    found = [*map(np.concatenate, found[:3]), *map(sum, found[3:])]
    assert_close(found, by_the_oracle(Sync, "swish"))


@both_layers
@both_modes
@pytest.mark.parametrize("activation", ["leaky_relu", "swish"])
def test_second_derivatives(kind, wrap, activation):
    def penalty_gradients(call, norm):
        x, s = tf.constant(X), tf.constant(S)
        with tf.GradientTape() as outer:
            outer.watch([x, s])
            with tf.GradientTape() as inner:
                inner.watch([x, s])
                loss = tf.reduce_sum(tf.sin(call(x, shortcut=s, training=True)))
            penalty = sum(tf.reduce_sum(g * g * DY) for g in inner.gradient(loss, [x, s]))
        return outer.gradient(penalty, [x, s, *norm.trainable_weights])

    def textbook(x, training):
        """Keras 2's layers stop the gradient of the mean inside the variance."""
        shape, axes = (X.shape, (0, 1)) if kind is Sync else ((4, 3, 2, 2), (1, 3))
        x = tf.reshape(x, shape)
        x -= tf.reduce_mean(x, axes, keepdims=True)
        x /= tf.sqrt(tf.reduce_mean(x * x, axes, keepdims=True) + layer.epsilon)
        return tf.reshape(x, X.shape) * layer.gamma + layer.beta

    layer = ready(kind(activation=activation))
    wanted = penalty_gradients(separately(textbook, activation), layer)
    assert_close(wrap(lambda: penalty_gradients(layer, layer))(), wanted)


@both_layers
@pytest.mark.parametrize("training", [True, False])
def test_a_shortcut_of_another_shape_is_refused(kind, training):
    layer = ready(kind(activation="relu"))
    for wrong in (S[:, :1], [S], ragged(S)):
        with pytest.raises(ValueError, match="`shortcut` needs the form and the shape"):
            layer(X, shortcut=tf.nest.map_structure(as_tensor, wrong), training=training)


@both_layers
def test_a_shape_that_only_the_step_knows_is_checked_too(kind, kernels):
    layer, specs = ready(kind(activation="relu")), [tf.TensorSpec((None, None, 4))] * 3
    step = tf.function(lambda x, s, dy: train_step(layer, x, s, dy), specs)
    for wrong in (S[:, :1], S.reshape(3, 4, 4)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="shortcut"):
            step(X, wrong, DY)


def test_a_list_of_shortcuts_has_no_gaps():
    with pytest.raises(ValueError, match="`shortcut` needs a tensor for each map"):
        ready(Sync())([tf.constant(X)] * 2, shortcut=[tf.constant(S), None])


class Learning(layers.Layer):
    def build(self, shape):
        self.slope = self.add_weight(name="slope", shape=())

    def call(self, x):
        return x * self.slope


@both_layers
def test_an_activation_with_weights_or_no_meaning_is_refused(kind):
    for wrong in ("rellu", 3, layers.ReLU):
        with pytest.raises(ValueError, match="`activation` must be a name"):
            kind(activation=wrong)
    for create in (layers.PReLU, Learning):
        with pytest.raises(ValueError, match="`activation` must have no weights"):
            kind(activation=create())(X)


def network(kinds=STOCK, fused=True, **options):
    """Each norm has a shortcut and an activation, as arguments or as layers."""
    y = x = keras.Input(X.shape[1:], batch_size=len(X))
    for kind, activation in zip(kinds, (layers.LeakyReLU(0.1), layers.ReLU(6)), strict=True):
        if fused:
            y = kind(activation=activation)(y, shortcut=x, **options)
        else:
            y = activation(layers.Add()([kind()(y, **options), x]))
    model, rng = keras.Model(x, y), np.random.default_rng(0)
    model.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in model.weights])
    return model


def stock_network(**options):
    return network(STOCK.values(), fused=False, **options)


@both_layers
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_a_config_keeps_the_activation(kind, name):
    layer = ready(kind(activation=ACTIVATIONS[name]()))
    config = json.loads(json.dumps(keras.layers.serialize(layer)))
    np.testing.assert_array_equal(ready(keras.layers.deserialize(config))(X), layer(X))
    assert ("activation" in layer.get_config()) == (name != "none")


@pytest.mark.parametrize("how", ["keras", "h5", "pickle", "clone"])
def test_a_saved_model_comes_back_fused(how, tmp_path):
    model, stock = network(), stock_network()
    if how == "pickle":
        loaded = pickle.loads(pickle.dumps(model))
    elif how == "clone":
        loaded = keras.models.clone_model(model)
        loaded.set_weights(model.get_weights())
    else:
        model.save(path := str(tmp_path / f"model.{how}"))
        loaded = keras.models.load_model(path)
    assert len(loaded.layers) == 3
    for training in (False, True):
        assert_close([loaded(X, training=training)], [stock(X, training=training)])


@both_layers
def test_a_pickled_layer_keeps_its_activation(kind):
    layer = ready(kind(activation=layers.LeakyReLU(0.1)))
    np.testing.assert_array_equal(ready(pickle.loads(pickle.dumps(layer)))(X), layer(X))


@pytest.mark.parametrize("kinds", [list(STOCK), list(STOCK.values())], ids=["ours", "stock"])
def test_weights_files_go_to_and_from_separate_layers(kinds, tmp_path):
    models = network(), network(kinds, fused=False)
    for source, target in (models, models[::-1]):
        target.set_weights([0 * w for w in target.get_weights()])
        source.save_weights(path := str(tmp_path / "model.weights.h5"))
        target.load_weights(path)
        np.testing.assert_equal(target.get_weights(), stock_network().get_weights())


@pytest.mark.parametrize("options", [{}, {"training": True}], ids=["inference", "training"])
def test_exports_hold_the_activation_in_ordinary_ops(options, tmp_path):
    model, wanted = network(**options), stock_network(**options)(X)
    model.export(str(tmp_path)) if KERAS_3 else model.save(str(tmp_path))
    assert b"SyncNorm" not in (tmp_path / "saved_model.pb").read_bytes()
    loaded = tf.saved_model.load(str(tmp_path))
    assert_close(loaded.signatures["serving_default"](tf.constant(X)).values(), [wanted])
    if not KERAS_3:
        assert_close([keras.models.load_model(str(tmp_path))(X)], [wanted])
    content = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    run = tf.lite.Interpreter(model_content=content).get_signature_runner()
    assert_close(run(**dict.fromkeys(run.get_input_details(), X)).values(), [wanted])


def test_the_model_tools_see_through_the_arguments():
    kinds = (Sync, Sync)
    fused, plain = network(kinds), network(kinds, fused=False)
    for model in (fused, plain):
        sn.recalibrate(model, X)
    assert_close(fused.get_weights(), plain.get_weights())
    assert_close(fused.get_weights()[2:4], [X.mean((0, 1)), X.var((0, 1))])
    for figure in ("parameters", "flops", "collectives", "bytes"):
        assert getattr(sn.profile(fused), figure) == getattr(sn.profile(plain), figure)
    data = tf.data.Dataset.from_tensor_slices([X, S, DY])
    found, wanted = (sn.check(model, data).layers for model in (fused, plain))
    for mine, theirs in zip(found, wanted, strict=True):
        assert_close(*([row.values, row.spread, row.lag] for row in (mine, theirs)))


def with_own_activation(base):
    class Activating(base):
        def __init__(self, activation, **kwargs):
            super().__init__(**kwargs)
            self.activation = keras.activations.get(activation)

        def call(self, inputs, training=None):
            return self.activation(super().call(inputs, training=training))

    return Activating


def test_a_subclass_applies_its_own_activation_once():
    stock = ready(stock_batch_norm())
    converted = ready(with_own_activation(layers.BatchNormalization)("softsign"))
    for layer in (ready(with_own_activation(Sync)("softsign")), sn.convert(converted)):
        for training in (False, True):
            wanted = tf.nn.softsign(ready(stock)(X, training=training))
            assert_close([layer(X, training=training)], [wanted])
    assert_close([ready(sn.convert(converted, "batch"))(X)], [tf.nn.softsign(ready(stock)(X))])
