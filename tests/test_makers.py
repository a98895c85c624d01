"""A model whose code creates its layers comes back converted from its `.keras` file."""

import pickle
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests import others
from tests.helpers import KERAS_3, keras
from tests.others import Block, Net, Shifted, Stock
from tools import launch
from tools.fork import split_cpu

Sync = sn.SyncBatchNormalization
RNG = np.random.default_rng(0)
X = (RNG.normal(size=(4, 4, 4, 3)) + np.arange(4)[:, None, None, None]).astype("f4")


@pytest.fixture(autouse=True)
def no_needless_warning(recwarn):
    """Not a filter that raises, because Keras swallows some errors."""
    yield
    assert not [warning for warning in recwarn if "comes back" in str(warning.message)]


def net():
    model = Net(4)
    model(X)
    return model


def norms(model):
    return [model.first, model.second, model.block.norm]


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.models.load_model(folder / "model.keras")


def step(model):
    targets = np.random.default_rng(1).normal(size=model(X).shape).astype("f4")
    model.fit(X, targets, batch_size=4, shuffle=False, verbose=0)
    return model.get_weights()


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    """For each model, its weights after a step here and after one on two replicas elsewhere."""
    folder, models = tmp_path_factory.mktemp("resumed"), {"net": net()}
    if KERAS_3:
        models["hub"] = others.hub_backbone()
    sn.convert(models["net"], "sync", include="first", frozen_statistics=True)
    for name, model in models.items():
        sn.convert(model, momentum=0.5).compile(keras.optimizers.SGD(0.01, 0.9), "mse")
        step(model)
        model.save(folder / f"{name}.keras")
    launch.run(launch.PYTHON, "-m", "tests.test_makers", folder)
    return {
        name: (step(model), pickle.loads((folder / f"{name}.pickle").read_bytes()))
        for name, model in models.items()
    }


@pytest.mark.newest
@pytest.mark.processes
@pytest.mark.parametrize("name", ["net", pytest.param("hub", marks=pytest.mark.once)])
def test_a_new_process_resumes_synchronised_with_the_optimizers_state(resumed, name):
    for here, there in zip(*resumed[name], strict=True):
        np.testing.assert_allclose(there, here, atol=1e-4)


def test_each_layer_comes_back_as_it_was_saved(tmp_path):
    model = sn.convert(net(), "group", include="block", channels_per_group=2)
    sn.convert(model, "frozen", include="first")
    sn.convert(model, include="second", replicas_per_group=2)
    model.second.backend = "not registered"
    model.set_weights([RNG.uniform(1, 2, weight.shape) for weight in model.get_weights()])
    for loaded in (reloaded(model, tmp_path), pickle.loads(pickle.dumps(model))):
        assert list(map(type, norms(loaded))) == list(map(type, norms(model)))
        assert [norm.trainable for norm in norms(loaded)] == [False, True, True]
        assert (loaded.second.replicas_per_group, loaded.second.backend) == (2, "not registered")
        np.testing.assert_allclose(loaded(X), model(X), atol=1e-5)
    assert isinstance(reloaded(loaded, tmp_path).second, Sync)


def test_a_model_around_the_converted_part_remembers_too(tmp_path):
    model = net()
    sn.convert(model.block.norm)
    assert [type(x) is Sync for x in norms(reloaded(model, tmp_path))] == [False, False, True]


def test_a_block_remembers_in_a_model_that_is_made_later(tmp_path):
    block, x = Block(False), keras.Input(X.shape[1:])
    block(X)
    model = keras.Model(x, sn.convert(block)(block(x)))
    assert type(reloaded(model, tmp_path).layers[1].norm) is Sync
    assert type(pickle.loads(pickle.dumps(block)).norm) is Sync


def test_a_layer_that_appears_only_in_the_first_call_is_converted(tmp_path):
    @keras.utils.register_keras_serializable("others")
    class Outer(keras.layers.Layer):
        def build(self, _):
            self.block = Block(False)

        def call(self, x):
            return self.block(x)

    model = sn.convert(keras.Sequential([keras.Input(X.shape[1:]), Outer()]))
    assert type(reloaded(model, tmp_path).layers[0].block.norm) is Sync


def test_a_block_whose_config_only_names_its_layer_remembers(tmp_path):
    @keras.utils.register_keras_serializable("others")
    class Templated(keras.layers.Layer):
        def __init__(self, options, **kwargs):
            super().__init__(**kwargs)
            self.options, self.norm = dict(options), Stock(**options)

        def call(self, x):
            return self.norm(x)

        def get_config(self):
            return {**super().get_config(), "options": dict(self.options)}

    model = sn.convert(keras.Sequential([keras.Input(X.shape[1:]), Templated({"name": "bn"})]))
    assert type(reloaded(model, tmp_path).layers[0].norm) is Sync


def test_a_block_that_saves_its_layer_keeps_its_class():
    class Holder(keras.layers.Wrapper):
        pass

    block = sn.convert(Holder(norm := Shifted(1.0)))
    assert type(block) is Holder and "get_config" not in vars(norm)


def test_a_class_that_cannot_be_derived_from_is_converted_with_a_warning():
    class Final(Block):
        def __init_subclass__(cls):
            raise TypeError("It is final.")

    block = Final(True)
    block(X)
    with pytest.warns(UserWarning, match=r"Final creates its own.*sn.convert\(load_model"):
        assert type(sn.convert(block).norm) is Sync


def test_loading_says_so_if_the_code_now_creates_other_layers(tmp_path):
    model = net()
    model.dense.extra = [lambda norm=Stock(): norm]  # noqa: B008
    sn.convert(model)
    with pytest.warns(UserWarning, match=r"saved with 4 .* has 3.*sn.convert\(load_model"):
        reloaded(model, tmp_path)


def test_a_config_is_the_users_own_and_comes_with_a_warning():
    model = net()
    before = keras.utils.serialize_keras_object(model)
    sn.convert(model)
    with pytest.warns(UserWarning, match="Net creates its own layers.*clone.*unconverted"):
        assert keras.utils.serialize_keras_object(model) == before
    assert model.__class__ is Net and isinstance(model, Net)


def test_back_in_stock_layers_the_file_needs_no_package(tmp_path):
    model = sn.convert(net())
    with pytest.warns(UserWarning, match=r"Block, Net creates its own.*sn.convert\(load_model"):
        sn.convert(model, "batch")
    model.save(tmp_path / "model.keras")
    assert b"tf_syncnorm" not in zipfile.ZipFile(tmp_path / "model.keras").read("config.json")


@pytest.mark.once
@pytest.mark.newest
def test_a_keras_hub_preset_still_opens(tmp_path):
    model = sn.convert(others.hub_backbone())
    with pytest.warns(UserWarning, match="preset, comes back unconverted"):
        model.save_to_preset(str(tmp_path))
    loaded = others.import_keras_hub().models.Backbone.from_preset(str(tmp_path))
    np.testing.assert_allclose(loaded(X), model(X), atol=1e-4)


if __name__ == "__main__":
    split_cpu(2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for path in Path(sys.argv[1]).glob("*.keras"):
        if path.stem == "hub":
            others.import_keras_hub()
        with strategy.scope():
            loaded = keras.models.load_model(path)
        path.with_suffix(".pickle").write_bytes(pickle.dumps(step(loaded)))
