"""What a layer costs the host of a GPU, read from the graph that grappler makes for one."""

import collections
import functools

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import gpu_graph
from tests.support.helpers import keras
from tf_syncnorm._compat import placement
from tf_syncnorm.backends.direct import switch
from tf_syncnorm.core import choice
from tf_syncnorm.core.native import devices, library

pytestmark = pytest.mark.newest

STATIC, BATCH, SIZES = (2, 8, 8, 16), (None, 8, 8, 16), (None, None, None, 16)
FREE = ("Const", "Placeholder", "CollectiveReduceV2", "NcclAllReduce")
LAYERS = {"batch": sn.SyncBatchNormalization, "group": functools.partial(sn.GroupNormalization, 2)}


@pytest.fixture(autouse=True)
def as_if_ready(monkeypatch):
    library.load()
    monkeypatch.setenv(switch.SWITCH, "0")  # Its trial needs GPUs: see test_simulated_gpus.py.
    monkeypatch.setattr(devices, "obstacle", lambda _: None)
    monkeypatch.setattr(placement, "handles_here", lambda variables: [v.handle for v in variables])


@functools.cache
def gpus(count):
    """Soft placement puts the variables on the CPU. Nothing is run."""
    return tf.distribute.MirroredStrategy([f"GPU:{i}" for i in range(count)])


def optimized(make_layers, shape, replicas=1, masked=False):
    strategy = gpus(replicas)
    with strategy.scope():
        layers = make_layers()
        for layer in layers:
            layer.build(shape)

    def replica(x, dy, mask):
        with tf.GradientTape() as tape:
            tape.watch(y := x)
            for layer in layers:
                y = layer(y, training=True, **({"mask": mask} if masked else {}))
        return y, tape.gradient(y, [x, [layer.trainable_weights for layer in layers]], dy)

    def run(*inputs):
        shards = strategy.experimental_distribute_values_from_function(
            lambda context: inputs[context.replica_id_in_sync_group]
        )
        return strategy.experimental_local_results(strategy.run(replica, shards))

    specs = tf.TensorSpec(shape), tf.TensorSpec(shape), tf.TensorSpec(shape[:-1], tf.bool)
    function = tf.function(run, autograph=False).get_concrete_function(*[specs] * replicas)
    return gpu_graph.optimized(function)


def nodes_of_one_layer(make, shape, replicas):
    """What a second layer adds, on each replica."""
    one, two = (optimized(lambda n=n: [make() for _ in range(n)], shape, replicas) for n in (1, 2))
    added = collections.Counter(n.op for n in two) - collections.Counter(n.op for n in one)
    return sum(count for op, count in added.items() if op not in FREE) / replicas


each_shape = pytest.mark.parametrize("shape", [STATIC, BATCH, SIZES])


@each_shape
@pytest.mark.parametrize("replicas", [1, 2])
def test_the_nodes_that_a_layer_adds(shape, replicas):
    """Four ops and two reads. The two other nodes return the gradients of the weights."""
    assert nodes_of_one_layer(sn.SyncBatchNormalization, shape, replicas) == 8


@pytest.mark.once
@each_shape
def test_the_nodes_with_the_headers_and_the_watchdog_of_several_processes(monkeypatch, shape):
    monkeypatch.setattr("tf_syncnorm.backends.strategy.devices.spans_processes", lambda _: True)
    monkeypatch.setattr("tf_syncnorm.backends.direct.workers._on_one_host", lambda *_: False)
    assert nodes_of_one_layer(sn.SyncBatchNormalization, shape, 2) == 12


@each_shape
def test_the_nodes_that_group_norm_adds(shape):
    assert 8 <= nodes_of_one_layer(LAYERS["group"], shape, 1) <= 9


@pytest.mark.parametrize("kind", LAYERS)
def test_a_fused_unit_adds_the_nodes_of_the_layer_alone(kind):
    class Unit(keras.layers.Layer):
        def build(self, shape):
            self.norm = LAYERS[kind](activation="relu")
            self.norm.build(shape)
            self.built = True

        def call(self, x, training=None):
            return self.norm(x, training=training, shortcut=tf.ones(STATIC))

    assert nodes_of_one_layer(Unit, STATIC, 1) == nodes_of_one_layer(LAYERS[kind], STATIC, 1)


@pytest.mark.parametrize("compiled", ["1", "0"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("shape", [BATCH, SIZES])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_host_never_waits_and_grappler_gives_up_no_pass(
    monkeypatch, capfd, kind, shape, masked, compiled
):
    class Convolution(keras.layers.Conv2D):
        def call(self, x, mask=None):
            return super().call(x)

    monkeypatch.setenv(choice.SWITCH, compiled)
    nodes = optimized(lambda: [Convolution(16, 1), LAYERS[kind]()], shape, 1, masked)
    assert gpu_graph.waits(nodes) == []
    assert {n.attr["data_format"].s for n in nodes if n.op == "Conv2D"} == {b"NCHW"}
    assert "meta_optimizer" not in capfd.readouterr().err


@pytest.mark.once
def test_groups_and_channels_first_make_the_host_wait_no_more():
    def layers():
        return [sn.SyncBatchNormalization(1, replicas_per_group=1)]

    assert gpu_graph.waits(optimized(layers, (None, 16, None, None), replicas=2)) == []


@pytest.mark.once
def test_a_wait_would_be_seen():
    def by_parity(x):
        with tf.device(gpu_graph.GPU):
            return x[: tf.bitwise.bitwise_and(tf.shape(x)[0], 1)]

    function = tf.function(by_parity).get_concrete_function(tf.TensorSpec([None]))
    (wait,) = gpu_graph.waits(gpu_graph.optimized(function))
    assert wait.startswith("BitwiseAnd")
