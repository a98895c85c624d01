"""What gets compiled, and that it stays bounded."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.cases import Case, step
from tf_syncnorm.core import islands

pytestmark = pytest.mark.once


def compiled_functions(function):
    library = function.graph.as_graph_def().library
    return {f.signature.name for f in library.function if f.attr["_XlaMustCompile"].b}


def traced(shape, layers=1):
    stack = [sn.SyncBatchNormalization() for _ in range(layers)]
    for layer in stack:
        layer.build(shape)
    run = tf.function(lambda x: [step(layer, x, x) for layer in stack], autograph=False)
    return run.get_concrete_function(tf.TensorSpec(shape))


@pytest.mark.parametrize("batch", [2, None])
def test_layers_of_one_shape_share_four_islands(batch):
    assert len(compiled_functions(traced((batch, 5, 5, 6), layers=3))) == 4


def test_unknown_image_sizes_compile_nothing():
    assert not compiled_functions(traced((2, None, None, 6)))


@pytest.mark.parametrize(("changing", "axes"), [(1, (0, 1)), (0, (1,))], ids=["batch", "group"])
def test_retracing_for_each_size_stops_compiling(changing, axes):
    @islands.island
    def double(x, *, axes):
        return 2 * x

    run = tf.function(lambda x: double(x, axes=axes), autograph=False)
    shapes = [np.insert([2, 3], changing, size) for size in range(1, 41)]
    graphs = [run.get_concrete_function(tf.TensorSpec(shape)) for shape in shapes]
    assert len(set().union(*map(compiled_functions, graphs))) == islands.SHAPES_PER_FAMILY
    np.testing.assert_array_equal(graphs[-1](tf.ones(shapes[-1])), 2)


def test_an_unknown_batch_compiles_only_for_common_sizes():
    @islands.island
    def where_it_ran(x, *, axes):
        return tf.constant(islands.in_island())

    run = tf.function(lambda x: where_it_ran(x, axes=(0,)), [tf.TensorSpec((None, 1))])
    compiled = [size for size in range(70) if run(tf.ones((size, 1)))]
    assert compiled == [*range(1, 9), 10, 12, 14, 16, 20, 24, 28, 32, 40, 48, 56, 64]


@pytest.mark.parametrize("signature", [(None, 3, 4), (None, None, 4)])
def test_one_trace_is_right_at_every_size(signature):
    rng = np.random.default_rng(0)
    found = [Case(str(n), [rng.normal(1e4, 2, (n, 3, 4))]) for n in (2, 0, 9, 11)]
    layer = found[0].layer()
    run = tf.function(lambda x, dy: step(layer, x, dy), [tf.TensorSpec(signature)] * 2)
    for case in found:
        layer.set_weights(case.weights)
        case.check(0, run(*case.inputs(0)))
