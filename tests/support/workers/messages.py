"""Whose message is whose, on 2 Horovod ranks and on 2 workers. Other files run the checks too.

Here the messages take the all-reduce, and in direct.py the direct exchange.
RANDOM_MODELS in the environment says how many random models to try.
"""

import dataclasses
import functools
import itertools
import logging
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import orders, random_models
from tests.support.cases import assert_close, find
from tests.support.helpers import keras, stock_batch_norm
from tests.support.kernel_cases import Trial
from tests.support.workers import checks
from tf_syncnorm.backends import local_groups, watchdog
from tf_syncnorm.backends.strategy import private_collectives
from tools import fork
from tools.bench.timing import heap_mb

MODES = {"eager": checks.eager, "function": functools.partial(tf.function, autograph=False)}
REFUSAL = (RuntimeError, tf.errors.InvalidArgumentError)
CURE = r"loss \+= 0.0 \* tf.reduce_sum\(output\)"


class Heads:
    """Two heads of one width on inputs of their own, whose norms are both named "bn"."""

    def __init__(self, world, shared=False):
        case = find("even")
        self.cases = [case, dataclasses.replace(case, xs=[x * 3 + 1 for x in case.xs[::-1]])]
        with world.strategy.scope():
            norms = [case.layer(backend=world.backend, name="bn") for _ in range(2 - shared)]
            self.models = [keras.Sequential([keras.Input((3, 4)), norm]) for norm in norms] * 2

    def gradients(self, rank, uses, calls=(0, 1), around=checks.eager):
        """`uses` is {head: factor}, in the order in which the loss takes them."""
        xs, dys = zip(*(case.inputs(rank) for case in self.cases), strict=True)
        with tf.GradientTape() as tape:
            tape.watch(xs)
            ys = around(lambda xs: {i: self.models[i](xs[i], training=True) for i in calls})(xs)
            loss = sum(factor * tf.reduce_sum(ys[i] * dys[i]) for i, factor in uses.items())
        return tape.gradient(loss, dict(enumerate(xs)))

    def check(self, results, uses):
        for head, original in enumerate(self.cases):
            case = dataclasses.replace(original)
            case.dys = [dy * own[head] for dy, own in zip(case.dys, uses, strict=True)]
            for rank, result in results.items():
                assert_close({"dx": result[head]}, {"dx": case.expected()[rank]["dx"]})


OPPOSITE = [{0: 1, 1: 1}, {1: 1, 0: 1}]


def losses_use_the_heads_in_opposite_orders(world, wrap):
    for shared in (False, True):
        heads = Heads(world, shared)
        results = world.on_replicas(lambda r, heads=heads: heads.gradients(r, OPPOSITE[r]), wrap)
        heads.check(results, OPPOSITE)


def the_cure_for_a_head_that_one_loss_leaves_out(world, wrap):
    heads, uses = Heads(world), [{0: 1, 1: 1}, {1: 0.0, 0: 1}]
    heads.check(world.on_replicas(lambda rank: heads.gradients(rank, uses[rank]), wrap), uses)


def a_head_that_no_loss_uses_has_no_gradient(world, wrap):
    heads = Heads(world)

    def replica(rank):
        found = heads.gradients(rank, {1: 1})
        assert found[0] is None
        return found[1]

    for rank, dx in world.on_replicas(replica, wrap).items():
        assert_close({"dx": dx}, {"dx": heads.cases[1].expected()[rank]["dx"]})


def build_a_model_of_its_own(world):
    if world.rank == 0:
        sn.SyncBatchNormalization(synchronized=False)(tf.ones((2, 4)), training=True)


def one_rank_builds_a_model_of_its_own_first(world, wrap):
    build_a_model_of_its_own(world)
    case = find("even")
    with world.strategy.scope():
        layer = case.layer(backend=world.backend, name=f"norm_of_{world.rank}")
    results = world.on_replicas(lambda rank: checks.step(layer, *case.inputs(rank)), wrap)
    for rank, result in results.items():
        case.check(rank, result)
    losses_use_the_heads_in_opposite_orders(world, wrap)


