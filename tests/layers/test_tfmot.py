"""The Model Optimization Toolkit takes a synchronised model, and keeps it synchronised."""

import functools

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.exported import in_litert, rms
from tests.support.helpers import KERAS_3, keras, small_data, stock_batch_norm
from tests.support.others import Freezable

pytestmark = [pytest.mark.newest, pytest.mark.skipif(KERAS_3, reason="It needs Keras 2.")]
X, Y = small_data()
TOOLS = ["quantize", "prune", "cluster"]


@pytest.fixture(scope="module", autouse=True)
def toolkit():
    """Imported late, as in a notebook. On Keras 3 it would change the environment of others."""
    global tfmot
    import tensorflow_model_optimization as tfmot


def network(norm=sn.SyncBatchNormalization):
    seeded = functools.partial(keras.initializers.HeNormal, seed=1)
    layers = [
        keras.Input((4, 4, 2)),
        keras.layers.Conv2D(4, 3, kernel_initializer=seeded(), name="conv"),
        norm(momentum=0.0, name="norm"),
        keras.layers.ReLU(name="relu"),
        keras.layers.Flatten(name="flat"),
        keras.layers.Dense(1, kernel_initializer=seeded(), name="dense"),
    ]
    return keras.Sequential(layers)


def wrapped(tool, model):
    if tool == "quantize":
        return tfmot.quantization.keras.quantize_model(model)
    if tool == "prune":
        return tfmot.sparsity.keras.prune_low_magnitude(model)
    linear = tfmot.clustering.keras.CentroidInitialization.LINEAR
    return tfmot.clustering.keras.cluster_weights(model, 8, linear)


def wrapper_of_norm(model):
    (wrapper,) = (layer for layer in model.layers if layer.name.endswith("_norm"))
    return wrapper


