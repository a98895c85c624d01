"""`Parallel`. The shared cases run it on every backend, and test_lists.py has its bad inputs."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.cases import assert_close, find
from tests.support.helpers import (
    KERAS_3,
    Counting,
    assert_same_weights,
    both_modes,
    distribute,
    keras,
    small_data,
    spread,
    stock_batch_norm,
    trained,
)
from tests.support.maps import gradients, maps

Norm = sn.SyncBatchNormalization
A = tf.ones([2, 3])


def test_a_mask_for_one_entry_leaves_the_others_their_propagated_masks():
    x = keras.layers.Masking()(tf.constant([[[1.0], [3.0], [0.0]]]))
    layers = [Norm(momentum=0.0), Norm(momentum=0.0)]
    ys = sn.Parallel(layers)([x, x], training=True, mask=[tf.constant([[True, False, True]]), None])
    assert [float(layer.moving_mean[0]) for layer in layers] == [0.5, 2.0]
    assert ys[1]._keras_mask.numpy().tolist() == [[True, True, False]]


def test_a_parallel_that_is_not_trainable_freezes_its_layers():
    parallel = sn.Parallel([Norm(), Norm()], trainable=False)
    parallel(maps((2, 1), (2, 1)), training=True)
    assert [float(layer.moving_mean[0]) for layer in parallel.layers] == [0, 0]
    parallel.layers[1].trainable = True
    copy = sn.Parallel.from_config(parallel.get_config())
    assert [layer.trainable for layer in copy.layers] == [False, True]


class Doubling(Norm):
    def call(self, inputs, training=None):
        return super().call(2 * inputs, training=training)


@both_modes
def test_parallel_gives_exactly_what_its_layers_give_one_by_one(wrap):
    def layers():
        own = {"backend": "counting", "momentum": 0.5}
        twice = Norm(**own)
        return [
            twice,
            Norm(axis=1, scale=False, epsilon=0.1, dtype="mixed_float16", **own),
            twice,
            Norm(dtype="float64", **own),
            Doubling(**own),
            Norm(frozen_statistics=True, **own),
            Norm(trainable=False, **own),
            stock_batch_norm(),
            sn.GroupNormalization(1),
        ]

    world, shared, alone = Counting(), layers(), layers()
    xs = maps((2, 3, 4), (3, 5, 2), (1, 2, 4), *[(4, 2)] * 6)
    parallel = sn.Parallel(shared)

    def one_by_one(xs, training=True):
        return [layer(x, training=training) for layer, x in zip(alone, xs, strict=True)]

    parallel(xs), one_by_one(xs, False)
    ours = wrap(lambda xs: gradients(lambda a: parallel(a, training=True), xs, shared))(xs)
    assert len(world.messages) == 2 * 3  # The first three; the float64 one; the subclass.
    theirs = wrap(lambda xs: gradients(one_by_one, xs, alone))(xs)
    pairs = zip([*ours, *parallel(xs)], [*theirs, *one_by_one(xs, False)], strict=True)
    for got, wanted in pairs:
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(got, wanted)


def test_parallel_follows_a_training_flag_that_is_a_tensor():
    parallel, xs = sn.Parallel([Norm(momentum=0.0), Norm(momentum=0.0)]), maps((4, 1), (4, 2))
    before = parallel(xs)
    run = tf.function(lambda flag: parallel(xs, training=flag))
    np.testing.assert_allclose(run(tf.constant(False))[1], before[1], atol=1e-6)
    np.testing.assert_allclose(np.mean(run(tf.constant(True))[1], 0), 0, atol=1e-6)


def test_replicas_whose_parallels_hold_other_layers_get_an_error(mirrored):
    with mirrored(2).scope():
        norms = [Norm(name=name) for name in "abc"]
        sn.Parallel(norms)([tf.ones([1, 1])] * 3)

    def replica(x):
        rank = int(tf.distribute.get_replica_context().replica_id_in_sync_group)
        return sn.Parallel([norms[0], norms[1 + rank]])([x, x], training=True)

    with pytest.raises(RuntimeError, match="different layers"):
        mirrored(2).run(replica, (spread(mirrored(2), [[[1]], [[2]]]),))


class Head(keras.Model):
    """Two levels, through a norm for each and then one for both. `form` says how."""

    def __init__(self, norm, form=True):
        super().__init__()
        self.form, self.pool = form, keras.layers.AveragePooling2D(2)
        self.each, self.both = [norm(name="fine"), norm(name="coarse")], norm(name="both")

    def call(self, x, training=None):
        levels = [x, self.pool(x) ** 2]
        if self.form:
            levels = self.both([tf.sin(y) for y in sn.Parallel(self.each)(levels)])
        else:
            levels = [tf.sin(norm(y)) for norm, y in zip(self.each, levels, strict=True)]
            rows = tf.concat([tf.reshape(y, [-1, y.shape[1] ** 2, 2]) for y in levels], 1)
            levels = tf.split(self.both(rows), [16, 4], 1)
        return sum(tf.reshape(y, [-1, y.shape[1:].num_elements()])[:, :1] for y in levels)


def built_head(*args):
    model = Head(*args)
    model(small_data()[0])
    return model


def test_a_subclassed_model_fits_and_recalibrates_as_the_stock_layers_on_one_device(mirrored):
    reference = trained(built_head(stock_batch_norm, False))
    with mirrored(2).scope():
        model = trained(built_head(Norm))
    assert_same_weights(model, reference)
    for each in (model, reference):
        sn.recalibrate(each, small_data()[0])
    assert_same_weights(model, reference)


@pytest.mark.filterwarnings("ignore:The norm layers inside")
def test_a_parallel_inside_another_takes_lists_of_maps():
    inner, _ = sn.Parallel([sn.Parallel([Norm()]), Norm()])([[[A, A]], A])
    assert [y.shape for y in inner[0]] == [A.shape] * 2


def test_parallel_warns_of_norms_inside_an_entry():
    with pytest.warns(UserWarning, match="entry 1 .*'branch'"):
        sn.Parallel([Norm(), keras.Sequential([Norm()], name="branch")])


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "graph"])
def test_an_output_of_a_parallel_that_the_loss_leaves_out_has_no_gradient(mirrored, kernels, wrap):
    """Its branch holds Inf, which must not reach the trunk."""
    strategy, case = mirrored(2), find("even")
    with strategy.scope():
        used, unused = case.layer(), case.layer()
        both = sn.Parallel([unused, used])

    def replica(x, dy):
        with tf.GradientTape() as tape:
            tape.watch(x)
            _, y = both([x / 0.0, x], training=True)
        dx, dgamma, absent = tape.gradient(y, [x, used.gamma, unused.trainable_weights], dy)
        assert absent == [None, None]
        return {"dx": dx, "dgamma": dgamma}

    shards = distribute(strategy, list(zip(case.xs, case.dys, strict=True)))
    found = strategy.experimental_local_results(wrap(lambda: strategy.run(replica, shards))())
    for result, expected in zip(found, case.expected(), strict=True):
        assert_close(result, {name: expected[name] for name in result})


class Forwarding(Norm):
    def call(self, inputs, **kwargs):
        return super().call(inputs, **kwargs)


class WithTraining(Norm):
    def call(self, inputs, training=None, **kwargs):
        return super().call(inputs, training=training, **kwargs)


class WithoutMask(Norm):
    def call(self, inputs, training=None):
        return super().call(inputs, training=training)


# Keras 3 gives `training` only to a `call` that names it.
@pytest.mark.parametrize("kind", [WithTraining] if KERAS_3 else [WithTraining, Forwarding])
def test_parallel_hands_the_mask_and_the_flag_to_a_call_that_takes_any_keyword(kind):
    x, mask = tf.constant([[1.0], [3.0], [50.0]]), tf.constant([True, True, False])
    sn.Parallel([layer := kind(momentum=0.0)])([x], mask=[mask], training=True)
    assert float(layer.moving_mean[0]) == 2


def test_parallel_refuses_a_mask_that_its_layer_would_ignore():
    x, mask = tf.constant([[1.0], [3.0], [0.0]]), tf.constant([True, True, False])
    parallel = sn.Parallel([Norm(), WithoutMask(name="deaf")])
    with pytest.raises(ValueError, match="Entry 1 .*'deaf' takes no `mask`"):
        parallel([x, x], mask=mask, training=True)
    parallel([x, keras.layers.Masking()(x)], mask=[mask, None], training=True)


def test_the_norms_of_an_older_model_can_be_cloned_in_a_new_one(tmp_path):
    x, norms = keras.Input((3,)), [Norm(), Norm()]
    older = keras.Model(x, [norms[0](x), *sn.Parallel(norms[1:])([x])])
    model = keras.Model(x, sn.Parallel(norms)([x, x]))
    model.save(path := str(tmp_path / "model.h5"))
    for copy in (keras.models.load_model(path), *map(keras.models.clone_model, (model, older))):
        assert len(copy.weights) == 8
    both = keras.Model(x, [*model(x), *older(x)])
    with pytest.raises((ValueError, TypeError), match="would become separate layers"):
        keras.Model.from_config(both.get_config())


@pytest.mark.parametrize("elsewhere", ["before", "after", "another_parallel"])
def test_a_layer_of_a_parallel_that_is_used_elsewhere_is_never_split(tmp_path, elsewhere):
    shared, second, third = (sn.SyncBatchNormalization() for _ in range(3))
    x = keras.Input((3,))
    ys = sn.Parallel([shared, second])([shared(x) if elsewhere == "before" else x, x])
    if elsewhere == "after":
        ys = [shared(ys[0]), ys[1]]
    if elsewhere == "another_parallel":
        ys = sn.Parallel([third, shared])(ys)
    model, rng = keras.Model(x, ys), np.random.default_rng(0)
    model.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in model.weights])
    model.save(path := str(tmp_path / "model.keras"))
    loaded, data = keras.models.load_model(path), tf.constant(rng.normal(size=(4, 3)), "float32")
    np.testing.assert_array_equal(loaded(data, training=True), model(data, training=True))
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())

    (old := tmp_path / "old.h5").write_text("last night's")
    splitting = [keras.models.clone_model, lambda m: keras.Model.from_config(m.get_config())]
    splitting += [lambda m, to=to: m.save(str(to)) for to in (old, *[tmp_path][KERAS_3:])]
    for split in splitting:
        with pytest.raises((ValueError, TypeError), match=f"{shared.name}.* separate.*`.keras`"):
            split(model)
    assert old.read_text() == "last night's"


def test_a_parallel_that_is_called_twice_is_cloned_whole():
    parallel, x = sn.Parallel([sn.SyncBatchNormalization() for _ in range(2)]), keras.Input((3,))
    assert len(keras.models.clone_model(keras.Model(x, parallel(parallel([x, x])))).weights) == 8
