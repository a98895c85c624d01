"""Lists of maps, and `Parallel`. The shared cases run both on every backend."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import oracle
from tests.support.cases import assert_close, find, step
from tests.support.helpers import (
    KERAS_3,
    Counting,
    assert_same_weights,
    both_modes,
    distribute,
    keras,
    needs_renorm,
    small_data,
    spread,
    stock_batch_norm,
    trained,
)

Norm = sn.SyncBatchNormalization


def maps(*shapes):
    rng = np.random.default_rng(0)
    return [tf.constant(rng.normal(i, 1 + i, shape), "float32") for i, shape in enumerate(shapes)]


def gradients(function, xs, layers):
    """The outputs, every gradient, and the weights afterwards."""
    with tf.GradientTape() as tape:
        tape.watch(xs)
        ys = function(xs)
        loss = sum(tf.reduce_sum(tf.sin(tf.cast(y, "float32"))) for y in tf.nest.flatten(ys))
    found = tape.gradient(loss, [xs, [layer.trainable_weights for layer in layers]])
    return tf.nest.flatten([ys, found, [[*map(tf.convert_to_tensor, x.weights)] for x in layers]])


@pytest.mark.parametrize("name", ["list", "parallel", "parallel_lists_float16"])
def test_one_message_goes_each_way(name):
    world, case = Counting(), find(name, 1)
    case.check(0, step(case.layer(backend="counting"), *case.inputs(0)))
    assert len(world.messages) == 2


@both_modes
def test_maps_of_any_batch_and_image_size_are_one_batch(wrap):
    xs = maps((2, 5, 4, 3), (1, 3, 2, 3), (0, 2, 2, 3), (3, 1, 1, 3))
    masks = [np.arange(4) < 3, None, None, np.array([True, False, True])[:, None, None]]
    masks = [
        m if m is None else np.broadcast_to(m, x.shape[:3]) for m, x in zip(masks, xs, strict=True)
    ]
    dys, gamma, beta = [tf.cos(7 * x) for x in xs], np.float32([1, 2, 3]), np.float32([3, 1, 2])
    arrays = ([t.numpy() for t in tensors] for tensors in (xs, dys))
    expected, (_, mean, variance) = oracle.batch_norm(*arrays, masks, gamma, beta)
    masks = [m if m is None else tf.constant(m) for m in masks]
    layer = Norm(momentum=0.5)
    layer.build((None, None, None, 3))
    layer.set_weights([gamma, beta, np.zeros(3), np.zeros(3)])

    def by_op(xs):
        return sn.ops.batch_norm(xs, gamma, beta, mask=masks)[0]

    for function in (lambda xs: layer(xs, training=True, mask=masks), by_op):

        def run(xs, function=function):
            with tf.GradientTape() as tape:
                tape.watch(xs)
                ys = function(xs)
            return ys, tape.gradient(ys, xs, dys)

        for y, dx, wanted in zip(*wrap(run)(xs), expected, strict=True):
            assert_close({"y": y, "dx": dx}, {key: wanted[key] for key in ("y", "dx")})
    # They have moved once, half of the way.
    np.testing.assert_allclose(layer.get_weights()[2:], [mean / 2, variance / 2], rtol=1e-5)
    np.testing.assert_allclose(sn.ops.moments(xs, mask=masks), [mean, variance], rtol=1e-5)


def test_the_maps_are_not_copied_to_join_them():
    layer, xs = Norm(), maps((2, 64, 3), (2, 32, 3))
    layer(xs)
    run = tf.function(lambda xs: gradients(lambda a: layer(a, training=True), xs, [layer]))
    ops = run.get_concrete_function(xs).graph.get_operations()
    assert not [
        op for op in ops if op.type in ("ConcatV2", "Pack") and op.outputs[0].dtype.is_floating
    ]


def test_the_moments_of_a_list_have_two_derivatives():
    def curvature(moments):
        xs = maps((2, 3), (4, 3))
        with tf.GradientTape() as outer:
            outer.watch(xs)
            with tf.GradientTape() as inner:
                inner.watch(xs)
                mean, variance = moments(xs)
                loss = tf.reduce_sum(tf.sin(mean) * variance)
            size = sum(tf.reduce_sum(dx**2) for dx in inner.gradient(loss, xs))
        return tf.concat(outer.gradient(size, xs), 0)

    def plain(xs):
        mean = tf.reduce_mean(x := tf.concat(xs, 0), 0)
        return mean, tf.reduce_mean((x - mean) ** 2, 0)

    np.testing.assert_allclose(curvature(sn.ops.moments), curvature(plain), atol=1e-5)


def test_a_list_of_vectors_is_still_one_tensor():
    assert sn.ops.moments([tf.constant([1.0]), np.float32([3.0])])[0] == 2


def test_one_layer_takes_lists_of_any_length_and_single_maps_in_turn():
    layer, (a, b) = Norm(), maps((2, 3), (4, 3))
    assert [len(layer(xs, training=True)) for xs in ([a, b], [a], (a, b, a))] == [2, 1, 3]
    np.testing.assert_array_equal(layer([a, b])[1], layer(b))


@needs_renorm
def test_renorm_on_a_list_is_renorm_on_the_joined_maps():
    one, other, xs = Norm(renorm=True), Norm(renorm=True), maps((2, 3), (4, 3))
    listed = gradients(lambda xs: tf.concat(one(xs, training=True), 0), xs, [one])
    joined = gradients(lambda xs: other(tf.concat(xs, 0), training=True), xs, [other])
    for ours, wanted in zip(listed, joined, strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-5)


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_masks_that_keras_propagates_count_and_go_on(policy):
    inputs = [keras.Input((2, 2)), keras.Input((3, 2))]
    masked = [keras.layers.Masking()(x) for x in inputs]
    one, *others = (Norm(axis=1 if i == 1 else -1, momentum=0.0, dtype=policy) for i in range(3))
    ys = [*one(masked), *sn.Parallel(others)(masked)]
    assert all(y._keras_mask is not None for y in ys)
    a, b = np.float32([[[1, 3], [0, 0]]]), np.float32([[[0, 0], [3, 3], [5, 6]]])
    keras.Model(inputs, ys)([a, b], training=True)
    means = [layer.get_weights()[2].tolist() for layer in (one, *others)]
    assert means == [[3, 4], [2, 0], [4, 4.5]]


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


def test_profile_counts_the_messages_that_a_step_sends():
    world = Counting()
    x = keras.Input((4, 4, 2))
    levels = [x, keras.layers.MaxPooling2D()(x)]
    levels = sn.Parallel([Norm(backend="counting") for _ in levels])(levels)
    model = keras.Model(x, Norm(backend="counting")(levels))
    report = sn.profile(model)
    gradients(lambda x: model(x, training=True), tf.ones([1, 4, 4, 2]), [model])
    assert report.collectives == len(world.messages) == 4
    assert report.bytes == 2 * 4 * 32 // 2 + 2 * 32
    assert report.flops == 2 * 2 * (32 + 8)
    assert report.independent == ()


def test_profile_names_the_layers_that_could_share_a_message():
    x = keras.Input((4,))
    a, b = Norm(name="a")(x), Norm(name="b")(x)
    grouped, local = Norm(name="grouped", replicas_per_group=1)(x), stock_batch_norm()(x)
    shared = Norm(name="shared")
    total = keras.layers.Add()([shared(a), shared(b), grouped, local])
    report = sn.profile(keras.Model(x, Norm(name="last")(total)))
    assert sorted(map(sorted, report.independent)) == [["a", "b"], ["shared", "shared"]]
    assert "`sn.Parallel`" in repr(report) and "shared (2 calls)" in repr(report)


A, WIDE, DEEP = tf.ones([2, 3]), tf.ones([2, 4]), tf.ones([2, 2, 3])


def built_for(inputs, layer):
    layer(inputs)
    return layer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Norm()([A, WIDE]), "Entry 1 .* channels of entry 0.*sn.Parallel"),
        (lambda: Norm()([A, A, DEEP]), "Entry 2 .* rank"),
        (lambda: Norm()([A, None]), "Entry 1 .* None"),
        (lambda: Norm()({"p3": A, "p4": A}), "as a list.*p3"),
        (lambda: Norm()([]), "at least one map"),
        (lambda: built_for(A, Norm())([A, WIDE]), "Input 1 "),
        (lambda: Norm()([A, A], training=True, mask=[None]), "each of the 2 inputs"),
        (lambda: Norm()([A, A], training=True, mask=[None, WIDE > 0]), "Entry 1 .* `mask`"),
        (lambda: sn.ops.moments([A, WIDE]), "Entry 1 .* channels"),
        (lambda: sn.ops.batch_norm([A, tf.cast(A, "float16")]), "Entry 1 .* dtype"),
        (lambda: sn.Parallel([]), "list of layers"),
        (lambda: sn.Parallel([Norm(), "relu"]), "Entry 1 of `layers`"),
        (lambda: sn.Parallel([Norm(), Norm()])([A]), "each of its 2 layers"),
        (lambda: sn.Parallel([Norm(), Norm()])(A), "each of its 2 layers"),
        (lambda: sn.Parallel([Norm(), Norm()])([A, None]), "Entry 1 .* None"),
        (lambda: sn.Parallel([Norm(), sn.create("GN")])([A, [A, A]]), "Entry 1 .* one tensor"),
        (lambda: sn.Parallel([Norm(), stock_batch_norm()])([A, [A, A]]), "Entry 1 .* one tensor"),
        (lambda: sn.Parallel([Norm(), Norm(axis=2)])([A, A]), "Entry 1 .* `axis`"),
        (
            lambda: sn.Parallel([Norm(), built_for(WIDE, Norm())])([A, A], training=True),
            "Entry 1 .* 4 channels",
        ),
        (
            lambda: sn.Parallel([Norm(), Norm()])([A, A], training=True, mask=[None, WIDE > 0]),
            "Entry 1 .* `mask`",
        ),
    ],
)
def test_a_list_that_does_not_fit_is_refused_by_its_entry(call, message):
    with pytest.raises(ValueError, match=message):
        call()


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
