"""`Recompute` gives what the plain block gives, and keeps less."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.eager import context

import tf_syncnorm as sn
from tests.support.helpers import (
    KERAS_3,
    Counting,
    assert_same_weights,
    both_modes,
    distribute,
    keras,
    small_data,
    stock_batch_norm,
    trained,
)
from tests.support.residual import block, network
from tf_syncnorm._compat import gradients
from tf_syncnorm.layers.recompute import private
from tf_syncnorm.layers.recompute.repeatable import in_order

layers = keras.layers
X = tf.constant(small_data(6)[0])


def slopes(model, x=X):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = model(x, training=True)
        loss = tf.reduce_sum(tf.sin(tf.cast(y, tf.float32)))
    return y, tape.gradient(loss, [x, *model.trainable_weights])


def assert_alike(ours, theirs, tolerance=1e-5):
    for own, other in zip(*map(tf.nest.flatten, (ours, theirs)), strict=True):
        assert (own is None) == (other is None)
        if other is not None:
            np.testing.assert_allclose(own, other, atol=tolerance * max(np.abs(other).max(), 1))


def assert_as_plain(program):
    """`program(wrap)` gives the same, whether `wrap` is `Recompute` or nothing. Returns that."""
    found = []
    for wrap in (sn.Recompute, lambda b: b):
        if KERAS_3:  # Keras 3.8 would go on with its global generator, whatever the seed.
            keras.backend.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        found.append(program(wrap))
    assert_alike(*found)
    return found[0]


class Calling(layers.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def call(self, x):
        return self.function(x)


@both_modes
def test_outputs_gradients_and_statistics_are_the_plain_blocks(kernels, wrap):
    ours, plain = network(sn.Recompute), network(lambda b: b)
    assert_alike(wrap(slopes)(ours), slopes(plain))
    assert_same_weights(ours, plain)


@pytest.mark.parametrize(("replicas", "jit_compile"), [(1, False), (1, True), (2, False)])
def test_fit_gives_the_weights_of_the_plain_model(mirrored, replicas, jit_compile):
    with (mirrored(2) if replicas == 2 else tf.distribute.get_strategy()).scope():
        ours = trained(network(sn.Recompute), jit_compile=jit_compile)
    assert_same_weights(ours, trained(network(lambda b: b)), 5e-5)


def test_mixed_precision():
    keras.mixed_precision.set_global_policy("mixed_bfloat16")
    try:
        ours, plain = network(sn.Recompute), network(lambda b: b)
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert_alike(slopes(ours)[1], slopes(plain)[1])


def test_the_second_run_sends_no_message():
    counts = []
    for wrap in (sn.Recompute, lambda b: b):
        backend = Counting()
        slopes(network(wrap, norm=lambda **o: sn.SyncBatchNormalization(backend="counting", **o)))
        counts.append([message.dtype.name for message in backend.messages])
    assert counts[0] == counts[1] == ["float64"] * 2 + ["float32"] * 2


@both_modes
def test_both_runs_drop_the_same_elements_and_each_step_others(wrap):
    dropouts = [layers.Dropout(0.5), layers.GaussianDropout(0.2), layers.Dropout(0.2)]
    model = sn.Recompute(keras.Sequential([keras.Input((200,)), *dropouts]))

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = model(x, training=True)
        return y, tape.gradient(y, x)

    step = wrap(step)
    (first, slope), (second, next_slope) = (step(tf.ones((1, 200))) for _ in range(2))
    assert_alike([slope, next_slope], [first, second])
    assert 0.3 < np.mean(first == 0) < 0.8 and np.mean((first == 0) != (second == 0)) > 0.2


def test_masks_pass_through():
    def model(wrap):
        inner = keras.Sequential([keras.Input((3, 2)), sn.SyncBatchNormalization()])
        parts = layers.Masking(), wrap(inner), sn.SyncBatchNormalization(momentum=0.0)
        return keras.Sequential([keras.Input((3, 2)), *parts])

    x = X[:, 0, :3] * tf.constant([1.0, 1, 0])[:, None]
    ours, plain = model(sn.Recompute), model(lambda b: b)
    assert_alike(slopes(ours, x), slopes(plain, x))
    assert_same_weights(ours, plain)


@pytest.mark.once
def test_several_inputs_and_outputs_one_block_inside_another_and_second_derivatives():
    def model(wrap):
        a, b = keras.Input((4, 4, 2)), keras.Input((4, 4, 2))
        smooth = block(activation="tanh")  # On Keras 3.8, softsign has no second derivative.
        inner = keras.Model([a, b], [wrap(smooth)(layers.Multiply()([a, b])), layers.ReLU()(b)])
        x = keras.Input((4, 4, 2))
        return keras.Model(x, wrap(inner)([x, layers.Rescaling(2.0)(x)])[0])

    def curvature(model):
        with tf.GradientTape() as tape:
            penalty = tf.reduce_sum(slopes(model)[1][0] ** 2)
        return tape.gradient(penalty, model.trainable_weights[0])

    assert_alike(curvature(model(sn.Recompute)), curvature(model(lambda b: b)), 1e-4)


def stacked(wrap, act=tf.nn.softsign):
    """Two blocks of four maps each that a gradient reads."""

    def own():
        kinds = (lambda: layers.Dense(2)), sn.SyncBatchNormalization, lambda: Calling(act)
        return keras.Sequential([keras.Input((4, 4, 2)), *(kind() for kind in kinds * 2)])

    return keras.Sequential([keras.Input((4, 4, 2)), wrap(own()), wrap(own())])


def test_an_eager_tape_holds_nothing_from_inside_a_block(kernels):
    def alive(wrap):
        made = []

        def note(x):
            y = tf.tanh(x)
            made.extend(map(weakref.ref, (x, y)))
            return y

        model = stacked(wrap, note)
        made.clear()
        with tf.GradientTape(persistent=True) as tape:
            y = model(X, training=True)
        tape.gradient(y, model.trainable_weights)
        return sum(link() is not None for link in made)

    assert (alive(sn.Recompute), alive(lambda b: b)) == (2, 8)  # The outputs of the two blocks.


def test_an_eager_backward_pass_runs_each_op_once_and_frees_its_copies(monkeypatch):
    ran, execute = [], private.execute

    def noting(kind, *arguments):
        outputs = execute(kind, *arguments)
        ran.append((kind, weakref.ref(outputs[0])))
        return outputs

    monkeypatch.setattr(private, "execute", noting)
    model = stacked(sn.Recompute)
    with tf.GradientTape(persistent=True) as tape:
        y = model(X, training=True)
    for passes in (1, 2):
        tape.gradient(y, model.trainable_weights)
        assert [kind for kind, _ in ran].count("SyncNormApply") == 4 * passes
        assert all(link() is None for _, link in ran)


def held(model, shape=X.shape):
    """How many tensors of that shape the optimised graph of a step keeps across the loss."""
    step = tf.function(lambda x: slopes(model, x)[1]).get_concrete_function(X)
    with context.collect_graphs() as graphs:
        step(X)
    nodes = {node.name: node for node in graphs[-1].node}

    def sources(name):
        return [x.lstrip("^").partition(":")[0] for x in nodes[name].input]

    late = {name for name in nodes if nodes[name].op == "Cos"}  # The gradient of the loss.
    for name in in_order(nodes, sources):
        late |= {name} if late.intersection(sources(name)) else set()
    ops = step.graph.get_operations()
    maps = {y.name.removesuffix(":0") for op in ops for y in op.outputs if y.shape == shape}
    read = {x for name in late for x in nodes[name].input}
    return sum(x.partition(":")[0] not in late for x in maps & read)


@pytest.mark.private
@pytest.mark.once
def test_the_optimised_graph_holds_only_the_blocks_inputs_across_the_loss():
    assert held(stacked(sn.Recompute)) <= 3 < 8 <= held(stacked(lambda b: b))


@pytest.mark.private
@pytest.mark.once
def test_the_states_of_an_unrolled_rnn_are_freed():
    def states(wrap):
        parts = layers.Reshape((4, 8)), wrap(layers.LSTM(5, unroll=True)), layers.Dense(1)
        return held(keras.Sequential([keras.Input((4, 4, 2)), *parts]), (len(X), 5))

    # The first state, which is zeros, and the last one, which the head reads.
    assert states(sn.Recompute) <= 3 < 20 <= states(lambda b: b)


@pytest.mark.private
@pytest.mark.once
def test_a_function_hands_a_tape_around_it_only_the_blocks_inputs():
    def handed(model):
        forward = tf.function(model, autograph=False)
        found = slopes(Calling(lambda x: forward(x, training=True)))
        (trace,) = forward._list_all_concrete_functions()
        return found[1], len({y.name for y in trace.graph.outputs if y.shape.num_elements() == 192})

    ours, plain = (handed(network(wrap)) for wrap in (sn.Recompute, lambda b: b))
    assert_alike(ours[0], plain[0])
    assert ours[1] <= 3 < 8 <= plain[1]


@pytest.mark.newest
@pytest.mark.once
def test_xla_does_not_merge_the_two_runs():
    """On the CPU, the XLA of TensorFlow 2.15 to 2.20 merges them in spite of the barrier."""

    def runs(wrap):
        model = wrap(Calling(lambda x: tf.tanh(tf.tanh(x @ tf.ones((2, 2))) @ tf.ones((2, 2)))))
        step = tf.function(lambda x: slopes(model, x)[1], jit_compile=True)
        return step.experimental_get_compiler_ir(X[0, 0])("optimized_hlo").count(" tanh(")

    assert runs(sn.Recompute) >= runs(lambda b: b) + 2


def test_the_model_tools_see_through_it():
    ours = sn.convert(network(sn.Recompute, norm=stock_batch_norm))
    plain = sn.convert(network(lambda b: b, norm=stock_batch_norm))
    for model in (ours, plain):
        sn.recalibrate(model, X.numpy(), verbose=0)
    assert_same_weights(ours, plain)
    figures = [(p.flops, p.collectives, p.bytes) for p in map(sn.profile, (ours, plain))]
    assert figures[0] == figures[1] and figures[0][1] == 4


def doubling():
    """Two layers, so that there is something to compute again."""
    dense = layers.Dense(1, use_bias=False, kernel_initializer=keras.initializers.Constant(2))
    return keras.Sequential([keras.Input((1,)), dense, layers.ReLU()])


ONE = tf.ones((1, 1))


@both_modes
def test_a_call_at_inference_keeps_the_statistics_that_a_later_call_moves(wrap):
    def program(recompute):
        model = recompute(block())

        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.sin(model(x, training=False)) + tf.sin(model(3 * x, training=True))
            return tape.gradient(loss, [x, *model.trainable_weights])

        return wrap(step)(X)

    assert_as_plain(program)


@pytest.mark.parametrize("trainable", [False, True])
def test_a_block_may_be_frozen_or_thawed_before_the_gradient_is_taken(trainable):
    def program(wrap):
        inner = block()
        model, weights = wrap(inner), inner.trainable_weights
        inner.trainable = trainable
        with tf.GradientTape() as tape:
            tape.watch(X)
            loss = tf.sin(model(X, training=True))
        inner.trainable = not trainable
        return tape.gradient(loss, [X, *weights])

    assert_as_plain(program)


@both_modes
def test_the_gradient_is_that_of_the_weights_in_the_forward_pass(wrap):
    model = sn.Recompute(doubling())

    def step(x):
        with tf.GradientTape(persistent=True) as tape:
            tape.watch(x)
            y = model(x)
        model.weights[0].assign([[5.0]])
        return tape.gradient(y, x)

    assert float(wrap(step)(ONE)[0, 0]) == 2


def drawing_in_python():
    return Calling(lambda x: tf.sin(x * np.random.rand()))


def counting_its_calls():
    calls = tf.Variable(0.0, trainable=False)
    return Calling(lambda x: tf.sin(x * calls.assign_add(1.0)))


def with_a_tape_of_its_own():
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(tf.sin(x))
        return tf.tanh(tape.gradient(y, x))

    return Calling(slope)


def with_a_norm_in_a_branch():
    norm = sn.SyncBatchNormalization()
    norm.build(X.shape)
    return Calling(lambda x: tf.sin(tf.cond(x[0, 0, 0, 0] < 9, lambda: norm(x * x), lambda: x)))


BLOCKS = {
    "python random": drawing_in_python,
    "tf.random": lambda: Calling(lambda x: tf.sin(x * tf.random.uniform([], seed=1))),
    "counter": counting_its_calls,
    "tape": with_a_tape_of_its_own,
    "cond": with_a_norm_in_a_branch,
    "tf.function": lambda: Calling(tf.function(lambda x: tf.sin(tf.nn.dropout(x, 0.5, seed=1)))),
    "custom gradient": lambda: Calling(lambda x: tf.sin(tf.grad_pass_through(tf.round)(3 * x))),
    "gather": lambda: Calling(lambda x: tf.sin(tf.gather(tf.sin(x), [0, 2, 2]))),
    "loss": lambda: layers.Dense(2, "tanh", activity_regularizer="l2"),
}
if not tf.__version__.startswith("2.15"):  # Keras 2.15 cannot trace this layer.
    BLOCKS["spectral norm"] = lambda: layers.SpectralNormalization(layers.Dense(2, "tanh"))
if KERAS_3:
    BLOCKS["global seed"] = lambda: Calling(lambda x: tf.sin(x * keras.random.uniform([])))


@both_modes
@pytest.mark.parametrize("kind", BLOCKS)
def test_a_block_that_is_called_on_real_and_on_fake_data(wrap, kind):
    def program(recompute):
        inner = BLOCKS[kind]()
        model = recompute(inner)
        model(X)

        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                ys = [model(own, training=True) for own in (x, tf.cos(x))]
                loss = tf.reduce_sum(ys[0] * ys[1]) + sum(model.losses)
            return ys, tape.gradient(loss, [x, *model.trainable_weights])

        return wrap(step)(X), model(X), inner.get_weights()

    assert_as_plain(program)


def test_an_op_that_draws_random_numbers_but_is_registered_as_stateless_is_not_repeated():
    def pool(x):
        return tf.exp(tf.nn.fractional_avg_pool(x, [1, 1.4, 1.4, 1], seed=0)[0]) * 1.0

    x = tf.zeros((1, 20, 20, 1)) + tf.random.normal((1, 20, 20, 1))
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = sn.Recompute(Calling(pool))(x)
    # A shift of the input shifts each average, so the slopes add up to the outputs.
    np.testing.assert_allclose(np.sum(tape.gradient(y, x)), np.sum(y), 1e-5)


@both_modes
def test_a_tensor_and_a_variable_from_outside_get_their_gradients(wrap):
    variable = tf.Variable(2.0)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(outside := tf.identity(3.0))
            y = sn.Recompute(Calling(lambda x: tf.square(x * outside * variable)))(x)
        return tape.gradient(y, [outside, variable])

    assert_alike(wrap(step)(ONE), [24, 36])


@both_modes
def test_forward_mode(wrap):
    model = sn.Recompute(doubling())

    def step(x):
        with tf.autodiff.ForwardAccumulator(x, tf.ones_like(x)) as accumulator:
            y = x + model(x)
        return accumulator.jvp(y)

    assert float(wrap(step)(ONE)[0, 0]) == 3


def cross_entropy(x):
    return tf.nn.softmax_cross_entropy_with_logits(tf.ones_like(x) / 2, 2 * x)


def with_a_second_output_by_hand(x):
    def backward(ys, dys):
        return [sum(dy * y for dy, y in zip(dys, (ys[1], -ys[0]), strict=True) if dy is not None)]

    return gradients.attach(lambda: [tf.sin(x), tf.cos(x)], [x], backward)[0]


@pytest.mark.parametrize("function", [cross_entropy, with_a_second_output_by_hand])
def test_a_second_derivative_passes_through_an_output_that_only_the_gradient_reads(function):
    def program(wrap):
        with tf.GradientTape() as tape:
            tape.watch(X)
            penalty = slopes(wrap(Calling(function)))[1][0] ** 2
        return tape.gradient(penalty, X)

    assert_as_plain(program)


def test_a_stateful_rnn_carries_its_state_and_is_reset():
    def program(wrap):
        x, rnn = keras.Input((4, 2), batch_size=6), wrap(layers.GRU(2, stateful=True))
        model = keras.Model(x, rnn(x))
        steps = [slopes(model, X[:, 0]) for _ in range(2)]
        (rnn if KERAS_3 else model).reset_states()
        return steps, model(X[:, 0])

    assert_as_plain(program)


def test_a_block_keeps_the_values_that_its_build_assigns():
    class Primed(layers.Dense):
        def build(self, shape):
            super().build(shape)
            self.bias.assign([3.0])

    model = keras.Sequential([keras.Input((1,)), sn.Recompute(Primed(1))])
    assert float(model(0 * ONE)[0, 0]) == 3
    assert not model.layers[0].block._inbound_nodes


def forward_over_reverse(model):
    with tf.autodiff.ForwardAccumulator(X, tf.cos(X)) as accumulator:
        slope = slopes(model)[1][0]
    return accumulator.jvp(slope)


def jacobian(model):
    with tf.GradientTape() as tape:
        tape.watch(X)
        y = model(X, training=True)[0, 0, 0]
    return tape.jacobian(y, X)


def tapes_around_a_function(model):
    forward = tf.function(lambda x: model(x, training=True))
    with tf.GradientTape() as tape:
        tape.watch(X)
        size = slopes(Calling(forward))[1][0] ** 2
    return tape.gradient(size, X)


def tape_around_a_traced_gradient(model):
    with tf.GradientTape() as tape:
        tape.watch(X)
        size = tf.function(lambda x: slopes(model, x)[1][0] ** 2)(X)
    return tape.gradient(size, X)


def in_a_branch(model):
    def branch(x):
        return tf.cond(x[0, 0, 0, 0] < 9, lambda: model(x, training=True), lambda: x)

    def both_orders(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            slope = slopes(Calling(branch), x)[1][0]
            size = slope**2
        return slope, tape.gradient(size, x)

    return tf.function(both_orders)(X)


def in_a_loop(model):
    def loop(x):
        return tf.foldl(lambda x, _: model(x, training=True), tf.range(2), x)

    return tf.function(lambda x: slopes(Calling(loop), x))(X)


@pytest.mark.once
@pytest.mark.parametrize(
    "derivative",
    [
        forward_over_reverse,
        jacobian,
        tapes_around_a_function,
        tape_around_a_traced_gradient,
        in_a_branch,
        in_a_loop,
    ],
)
def test_other_ways_to_differentiate(derivative):
    def program(wrap):
        parts = Calling(tf.sin), sn.SyncBatchNormalization(), Calling(tf.tanh)
        return derivative(wrap(keras.Sequential([keras.Input((4, 4, 2)), *parts])))

    assert_as_plain(program)


@pytest.mark.private
@pytest.mark.once
def test_a_custom_gradient_may_differentiate_a_tensor_of_the_block():
    @tf.custom_gradient
    def rounded(x):
        return tf.round(x), lambda dy: tf.gradients(tf.sin(x), x, dy)[0]

    def program(wrap):
        return slopes(Calling(tf.function(wrap(Calling(lambda x: rounded(x * x))))))

    assert_as_plain(program)


@pytest.mark.parametrize("last", ["sigmoid", tf.sigmoid], ids=["keras", "tensorflow"])
def test_a_cross_entropy_still_finds_the_logits(last):
    model = sn.Recompute(keras.Sequential([doubling(), layers.Activation(last)]))
    model(ONE)

    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = keras.losses.binary_crossentropy(0 * ONE, model(x))
        return tape.gradient(loss, x)

    assert float(slope(20 * ONE)[0, 0]) == 2  # From a clipped probability it would be 0.


def test_the_attention_map_that_a_block_keeps_and_returns_has_its_gradient():
    maps = []
    model = sn.Recompute(Calling(lambda x: maps.append(tf.sigmoid(x)) or maps[-1]))

    @tf.function
    def slope(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = 3 * model(x)
        return tape.gradient(loss, maps[-1])

    assert_alike(slope(ONE), 3 * ONE)


@pytest.mark.once
def test_a_traced_step_is_freed():
    step = tf.function(lambda: slopes(sn.Recompute(Calling(lambda x: tf.sin(x * x)))))
    graph = weakref.ref(step.get_concrete_function().graph)
    del step
    gc.collect()
    assert graph() is None


@both_modes
def test_the_weights_of_an_output_that_the_loss_leaves_out_get_none(wrap):
    x = keras.Input((1,))
    model = sn.Recompute(keras.Model(x, [doubling()(x), doubling()(x)]))

    def step(x):
        with tf.GradientTape() as tape:
            y = model(x)[0]
        return tape.gradient(y, model.trainable_weights)

    assert_alike(wrap(step)(ONE), [ONE, None])


@both_modes
def test_dropout_in_and_after_a_block_on_two_replicas(mirrored, wrap):
    strategy = mirrored(2)

    def program(recompute):
        with strategy.scope():
            inner = [sn.SyncBatchNormalization(), layers.Dropout(0.5, seed=1), Calling(tf.sin)]
            parts = recompute(keras.Sequential([keras.Input((4, 4, 2)), *inner]))
            model = keras.Sequential([keras.Input((4, 4, 2)), parts, layers.Dropout(0.5, seed=2)])
        step = wrap(lambda x: strategy.run(lambda x: slopes(model, x), (x,)))
        return strategy.experimental_local_results(step(distribute(strategy, [X[:4], X[4:]])))

    assert_as_plain(program)


class Particular(layers.Layer):
    def call(self, first, second=None, *, scale=1.0, how="sin", mask=None):
        y = getattr(tf, how)(first * scale if second is None else first * second)
        return {"y": tf.tanh(y), "mask": mask, "nothing": None}


@both_modes
def test_it_takes_and_returns_whatever_the_block_does(wrap):
    x = X[:, 0]
    mask = x[..., 0] > 0

    def program(recompute):
        odd, norm = recompute(Particular()), recompute(sn.SyncBatchNormalization())
        attention = recompute(layers.MultiHeadAttention(1, 2))

        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                found = [odd(x, x), odd(x, None, scale=2.0, how="cos", mask=mask), odd(first=x)]
                ys = [own["y"] for own in found]
                ys.append(norm(x, training=True, mask=mask, shortcut=ys[0]))
                ys.append(attention(query=x, value=ys[-1], use_causal_mask=True))
                loss = tf.sin(tf.add_n(ys))
            return found, ys, tape.gradient(loss, x)

        return wrap(step)(x)

    assert_as_plain(program)


def test_a_ragged_batch():
    def program(wrap):
        with tf.GradientTape() as tape:
            tape.watch(values := X[:, 0, 0])
            x = tf.RaggedTensor.from_row_lengths(values, [2, 4])
            y = wrap(sn.SyncBatchNormalization(activation="tanh"))(x, training=True).values
        return y, tape.gradient(y, values)

    assert_as_plain(program)


@pytest.mark.skipif(KERAS_3, reason="Only Keras 2 puts a layer's `call` through AutoGraph.")
def test_autograph_reaches_the_block():
    class Branching(layers.Layer):
        def call(self, x):
            if tf.reduce_sum(x) > 0:
                x = 3 * x
            return x

    assert float(tf.function(slopes)(sn.Recompute(Branching()), ONE)[0][0, 0]) == 3


@pytest.mark.once
def test_a_block_may_chain_more_ops_than_python_can_recurse_through():
    def chain(x):
        for _ in range(1500):
            x = tf.sin(x)
        return x

    assert_as_plain(lambda wrap: slopes(wrap(Calling(chain)), ONE))


def test_recompute_grad_refuses_a_function_that_was_traced_earlier():
    layer, x = sn.SyncBatchNormalization(momentum=0.5), tf.constant([[1.0], [3.0]])
    layer.build(x.shape)
    traced = tf.function(lambda x: layer(x, training=True))
    traced.get_concrete_function(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.recompute_grad(traced)(x)
    with pytest.raises(ValueError, match="Swap the two"):
        tape.gradient(y, x)
    assert float(layer.moving_mean[0]) == 1
