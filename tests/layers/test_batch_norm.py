"""The layer's arguments, state and gradients, beyond the shared oracle cases."""

import json

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.cases import Case, assert_close, cases, find, run_on_strategy, step
from tests.support.helpers import (
    KERAS_3,
    RENORM,
    Counting,
    R,
    both_modes,
    built,
    copies,
    gathered,
    keras,
    needs_renorm,
    spread,
)


@pytest.mark.parametrize(
    "options",
    [
        {"axis": "last"},
        {"axis": 1.5},
        {"axis": []},
        {"momentum": 1.1},
        {"momentum": float("nan")},
        {"momentum": "0.9"},
        {"renorm_momentum": -1},
        {"epsilon": 0},
        {"epsilon": -1e-3},
        {"epsilon": None},
        {"backend": "nccl"},
        {"replicas_per_group": 0},
        {"replicas_per_group": 2.0},
        {"replicas_per_group": 2, "synchronized": False},
        {"virtual_batch_size": 2},
        {"adjustment": len},
        {"momentum": True},
        {"momentum": tf.Variable([0.5])},
        {"momentum": tf.Variable(2.0)},
        {"epsilon": True},
        {"backend": None},
        {"synchronized": None},
        {"synchronized": "false"},
        {"center": "False"},
        {"scale": None},
        {"trainable": "no"},
        {"renorm": "no"},
        {"renorm_clipping": 3.0},
        {"renorm_clipping": {"rmax": "3"}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_argument_is_named_by_the_constructor_and_in_a_config(options):
    name = next(iter(options))
    with pytest.raises(ValueError, match=f"`{name}`.*Received: {name}="):
        sn.SyncBatchNormalization(**options)
    if options != {"backend": "nccl"}:
        # Keras wraps the constructor's error in a TypeError.
        with pytest.raises((ValueError, TypeError), match=f"`{name}`.*Received: {name}="):
            sn.SyncBatchNormalization.from_config(
                sn.SyncBatchNormalization().get_config() | options
            )


def test_positional_arguments_are_checked_and_numpy_scalars_are_taken():
    with pytest.raises(ValueError, match="Received: scale='no'"):
        sn.SyncBatchNormalization(-1, 0.9, 1e-3, True, "no")
    layer = sn.SyncBatchNormalization(np.int64(1), np.float32(0.5), np.float32(1), 0, np.True_)
    config = json.loads(json.dumps(layer.get_config()))
    assert [config[name] for name in ("axis", "momentum", "center", "scale")] == [
        1,
        0.5,
        False,
        True,
    ]


@both_modes
def test_a_variable_momentum_is_read_at_each_step_and_saves(wrap, tmp_path):
    momentum = tf.Variable(0.0, trainable=False)
    model = keras.Sequential([keras.Input((1,)), sn.SyncBatchNormalization(momentum=momentum)])
    train = wrap(lambda x: model(x, training=True))
    train(tf.constant([[1.0], [3.0]]))
    momentum.assign(0.5)
    train(tf.constant([[3.0], [5.0]]))
    assert model.layers[0].moving_mean.numpy().tolist() == [3]
    for name in ("model.keras", "model.h5"):
        model.save(str(tmp_path / name))
        loaded = keras.models.load_model(str(tmp_path / name))
        loaded(tf.constant([[4.0], [6.0]]), training=True)
        assert loaded.layers[0].moving_mean.numpy().tolist() == [4]


@both_modes
@pytest.mark.parametrize("bad", [1e20, np.nan, np.inf])
@pytest.mark.parametrize("renorm", [False, pytest.param(True, marks=needs_renorm)])
def test_a_bad_channel_holds_back_its_own_statistics_only(wrap, bad, renorm):
    layer = sn.SyncBatchNormalization(momentum=0.0, **({"renorm": True} if renorm else {}))
    layer.build((None, 2))
    wrap(lambda x: layer(x, training=True))(tf.constant([[bad, 4], [0, 6]]))
    assert layer.moving_mean.numpy().tolist() == [0, 5]
    assert all(np.isfinite(weight).all() for weight in layer.get_weights())


@pytest.mark.skipif(KERAS_3, reason="Keras 3 does not run in a session.")
def test_statistics_move_in_a_session():
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        layer = sn.SyncBatchNormalization(momentum=0.0)
        y = layer(tf.constant([[1.0], [3.0]]), training=True)
        session.run(tf.compat.v1.global_variables_initializer())
        np.testing.assert_allclose(session.run(y), [[-1], [1]], atol=1e-3)
        assert session.run(layer.moving_mean).tolist() == [2]


@pytest.mark.parametrize(
    ("axis", "shape", "message"),
    [(4, (2, 3), "`axis` must lie"), (-1, (2, None), "channels must be known"), (0, (2,), "rank")],
)
def test_a_bad_shape_is_refused_when_building(axis, shape, message):
    with pytest.raises(ValueError, match=message):
        sn.SyncBatchNormalization(axis=axis).build(shape)


@pytest.mark.parametrize("shape", [(2, 3, 4), (4,), (3, 3)])
def test_a_mask_that_does_not_fit_is_refused_before_any_collective(shape):
    world = Counting()
    layer = sn.SyncBatchNormalization(backend="counting")
    with pytest.raises(ValueError, match=r"`mask` must have the shape \(2, 3\)"):
        layer(tf.ones((2, 3, 4)), training=True, mask=tf.ones(shape, tf.bool))
    assert not world.messages


def test_groups_must_divide_the_replicas(mirrored):
    with pytest.raises(ValueError, match=r"`replicas_per_group`.*\[1, 2, 4\]"):
        run_on_strategy(mirrored(4), cases(4)[0], replicas_per_group=3)


def test_groups_average_their_statistics(mirrored):
    strategy = mirrored(4)
    layer = built(strategy, momentum=0.0, replicas_per_group=2)
    y = strategy.run(layer, (spread(strategy, [[[1]], [[3]], [[5]], [[7]]]),), {"training": True})
    np.testing.assert_allclose(gathered(strategy, y).ravel(), [-1, 1, -1, 1], atol=1e-3)
    assert copies(layer.moving_mean).tolist() == [[4]] * 4
    assert copies(layer.moving_variance).tolist() == [[1]] * 4


@pytest.mark.parametrize("name", ["even", "mask", "float16", "float64"])
def test_a_step_makes_one_collective_each_way(name):
    world = Counting()
    case = find(name, 1)
    layer = case.layer(backend="counting")
    case.check(0, tf.function(lambda: step(layer, *case.inputs(0)))())
    assert len(world.messages) == 2


def test_building_a_model_makes_no_collective_and_no_update():
    world, traced = Counting(), []

    # Keras 3 enters `call` only to find a shape that no `compute_output_shape` gives it.
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = built(tf.distribute.get_strategy(), backend="counting")

        def call(self, x):
            traced.append(x)
            return self.norm(x, training=True)

    block, inputs = Block(), keras.Input((1,))
    model = keras.Model(inputs, block(inputs))
    assert traced
    assert not world.messages
    assert block.norm.moving_mean.numpy().tolist() == [0]

    model(tf.constant(R[0]))
    assert world.messages
    assert block.norm.moving_mean.numpy().tolist() != [0]


def test_inference_and_freezing_make_no_collective_and_no_update():
    world = Counting()
    layer = sn.SyncBatchNormalization(backend="counting")
    layer(tf.constant(R[0]))
    layer(tf.constant(R[0]), training=False)
    layer.trainable = False
    y = layer(tf.constant(R[0]), training=True)
    np.testing.assert_allclose(y, R[0], atol=2e-3)
    assert not world.messages
    assert layer.moving_mean.numpy().tolist() == [0]


def test_the_off_switch_gives_local_statistics(mirrored):
    case = cases(2)[0]
    results = run_on_strategy(mirrored(2), case, synchronized=False)
    local = Case("local", case.xs, options={"replicas_per_group": 1}).expected()
    for rank in range(2):
        assert_close(results[rank], {key: local[rank][key] for key in ("y", "dx", "dgamma")})


@pytest.mark.skipif(KERAS_3, reason="Only Keras 2 has a fused kernel.")
@pytest.mark.parametrize(
    ("axis", "rank", "fused"),
    [(-1, 4, True), (1, 4, True), (-1, 5, True), (-1, 2, False), (-4, 4, False), (2, 4, False)],
)
def test_inference_is_fused_where_the_stock_layer_fuses(axis, rank, fused):
    x = tf.random.stateless_normal([2] * rank, (0, 0))
    layer = sn.SyncBatchNormalization(axis)
    converted = sn.convert(keras.layers.BatchNormalization(axis, fused=None if fused else False))
    for each in (layer, converted):
        np.testing.assert_allclose(each(x), x / np.sqrt(1.001), rtol=1e-6)
        graph = tf.function(each).get_concrete_function(x).graph
        assert ("FusedBatchNormV3" in [op.type for op in graph.get_operations()]) == fused


def test_no_scale_and_no_centre(mirrored):
    strategy = mirrored(2)
    layer = built(strategy, scale=False, center=False)
    y = strategy.run(layer, (spread(strategy, R),), {"training": True})
    expected = [-1.342, -0.447, 0.447, 1.342]
    np.testing.assert_allclose(gathered(strategy, y).ravel(), expected, atol=1e-3)
    assert not layer.trainable_weights


def test_several_axes_work_where_the_stock_layer_has_them():
    if KERAS_3:
        with pytest.raises(ValueError, match="`axis` must be an integer:"):
            sn.SyncBatchNormalization(axis=[1, 3])
        return
    x, dy = tf.unstack(tf.random.stateless_normal((2, 5, 2, 3, 4), (0, 0)))
    ours, stock = (
        step(kind(axis=[1, 3]), x, dy)
        for kind in (sn.SyncBatchNormalization, keras.layers.BatchNormalization)
    )
    assert_close(ours, {key: value.numpy() for key, value in stock.items()})


@both_modes
def test_recomputation_updates_the_statistics_once(mirrored, wrap):
    strategy = mirrored(2)
    case = Case("recomputed", R)
    with strategy.scope():
        layer = case.layer()

    inputs = spread(strategy, case.xs), spread(strategy, case.dys)

    def replica(x, dy):
        return step(layer, x, dy, through=lambda call, x: tf.recompute_grad(call)(x))

    results = wrap(lambda: strategy.run(replica, inputs))()
    for rank, result in enumerate(strategy.experimental_local_results(results)):
        case.check(rank, result)


@needs_renorm
def test_renorm_under_recomputation_is_refused():
    layer = sn.SyncBatchNormalization(renorm=True)
    layer.build((None, 1))
    with tf.GradientTape() as tape:
        y = tf.recompute_grad(lambda x: layer(x, training=True))(tf.constant(R[0]))
    with pytest.raises(ValueError, match="`renorm=True` under `tf.recompute_grad`"):
        tape.gradient(y, layer.trainable_weights)


def test_renorm_is_kept_or_its_absence_is_explained():
    if RENORM:
        assert sn.SyncBatchNormalization(renorm=True).renorm
    else:
        with pytest.raises(ValueError, match="`renorm` needs .*3.14.*pip install -U keras"):
            sn.SyncBatchNormalization(renorm=True)


@needs_renorm
@pytest.mark.parametrize("clipping", [None, {"rmin": 0.9, "rmax": 1.2, "dmax": 0.3}])
def test_renorm_matches_the_stock_layer_on_the_whole_batch(mirrored, clipping):
    strategy, case = mirrored(2), cases(2)[1]
    options = {"renorm": True, "renorm_clipping": clipping, "renorm_momentum": 0.5, "momentum": 0.7}
    ours, stock = (
        built(strategy, (None, 3, 4), **options),
        keras.layers.BatchNormalization(**options),
    )
    inputs = spread(strategy, case.xs), spread(strategy, case.dys)
    run = tf.function(lambda: strategy.run(lambda *own: step(ours, *own), inputs))
    for _ in range(3):
        result, expected = run(), step(stock, *(tf.concat(a, 0) for a in (case.xs, case.dys)))
        for key in ("y", "dx"):
            np.testing.assert_allclose(gathered(strategy, result[key]), expected[key], atol=2e-5)
        for key in ("dgamma", "dbeta"):
            total = strategy.reduce("sum", result[key], None)
            np.testing.assert_allclose(total, expected[key], atol=2e-5)
    for mine, theirs in zip(ours.weights, stock.weights, strict=True):
        np.testing.assert_allclose(copies(mine), [theirs.numpy()] * 2, atol=1e-5)


@pytest.mark.parametrize(
    ("wrap", "per_group", "signature"),
    [(lambda f: f, None, None), (lambda f: f, 1, None), (tf.function, None, (None, 3, 4))],
    ids=["eager", "groups", "graph"],
)
def test_second_derivatives_match_automatic_differentiation(mirrored, wrap, per_group, signature):
    strategy, case = mirrored(2), cases(2)[1]
    with strategy.scope():
        layer = case.layer(replicas_per_group=per_group)

    def curvature(function, x, dy, gamma):
        with tf.GradientTape() as outer:
            outer.watch([x, gamma])
            with tf.GradientTape() as inner:
                inner.watch(x)
                loss = tf.reduce_sum(tf.sin(function(x)) * dy)
            penalty = tf.reduce_sum(inner.gradient(loss, x) ** 2)
        return outer.gradient(penalty, [x, gamma])

    def replica(x, dy):
        x = x if signature is None else tf.compat.v1.placeholder_with_default(x, signature)
        weight = layer.gamma.value if KERAS_3 else layer.gamma
        return curvature(lambda x: layer(x, training=True), x, dy, weight)

    inputs = spread(strategy, case.xs), spread(strategy, case.dys)
    dx, dgamma = wrap(lambda: strategy.run(replica, inputs))()

    gamma, beta = (tf.constant(w, tf.float64) for w in case.weights[:2])

    def textbook(x):
        parts = tf.split(x, [len(s) for s in case.xs]) if per_group else [x]
        centred = [p - tf.reduce_mean(p, (0, 1)) for p in parts]
        normal = [c / tf.sqrt(tf.reduce_mean(c**2, (0, 1)) + 1e-3) for c in centred]
        return tf.concat(normal, 0) * gamma + beta

    x, dy = (tf.constant(np.concatenate(a), tf.float64) for a in (case.xs, case.dys))
    expected = curvature(textbook, x, dy, gamma)
    assert_close(
        {"dx": gathered(strategy, dx), "dgamma": strategy.reduce("sum", dgamma, None)},
        {"dx": expected[0].numpy(), "dgamma": expected[1].numpy()},
    )


@both_modes
def test_one_layer_on_five_feature_maps_makes_five_reductions(mirrored, wrap):
    strategy = mirrored(2)
    layer = built(strategy, momentum=0.5)

    def replica(x):
        return tf.concat([layer(x + 10 * level, training=True) for level in range(5)], 1)

    y = gathered(strategy, wrap(lambda: strategy.run(replica, (spread(strategy, R),)))())
    np.testing.assert_allclose(y.T, [[-1.342, -0.447, 0.447, 1.342]] * 5, atol=1e-3)
    expected = sum((4 + 10 * level) / 2 ** (5 - level) for level in range(5))
    np.testing.assert_allclose(copies(layer.moving_mean), expected, rtol=1e-6)


@pytest.mark.once
def test_no_update_is_still_in_flight_after_a_step():
    for seed in range(20):
        layer = sn.SyncBatchNormalization(axis=1)
        x = tf.random.stateless_normal((1, 3, 10, 10), (seed, 0), 10, 2)
        run = tf.function(lambda layer=layer, x=x: step(layer, x, x)["dx"], autograph=False)
        for _ in range(3):
            run()
        reads = [layer.moving_mean.numpy() for _ in range(10)]
        expected = (1 - 0.99**3) * x.numpy().mean((0, 2, 3))
        np.testing.assert_allclose(reads[0], expected, rtol=1e-5)
        np.testing.assert_array_equal(reads, [reads[0]] * 10)


@pytest.mark.once
@pytest.mark.parametrize("shape", [(2_000_000, 2), (2, 1_000_000, 2), (2, 1000, 1000, 2)])
@both_modes
def test_long_sums_do_not_drift(wrap, shape):
    x = np.random.default_rng(0).normal(1e4, 1, shape).astype("f4")
    layer = sn.SyncBatchNormalization(momentum=0.0)
    layer.build(shape)
    wrap(lambda x: layer(x, training=True))(tf.constant(x))
    rows = x.reshape(-1, 2).astype("f8")
    np.testing.assert_allclose(layer.moving_mean.numpy(), rows.mean(0), rtol=1e-7)
    np.testing.assert_allclose(layer.moving_variance.numpy(), rows.var(0), rtol=1e-5)


def test_float64_keeps_its_variance_very_far_from_zero(mirrored):
    strategy = mirrored(2)
    layer = built(strategy, momentum=0.0, dtype="float64")
    strategy.run(
        lambda x: layer(tf.cast(x, "float64") + 1e12, training=True), [spread(strategy, R)]
    )
    assert copies(layer.moving_variance).tolist() == [[5], [5]]


def test_a_layer_built_outside_the_scope_is_refused(mirrored):
    layer = built(tf.distribute.get_strategy())
    with pytest.raises(ValueError, match="built outside the scope"):
        mirrored(2).run(layer, (spread(mirrored(2), R),), {"training": True})


def test_a_layer_builds_itself_inside_run(mirrored):
    strategy = mirrored(2)
    with strategy.scope():
        layer = sn.SyncBatchNormalization(momentum=0.0)
    tf.function(lambda: strategy.run(layer, (spread(strategy, R),), {"training": True}))()
    assert copies(layer.moving_variance).tolist() == [[5], [5]]


def test_an_eager_call_outside_run_sees_the_whole_batch(mirrored):
    layer = built(mirrored(2), momentum=0.0)
    layer(tf.concat(R, 0), training=True)
    assert copies(layer.moving_variance).tolist() == [[5], [5]]


def test_a_graph_that_run_could_reuse_unsynchronised_is_refused(mirrored):
    layer = built(mirrored(2))
    call = tf.function(lambda x: layer(x, training=True))
    with tf.GradientTape(), pytest.raises(RuntimeError, match="outside `strategy.run`"):
        call(tf.constant(R[0]))
    # With no tape, it might be an exporter's trace, which never runs.
    trace = call.get_concrete_function(tf.constant(R[0]))
    for run in trace, lambda x: mirrored(2).run(lambda: trace(x)):
        with pytest.raises(tf.errors.InvalidArgumentError, match="outside `strategy.run`"):
            run(tf.constant(R[0]))
    assert not np.any(layer.get_weights()[2])


def test_replicas_at_different_layers_are_refused(mirrored):
    strategy = mirrored(2)
    layers = [built(strategy, name=name) for name in ("first", "second")]

    def replica(x):
        rank = int(tf.distribute.get_replica_context().replica_id_in_sync_group)
        return layers[rank](x, training=True)

    with pytest.raises(RuntimeError, match=r"different layers at once: \['first', 'second'\]"):
        strategy.run(replica, (spread(strategy, R),))


def test_a_saved_backend_need_not_be_registered_until_training():
    config = sn.SyncBatchNormalization().get_config() | {"backend": "elsewhere"}
    layer = sn.SyncBatchNormalization.from_config(config)
    assert layer.get_config()["backend"] == "elsewhere"
    layer(tf.constant(R[0]))
    with pytest.raises(ValueError, match="`register_backend`"):
        layer(tf.constant(R[0]), training=True)


def test_a_backend_that_cannot_cover_the_replicas_is_refused(mirrored):
    Counting()
    with pytest.raises(RuntimeError, match="cannot cover the strategy's 2 replicas"):
        run_on_strategy(mirrored(2), cases(2)[0], backend="counting")


def test_a_function_traced_while_building_still_trains():
    class Block(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = built(tf.distribute.get_strategy(), momentum=0.0)
            self.run = tf.function(lambda x: self.norm(x, training=True), [tf.TensorSpec((2, 1))])

        def call(self, x):
            return self.run(x)

    inputs = keras.Input((1,), batch_size=2)
    model = keras.Model(inputs, Block()(inputs))
    np.testing.assert_allclose(model(tf.constant(R[0])), [[-1], [1]], atol=1e-3)


@both_modes
def test_frozen_statistics_train_gamma_and_beta_alone_with_no_message(wrap):
    world, case = Counting(), find("even", 1)
    layer = case.layer(backend="counting", frozen_statistics=True)
    layer.trainable = False
    layer.trainable = True
    (x,), (dy,), (gamma, beta, mean, variance) = case.xs, case.dys, map(np.float64, case.weights)
    normal, scale = (x - mean) / np.sqrt(variance + 1e-3), gamma / np.sqrt(variance + 1e-3)
    expected = {"y": normal * gamma + beta, "dx": dy * scale}
    expected |= {"dgamma": (dy * normal).sum((0, 1)), "dbeta": dy.sum((0, 1))}
    expected |= {"moving_mean": mean, "moving_variance": variance}
    assert_close(wrap(lambda *own: step(layer, *own))(*case.inputs(0)), expected)
    assert world.messages == []


def test_frozen_statistics_survive_a_config_and_the_model_tools():
    config = sn.SyncBatchNormalization(frozen_statistics=True).get_config()
    frozen = sn.SyncBatchNormalization.from_config(config)
    model = keras.Sequential([keras.Input((1,)), frozen, sn.SyncBatchNormalization()])
    sn.recalibrate(model, np.float32([[1], [3]]))
    assert np.ravel(frozen.get_weights()[2:]).tolist() == [0, 1]
    assert [row.collectives for row in sn.profile(model).layers] == [0, 2]
    with pytest.raises(ValueError, match="frozen_statistics='no'"):
        sn.SyncBatchNormalization(frozen_statistics="no")


def test_a_traced_function_inside_recompute_grad_is_refused():
    layer, x = sn.SyncBatchNormalization(momentum=0.5), tf.constant(R[0])
    layer.build(x.shape)

    def block(x):
        return layer(x, training=True)

    with pytest.raises(ValueError, match=r"twice.*`tf.function\(tf.recompute_grad\(block\)\)`"):
        tf.recompute_grad(tf.function(block))(x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.function(tf.recompute_grad(block))(x)
    tape.gradient(y, x)
    assert layer.moving_mean.numpy() == 1


@pytest.mark.parametrize("converted", [False, True])
def test_statistics_neither_overflow_nor_stall_in_a_16_bit_layer(converted, tmp_path):
    def create(**options):
        norm = keras.layers.BatchNormalization if converted else sn.SyncBatchNormalization
        model = keras.Sequential([keras.Input((1,)), norm(**options)])
        return sn.convert(model) if converted else model

    model, x = create(momentum=0.0, dtype="float16"), tf.constant([[1000.0], [2000.0]])
    model(x, training=True)
    model.save(tmp_path / "model.keras")
    assert keras.models.load_model(tmp_path / "model.keras")(x).numpy().tolist() == [[-1], [1]]
    if KERAS_3:
        with pytest.raises(ValueError, match="overflow float16"):
            sn.convert(model, "batch")

    model = create(dtype="bfloat16", moving_mean_initializer=keras.initializers.Constant(8))
    model(tf.constant([[10.0], [10.0]]), training=True)
    np.testing.assert_allclose(model.get_weights()[2].astype("f4"), 8.02, rtol=1e-6)
