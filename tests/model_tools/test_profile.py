import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, PINS_TRAINING, Counting, stock_batch_norm
from tests.support.maps import gradients
from tf_syncnorm.core import headers

keras, layers = tf.keras, tf.keras.layers
Stock, Sync = layers.BatchNormalization, sn.SyncBatchNormalization


def chain(shape, *parts, **options):
    return keras.Sequential([keras.Input(shape, **options), *parts])


@pytest.fixture
def sent():
    """The size, less its header, of each message of backend="counting", one of four ranks."""
    sizes = []

    class Counting(sn.Communicator):
        size, rank = 4, 1

        def all_sum(self, tensor):
            def send(array):
                sizes.append(array[headers.SIZE :].nbytes)
                return array

            return tf.numpy_function(send, [tensor], tensor.dtype)

    sn.register_backend("counting", Counting)
    return sizes


def tangled(**options):
    """Nested, shared, frozen, local and pinned layers, and two that no gradient reaches."""
    shared = Sync(name="shared", **options)
    x = keras.Input([5])
    y = Sync(center=False, scale=False, name="first", **options)(x)
    y = chain([5], layers.Dense(6), Sync(**options))(y)
    y = shared(layers.Dense(6)(shared(y)))
    y = Sync(trainable=False, **options)(Sync(synchronized=False)(Stock()(y)))
    side = layers.Lambda(tf.stop_gradient, output_shape=(6,))(Sync(**options)(y))
    return keras.Model(x, Sync(**options)(layers.Add()([y, side]), training=False))


@pytest.mark.parametrize("options", [{}, {"replicas_per_group": 2}, {"dtype": "float64"}])
def test_collectives_and_bytes_are_those_of_a_real_step(sent, options):
    model = tangled(backend="counting", **options)
    report = sn.profile(model)
    assert not sent
    model.compile("sgd", "mse", run_eagerly=bool(options))
    model.train_on_batch(np.ones((2, 5), "f4"), np.ones((2, 6), "f4"))
    assert (report.collectives, report.bytes) == (len(sent), sum(sent))
    rows = {row.name: row.collectives for row in report.layers}
    assert (rows["first"], rows["shared"], report.collectives) == (1, 4, 8 if PINS_TRAINING else 10)
    assert report.parameters == model.count_params()


def test_stock_synchronised_layers_are_counted_as_they_run(mirrored):
    with mirrored(4).scope():
        model = chain([5], layers.Dense(6), Stock(synchronized=True))
    report = sn.profile(model)

    def step():
        with tf.GradientTape() as tape:
            y = model(tf.ones([2, 5]), training=True)
        return tape.gradient(y, model.trainable_weights)

    graph = tf.function(lambda: mirrored(4).run(step)).get_concrete_function().graph
    reductions = [op for op in graph.get_operations() if op.type.startswith("CollectiveReduce")]
    assert 4 * report.collectives == len(reductions) > 0
    assert 4 * report.bytes == sum(4 * op.inputs[0].shape.num_elements() for op in reductions)


def test_groups_multiply_the_rows_under_a_strategy(mirrored):
    with mirrored(4).scope():
        model = chain([5], Sync(replicas_per_group=2))
        assert sn.profile(model).bytes == 2 * 5 * (3 * 8 + 2 * 4)
    assert sn.profile(model).bytes == 2 * 5 * (3 * 8 + 2 * 4)


def test_no_state_changes():
    model = chain([5], layers.Dropout(0.5), Sync(momentum=0.0), Stock(momentum=0.0))
    before, config = [v.numpy() for v in model.variables], model.to_json()
    sn.profile(model)
    np.testing.assert_equal([v.numpy() for v in model.variables], before)
    assert model.to_json() == config
    model(np.ones((8, 5), "f4"), training=True)
    assert model.layers[1].moving_mean.numpy().any()


