"""Every public layer passes the same checks."""

import copy
import inspect
import pickle

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, keras, needs_renorm, small_data

COMMON = {
    "epsilon": 0.01,
    "beta_initializer": "ones",
    "gamma_regularizer": "l2",
    "gamma_constraint": "non_neg",
    "name": "norm",
}
RENORM = {"renorm": True, "renorm_clipping": {"rmax": 2.0}, "renorm_momentum": 0.8}
SHARING = {"backend": "strategy", "replicas_per_group": 1}
LAYERS = [
    pytest.param(sn.SyncBatchNormalization, {"momentum": 0.5}, id="batch"),
    pytest.param(sn.SyncBatchNormalization, RENORM | SHARING, id="renorm", marks=needs_renorm),
    pytest.param(sn.GroupNormalization, {"channels_per_group": 2}, id="group"),
]
each_layer = pytest.mark.parametrize(("kind", "options"), LAYERS)
# The forms that take several maps. The options say which.
PYRAMIDS = [
    pytest.param(sn.SyncBatchNormalization, "list", id="list"),
    pytest.param(sn.Parallel, "parallel", id="parallel"),
    pytest.param(sn.Recompute, "recompute", id="recompute"),
]
each_model = pytest.mark.parametrize(("kind", "options"), LAYERS + PYRAMIDS)
X = small_data(4)[0]


def test_every_public_layer_is_listed():
    classes = filter(inspect.isclass, (getattr(sn, name) for name in sn.__all__))
    listed = {layer.values[0] for layer in LAYERS + PYRAMIDS}
    assert {c for c in classes if issubclass(c, keras.layers.Layer)} == listed


def pyramid(form, **options):
    x = keras.Input(X.shape[1:])
    small = keras.layers.MaxPooling2D(name="pool", **options)(x)
    norm = sn.SyncBatchNormalization(**COMMON, **options)
    if form == "list":
        ys = norm([x, small])
    elif form == "recompute":
        ys = sn.Recompute(norm, name="again")([x, small])
    else:
        others = (
            sn.SyncBatchNormalization(name="other", **options),
            sn.GroupNormalization(1, name="group", **options),
        )
        ys = sn.Parallel([norm, norm, *others], name="norms")([x, small, [small, x], x])
    flat = [keras.layers.Flatten(**options)(y) for y in tf.nest.flatten(ys)]
    return keras.Model(x, keras.layers.Concatenate(**options)(flat))


@pytest.fixture
def model(kind, options):
    if isinstance(options, str):
        model = pyramid(options)
    else:
        model = keras.Sequential([keras.Input(X.shape[1:]), kind(**COMMON, **options)])
    rng = np.random.default_rng(0)
    model.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in model.weights])
    return model


def assert_same(model, other):
    def norms(model):
        layers = (x for layer in model.layers for x in getattr(layer, "layers", [layer]))
        layers = (getattr(layer, "block", layer) for layer in layers)
        return [(type(x), x.get_config()) for x in layers if hasattr(x, "gamma")]

    assert norms(other) == norms(model) != []
    assert len(other.weights) == len(model.weights)
    for training in (False, True):
        np.testing.assert_array_equal(other(X, training=training), model(X, training=training))


@each_layer
def test_it_is_a_stock_layer_with_the_stock_name(kind, options):
    assert isinstance(kind(**options), getattr(keras.layers, kind.__name__))


@each_layer
def test_config_round_trip(kind, options):
    layer = kind.from_config(kind(**COMMON, **options, trainable=False).get_config())
    for name, value in (options | {"epsilon": 0.01, "trainable": False}).items():
        assert getattr(layer, name) == value
    assert isinstance(layer.gamma_regularizer, keras.regularizers.L2)
    assert isinstance(layer.gamma_constraint, keras.constraints.NonNeg)


@pytest.mark.parametrize("synchronized", [True, False])
def test_the_off_switch_survives_a_config(synchronized):
    config = sn.SyncBatchNormalization(synchronized=synchronized).get_config()
    assert sn.SyncBatchNormalization.from_config(config).synchronized is synchronized


duplicates = pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))], ids=["copy", "pickle"]
)


@each_model
@duplicates
def test_pickle_and_deepcopy(model, duplicate):
    assert_same(model, duplicate(model))


@each_layer
@duplicates
def test_pickle_and_deepcopy_of_a_bare_layer(kind, options, duplicate):
    # Keras 2 cannot pickle any bare layer that has a regulariser.
    layer = kind(**options)
    layer(X, training=True)
    np.testing.assert_array_equal(duplicate(layer)(X), layer(X))


@each_model
def test_clone(model):
    clone = keras.models.clone_model(model)
    clone.set_weights(model.get_weights())
    assert_same(model, clone)


@each_model
@pytest.mark.parametrize("name", ["model.keras", "model.h5"] + ([] if KERAS_3 else ["saved_model"]))
def test_save_and_load(model, tmp_path, name):
    model.save(str(tmp_path / name))
    assert_same(model, keras.models.load_model(str(tmp_path / name)))


@each_model
def test_export(model, tmp_path):
    model.export(str(tmp_path))
    served = tf.saved_model.load(str(tmp_path))
    np.testing.assert_allclose(served.serve(X), model(X), atol=1e-5)


@each_model
def test_tflite(model, tmp_path):
    model.export(str(tmp_path))
    flat = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path)).convert()
    run = tf.lite.Interpreter(model_content=flat).get_signature_runner("serving_default")
    (y,) = run(**dict.fromkeys(run.get_input_details(), X)).values()
    np.testing.assert_allclose(y, model(X), atol=1e-5)


@each_model
@pytest.mark.parametrize("jit_compile", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_graph_and_xla(model, jit_compile, training):
    weights = model.get_weights()
    expected = model(X, training=training)
    model.set_weights(weights)
    run = tf.function(lambda x: model(x, training=training), jit_compile=jit_compile)
    np.testing.assert_allclose(run(X), expected, atol=1e-5)


@each_layer
@pytest.mark.parametrize(
    "policy", ["float64", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16"]
)
@pytest.mark.parametrize("training", [False, True])
def test_dtype_policies(kind, options, policy, training):
    layer = kind(**options, dtype=policy)
    x = tf.cast(X, layer.compute_dtype)
    y = layer(x, training=training)
    assert y.dtype == policy.removeprefix("mixed_")
    expected = kind(**options)(tf.cast(x, "float32"), training=training)
    np.testing.assert_allclose(tf.cast(y, "float32"), expected, rtol=8e-3, atol=1e-3)


@pytest.mark.parametrize("form", ["list", "parallel", "recompute"])
@pytest.mark.parametrize("policy", ["float64", "mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("training", [False, True])
def test_dtype_policies_of_the_pyramid_forms(form, policy, training):
    model = pyramid(form, dtype=policy)
    x = tf.cast(tf.cast(X, policy.removeprefix("mixed_")), "float32")
    y = model(x, training=training)
    assert y.dtype == model.output.dtype == policy.removeprefix("mixed_")
    expected = pyramid(form)(x, training=training)
    np.testing.assert_allclose(tf.cast(y, "float32"), expected, rtol=8e-3, atol=1e-3)
