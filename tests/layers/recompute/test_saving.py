"""A model with `Recompute` is saved, restored and copied as the plain model is."""

import pickle

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, assert_same_weights, keras
from tf_syncnorm.layers.recompute.private_checkpoints import Transparent

layers = keras.layers
X = tf.constant(np.random.default_rng(0).normal(size=(5, 2)), tf.float32)


def plain(block):
    return block


def sequential():
    return keras.Sequential([keras.Input((2,)), layers.Dense(2), sn.SyncBatchNormalization()])


class Holder(layers.Layer):
    """Its attribute has the name of the wrapper's own, and appears only when it is built."""

    def __init__(self, make=sequential, **options):
        super().__init__(**options)
        self.make = make

    def build(self, shape):
        self.block = self.make()

    def call(self, x):
        return self.block(x)


class Scaled(Holder):
    def build(self, shape):
        self.block, self.scale = self.make(), self.add_weight(name="scale", shape=())


BLOCKS = {
    "model": lambda wrap: wrap(sequential()),
    "layer": lambda wrap: wrap(layers.Dense(2)),
    "holder": lambda wrap: wrap(Holder()),
    "nested": lambda wrap: wrap(wrap(Holder(lambda: wrap(sequential())))),
}


def randomised(model):
    model(X)
    model.set_weights([np.random.uniform(0.5, 1.5, w.shape) for w in model.weights])
    return model


def network(wrap, kind="model"):
    parts = layers.Dense(2), BLOCKS[kind](wrap), sn.SyncBatchNormalization(), layers.Dense(1)
    return randomised(keras.Sequential([keras.Input((2,)), *parts]))


def slope(model):
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = tf.sin(model(X, training=True))
    return tape.gradient(y, X)


def copied(model, how, folder):
    if how == "clone":
        (copy := keras.models.clone_model(model)).set_weights(model.get_weights())
        return copy
    if how == "pickle":
        return pickle.loads(pickle.dumps(model))
    model.save(path := str(folder / f"model.{how}".removesuffix(".savedmodel")))
    return keras.models.load_model(path)


@pytest.mark.parametrize("how", ["keras", "h5", "clone", "pickle"] + ["savedmodel"] * (not KERAS_3))
def test_it_saves_and_loads_and_is_the_plain_block_at_inference(tmp_path, how):
    model, reference = network(sn.Recompute), network(plain)
    model.layers[1].block.layers[0].trainable = reference.layers[1].layers[0].trainable = False
    reference.set_weights(model.get_weights())
    loaded = copied(model, how, tmp_path)
    assert type(loaded.layers[1]) is sn.Recompute
    assert len(loaded.trainable_weights) == len(reference.trainable_weights)
    np.testing.assert_allclose(loaded(X), reference(X), 1e-5)
    np.testing.assert_allclose(slope(loaded), slope(reference), atol=1e-4)


def stepped(model):
    optimizer = keras.optimizers.SGD(momentum=0.5)
    weights = model.trainable_weights
    optimizer.apply_gradients([(tf.random.normal(w.shape), w) for w in weights])
    return tf.train.Checkpoint(model=model, optimizer=optimizer)


@pytest.mark.private
@pytest.mark.parametrize("kind", BLOCKS)
@pytest.mark.parametrize("direction", ["wrap", "unwrap", "as released"])
def test_a_checkpoint_restores_whether_or_not_blocks_are_wrapped(
    tmp_path, monkeypatch, kind, direction
):
    before = stepped(network(plain if direction == "wrap" else sn.Recompute, kind))
    after = stepped(network(plain if direction == "unwrap" else sn.Recompute, kind))
    with monkeypatch.context() as patch:
        if direction == "as released":
            patch.delattr(Transparent, "_trackable_children")
        path = before.write(tmp_path / "checkpoint")
    after.read(path).assert_consumed()
    assert_same_weights(after.model, before.model, 0)
    for own, other in zip(after.optimizer.variables, before.optimizer.variables, strict=True):
        np.testing.assert_array_equal(own.numpy(), other.numpy())