@pytest.mark.parametrize(
    ("shape", "layer", "multiply_adds"),
    [
        ((7, 5), lambda: layers.Dense(3), 7 * 5 * 3),
        ((8, 4), lambda: layers.Conv1D(6, 3), 6 * 6 * 3 * 4),
        ((8, 8, 4), lambda: layers.Conv2D(6, 3, 2, "same"), 4 * 4 * 6 * 9 * 4),
        ((8, 8, 4), lambda: layers.Conv2D(6, 3, groups=2), 6 * 6 * 6 * 9 * 2),
        ((4, 4, 4, 2), lambda: layers.Conv3D(5, 3), 8 * 5 * 27 * 2),
        ((8, 8, 4), lambda: layers.DepthwiseConv2D(3, depth_multiplier=2), 6 * 6 * 8 * 9),
        ((8, 8, 4), lambda: layers.SeparableConv2D(5, 3), 6 * 6 * 4 * (9 + 5)),
        ((4, 4, 3), lambda: layers.Conv2DTranspose(5, 2, 2), 4 * 4 * 3 * 4 * 5),
        ((8, 8, 2), lambda: layers.Conv2D(4, 3, padding="same", dilation_rate=6), 64 * 4 * 9 * 2),
        ((9, 9, 2), lambda: layers.Conv2D(4, 3, dilation_rate=2), 25 * 4 * 9 * 2),
        ((8, 2), lambda: layers.Conv1D(4, 3, padding="causal", dilation_rate=3), 8 * 4 * 3 * 2),
        ((5, 5, 5, 2), lambda: layers.Conv3D(4, 3, dilation_rate=2), 4 * 27 * 2),
        ((9, 9, 4), lambda: layers.DepthwiseConv2D(3, dilation_rate=2), 25 * 4 * 9),
        ((9, 9, 4), lambda: layers.SeparableConv2D(5, 3, dilation_rate=2), 25 * 4 * (9 + 5)),
        ((5, 5, 2), lambda: layers.Conv2DTranspose(4, 3, dilation_rate=2), 25 * 2 * 9 * 4),
        ((7, 5), lambda: layers.EinsumDense("...tc,cd->...td", (7, 3)), 7 * 5 * 3),
        ((7, 4), Sync, 7 * 4),
        ((7, 4), lambda: sn.GroupNormalization(2), 7 * 4),
    ],
)
def test_flops_are_twice_the_multiply_adds(shape, layer, multiply_adds):
    assert sn.profile(chain(shape, layer())).flops == 2 * multiply_adds


def test_a_loop_counts_each_turn_if_keras_says_how_many_there_are():
    flops = sn.profile(chain((7, 5), layers.LSTM(3))).flops
    assert flops == (2 * 7 * 4 * 3 * (5 + 3) if KERAS_3 else None)


def test_flops_are_for_one_sample():
    assert sn.profile(chain([5], layers.Dense(3), batch_size=8)).flops == 30


def test_a_subclassed_model_with_two_inputs_and_weights_of_its_own():
    class Mixer(keras.Model):
        def __init__(self):
            super().__init__(name="mixer")
            self.blocks = {"dense": layers.Dense(4, name="dense"), "norm": Sync(name="norm")}
            self.kernel = self.add_weight(name="kernel", shape=(4, 2))

        @tf.function
        def call(self, pair, training=False):
            x = self.blocks["dense"](pair["a"]) + self.blocks["dense"](pair["b"])
            return tf.matmul(self.blocks["norm"](x, training=training), self.kernel)

    model = Mixer()
    with pytest.raises(ValueError, match="'mixer' is not fully built"):
        sn.profile(model)
    model({"a": tf.ones([6, 3]), "b": tf.ones([6, 3])})
    rows = [(r.name, r.parameters, r.flops, r.collectives) for r in sn.profile(model).layers]
    assert sorted(rows) == [("dense", 16, 48, 0), ("mixer", 8, 16, 0), ("norm", 16, 8, 2)]


def test_unknown_sizes_leave_only_the_flops_unknown():
    report = sn.profile(chain([None, None, 3], layers.Conv2D(4, 1), Sync()))
    assert (report.parameters, report.flops, report.collectives) == (32, None, 2)
    assert "keras.Input(shape)" in str(report)


def test_prints_as_a_table():
    report = sn.profile(chain([300], layers.Dense(4, name="dense"), Sync(name="norm")))
    assert str(report).splitlines()[:6] == [
        "Layer  Kind                    Parameters  FLOPs  Collectives  Bytes",
        "--------------------------------------------------------------------",
        "dense  Dense                        1,204  2,400            0      0",
        "norm   SyncBatchNormalization          16      8            2    128",
        "--------------------------------------------------------------------",
        "Total                               1,220  2,408            2    128",
    ]


def test_profile_counts_the_messages_that_a_step_sends():
    world = Counting()
    x = keras.Input((4, 4, 2))
    levels = [x, keras.layers.MaxPooling2D()(x)]
    levels = sn.Parallel([Sync(backend="counting") for _ in levels])(levels)
    model = keras.Model(x, Sync(backend="counting")(levels))
    report = sn.profile(model)
    gradients(lambda x: model(x, training=True), tf.ones([1, 4, 4, 2]), [model])
    assert report.collectives == len(world.messages) == 4
    assert report.bytes == 2 * 4 * 32 // 2 + 2 * 32
    assert report.flops == 2 * 2 * (32 + 8)
    assert report.independent == ()


def test_profile_names_the_layers_that_could_share_a_message():
    x = keras.Input((4,))
    a, b = Sync(name="a")(x), Sync(name="b")(x)
    grouped, local = Sync(name="grouped", replicas_per_group=1)(x), stock_batch_norm()(x)
    shared = Sync(name="shared")
    total = keras.layers.Add()([shared(a), shared(b), grouped, local])
    report = sn.profile(keras.Model(x, Sync(name="last")(total)))
    assert sorted(map(sorted, report.independent)) == [["a", "b"], ["shared", "shared"]]
    assert "`sn.Parallel`" in repr(report) and "shared (2 calls)" in repr(report)
