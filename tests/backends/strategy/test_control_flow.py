"""Where a step has graphs inside its graph, the layer works or says what to do."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support.cases import cases, step
from tests.support.helpers import WRAPPERS, Counting, R, built, copies, spread


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_inner_graphs_under_a_strategy_name_the_cure(mirrored, wrapper):
    strategy = mirrored(2)
    layer = built(strategy)

    def replica(x):
        return WRAPPERS[wrapper](lambda x: layer(x, training=True), x)

    with pytest.raises(RuntimeError, match="Use Python control flow.*`unroll=True`"):
        tf.function(lambda: strategy.run(replica, (spread(strategy, R),)))()


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize(("shape", "backend"), [((2, 3, 4), "auto"), ((None, 3, 4), "counting")])
def test_inner_graphs_work_on_one_device_and_with_headers(wrapper, shape, backend):
    Counting()
    case = cases(1)[0]
    layer = case.layer(backend=backend)
    signature = [tf.TensorSpec(shape)] * 2
    run = tf.function(lambda x, dy: step(layer, x, dy, through=WRAPPERS[wrapper]), signature)
    case.check(0, run(*case.inputs(0)))


@pytest.mark.once
def test_a_tape_around_a_function_that_holds_a_cond():
    case = cases(1)[0]
    through = tf.function(WRAPPERS["cond"], autograph=False)
    case.check(0, step(case.layer(), *case.inputs(0), through=through))


@pytest.mark.parametrize("placement", ["around_run", "given_to_run", "inside_the_replica"])
def test_a_compiled_step_on_cpu_replicas_names_the_cure(mirrored, placement):
    strategy = mirrored(2)
    layer, x = built(strategy), spread(strategy, R)

    def replica(x):
        return layer(x, training=True)

    compiled = tf.function(replica, jit_compile=True)
    run = {
        "around_run": tf.function(lambda: strategy.run(replica, (x,)), jit_compile=True),
        "given_to_run": lambda: strategy.run(compiled, (x,)),
        "inside_the_replica": tf.function(lambda: strategy.run(lambda x: compiled(x), (x,))),
    }[placement]
    with pytest.raises(RuntimeError, match="Use `jit_compile=False`"):
        run()


def test_a_graph_loop_around_run_works(mirrored):
    strategy = mirrored(2)
    layer, x = built(strategy, momentum=0.5), spread(strategy, R)

    @tf.function
    def accumulate(steps):
        for _ in tf.range(steps):
            strategy.run(lambda x: step(layer, x, x), (x,))

    accumulate(tf.constant(3))
    assert copies(layer.moving_mean).tolist() == [[3.5], [3.5]]


def test_a_tensor_may_choose_the_mode():
    layer = built(tf.distribute.get_strategy(), momentum=0.0)
    run = tf.function(lambda training: layer(tf.constant(R[0]), training=training))
    np.testing.assert_allclose(run(tf.constant(False)), R[0], atol=2e-3)
    np.testing.assert_allclose(run(tf.constant(True)), [[-1], [1]], atol=1e-3)
    assert layer.moving_mean.numpy().tolist() == [2]
