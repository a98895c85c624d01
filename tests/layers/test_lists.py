"""Lists of maps, given to one layer or to a `Parallel`. The shared cases run on every backend."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import oracle
from tests.support.cases import assert_close, find, step
from tests.support.helpers import (
    Counting,
    both_modes,
    keras,
    needs_renorm,
    stock_batch_norm,
)
from tests.support.maps import gradients, maps

Norm = sn.SyncBatchNormalization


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