def fit(model):
    """One step. Returns the moments of the whole batch as it reaches the norm."""
    seen = []

    def spy(x, **kwargs):
        tf.numpy_function(lambda x: seen.append(np.copy(x)), [x], [])
        return call(x, **kwargs)

    wrapper = wrapper_of_norm(model)
    call = wrapper.call
    model.compile(keras.optimizers.SGD(0.05), "mse")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(vars(wrapper), "call", spy)
        callbacks = [tfmot.sparsity.keras.UpdatePruningStep()]
        model.fit(X, Y, batch_size=len(X), shuffle=False, verbose=0, callbacks=callbacks)
    assert [len(shard) for shard in seen] == [len(X) // 2] * 2
    return moments(np.concatenate(seen))


def moments(x):
    return np.mean(x, (0, 1, 2), "f8"), np.var(x, (0, 1, 2), "f8")


def moving(model):
    return wrapper_of_norm(model).layer.get_weights()[2:]


@pytest.fixture(scope="module")
def trained(mirrored):
    @functools.cache
    def train(tool):
        with mirrored(2).scope():
            model = wrapped(tool, network())
            return model, fit(model)

    return train


@pytest.mark.parametrize("tool", TOOLS)
def test_it_trains_with_shared_statistics(trained, tool):
    model, whole_batch = trained(tool)
    np.testing.assert_allclose(moving(model), whole_batch, atol=1e-5)
    assert not np.allclose(wrapper_of_norm(model).layer.gamma.numpy(), 1)


@pytest.mark.parametrize(("tool", "file"), [*((t, "m.h5") for t in TOOLS), ("prune", "m.keras")])
def test_it_reloads_and_goes_on_synchronised(trained, mirrored, tmp_path, tool, file):
    model, path = trained(tool)[0], str(tmp_path / file)
    model.save(path)
    scope = {
        "quantize": tfmot.quantization.keras.quantize_scope,
        "prune": tfmot.sparsity.keras.prune_scope,
        "cluster": tfmot.clustering.keras.cluster_scope,
    }[tool]
    with mirrored(2).scope():
        with scope():
            loaded = keras.models.load_model(path)
        np.testing.assert_array_equal(moving(loaded), moving(model))
        whole_batch = fit(loaded)
    np.testing.assert_allclose(moving(loaded), whole_batch, atol=1e-5)


@pytest.mark.parametrize("tool", TOOLS)
def test_it_exports_with_the_norm_folded_away(trained, tool):
    model = trained(tool)[0]
    if tool == "prune":
        model = tfmot.sparsity.keras.strip_pruning(model)
    if tool == "cluster":
        model = tfmot.clustering.keras.strip_clustering(model)
    expected = model(X).numpy()
    converter = tf.lite.TFLiteConverter.from_keras_model(model)
    converter.optimizations = [tf.lite.Optimize.DEFAULT] * (tool == "quantize")
    found = in_litert(converter, X[:, None])
    assert rms(found.outputs, expected) < (0.02 if tool == "quantize" else 1e-5)
    assert not {"MUL", "ADD", "RSQRT"} & set(found.ops)


def test_quantisation_places_its_rounding_as_for_the_stock_layer():
    def layout(norm):
        inputs = keras.Input((4, 4, 2))
        x = keras.layers.ReLU()(norm()(keras.layers.Conv2D(4, 3)(inputs)))
        x = norm()(keras.layers.Dense(2)(keras.layers.Flatten()(x)))
        layers = wrapped("quantize", keras.Model(inputs, x)).layers[2:]
        return [(type(layer.quantize_config), len(layer.weights)) for layer in layers]

    assert layout(sn.SyncBatchNormalization) == layout(keras.layers.BatchNormalization)


@pytest.mark.parametrize("tool", ["prune", "cluster"])
def test_group_norm_is_taken_and_left_whole(tool):
    model = keras.Sequential([keras.Input((4,)), sn.GroupNormalization(2)])
    model.set_weights([np.float32([1, 2, 3, 4]), np.float32([4, 3, 2, 1])])
    np.testing.assert_array_equal(wrapped(tool, model)(X[:, :, 0, 0]), model(X[:, :, 0, 0]))


@pytest.mark.parametrize("tool", TOOLS)
def test_the_model_tools_see_through_the_wrappers(mirrored, tool):
    with mirrored(2).scope():
        model = sn.convert(wrapped(tool, network(stock_batch_norm)), include="norm")
        whole_batch = fit(model)
    np.testing.assert_allclose(moving(model), whole_batch, atol=1e-5)
    report, bare = sn.profile(model), sn.profile(network())
    assert (report.collectives, report.bytes, report.flops) == (2, bare.bytes, bare.flops)

    with mirrored(2).scope():
        before = keras.Model(model.input, wrapper_of_norm(model).input)
    expected = moments(before.predict(2 * X, batch_size=8, verbose=0))
    sn.recalibrate(model, tf.data.Dataset.from_tensor_slices(2 * X).batch(8))
    np.testing.assert_allclose(moving(model), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("norm", [sn.SyncBatchNormalization, stock_batch_norm])
def test_a_pruned_model_is_recalibrated_before_its_first_step(norm):
    model = wrapped("prune", network(norm))
    expected = moments(model.layers[0](X))
    sn.recalibrate(model, tf.data.Dataset.from_tensor_slices(X).batch(8))
    np.testing.assert_allclose(moving(model), expected, atol=1e-5)


@pytest.mark.parametrize("tool", ["prune", "cluster"])
@pytest.mark.parametrize("pinned", [False, True])
def test_a_converted_subclass_keeps_its_choice_of_mode_in_a_wrapper(tool, pinned):
    class Prunable(Freezable):
        def get_prunable_weights(self):
            return []

    norm = Prunable(pinned, momentum=0.0)
    model = wrapped(tool, sn.convert(keras.Sequential([keras.Input(X.shape[1:]), norm])))
    if tool == "prune":
        model.layers[0].pruning_step.assign(0)
    model(X, training=True)
    np.testing.assert_allclose(norm.moving_mean.numpy(), 0 if pinned else moments(X)[0], atol=1e-6)
