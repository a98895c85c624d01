"""What a layer costs the host of a GPU, read from the graph that grappler makes for one."""

import collections
import functools

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests import gpu_graph
from tests.helpers import keras
from tf_syncnorm.core import context

pytestmark = pytest.mark.newest

STATIC, BATCH, SIZES = (2, 8, 8, 16), (None, 8, 8, 16), (None, None, None, 16)
FREE = ("Const", "Placeholder", "CollectiveReduceV2", "NcclAllReduce")
LAYERS = {"batch": sn.SyncBatchNormalization, "group": functools.partial(sn.GroupNormalization, 2)}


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


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize(("shape", "most"), [(STATIC, 14), (BATCH, 23), (SIZES, 38)])
def test_the_nodes_that_a_layer_adds(shape, most, replicas):
    assert 4 < nodes_of_one_layer(sn.SyncBatchNormalization, shape, replicas) <= most


@pytest.mark.once
@pytest.mark.parametrize(("shape", "most"), [(STATIC, 24), (BATCH, 33), (SIZES, 48)])
def test_the_nodes_with_the_headers_and_the_watchdog_of_several_processes(monkeypatch, shape, most):
    monkeypatch.setattr("tf_syncnorm.backends.strategy.spans_processes", lambda _: True)
    assert 14 < nodes_of_one_layer(sn.SyncBatchNormalization, shape, 2) <= most


@pytest.mark.parametrize(("shape", "most"), [(STATIC, 8), (BATCH, 18), (SIZES, 24)])
def test_the_nodes_that_group_norm_adds(shape, most):
    assert 4 < nodes_of_one_layer(LAYERS["group"], shape, 1) <= most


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

    monkeypatch.setenv(context.SWITCH, compiled)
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
