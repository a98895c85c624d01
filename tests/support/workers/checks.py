"""Checks for backends with one replica in each process. Every rank runs each of them.

A check compares only after its last collective, so one that fails strands no other rank.
"""

import dataclasses
import functools
import json
import os
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests import with_room
from tests.support import oracle
from tests.support.advised import follow
from tests.support.cases import assert_close, cases, find, step
from tests.support.findings import lag_of, saying, spread_of, states
from tests.support.helpers import keras
from tests.support.small_models import Stock, Sync, X, chain
from tf_syncnorm._compat.weights import copies
from tf_syncnorm.backends.direct import switch

# The `once` marker, for checks inside a launch: tf-keras repeats only what Keras can affect.
ONCE = os.environ.get("TF_USE_LEGACY_KERAS") != "1"


@dataclasses.dataclass
class World:
    folder: Path
    rank: int
    size: int
    backend: str = "auto"
    collective: str = "HorovodAllreduce"
    strategy: tf.distribute.Strategy = dataclasses.field(default_factory=tf.distribute.get_strategy)

    @property
    def replicas(self):
        return max(self.size, self.strategy.num_replicas_in_sync)

    def on_replicas(self, function, wrap=lambda function: function):
        """{rank: `function(rank)`} for this process's replicas."""
        if self.strategy.num_replicas_in_sync == 1:
            return {self.rank: wrap(lambda: function(self.rank))()}
        ranks = []

        @tf.autograph.experimental.do_not_convert
        def replica():
            context = tf.distribute.get_replica_context()
            ranks.append(int(tf.get_static_value(context.replica_id_in_sync_group)))
            return function(ranks[-1])

        results = self.strategy.experimental_local_results(
            wrap(lambda: self.strategy.run(replica))()
        )
        return dict(zip(sorted(set(ranks)), results, strict=True))

    def report(self, name, value):
        (self.folder / f"{name}.{self.rank}.json").write_text(json.dumps(value))

    def run(self, checks):
        for name, check in checks.items():
            try:
                with_room(check, self)
                self.report(name, "passed")
            except (Exception, pytest.fail.Exception):
                self.report(name, traceback.format_exc())


def named(*checks):
    return {check.__name__: check for check in checks}


def exchange_off():
    """What is traced or run in this context takes the all-reduce, as between machines."""
    return mock.patch.dict(os.environ, {switch.SWITCH: "0"})


def with_the_exchange_off(checks):
    def run(check, world):
        with exchange_off():
            check(world)

    return {f"{name}-all-reduce": functools.partial(run, check) for name, check in checks.items()}


def eager(function):
    return function


def matches_the_oracle(case, wrap, world):
    layer = case.layer(backend=world.backend)
    case.check(world.rank, wrap(lambda *own: step(layer, *own))(*case.inputs(world.rank)))


def oracle_checks(size, traced, check=matches_the_oracle, only=lambda case: True):
    """The cases eagerly (on Keras 2, the first two), and those in `traced` in a `tf.function`."""
    runs = [(case, eager) for case in filter(only, cases(size) if ONCE else cases(size)[:2])]
    runs += [(find(name, size), tf.function) for name in traced]
    return {f"{c.name}-{size}-{w.__name__}": functools.partial(check, c, w) for c, w in runs}


def count_ops(function, kind):
    """The ops of type `kind` that one call of a concrete function runs."""
    graph = function.graph.as_graph_def()
    bodies = {f.signature.name: f.node_def for f in graph.library.function}

    def count(nodes):
        attributes = (value for node in nodes for value in node.attr.values())
        called = (f.name for a in attributes for f in (a.func, *a.list.func) if f.name)
        return sum(node.op == kind for node in nodes) + sum(count(bodies[f]) for f in called)

    return count(graph.node)


def one_collective_each_way(world):
    for name in ("even", "float64", f"groups_of_{world.size // 2}"):
        case = find(name, world.size)
        layer = case.layer(backend=world.backend)
        x, dy = case.inputs(world.rank)
        calls = [
            functools.partial(layer, x, training=False),
            functools.partial(layer, x, training=True),
            functools.partial(step, layer, x, dy),
        ]
        traced = [tf.function(call, autograph=False).get_concrete_function() for call in calls]
        assert [count_ops(f, world.collective) for f in traced] == [0, 1, 2], name


def second_derivative(name, wrap, world):
    case = find(name, world.size)
    layer = case.layer(backend=world.backend)
    directions = [dy[::-1] for dy in case.dys]

    def curvature(x, dy):
        with tf.GradientTape() as tape:
            tape.watch(x)
            dx = step(layer, x, dy)["dx"]
        return tape.gradient(dx, x, tf.constant(directions[world.rank]))

    def oracle_dx(distance):
        moved = dataclasses.replace(case)
        moved.xs = [x + distance * d.astype("f8") for x, d in zip(case.xs, directions, strict=True)]
        return moved.expected()[world.rank]["dx"]

    result = wrap(curvature)(*case.inputs(world.rank))
    assert_close({"dx": result}, {"dx": (oracle_dx(1e-4) - oracle_dx(-1e-4)) / 2e-4})


