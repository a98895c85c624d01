"""Both sets of kernels against the oracle, on one device. `make test-gpu` runs this on a GPU."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import kernel_cases
from tests.support.cases import Case, cases, step, step_with_unknown_sizes
from tests.support.helpers import both_modes, copies, spread
from tests.support.kernel_cases import Trial, every_kernel, random_trial

pytestmark = pytest.mark.once
on_a_gpu = bool(tf.config.list_physical_devices("GPU"))


def compiled(step):
    return tf.function(step, jit_compile=True, autograph=False)


@pytest.mark.parametrize("case", cases(1), ids=lambda case: case.name)
def test_the_oracle_cases_in_a_graph(kernels, case):
    layer = case.layer()
    run = tf.function(lambda *own: step_with_unknown_sizes(layer, *own), autograph=False)
    case.check(0, run(*case.inputs(0)))


@pytest.mark.parametrize("trial", list(every_kernel()), ids=str)
def test_each_dtype_and_layout(kernels, trial):
    trial.check()


@pytest.mark.parametrize("seed", range(400 if on_a_gpu else 120))
def test_random_shapes_layouts_dtypes_and_masks(kernels, seed):
    random_trial(seed, 600_000 if seed % 10 == 0 else 60_000).check()


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow
def test_random_inputs_in_a_step_compiled_whole(seed):
    random_trial(seed).check(compiled)


LARGE = [
    Trial([(2, 100, 168, 64)], offset=1e4),
    Trial([(2, 24, 100, 168)], 1, "float16", masked=True),
    Trial([(2, 90, 77, 96)], -1, "bfloat16", groups=32, activation="relu", shortcut=True),
    Trial([(1, 2, 700_001)], 1, offset=1e4, groups=1),
]


@pytest.mark.parametrize("trial", LARGE, ids=str)
def test_large_maps_give_right_values_and_the_same_bits_on_every_run(trial):
    trial.check()
    data = trial.data()
    first, *others = (trial.run(*data) for _ in range(4))
    for other in others:
        for name, value in first.items():
            assert np.asarray(value).tobytes() == np.asarray(other[name]).tobytes(), name


@pytest.mark.parametrize("shape", [(1, 2**24 + 2**23, 1, 2), (1, 1, 2**23, 2)])
@pytest.mark.slow
def test_one_long_axis_does_not_drift(kernels, shape):
    x = np.random.default_rng(0).random(shape, "f4")
    channels = [x[..., index].ravel() for index in range(2)]
    expected = [c.mean(dtype="f8") for c in channels], [c.var(dtype="f8") for c in channels]

    def moments(x):
        with tf.GradientTape():
            return sn.ops.moments(x)

    for run in moments, tf.function(moments, [tf.TensorSpec((None, None, None, 2))]):
        mean, variance = run(tf.constant(x))
        np.testing.assert_allclose(mean, expected[0], rtol=1e-6)
        np.testing.assert_allclose(variance, expected[1], rtol=1e-5)


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("rest", [0.0, 1e4])
def test_a_first_element_that_is_an_outlier_costs_no_digits(kernels, axis, rest):
    x = np.random.default_rng(0).normal(rest, 1e-2, (2, 40, 96, 8))
    x[0, 0, 0] = 777.7
    case = Case("outlier", [np.moveaxis(x, -1, axis)], options={"axis": axis})
    case.check(0, step(case.layer(), *case.inputs(0)))


@both_modes
@pytest.mark.parametrize("backend", ["auto", "counting", "group"])
def test_a_variance_that_overflows_gives_no_plausible_result(kernels, wrap, backend):
    trial = Trial([(1, 2, 1)], groups=int(backend == "group"), backend=backend)
    xs, *rest = trial.data()
    found = trial.run([np.float32([[[1e20], [-1e20]]])], *rest, wrap)
    assert np.isnan(found["y"]).all()
    if backend != "group":
        np.testing.assert_array_equal(found["moving_variance"], rest[-1][3])


def test_half_precision_is_converted_exactly(kernels):
    """With gamma 0 the output is the shortcut, here every finite value, after a round trip."""
    for dtype in kernel_cases.DTYPES[1:]:
        values = tf.bitcast(np.arange(2**16).astype("u2"), dtype).numpy()
        wide = values.astype("f4")
        values = values[np.isfinite(wide) & (np.abs(wide) > 1e-37)]
        for shortcut in (values[:, None], values[: len(values) // 8 * 8].reshape(-1, 8)):
            layer = sn.SyncBatchNormalization(gamma_initializer="zeros", dtype=f"mixed_{dtype}")
            y = layer(tf.zeros_like(shortcut), training=True, shortcut=tf.constant(shortcut))
            assert y.numpy().tobytes() == shortcut.tobytes()


def test_a_view_that_starts_anywhere_in_its_buffer(kernels):
    case = Case("view", [np.random.default_rng(0).normal(size=(5, 8))], dtype="float16")
    x, dy = case.inputs(0)
    x = tf.reshape(tf.concat([tf.zeros(3, x.dtype), tf.reshape(x, [-1])], 0)[3:], x.shape)
    case.check(0, step(case.layer(), x, dy))


@pytest.mark.huge
@pytest.mark.parametrize("shape", [(2**25 + 8, 64), (1, 2, 2**30 + 2**20)])
def test_more_elements_than_int32_can_count(shape):
    """All are 0 but the last, and dy is x."""
    count, last, value = int(np.prod(shape)) // shape[1], (-1,) * len(shape), 64.0
    x = np.zeros(shape, "f2")
    x[last] = value
    x, layer = tf.constant(x), sn.SyncBatchNormalization(1, momentum=0.0, dtype="mixed_float16")
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True)
    variance = value**2 / count * (1 - 1 / count)
    deviation = np.sqrt(variance + 1e-3)
    normal = (value - value / count) / deviation
    np.testing.assert_allclose(layer.moving_variance[-1], variance, rtol=1e-5)
    np.testing.assert_allclose(np.asarray(memoryview(y))[last], normal, rtol=1e-3)
    dx, dgamma = tape.gradient(y, [x, layer.gamma], x)
    np.testing.assert_allclose(dgamma[-1], value * normal, rtol=1e-5)
    wanted = value * (1 - (1 + normal**2) / count) / deviation
    np.testing.assert_allclose(np.asarray(memoryview(dx))[last], wanted, rtol=1e-3)


def test_replicas_that_cut_their_maps_differently_move_the_same_bits(mirrored, kernels):
    """A CPU treats the channels of the first map as vectors, and those of the second one by one."""
    rng = np.random.default_rng(0)
    with mirrored(2).scope():
        layer = sn.SyncBatchNormalization(axis=1, momentum=0.7)
        layer.build((None, 300, None))
    for _ in range(3):
        xs = [rng.normal(3, 2, (2, 300, size)).astype("f4") for size in (1, 5)]
        mirrored(2).run(lambda x: layer(x, training=True), (spread(mirrored(2), xs),))
    for weight in (layer.moving_mean, layer.moving_variance):
        np.testing.assert_array_equal(*copies(weight))
