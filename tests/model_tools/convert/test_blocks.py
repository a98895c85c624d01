"""A model whose code creates its layers comes back converted from a file or a clone."""

import pickle
import zipfile

import numpy as np
import pytest

import tf_syncnorm as sn
from tests.support import others
from tests.support.helpers import KERAS_3, copies, keras
from tests.support.others import Block, Net, Shifted, Stock
from tests.support.workers.resume import RNG, X, step
from tools import launch

Sync = sn.SyncBatchNormalization


def net():
    model = Net(4)
    model(X)
    return model


def norms(model):
    return [model.first, model.second, model.block.norm]


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.models.load_model(folder / "model.keras")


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
    launch.run(launch.PYTHON, "-m", "tests.support.workers.resume", folder)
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


def test_a_model_around_the_converted_part_keeps_the_conversion_too(tmp_path):
    model = net()
    sn.convert(model.block.norm)
    assert [type(x) is Sync for x in norms(reloaded(model, tmp_path))] == [False, False, True]


def test_a_block_keeps_the_conversion_in_a_model_that_is_made_later(tmp_path):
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


def test_a_block_whose_config_only_names_its_layer_keeps_the_conversion(tmp_path):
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


def test_a_class_that_cannot_be_derived_from_is_refused():
    class Final(Block):
        def __init_subclass__(cls):
            raise TypeError("It is final.")

    block = Final(True)
    block(X)
    with pytest.raises(ValueError, match="Final creates its own.*`sn.create`"):
        sn.convert(block)
    assert type(block.norm) is Stock


def test_loading_is_refused_if_the_code_now_creates_other_layers(tmp_path, monkeypatch):
    sn.convert(net()).save(tmp_path / "model.keras")
    build = Block.build

    def with_another_norm(self, shape):
        self.another = Stock()
        build(self, shape)

    monkeypatch.setattr(Block, "build", with_another_norm)
    with pytest.raises(ValueError, match="saved with 3 .* has 4.*`load_weights`"):
        keras.models.load_model(tmp_path / "model.keras")


def test_a_part_of_a_loaded_model_keeps_the_conversion_on_its_own(tmp_path):
    block = reloaded(sn.convert(net(), momentum=0.0), tmp_path).block
    unbuilt = type(block).from_config(block.get_config())
    twin = type(unbuilt).from_config(unbuilt.get_config())
    twin(X, training=True)
    assert type(twin.norm) is Sync and "call" not in vars(twin)
    np.testing.assert_allclose(twin.norm.moving_mean.numpy(), X.mean((0, 1, 2)), atol=1e-6)


def test_a_clone_under_a_strategy_trains_with_the_whole_batch(mirrored):
    model = sn.convert(keras.Sequential([keras.Input(X.shape[1:]), Block(True)]), momentum=0.0)
    with mirrored(2).scope():
        clone = keras.models.clone_model(model)
        clone.compile("sgd", "mse")
    step(clone)
    variances = copies(clone.layers[0].norm.moving_variance)
    np.testing.assert_allclose(variances, [X.var((0, 1, 2))] * 2, rtol=1e-5)


def test_the_users_own_class_rejects_a_converted_config():
    block = sn.convert(net()).block
    with pytest.raises((TypeError, ValueError), match=r"use `type\(layer\).from_config`"):
        Block.from_config(block.get_config())


@keras.utils.register_keras_serializable("others")
class Lenient(Block):
    @classmethod
    def from_config(cls, config):
        return cls(config["center"])


class Swallowing(Block):
    def __init__(self, center, **kwargs):
        super().__init__(center)


@pytest.mark.parametrize("kind", [Lenient, Swallowing])
def test_a_class_that_ignores_unknown_keys_rejects_a_converted_config_too(kind):
    (block := kind(True))(X)
    plain, converted = block.get_config(), sn.convert(block).get_config()
    with pytest.raises(ValueError, match=r"use `type\(layer\).from_config`"):
        kind.from_config(converted)
    assert type(kind.from_config(plain)) is kind


def test_a_model_may_load_its_converted_part_with_the_parts_own_class(tmp_path):
    @keras.utils.register_keras_serializable("others")
    class Around(keras.layers.Layer):
        def __init__(self, part):
            super().__init__()
            self.part = part

        def call(self, x):
            return self.part(x)

        def get_config(self):
            return {"part": self.part.get_config()}

        @classmethod
        def from_config(cls, config):
            return cls(Lenient.from_config(config["part"]))

    model = sn.convert(keras.Sequential([keras.Input(X.shape[1:]), Around(Lenient(True))]))
    assert type(reloaded(model, tmp_path).layers[0].part.norm) is Sync


def test_a_copy_never_returns_what_an_unconverted_layer_computed():
    class Backwards(keras.layers.Layer):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.blocks = [Block(True), Block(True)]

        def call(self, x):
            return self.blocks[0](self.blocks[1](x) ** 2)

    (model := Backwards())(X)
    sn.convert(model, "group")
    early, prepared = (type(model).from_config(model.get_config()) for _ in range(2))
    if KERAS_3:  # It builds a layer with a symbolic call of its own.
        np.testing.assert_allclose(early(X), model(X), atol=1e-6)
    else:
        with pytest.raises(RuntimeError, match="on a `keras.Input` first"):
            early(X)
    prepared(keras.Input(X.shape[1:]))
    np.testing.assert_allclose(prepared(X), model(X), atol=1e-6)


@pytest.mark.parametrize("loaded", [False, True])
def test_back_in_its_own_layers_the_file_needs_no_package(loaded, tmp_path):
    model = sn.convert(net())
    model = reloaded(model, tmp_path) if loaded else model
    sn.convert(model, "batch").save(tmp_path / "model.keras")
    assert b"tf_syncnorm" not in zipfile.ZipFile(tmp_path / "model.keras").read("config.json")
    assert (type(model), type(model.block)) == (Net, Block)


@pytest.mark.once
@pytest.mark.newest
def test_a_keras_hub_preset_is_refused_until_the_conversion_is_undone(tmp_path):
    hub, backbone = others.import_keras_hub(), sn.convert(others.hub_backbone())
    for model in (backbone, hub.models.ResNetImageClassifier(backbone, num_classes=2)):
        with pytest.raises(ValueError, match=r"a preset would come back.*'batch'"):
            model.save_to_preset(str(tmp_path))
    assert not list(tmp_path.iterdir())
    sn.convert(model, "batch").save_to_preset(str(tmp_path))
    loaded = hub.models.ImageClassifier.from_preset(str(tmp_path))
    np.testing.assert_allclose(loaded(X), model(X), atol=1e-4)


@pytest.mark.once
@pytest.mark.newest
def test_retinanet_converts_though_its_label_encoder_is_not_built():
    models = others.import_keras_hub().models
    backbone = models.RetinaNetBackbone(others.hub_backbone(), 2, 4, use_p5=True)
    model = sn.convert(models.RetinaNetObjectDetector(backbone, 2, "yxyx"))
    assert {type(x) for x in backbone.image_encoder.layers if isinstance(x, Stock)} == {Sync}
    assert not model.label_encoder.built