def second_derivatives_eagerly(world):
    second_derivative("uneven_batches", eager, world)


def second_derivatives_in_a_function(world):
    second_derivative("even", tf.function, world)


def second_derivatives_in_groups(world):
    second_derivative(f"groups_of_{world.size // 2}", eager, world)


def jacobians_and_forward_mode(world):
    """Row i of a Jacobian is the gradient of the sum, over the ranks, of their outputs i."""
    case = find("even", world.size)
    layer = case.layer(backend=world.backend)
    x, dy = case.inputs(world.rank)

    def normalize(x):
        return layer(x, training=True)

    def from_jacobian(f):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)
        return tape.jacobian(y, x)

    def pushed(f):
        with tf.autodiff.ForwardAccumulator(x, dy) as accumulator:
            y = f(x)
        return accumulator.jvp(y)

    def oracle_of(key, xs, dys):
        shards, _ = oracle.batch_norm(xs, dys, case.masks, *case.weights[:2])
        return shards[world.rank][key]

    rows = np.eye(24).reshape(24, *x.shape)
    rows = np.reshape(
        [oracle_of("dx", case.xs, [row] * world.size) for row in rows], x.shape + x.shape
    )
    ends = [
        [a + h * b.astype("f8") for a, b in zip(case.xs, case.dys, strict=True)]
        for h in (1e-4, -1e-4)
    ]
    slope = (oracle_of("y", ends[0], case.dys) - oracle_of("y", ends[1], case.dys)) / 2e-4
    got = [
        from_jacobian(normalize),
        from_jacobian(tf.function(normalize)),
        tf.function(from_jacobian)(normalize),
        pushed(normalize),
    ]
    assert_close(dict(enumerate(got)), dict(enumerate([rows] * 3 + [slope])))


def five_maps(world, differentiate):
    """One layer on five maps of one shape, so that a mix-up would raise no error."""
    case = find("even", world.size)
    layer = case.layer(backend=world.backend)
    maps = [
        dataclasses.replace(case, xs=[x * (i + 1) + i * r for r, x in enumerate(case.xs)])
        for i in range(5)
    ]
    xs, dys = zip(*(m.inputs(world.rank) for m in maps), strict=True)

    def delayed(i, y):
        """Holds back the gradient of a different map on each rank."""

        @tf.custom_gradient
        def identity(y):
            def backward(dy):
                slow = tf.linalg.det(tf.eye(300) + 0 * tf.reduce_sum(dy))
                return dy * slow if i % world.size == world.rank else dy

            return tf.identity(y), backward

        return identity(y)

    def forward(xs):
        return [delayed(i, layer(x, training=True)) for i, x in enumerate(xs)]

    run = differentiate(forward)
    for ys, dxs in [run(xs, list(dys)) for _ in range(5)]:
        for one, y, dx in zip(maps, ys, dxs, strict=True):
            expected = one.expected()[world.rank]
            assert_close({"y": y, "dx": dx}, {key: expected[key] for key in ("y", "dx")})


def taped(forward):
    def run(xs, dys):
        with tf.GradientTape() as tape:
            tape.watch(xs)
            ys = forward(xs)
        return ys, tape.gradient(ys, xs, dys)

    return run


def a_layer_called_five_times_in_a_step(world):
    five_maps(world, lambda forward: tf.function(taped(forward), autograph=False))


def a_tape_around_a_function(world):
    five_maps(world, lambda forward: taped(tf.function(forward, autograph=False)))


def a_layer_in_a_while_loop(world):
    case = find("even", world.size)
    layer = case.layer(backend=world.backend)
    x, dy = case.inputs(world.rank)
    scales = np.arange(1, 5, dtype="f4")

    def forward(xs):
        return tf.map_fn(lambda x: layer(x, training=True), xs, parallel_iterations=4)

    ys, dxs = tf.function(taped(forward))(tf.stack([x * s for s in scales]), tf.stack([dy] * 4))
    for scale, y, dx in zip(scales, ys, dxs, strict=True):
        expected = dataclasses.replace(case, xs=[x * scale for x in case.xs]).expected()[world.rank]
        assert_close({"y": y, "dx": dx}, {key: expected[key] for key in ("y", "dx")})


def one_rank_retraces_or_runs_eagerly(world):
    case = find("even", world.size)
    layer = case.layer(backend=world.backend, replicas_per_group=world.size)

    def run(x, dy, scope):
        with tf.name_scope(scope):
            return step(layer, x, dy)

    traced, results = tf.function(run), []
    for call, scope in [(traced, "a"), (traced, "b"), (run, "a")]:
        layer.set_weights(case.weights)
        own = case.inputs(world.rank)
        results.append(traced(*own, "a") if world.rank else call(*own, scope))
    assert traced.experimental_get_tracing_count() == (1 if world.rank else 2)
    for result in results:
        case.check(world.rank, result)


