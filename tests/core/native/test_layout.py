"""The transposes that grappler puts around the native ops are folded into them."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.derivatives import penalty_gradient, slope
from tests.support.gpu_graph import executed
from tests.support.helpers import keras, stock_batch_norm
from tests.support.kernel_cases import Trial
from tf_syncnorm._compat import placement
from tf_syncnorm.core.native import devices

pytestmark = [pytest.mark.once, pytest.mark.private]


@pytest.mark.parametrize("looped", [False, True])
@pytest.mark.parametrize("transposed", ["all", "x"])
@pytest.mark.parametrize(
    "trial",
    [
        Trial([(2, 5, 3, 4)], activation="relu", shortcut=True),
        Trial([(2, 3, 2, 5, 4), (1, 2, 2, 3, 4)]),
        Trial([(2, 5, 3, 4)], groups=2),
        Trial([(2, 5, 3, 4)], masked=True),
    ],
    ids=["fused", "list", "group", "masked"],
)
def test_transposes_are_folded_in_and_change_no_value(trial, transposed, looped):
    rank, counts = len(trial.shapes[0]), []
    to_first, to_last = (0, rank - 1, *range(1, rank - 1)), (0, *range(2, rank), 1)

    def moved(maps, order):
        return [tf.transpose(x, order) for x in maps]

    def around(step):
        def rest(maps, order):
            return moved(maps, order) if transposed == "all" else maps

        def body(xs, dys, masks, shortcuts):
            ys, dxs, *others = step(
                moved(xs, to_last), rest(dys, to_last), masks, rest(shortcuts, to_last)
            )
            added = rest(others[0], to_first) if trial.shortcut else []
            return rest(ys, to_first), rest(dxs, to_first), added, *others[1:]

        def once(*inputs):
            if not looped:
                return body(*inputs)
            zeros = tf.zeros(trial.channels)
            start = inputs[1], inputs[1], inputs[1] * trial.shortcut, zeros, zeros
            start = tf.nest.map_structure(tf.identity, start)
            steps = tf.while_loop(
                lambda i, _: i < 1, lambda i, _: (i + 1, body(*inputs)), (0, start)
            )
            return steps[1]

        def run(xs, dys, masks, shortcuts):
            inputs = moved(xs, to_first), rest(dys, to_first), masks, rest(shortcuts, to_first)
            (ys, dxs, added, *others), found = executed(tf.function(once, autograph=False), *inputs)
            counts.append(found)
            return rest(ys, to_last), rest(dxs, to_last), rest(added, to_last), *others

        return run

    trial.check(around)
    assert counts[0]["SyncNormBackwardApply"] == 1
    if transposed == "all" and not trial.masked:
        assert counts[0]["Transpose"] == 0


@pytest.mark.parametrize("rank", [4, 5])
def test_probes_are_removed_and_change_no_second_derivative(monkeypatch, rank):
    x = tf.random.stateless_normal((2, *[3] * (rank - 2), 4), (0, 0))
    convolution = (keras.layers.Conv2D if rank == 4 else keras.layers.Conv3D)(4, 1, use_bias=False)
    model = keras.Sequential([keras.Input(x.shape[1:]), convolution, sn.SyncBatchNormalization()])
    curvature = penalty_gradient(lambda x: model(x, training=True), slope)
    expected = curvature(x)
    with monkeypatch.context() as patch:
        patch.setattr(placement, "device", lambda: "GPU:0")
        patch.setattr(devices, "obstacle", lambda _: None)
        concrete = tf.function(curvature, autograph=False).get_concrete_function(x)
    assert "BiasAdd" in [op.type for op in concrete.graph.get_operations()]
    found, counts = executed(concrete, x)
    assert not counts["BiasAdd"]
    np.testing.assert_allclose(found, expected, atol=1e-3 * np.abs(expected).max())


@pytest.mark.skipif(
    not tf.config.list_physical_devices("GPU"), reason="Grappler changes the layout on a GPU only."
)
@pytest.mark.parametrize("rank", [4, 5])
@pytest.mark.parametrize("known", [True, False])
def test_a_float32_model_has_no_more_transposes_for_more_layers(rank, known):
    x = tf.random.stateless_normal((2, *[6] * (rank - 2), 8), (0, 0))
    convolution = keras.layers.Conv2D if rank == 4 else keras.layers.Conv3D
    tf.config.experimental.enable_tensor_float_32_execution(False)

    def gradients(norm, depth):
        y = inputs = keras.Input((*[None] * (rank - 2), 8))
        for seed in range(depth):
            options = {"use_bias": False, "kernel_initializer": keras.initializers.HeNormal(seed)}
            y = keras.layers.ReLU()(norm()(convolution(8, 3, padding="same", **options)(y)))
        model = keras.Model(inputs, y)

        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(tf.sin(model(x, training=True)))
            return tape.gradient(loss, model.trainable_weights)

        shape = x.shape if known else inputs.shape
        return executed(tf.function(step).get_concrete_function(tf.TensorSpec(shape)), x)

    (_, few), (ours, many) = (gradients(sn.SyncBatchNormalization, depth) for depth in (2, 5))
    assert many["Transpose"] == few["Transpose"] and not many["BiasAdd"]
    for own, theirs in zip(ours, gradients(stock_batch_norm, 5)[0], strict=True):
        np.testing.assert_allclose(own, theirs, atol=1e-3 * np.abs(theirs).max())