def test_a_checkpoint_waits_for_a_block_that_is_not_built_yet(tmp_path):
    before, after = randomised(Scaled()), sn.Recompute(Scaled())
    tf.train.Checkpoint(layer=after).read(tf.train.Checkpoint(layer=before).write(tmp_path / "c"))
    after(X)
    assert_same_weights(after, before, 0)


def test_a_weights_file_of_the_plain_model_is_refused_and_wrapping_afterwards_works(tmp_path):
    before, after = network(plain), network(plain)
    before.save_weights(path := str(tmp_path / "plain.weights.h5"))
    with pytest.raises(ValueError, match="variables"):
        network(sn.Recompute).load_weights(path)
    after.load_weights(path)
    wrapped = keras.models.clone_model(after, clone_function=sn.Recompute)
    np.testing.assert_allclose(wrapped(X), before(X), 1e-6)


def sharing(first, second):
    x, block = keras.Input((2,)), sequential()
    return randomised(keras.Model(x, layers.Dense(2)(second(block)(first(block)(x)))))


@pytest.mark.parametrize("calls", [1, 3])
def test_the_guides_way_to_wrap_the_nested_models_of_a_functional_one(calls):
    x = y = keras.Input((2,))
    block = sequential()
    for _ in range(calls):
        y = block(y)
    before = randomised(keras.Model(x, [y, sn.GroupNormalization(1)(x, shortcut=y)]))
    after = keras.models.clone_model(
        before, clone_function=lambda x: sn.Recompute(x) if isinstance(x, keras.Model) else x
    )
    assert sum(isinstance(layer, sn.Recompute) for layer in after.layers) == 1
    for model in (after, copied(after, "clone", None)):
        np.testing.assert_allclose(model(X), before(X), 1e-6)


WRAPS = {
    "inside first": (sn.Recompute, plain),
    "outside first": (plain, sn.Recompute),
    "two wrappers": (sn.Recompute, sn.Recompute),
}


@pytest.mark.parametrize("wraps", WRAPS)
@pytest.mark.parametrize("how", ["keras", "clone"])
def test_a_shared_block_stays_one_block(tmp_path, wraps, how):
    model = sharing(*WRAPS[wraps])
    copy = copied(model, how, tmp_path)
    assert len({id(weight) for weight in copy.weights}) == 8
    np.testing.assert_allclose(copy(X), model(X), 1e-6)


def test_a_shared_block_stays_one_block_in_the_clone_of_an_outer_model():
    model = keras.Sequential([keras.Input((2,)), sharing(sn.Recompute, plain)])
    assert len({id(weight) for weight in keras.models.clone_model(model).weights}) == 8


def test_what_would_split_a_shared_block_is_refused_and_one_wrapper_is_the_cure(tmp_path):
    model, path = sharing(sn.Recompute, plain), tmp_path / "model.h5"
    with pytest.raises(ValueError, match="would become two layers"):
        model.save(str(path))
    assert not path.exists()
    with pytest.raises((ValueError, TypeError), match="would become two layers"):
        keras.Model.from_config(model.get_config())
    checkpoint = tf.train.Checkpoint(model=(before := sharing(plain, plain))).write(tmp_path / "c")
    with pytest.raises(ValueError, match="numbers its layers differently"):
        tf.train.Checkpoint(model=model).read(checkpoint)

    wrapper = sn.Recompute(sequential())
    cured = sharing(lambda _: wrapper, lambda _: wrapper)
    tf.train.Checkpoint(model=cured).read(checkpoint).assert_consumed()
    np.testing.assert_allclose(copied(cured, "h5", tmp_path)(X), before(X), 1e-6)


def test_a_checkpoint_of_a_model_that_shares_a_block_restores_into_its_like(tmp_path):
    before, after = (sharing(sn.Recompute, plain) for _ in range(2))
    path = tf.train.Checkpoint(model=before).write(tmp_path / "c")
    tf.train.Checkpoint(model=after).read(path).assert_consumed()
    assert_same_weights(after, before, 0)


def test_a_clone_needs_no_more_of_a_blocks_class_than_the_plain_models_does():
    class Unregistered(layers.Dense):
        pass

    model = keras.Sequential([keras.Input((2,)), sn.Recompute(Unregistered(2))])
    assert type(keras.models.clone_model(model).layers[0].block) is Unregistered