def the_ranks_make_their_layers_in_different_orders(world, wrap):
    """As when one rank loads the model that the others build."""
    case, names = find("even"), "abc"
    with world.strategy.scope():
        layers = {name: case.layer(name=name) for name in names[:: -1 if world.rank else 1]}

    def replica(rank):
        return [checks.step(layers[name], *case.inputs(rank)) for name in names]

    for rank, results in world.on_replicas(replica, wrap).items():
        for result in results:
            case.check(rank, result)


def fails(world, wrap, heads, uses, calls=((0, 1), (0, 1))):
    with pytest.raises(REFUSAL, match=f"(?s)different layers at once.*['`]bn['`].*{CURE}"):
        world.on_replicas(lambda rank: heads.gradients(rank, uses[rank], calls[rank]), wrap)


def one_loss_leaves_out_the_last_head(world, wrap):
    fails(world, wrap, Heads(world), [{0: 1, 1: 1}, {0: 1}])


def the_losses_use_different_calls_of_one_layer(world, wrap):
    fails(world, wrap, Heads(world, shared=True), [{0: 1}, {1: 1}])


def the_ranks_call_different_heads(world, wrap):
    fails(world, wrap, Heads(world), [{0: 1}, {1: 1}], calls=[(0,), (1,)])


def the_ranks_call_the_heads_in_opposite_orders_after_one_built_more(world, wrap):
    build_a_model_of_its_own(world)
    fails(world, wrap, Heads(world), OPPOSITE, calls=[(0, 1), (1, 0)])


def a_tape_around_a_function_with_opposite_losses(world):
    heads = Heads(world)
    found = heads.gradients(world.rank, OPPOSITE[world.rank], around=MODES["function"])
    heads.check({world.rank: found}, OPPOSITE)


def two_runs_of_one_trace_are_told_apart(world):
    """A tape cannot order the calls of functions, so here it must at least notice."""
    heads = Heads(world, shared=True)
    traced = tf.function(heads.models[0], autograph=False)
    heads.models = [traced, traced]
    fails(world, checks.eager, heads, OPPOSITE)


def heads_in_functions_of_their_own_are_told_apart(world):
    heads = Heads(world)
    heads.models = [tf.function(model, autograph=False) for model in heads.models]
    fails(world, checks.eager, heads, OPPOSITE)


def in_a_function(model):
    return MODES["function"](lambda x: model(x, training=True))