def one_rank_feeds_a_constant(world):
    """TensorFlow would send that rank's message once, as it optimises the graph."""
    fixed = tf.function(
        lambda x: sn.ops.moments([[0.0]] if world.rank else x, backend=world.backend)[0]
    )
    means = [float(fixed(tf.constant([[2.0 * step]]))[0]) for step in range(3)]
    assert means == [2 * step / world.size for step in range(3)]


def ops_match_the_oracle(world):
    case = find("uneven_batches", world.size)
    mean, variance = sn.ops.moments(case.xs[world.rank], backend=world.backend)
    _, statistics = oracle.batch_norm(case.xs, case.dys, case.masks, *case.weights[:2])
    assert_close({1: mean, 2: variance}, {1: statistics[1], 2: statistics[2]})


def groups_that_do_not_divide_are_refused(world):
    case = find("even", world.size)
    layer = case.layer(backend=world.backend, replicas_per_group=3)
    for wrap in (eager, tf.function):
        with pytest.raises(ValueError, match="replicas_per_group"):
            wrap(lambda *own: step(layer, *own))(*case.inputs(world.rank))


def small_model(norm=sn.SyncBatchNormalization, layers=2):
    x = inputs = keras.Input((3, 4))
    for i in range(layers):
        kernel = keras.initializers.GlorotUniform(seed=i + 1)
        x = keras.layers.Dense(4, "tanh", kernel_initializer=kernel, name=f"dense_{i}")(x)
        x = norm(momentum=0.5, name=f"norm_{i}")(x)
    return keras.Model(inputs, x)


def check_reports_each_layers_reach_and_figures(world):
    with world.strategy.scope():
        options = {"backend": world.backend, "name": "halves"}
        model = chain(
            Sync(backend=world.backend, name="all"),
            Sync(replicas_per_group=world.replicas // 2, **options),
            Stock(synchronized=True, name="theirs"),
        )
    if world.replicas > world.size:
        data, batches = iter([X[:32]]), [np.split(X[:32], world.replicas)]
    else:  # Rank 1 runs out of data first.
        data, batches = (
            iter([X[10:30]] if world.rank else [X[:10], X[30:]]),
            [[X[:10], X[10:30]], [X[30:]]],
        )
    report = sn.check(model, data)
    found = states(report)
    for finding in report.findings:
        follow(finding, model)
    mended = sn.check(model)

    everyone, alone = ("synchronised", world.replicas), ("local", 1)
    others = [("synchronised", 2), everyone] if world.replicas == 4 else [alone, alone]
    assert list(found.values()) == [everyone, *others]
    assert report.ok == (world.replicas == 4)
    wanted = spread_of(batches), lag_of(np.concatenate(tf.nest.flatten(batches)))
    np.testing.assert_allclose([report.layers[0].spread, report.layers[0].lag], wanted, 1e-4)
    assert mended.ok, mended
    follow(report, model, X[:8])
    assert list(states(mended).values())[::2] == [everyone] * 2


def check_tells_every_rank_what_one_has_wrong(world):
    with world.strategy.scope():
        norms = [Sync(backend=world.backend, name=f"{n}_of_{world.rank}") for n in "abc"]
        model = chain(*norms)
    shorter = chain(*norms[: 3 - world.rank])
    fewer = sn.check(shorter, X)
    norms[1].trainable = world.rank == 0
    frozen = sn.check(model, X)
    norms[1].trainable = True
    for layer, value in zip(norms, (0.0, 0.5, np.nan), strict=True):
        if world.rank:
            copies(layer.moving_mean)[-1].assign([0, value, 0])
    spoilt = sn.check(model)
    with pytest.raises(ValueError, match="every process passes `data`"):
        sn.check(model, X if world.rank else None)

    assert saying("models differ", fewer.findings)
    assert f"'b_of_{world.rank}'" in saying("models differ", frozen.findings)
    assert [row.agree for row in spoilt.layers] == [True, False, False]
    assert f"of b_of_{world.rank} have" in saying("drifted apart", spoilt.findings)
    assert f"of c_of_{world.rank} are" in saying("not finite", spoilt.findings)
    follow(saying("not finite", spoilt.findings), model, X[:8])
    assert sn.check(model).ok


CHECK = named(
    check_reports_each_layers_reach_and_figures, check_tells_every_rank_what_one_has_wrong
)
SHARED = CHECK | named(
    one_collective_each_way,
    second_derivatives_eagerly,
    second_derivatives_in_groups,
    a_tape_around_a_function,
    ops_match_the_oracle,
    one_rank_feeds_a_constant,
    groups_that_do_not_divide_are_refused,
)