def in_a_loop(model):
    def turn(i, x):
        return i + 1, tf.ensure_shape(model(x, training=True), x.shape)

    return lambda x: tf.while_loop(lambda i, _: i < tf.size(x) // tf.size(x), turn, (0, x))[1]


def plainly(model):
    return lambda x: model(x, training=True)


FORMS = [
    (in_a_function, in_a_function),
    (in_a_loop, in_a_loop),
    (in_a_function, plainly),
    (plainly, in_a_loop),
]


def heads_in_graphs_of_their_own_send_in_one_order(world, persistent=False):
    """Each form is traced twice, so that the second trace meets inner functions that exist."""
    for forms, deeper in itertools.product(FORMS[:: 1 + 3 * persistent], (False, True)):
        heads = Heads(world)
        calls = [form(model) for form, model in zip(forms, heads.models, strict=False)]

        def both(xs, calls=calls):
            return [call(x) for call, x in zip(calls, xs, strict=True)]

        both = MODES["function"](both) if deeper else both

        def replica(rank, heads=heads, both=both):
            xs, dys = zip(*(case.inputs(rank) for case in heads.cases), strict=True)
            with tf.GradientTape(persistent) as tape:
                tape.watch(xs)
                ys = both(xs)
            return dict(enumerate(tape.gradient(ys, xs, list(dys))))

        def traced(function):
            orders.assert_one_order(concrete := MODES["function"](function).get_concrete_function())
            return concrete

        for _ in range(2):
            heads.check(world.on_replicas(replica, traced), OPPOSITE)


def a_persistent_tape_around_inner_functions(world):
    heads_in_graphs_of_their_own_send_in_one_order(world, persistent=True)


def recomputed_heads_with_opposite_losses(world, wrap):
    heads = Heads(world)
    with world.strategy.scope():
        heads.models = [sn.Recompute(model) for model in heads.models[:2]]
    heads.check(world.on_replicas(lambda r: heads.gradients(r, OPPOSITE[r]), wrap), OPPOSITE)


def a_fused_layer_in_a_recomputed_block(world, wrap):
    trial = Trial([(2, 3, 4), (1, 3, 4)], activation="swish", shortcut=True, backend=world.backend)
    xs, dys, masks, shortcuts, weights = trial.data()
    expected = trial.expected(xs, dys, masks, shortcuts, weights)
    with world.strategy.scope():
        x, shortcut = keras.Input((3, 4)), keras.Input((3, 4))
        y = trial.layer(weights)(x, shortcut=shortcut)
        block = sn.Recompute(keras.Model([x, shortcut], y))

    def replica(rank):
        inputs = [tf.constant(xs[rank]), tf.constant(shortcuts[rank])]
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            y = block(inputs, training=True)
        return [tf.reshape(t, [-1]) for t in (y, *tape.gradient(y, inputs, tf.constant(dys[rank])))]

    for rank, found in world.on_replicas(replica, wrap).items():
        own = {
            name: np.split(expected[name], [xs[0].size])[rank] for name in ("y", "dx", "dshortcut")
        }
        assert_close(dict(zip(own, found, strict=True)), own)


def the_losses_use_different_outputs_of_a_parallel(world, wrap):
    heads = Heads(world)
    both = sn.Parallel([model.layers[0] for model in heads.models[:2]])

    def replica(rank):
        xs = [case.inputs(rank)[0] for case in heads.cases]
        with tf.GradientTape() as tape:
            tape.watch(xs)
            ys = both(xs, training=True)
        return tape.gradient(ys[: 1 + rank], xs[0])

    with pytest.raises(REFUSAL, match=f"(?s)different layers at once.*{CURE}"):
        world.on_replicas(replica, wrap)


def in_both_modes(*found):
    return {
        f"{check.__name__}-{mode}": functools.partial(check, wrap=wrap)
        for check in found
        for mode, wrap in MODES.items()
    }


RIGHT = in_both_modes(
    losses_use_the_heads_in_opposite_orders,
    the_cure_for_a_head_that_one_loss_leaves_out,
    a_head_that_no_loss_uses_has_no_gradient,
    recomputed_heads_with_opposite_losses,
    a_fused_layer_in_a_recomputed_block,
)
WITHOUT_A_STRATEGY = checks.named(
    a_tape_around_a_function_with_opposite_losses,
    two_runs_of_one_trace_are_told_apart,
    heads_in_functions_of_their_own_are_told_apart,
)
# From the last on, the ranks have made unequally many layers.
REFUSED = in_both_modes(
    the_losses_use_different_outputs_of_a_parallel,
    the_losses_use_different_calls_of_one_layer,
    the_ranks_call_different_heads,
    one_loss_leaves_out_the_last_head,
    the_ranks_call_the_heads_in_opposite_orders_after_one_built_more,
)
REORDERED = functools.partial(the_ranks_make_their_layers_in_different_orders, wrap=checks.eager)
UNEQUAL = in_both_modes(one_rank_builds_a_model_of_its_own_first) | {"reordered_too": REORDERED}


def random_models_match_one_device(world):
    for seed in range(100, 100 + int(os.environ.get("RANDOM_MODELS", 2))):
        if world.strategy.num_replicas_in_sync > 1:

            def add_up(parts):
                own = world.strategy.experimental_distribute_values_from_function
                return world.strategy.reduce("SUM", own(lambda _: parts[0]), None)
        else:

            def add_up(parts):
                hvd = sys.modules["horovod.tensorflow"]
                return hvd.allreduce(parts[0], op=hvd.Sum)

        def traced(function):
            concrete = MODES["function"](function).get_concrete_function()
            assert not orders.unordered(concrete)[0]
            return concrete

        random_models.check(world, seed, traced if seed % 2 else checks.eager, add_up)


def ranks_that_would_share_nothing_are_refused(world):
    sn.SyncBatchNormalization(synchronized=False)(tf.ones((2, 1)), training=True)
    with pytest.raises(RuntimeError, match="has no strategy here.*backend='auto'"):
        sn.SyncBatchNormalization(backend="strategy")(tf.ones((2, 1)), training=True)


class Steps:
    """Traces of one layer's step, whose runs check their results and count their new keys."""

    def __init__(self, world):
        self.world, self.case, self.seen, self.new = world, find("even"), set(), []
        with world.strategy.scope():
            self.layer = self.case.layer()

    def trace(self, *cuts):
        """Three passes of two messages. Each of `cuts` starts a `strategy.run` before that pass."""
        keys, all_sum = [], private_collectives.all_sum

        def noting(context, tensor, key):
            keys.append(key)
            return all_sum(context, tensor, key)

        @tf.autograph.experimental.do_not_convert
        def passes(count, x, dy):
            dxs = []
            for _ in range(count):
                dxs.append(checks.step(self.layer, x, dy)["dx"])
                with tf.control_dependencies([tf.debugging.check_numerics(dxs[-1], "dx")]):
                    x = tf.identity(x)
            return dxs

        def step(*inputs):
            counts = np.diff([0, *cuts, 3]).tolist()
            return [self.world.strategy.run(passes, (n, *inputs)) for n in counts], keys

        with mock.patch.object(private_collectives, "all_sum", noting):
            return MODES["function"](step).get_concrete_function(*self.case.inputs(self.world.rank))

    def run(self, trace, factor=1):
        scale = factor * (1 + len(self.new))
        case = dataclasses.replace(self.case, xs=[x * scale for x in self.case.xs])
        dxs, keys = trace(*case.inputs(self.world.rank))
        self.new.append(len({int(key) for key in keys} - self.seen))
        self.seen.update(map(int, keys))
        for dx in tf.nest.flatten(dxs):
            assert_close({"dx": dx}, {"dx": case.expected()[self.world.rank]["dx"]})


def a_step_takes_one_new_key_once_all_workers_have_run_it_together(world):
    """TensorFlow keeps a record of each key for ever."""
    steps = Steps(world)
    usual = steps.trace()
    # As for another image size, one worker traces again, and later returns to the first trace.
    other = steps.trace() if world.rank else usual
    for trace in (usual, usual, other, usual, other, usual):
        steps.run(trace)
    # A step that fails may leave a request behind under any of its keys.
    with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
        steps.run(usual, np.nan)
    for _ in range(2):
        steps.run(usual)
    assert steps.new == [6, 1, 1, 1, 1, 1, 6, 1]


def workers_that_divide_a_step_differently_reuse_no_key(world):
    steps = Steps(world)
    trace = steps.trace(1) if world.rank else steps.trace()
    for _ in range(3):
        steps.run(trace)
    assert steps.new == [6, 6, 6]


def steps_that_send_other_messages_keep_their_own_keys(world):
    """All three traces start with one layer. Then the widths differ, or what lies in between."""
    cases = [find(name) for name in ("even", "even", "channels_first")]
    with world.strategy.scope():
        first, *others = (case.layer() for case in cases)

    def trace(index, between):
        def replica():
            checks.step(first, *cases[0].inputs(world.rank))
            if between:
                tf.distribute.get_replica_context().all_reduce("sum", tf.ones(3))
            return checks.step(others[index], *cases[1 + index].inputs(world.rank))

        return cases[1 + index], MODES["function"](lambda: world.strategy.run(replica))

    for case, run in [trace(0, False), trace(1, False), trace(0, True)] * 3:
        assert_close({"dx": run()["dx"]}, {"dx": case.expected()[world.rank]["dx"]})


def the_heap_stays_flat_in_eager_steps_and_inner_graphs(world):
    """A new key for each message would take 0.8 MB."""
    x, dy = find("even").inputs(world.rank)
    for form in (plainly, in_a_function, in_a_loop):
        with world.strategy.scope():
            calls = [form(find("even").layer()) for _ in range(5)]

        def replica(calls=calls):
            with tf.GradientTape() as tape:
                tape.watch(x)
                ys = [call(x) for call in calls]
            return tape.gradient(ys, x, [dy] * len(ys))

        run, sizes = functools.partial(world.strategy.run, replica), []
        run = run if form is plainly else MODES["function"](run)
        for steps in (10, 100):
            for _ in range(steps):
                run()
            sizes.append(heap_mb())
        assert sizes[1] - sizes[0] < 0.3, (form.__name__, sizes)


def inner_graphs_go_on_after_a_step_that_failed(world):
    """The error may cancel a collective, which is a race, so it is tried several times."""
    case = find("even")
    x, dy = case.inputs(world.rank)
    for form in (in_a_function, in_a_loop):
        with world.strategy.scope():
            calls = [form(case.layer()) for _ in range(3)]

        def replica(factor, calls=calls):
            with tf.GradientTape() as tape:
                tape.watch(own := x * factor)
                ys = [call(own) for call in calls]
            tf.debugging.check_numerics(ys[0], "y")
            return [tape.gradient(ys, own, [dy] * 3) / 3]

        run = MODES["function"](lambda factor, f=replica: world.strategy.run(f, (factor,)))
        for _ in range(8):
            with pytest.raises(tf.errors.InvalidArgumentError, match="NaN"):
                run(tf.constant(np.nan))
            for _ in range(2):
                (dx,) = run(tf.constant(1.0))
                assert_close({"dx": dx}, {"dx": case.expected()[world.rank]["dx"]})


def curvature(call, x):
    with tf.GradientTape() as outer:
        outer.watch(x)
        with tf.GradientTape() as inner:
            inner.watch(x)
            y = call(x) ** 3
        slope = inner.gradient(y, x) ** 2
    return outer.gradient(slope, x)


def second_derivatives_reach_into_inner_graphs(world):
    case = find("even")

    whole = curvature(plainly(case.layer(stock_batch_norm)), tf.concat(case.xs, 0)).numpy()
    for form in (in_a_function, in_a_loop):
        with world.strategy.scope():
            call = form(case.layer())
        x, _ = case.inputs(world.rank)
        found = world.on_replicas(lambda _, c=call, x=x: curvature(c, x), MODES["function"])
        assert_close({0: found[world.rank]}, {0: np.split(whole, 2)[world.rank]})


def messages_of_different_lengths_are_refused(world, inner):
    """They have one header, so only the length tells them apart."""

    def moments(x):
        return sn.ops.moments(x)

    moments = MODES["function"](moments) if inner else moments
    wrap = MODES["function" if inner else "eager"]
    with pytest.raises(REFUSAL, match="different layers at once"):
        world.on_replicas(lambda rank: moments(tf.ones((2, 4 + rank))), wrap)


def groups_move_all_statistics_at_once_and_hold_up_no_later_all_reduce(world):
    """Three layers differ in width and momentum, and the first is called again."""
    momenta, calls, rng = (0.5, 0.25, 0.9), (0, 1, 2, 0), np.random.default_rng(0)
    xs = [rng.normal(i, 1 + i, (2, 5, 2 + layer)).astype("f4") for i, layer in enumerate(calls)]
    with world.strategy.scope():
        layers = [sn.SyncBatchNormalization(momentum=m, replicas_per_group=1) for m in momenta]
        for layer, x in zip(layers, xs, strict=False):
            layer.build(x.shape[1:])

    def replica(rank):
        for layer, x in zip(calls, xs, strict=True):
            layers[layer](tf.constant(x[rank]), training=True)
        local_groups.settle()
        return tf.distribute.get_replica_context().all_reduce("sum", tf.constant([1.0]))

    traces = []

    def traced(function):
        traces.append(MODES["function"](function).get_concrete_function())
        return traces[0]

    world.on_replicas(replica, traced)
    for index, (layer, momentum) in enumerate(zip(layers, momenta, strict=True)):
        moving = np.array([[0.0], [1.0]])
        for x in (x.astype("f8") for own, x in zip(calls, xs, strict=True) if own == index):
            moving = momentum * moving + (1 - momentum) * np.mean([x.mean(1), x.var(1)], 1)
        assert_close({0: layer.get_weights()[2:]}, {0: moving})
    ops = traces[0].graph.get_operations()
    assert (
        sum(op.type == "All" and "Assert" not in op.name for op in ops) == 2 + 1
    )  # Updates, header.
    average, later = (op for op in ops if op.type == "CollectiveReduceV2")
    assert average not in later.control_inputs


def start(folder, engine, rank):
    world = checks.World(folder / engine, rank, 2)
    world.folder.mkdir(exist_ok=True)
    if engine == "horovod":
        import horovod.tensorflow as hvd

        hvd.init()
    else:
        world.strategy = fork.multi_worker_strategy(devices=1, timeout=0)
    return world


def jobs(engine):
    """The checks of each launch. A graph that fails may end all of a worker's collectives."""
    first = (
        RIGHT
        | {"reordered": REORDERED}
        | checks.named(
            random_models_match_one_device,
            heads_in_graphs_of_their_own_send_in_one_order,
            a_persistent_tape_around_inner_functions,
        )
    )
    if engine == "horovod":
        first |= WITHOUT_A_STRATEGY | checks.named(ranks_that_would_share_nothing_are_refused)
        return [first | REFUSED | UNEQUAL]
    first |= checks.named(
        a_step_takes_one_new_key_once_all_workers_have_run_it_together,
        workers_that_divide_a_step_differently_reuse_no_key,
        steps_that_send_other_messages_keep_their_own_keys,
        the_heap_stays_flat_in_eager_steps_and_inner_graphs,
        inner_graphs_go_on_after_a_step_that_failed,
        second_derivatives_reach_into_inner_graphs,
        groups_move_all_statistics_at_once_and_hold_up_no_later_all_reduce,
    )
    refused = REFUSED | {
        f"lengths-{mode}": functools.partial(messages_of_different_lengths_are_refused, inner=inner)
        for mode, inner in {"eager": False, "inner": True}.items()
    }
    eager = {name: check for name, check in refused.items() if name.endswith("eager")}
    return [first | eager | UNEQUAL, *({n: c} for n, c in refused.items() if n not in eager)]


def run(folder, engine, found, rank):
    start(folder, engine, rank).run(found)


def stall(folder, engine, rank):
    """Rank 1 leaves the head out of its loss, and then does something else for ever."""
    watchdog.PATIENCE = watchdog.GRACE = 1
    os.environ["TF_SYNCNORM_TIMEOUT"] = "0" if rank else "8"
    world = start(folder, engine, rank)

    class Reporting(logging.Handler):
        def emit(self, record):
            if record.getMessage().startswith("The backward"):
                world.report("stall", record.getMessage())
                if engine != "horovod":
                    os._exit(0)

    watchdog.logger.addHandler(Reporting())
    with world.strategy.scope():
        layer = find("even").layer(name="boxes")

    def replica(rank):
        x, dy = find("even").inputs(rank)
        return layer(x, training=True) if rank else checks.step(layer, x, dy)

    np.asarray(tf.nest.flatten(world.on_replicas(replica, MODES["function"]))[0])
    os.read(os.pipe()[0], 1)


def note_the_end(folder, engine, ranks):
    fork.join_the_first(ranks)
    checks.World(folder / engine, 0, 2).report("timed_out", ranks[0].exitcode)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    checks.exchange_off().start()
    for engine, launch in {"horovod": fork.horovod, "multi_worker": fork.workers}.items():
        for found in jobs(engine):
            launch(2, functools.partial(run, folder, engine, found))
        launch(2, *(functools.partial(f, folder, engine) for f in (stall, note_the_end)))
