import gc
import signal
import threading
import types
import warnings
import weakref
import zipfile

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, PINS_TRAINING, R, copies, needs_renorm, spread
from tf_syncnorm.model_tools.convert import replacements

keras, layers = tf.keras, tf.keras.layers
Stock, Sync, Group = layers.BatchNormalization, sn.SyncBatchNormalization, sn.GroupNormalization
KINDS = {"sync": Sync, "batch": Stock, "group": Group}
X = (np.random.default_rng(0).normal(size=(4, 3, 4)) + np.arange(4)[:, None, None]).astype("f4")


def randomize(model):
    rng = np.random.default_rng(1)
    model.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in model.get_weights()])
    return model


def single(**options):
    norm = Stock(name="norm", **options)
    return keras.Sequential([keras.Input(X.shape[1:]), norm]), norm


def nested():
    """A backbone that runs in inference mode, and a head with a shared layer."""
    backbone = keras.Sequential(
        [keras.Input(X.shape[1:]), layers.Dense(4), Stock(name="deep")], name="backbone"
    )
    shared, wrapped = Stock(name="head_shared"), Stock(name="head_wrapped")
    x = keras.Input(X.shape[1:])
    y = shared(layers.Dense(4)(shared(backbone(x, training=False))))
    model = keras.Model(x, layers.TimeDistributed(wrapped, name="steps")(y))
    return randomize(model), [backbone.layers[-1], shared, wrapped]


class Holder(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.plain = Stock()
        self.listed = [layers.Dense(4), [Stock()]]
        self.keyed = {"a": Stock()}
        self.paired = (Stock(),)
        self.hidden = types.SimpleNamespace(norm=Stock())
        enclosed = Stock()
        self.function = lambda x, training: enclosed(x, training=training)
        self.find = lambda: [
            *(self.plain, self.listed[1][0], self.keyed["a"], self.paired[0]),
            *(self.hidden.norm, enclosed),
        ]

    def call(self, x, training=None):
        x = self.listed[0](x)
        for norm in self.find()[:-1]:
            x = norm(x, training=training)
        return self.function(x, training)


@pytest.mark.parametrize("to", KINDS)
def test_nested_shared_and_wrapped_layers_are_converted_in_place(to):
    model, norms = nested()
    names, trainable = [x.name for x in model.layers], model.trainable_weights
    sn.convert(model, "sync")
    assert sn.convert(model, to) is model
    assert [type(norm) for norm in norms] == [KINDS[to]] * 3
    assert [x.name for x in model.layers] == names
    assert list(map(id, model.trainable_weights)) == list(map(id, trainable))
    assert len(model.non_trainable_weights) == (0 if to == "group" else 6)
    assert model(X, training=True).shape == X.shape


def test_there_and_back_changes_nothing():
    model, norms = nested()
    y, weights, config = model(X), model.get_weights(), model.to_json()
    np.testing.assert_allclose(sn.convert(model, "sync", replicas_per_group=1)(X), y, atol=1e-6)
    sn.convert(model, "batch")
    np.testing.assert_array_equal(model(X), y)
    np.testing.assert_equal(model.get_weights(), weights)
    assert model.to_json() == config
    assert not norms[0].synchronized and not hasattr(norms[0], "backend")


def test_training_false_survives():
    x, live, pinned = keras.Input(X.shape[1:]), Stock(), Stock()
    sn.convert(keras.Model(x, pinned(live(x) + 1, training=False)))(X, training=True)
    assert live.moving_mean.numpy().all()
    assert pinned.moving_mean.numpy().any() != PINS_TRAINING


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("to", ["sync", "group"])
def test_layers_of_a_subclassed_model_are_found_wherever_they_are_held(to, built):
    model = Holder()
    if built:
        model(X)
    sn.convert(model, to)
    model(X, training=True)
    assert [type(norm) for norm in model.find()] == [KINDS[to]] * 6
    assert [len(norm.weights) for norm in model.find()] == [4 if to == "sync" else 2] * 6


def test_a_layer_that_build_may_yet_create_is_refused():
    class Late(layers.Layer):
        def build(self, shape):
            self.norm = Stock()

    model = keras.Sequential([Stock(), Late(name="late")])
    with pytest.raises(ValueError, match="Not built yet: late.*on a batch first"):
        sn.convert(model)
    assert type(model.layers[0]) is Stock
    assert type(sn.convert(model, exclude="late").layers[0]) is Sync


class WithoutConfig(keras.regularizers.Regularizer):
    def __call__(self, gamma):
        return 3 * tf.reduce_sum(gamma)


@pytest.mark.parametrize("to", KINDS)
def test_settings_survive(to):
    constraint = keras.constraints.NonNeg()
    model, norm = single(
        epsilon=0.25,
        center=False,
        dtype="mixed_float16",
        gamma_constraint=constraint,
        gamma_regularizer=WithoutConfig(),
    )
    sn.convert(sn.convert(model), to)
    assert (norm.name, norm.epsilon, norm.beta) == ("norm", 0.25, None)
    assert norm.gamma.constraint is norm.gamma_constraint is constraint
    assert model(X, training=True).dtype == tf.float16
    assert [float(loss) for loss in model.losses] == [12]


def test_a_frozen_layer_stays_frozen_and_can_thaw():
    model, norm = single(trainable=False)
    with pytest.warns(UserWarning, match="frozen, and stays so"):
        sn.convert(model)
    assert not norm.trainable and not model.trainable_weights
    norm.trainable = True
    assert len(model.trainable_weights) == 2


@needs_renorm
def test_renorm_survives():
    model, norm = single(renorm=True, renorm_clipping={"rmax": 2.0})
    twin, _ = single(renorm=True, renorm_clipping={"rmax": 2.0})
    sn.convert(model)
    np.testing.assert_allclose(model(X, training=True), twin(X, training=True), atol=1e-5)
    assert norm.get_config()["renorm_clipping"] == {"rmax": 2.0}


def test_a_second_call_changes_only_the_options_it_gives():
    model, norm = single(synchronized=True)
    sn.convert(model, backend="strategy", replicas_per_group=2)
    sn.convert(model, momentum=0.5)
    assert (norm.backend, norm.replicas_per_group, norm.momentum) == ("strategy", 2, 0.5)
    sn.convert(model, replicas_per_group=None, synchronized=False)
    assert (norm.replicas_per_group, norm.synchronized) == (None, False)
    assert not sn.convert(norm, backend="auto").synchronized
    with pytest.warns(UserWarning, match="`synchronized=False`, and keep it: norm"):
        assert not sn.convert(norm).synchronized
    assert sn.convert(norm, synchronized=True).synchronized


def test_a_backend_that_is_not_registered_here_is_kept():
    norm = Sync.from_config(Sync().get_config() | {"backend": "elsewhere"})
    assert sn.convert(norm, momentum=0.5).backend == "elsewhere"


@pytest.mark.parametrize("doubt", ["frozen", *(["jit_compile"] if KERAS_3 else [])])
def test_a_warning_that_is_made_an_error_changes_nothing(doubt):
    model, norm = single(trainable=doubt != "frozen")
    model.compile("sgd", "mse", jit_compile=True)
    with warnings.catch_warnings(), pytest.raises(UserWarning, match=doubt):
        warnings.simplefilter("error")
        sn.convert(model, backend="horovod")
    assert type(norm) is Stock and model.jit_compile


@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize(
    ("shape", "options", "groups"),
    [
        ((3, 64), {}, 32),
        ((3, 72), {}, 24),
        ((3, 37), {}, 1),
        ((3, 12), {"groups": 5}, 4),
        ((3, 12), {"groups": -1}, 12),
        ((3, 24), {"channels_per_group": 16}, 2),
        ((3, 4), {"channels_per_group": 16}, 1),
        ((16,), {}, 2),
        ((1, 1, 16), {"groups": 16}, 8),
        ((16,), {"channels_per_group": 1}, 8),
    ],
)
def test_group_count_fits_each_layer(shape, options, groups, built):
    x = np.random.default_rng(0).normal(size=(2, *shape)).astype("f4")
    model = keras.Sequential([Stock()])
    if built:
        model(x)
        randomize(model)
    sn.convert(model, "group", **options)
    if not built:
        model = keras.models.clone_model(model)
    y = model(x)
    gamma, beta = model.get_weights()
    grouped = x.astype("f8").reshape(2, -1, groups, shape[-1] // groups)
    centred = grouped - grouped.mean((1, 3), keepdims=True)
    normal = centred / np.sqrt(grouped.var((1, 3), keepdims=True) + 1e-3)
    np.testing.assert_allclose(y, normal.reshape(x.shape) * gamma + beta, atol=2e-5)
    assert (gamma != 1).all() == built


@pytest.mark.parametrize("to", [*KINDS, "frozen"])
def test_a_converted_model_saves_and_loads(to, tmp_path):
    model, norms = nested()
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        sn.convert(sn.convert(model), to)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(loaded(X), model(X))
    twin = loaded.get_layer("head_shared")
    assert (type(twin), twin.trainable) == (type(norms[1]), to != "frozen")


def test_a_layer_that_became_group_norm_is_counted_once():
    assert len(sn.profile(sn.convert(single()[0], "group")).layers) == 1


def test_training_may_be_passed_on_to_group_norm():
    norm = sn.convert(Stock(), "group")
    np.testing.assert_array_equal(norm(X, training=False), norm(X, training=True))


def test_a_checkpoint_of_group_norm_holds_no_moving_statistics(tmp_path):
    model = sn.convert(single()[0], "group")
    path = tf.train.Checkpoint(norm=model.layers[0]).save(str(tmp_path / "saved"))
    keys = str(tf.train.list_variables(path))
    assert "moving" not in keys and "norm/" in keys


@pytest.mark.parametrize(
    ("options", "converted"),
    [
        ({"include": "backbone"}, [1, 0, 0]),
        ({"include": ["backbone/deep", "steps"]}, [1, 0, 1]),
        ({"exclude": "backbone"}, [0, 1, 1]),
        ({"include": "head_*", "exclude": ["*wrapped"]}, [0, 1, 0]),
    ],
)
def test_include_and_exclude(options, converted):
    model, norms = nested()
    sn.convert(model, **options)
    assert [type(norm) is Sync for norm in norms] == converted


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "synch"}, "`to` must be one of .*'synch'"),
        ({"replica_per_group": 2}, "replicas_per_group.*Received: replica_per_group=2"),
        ({"to": "frozen", "momentum": 0.9}, "Received: momentum=0.9"),
        ({"to": "batch", "backend": "auto"}, "Received: backend='auto'"),
        ({"to": "batch", "epsilon": "1e-3"}, "`epsilon`"),
        ({"backend": "hovorod"}, "`backend` must be one of"),
        ({"to": "group", "groups": 2, "channels_per_group": 2}, "not both"),
        ({"to": "group", "groups": 0}, "`groups`"),
        ({"include": ["backbone", "haed*"]}, "'haed\\*' in `include` matches no.*backbone/deep"),
        ({"exclude": "*"}, "No batch normalisation layer is left"),
        ({"include": 3}, "include=3"),
    ],
)
def test_bad_options_are_named_and_change_nothing(options, message):
    model, _ = nested()
    config = model.to_json()
    with pytest.raises(ValueError, match=message):
        sn.convert(model, **options)
    assert model.to_json() == config


def test_what_has_no_batch_norm_is_refused():
    with pytest.raises(ValueError, match="no batch normalisation layer"):
        sn.convert(keras.Sequential([layers.Dense(1)]))
    with pytest.raises(TypeError, match="`model` must be"):
        sn.convert("model.keras")


def test_the_network_inside_a_loss_is_left_alone():
    (model, _), (critic, its_norm) = single(), single()
    model.compile("sgd", lambda y, z: tf.reduce_mean(critic(y) - critic(z)))
    sn.convert(model)
    assert type(its_norm) is Stock


def test_a_model_built_outside_the_scope_is_refused(mirrored):
    model, norm = single()
    with mirrored(2).scope(), pytest.raises(ValueError, match="outside the strategy's scope: norm"):
        sn.convert(model)
    assert type(norm) is Stock


def test_a_model_in_training_syncs_from_its_next_step(mirrored, tmp_path):
    with mirrored(2).scope():
        model, norm = single(momentum=0.0)
        model.compile("adam", "mse")

    def variances():
        model.fit(X, X, batch_size=4, shuffle=False, verbose=0)
        return copies(norm.moving_variance)

    local = X.reshape(2, -1, 4).var(1)
    np.testing.assert_allclose(variances(), local, rtol=2e-5)
    before = model.get_weights()
    sn.convert(model)
    np.testing.assert_equal(model.get_weights(), before)
    np.testing.assert_allclose(variances(), [X.var((0, 1))] * 2, rtol=2e-5)
    sn.convert(model, "batch")
    np.testing.assert_allclose(variances(), local, rtol=2e-5)
    assert int(model.optimizer.iterations.numpy()) == 3
    if not KERAS_3:
        assert norm.moving_mean.synchronization == tf.VariableSynchronization.ON_READ
        assert norm.moving_mean.name == "norm/moving_mean:0"


def test_freezing_reaches_a_compiled_model_around_the_converted_one():
    inner, norm = single()
    model = keras.Sequential([keras.Input(X.shape[1:]), inner, layers.Dense(4)])
    model.compile("adam", "mse")
    model.train_on_batch(X, X)
    sn.convert(inner, "frozen")
    frozen, kernel = norm.get_weights(), model.get_weights()[-2]
    model.fit(X, X, verbose=0)
    np.testing.assert_equal(norm.get_weights(), frozen)
    assert not np.array_equal(model.get_weights()[-2], kernel)


def test_functions_that_were_traced_before_see_the_new_layers():
    model, _ = single()
    function = tf.function(lambda x: model(x))
    before = function(X)
    model.predict(X, verbose=0)
    gc.freeze()  # As servers do before they fork.
    newer = [model.name]
    try:
        after = sn.convert(model, "group")(X)
        visible = set(map(id, gc.get_objects()))
    finally:
        gc.unfreeze()
    assert id(model) not in visible and id(newer) in visible
    assert not np.allclose(after, before, atol=0.1)
    np.testing.assert_allclose(function(X), after, atol=1e-5)
    np.testing.assert_allclose(model.predict(X, verbose=0), after, atol=1e-5)


@pytest.mark.once
@pytest.mark.parametrize("frozen", [False, True])
def test_the_search_for_holders_keeps_nothing_alive(frozen):
    """Python could not finish a tuple that something else still held."""
    models, bystanders = [single()[0], single()[0]], [threading.Event()]
    gone = weakref.ref(bystanders[0])
    gc.disable()
    try:
        if frozen:
            gc.freeze()
        assert tuple(sn.convert(model) for model in models) == (*models,)
        bystanders.clear()
        assert gone() is None
    finally:
        gc.unfreeze(), gc.enable()


@pytest.mark.skipif(not KERAS_3, reason="Keras 2 never falls back: its step gets our error.")
def test_a_step_that_can_no_longer_be_compiled_falls_back():
    model, _ = single()
    model.compile("sgd", "mse", jit_compile=True)
    with pytest.warns(UserWarning, match="jit_compile"):
        sn.convert(model, backend="horovod")
    assert not model.jit_compile


def test_statistics_that_have_drifted_apart_are_levelled(mirrored):
    strategy = mirrored(2)
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization()])
    strategy.run(model, (spread(strategy, R),), {"training": True})
    saved = model.get_weights()[2]
    assert len(np.unique(copies(model.layers[0].moving_mean))) == 2
    sn.convert(model, "sync")
    np.testing.assert_array_equal(copies(model.layers[0].moving_mean), [saved] * 2)


def test_frozen_statistics_reach_a_compiled_model_and_leave_gamma_learning():
    model, norm = single()
    randomize(model).compile("sgd", "mse")
    model.train_on_batch(X, X)
    gamma, _, *statistics = norm.get_weights()
    sn.convert(model, frozen_statistics=True)
    sn.convert(model, momentum=0.5).trainable = True
    model.train_on_batch(X, X)
    np.testing.assert_equal(norm.get_weights()[2:], statistics)
    assert (norm.get_weights()[0] != gamma).all()
    sn.convert(model, frozen_statistics=False).train_on_batch(X, X)
    assert (norm.get_weights()[2] != statistics[0]).all()


@pytest.mark.parametrize("to", ["batch", "group"])
def test_frozen_statistics_are_never_dropped(to):
    model, norm = single()
    sn.convert(model, frozen_statistics=True)
    with pytest.raises(ValueError, match="norm: .*`frozen_statistics=True`.*cannot keep"):
        sn.convert(model, to)
    assert type(norm) is Sync
    assert type(sn.convert(sn.convert(norm, "frozen"), "batch")) is Stock


@pytest.mark.parametrize("when", ["first", "last", "in a model"])
def test_a_layer_that_takes_a_list_stays_ours(when):
    norm, x = Sync(name="shared"), keras.Input(X.shape[1:])
    for inputs in {"first": ([X, X], X), "last": (X, [X, X]), "in a model": (x, [x, x], x)}[when]:
        norm(inputs)
    for to in ("batch", "group"):
        with pytest.raises(ValueError, match="shared: The layer is called on a list"):
            sn.convert(norm, to)
    sn.convert(norm, momentum=0.0)([X, X + 2], training=True)
    np.testing.assert_allclose(norm.moving_mean.numpy(), X.mean((0, 1)) + 1, atol=1e-5)


@pytest.mark.filterwarnings("error::UserWarning", "ignore:These layers are still this package")
@pytest.mark.parametrize("to", KINDS)
def test_layers_inside_parallel_convert_like_any_other(to):
    x, twins = keras.Input(X.shape[1:]), [sn.convert(Stock(), to) for _ in range(2)]
    parallel = sn.Parallel([Stock(), Sync()])
    model = sn.convert(keras.Model(x, parallel([x, 2 * x])), to)
    assert [type(norm) for norm in parallel.layers] == [KINDS[to]] * 2
    assert type(parallel) is sn.Parallel
    expected = [twins[0](X, training=True), twins[1](2 * X, training=True)]
    np.testing.assert_allclose(model(X, training=True), expected, atol=1e-5)
    assert sn.profile(model).collectives <= 2


@pytest.mark.parametrize(
    ("axis", "dtype"), [(-1, "float32"), (1, "float32"), (-1, "mixed_float16")]
)
def test_keras_group_norm_is_swapped_for_ours_and_back(axis, dtype):
    x = np.random.default_rng(0).normal(size=(2, 4, 3, 4)).astype("f4")
    norm, other = layers.GroupNormalization(2, axis, 0.1, dtype=dtype), Stock()
    model = randomize(keras.Sequential([keras.Input(x.shape[1:]), norm, other]))
    y, config, weights = model(x), model.to_json(), model.get_weights()
    sn.convert(model, "syncnorm_group")
    assert (type(norm), type(other)) == (Group, Stock)
    np.testing.assert_allclose(model(x), y, atol=1e-5 if dtype == "float32" else 2e-2)
    sn.convert(model, "keras_group")
    np.testing.assert_array_equal(model(x), y)
    np.testing.assert_equal(model.get_weights(), weights)
    assert model.to_json() == config


@pytest.mark.parametrize("dtype", ["float32", "mixed_float16"])
def test_a_model_in_training_can_be_handed_to_someone_without_the_package(dtype, tmp_path):
    x = keras.Input(X.shape[1:])
    y = Sync()(Group(channels_per_group=2, dtype=dtype)(x, training=False))
    model = randomize(keras.Model(x, y))
    model.compile("adam", "mse")
    model.train_on_batch(X, X)
    y, gamma = model(X), model.get_weights()[0]
    sn.convert(sn.convert(model, "batch"), "keras_group").save(tmp_path / "model.keras")
    assert b"tf_syncnorm" not in zipfile.ZipFile(tmp_path / "model.keras").read("config.json")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(loaded(X), y, atol=1e-5 if dtype == "float32" else 2e-2)
    model.train_on_batch(X, X)
    assert (model.get_weights()[0] != gamma).all()


@pytest.mark.parametrize("to", [*KINDS, "frozen"])
def test_the_conversions_of_batch_norm_leave_group_norm_alone(to):
    model = keras.Sequential([layers.GroupNormalization(2), Group(2), Stock()])
    sn.convert(model, to)
    kept = [(type(x), x.trainable) for x in model.layers[:2]]
    assert kept == [(layers.GroupNormalization, True), (Group, True)]


def test_a_swap_that_would_change_the_result_is_refused():
    class Doubled(layers.GroupNormalization):
        def call(self, inputs):
            return 2 * super().call(inputs)

    masked = keras.Sequential([keras.Input(X.shape[1:]), layers.Masking(), Group(2, name="norm")])
    called = Group(2, name="norm")
    called(X, mask=np.ones(X.shape[:-1], bool))
    (idle := Group(2, name="norm")).build(X.shape)
    for model, to, message in [
        (idle, "keras_group", "norm: The layer has not been called"),
        (called, "keras_group", "norm: The layer is given a mask"),
        (masked, "keras_group", "norm: The layer is given a mask"),
        (Group(channels_per_group=2, name="norm"), "keras_group", "norm: The layer is not built"),
        (Doubled(name="norm"), "syncnorm_group", "norm: Doubled is a subclass"),
        (Stock(), "syncnorm_group", "no group normalisation layer"),
    ]:
        with pytest.raises(ValueError, match=message):
            sn.convert(model, to)


class Masked(keras.Model):
    """Nothing shows from outside that its norm is given a mask."""

    def __init__(self, norm):
        super().__init__()
        self.masking, self.norm = layers.Masking(), norm

    def call(self, x, training=None):
        return self.norm(self.masking(x))


def test_a_swapped_group_norm_reads_a_hidden_mask_as_it_did():
    x = np.random.default_rng(0).normal(2, 1, (4, 4, 4)).astype("f4")
    x[:, 2] = 0
    model = Masked(layers.GroupNormalization(2))
    y = model(x)
    np.testing.assert_allclose(sn.convert(model, "syncnorm_group")(x), y, atol=1e-5)
    twin = Group.from_config(model.norm.get_config())
    np.testing.assert_allclose(twin(model.masking(x)), y, atol=1e-5)
    np.testing.assert_allclose(sn.convert(model, "keras_group")(x), y, atol=1e-5)


@pytest.mark.skipif(KERAS_3, reason="Only Keras 2's fused kernel ignores a mask.")
@pytest.mark.filterwarnings("ignore:Masking is not supported")
def test_a_mask_that_only_one_of_the_two_layers_reads_is_refused():
    x = X[:, None]
    visible = keras.Sequential([keras.Input(x.shape[1:]), layers.Masking(), Stock()])
    hidden, ours, unfused = Masked(Stock()), Masked(Sync()), Masked(Stock(synchronized=True))
    for model in (hidden, ours):
        model(x)
    for model, to in ((visible, "sync"), (ours, "batch")):
        with pytest.raises(ValueError, match="fused kernel ignores.*`fused=False`"):
            sn.convert(model, to)
    with pytest.raises(ValueError, match="ignored until it was converted"):
        sn.convert(hidden)(x, training=True)
    assert type(sn.convert(hidden, "batch").norm) is Stock
    sn.convert(keras.Model(inputs := keras.Input(x.shape[1:]), Stock()(inputs, False)))
    y = unfused(x, training=True)
    np.testing.assert_allclose(sn.convert(unfused)(x, training=True), y, atol=1e-5)


@pytest.mark.skipif(KERAS_3, reason="Keras 3's `compile` notes nothing about frozen layers.")
def test_a_critic_that_was_compiled_before_it_was_frozen_still_learns():
    critic = keras.Sequential([keras.Input((1,)), norm := Stock(momentum=0.0)])
    critic.compile("sgd", "mse")
    critic.trainable = False
    gan = keras.Sequential([keras.Input((1,)), Stock(), critic])
    gan.compile("sgd", "mse")
    sn.convert(gan)
    critic.train_on_batch(np.float32([[1], [3]]), np.zeros((2, 1)))
    trained = norm.get_weights()
    np.testing.assert_allclose(trained, [[0.98], [0], [2], [1]], atol=1e-4)
    gan.train_on_batch(np.float32([[5], [9]]), np.zeros((2, 1)))
    np.testing.assert_equal(norm.get_weights(), trained)


OPTIMIZERS = {
    "keras": lambda: keras.optimizers.Adam(0.1, use_ema=True),
    "scaled.keras": lambda: keras.mixed_precision.LossScaleOptimizer(keras.optimizers.RMSprop()),
    **({} if KERAS_3 else {"legacy.h5": lambda: keras.optimizers.legacy.Adam(0.1)}),
}


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_after_freezing_a_file_keeps_the_optimizers_state(name, tmp_path):
    def state(optimizer):
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        return [v.numpy() for v in (inner.variables if KERAS_3 else inner.variables())]

    model = keras.Sequential([keras.Input(X.shape[1:]), Stock(), layers.Dense(4)])
    model.compile(OPTIMIZERS[name](), "mse")
    model.train_on_batch(X, X)
    before = state(model.optimizer)
    kept = state(sn.convert(model, "frozen").optimizer)
    np.testing.assert_equal(*([v for v in own if v.ndim != 1] for own in (before, kept)))
    tf.train.Checkpoint(optimizer=model.optimizer).write(str(tmp_path / "checkpoint"))
    model.save(path := str(tmp_path / f"model.{name}"))
    loaded = keras.models.load_model(path)
    np.testing.assert_equal(state(loaded.optimizer), kept)
    for each in (model, loaded):
        each.fit(X, X, shuffle=False, verbose=0)
    for mine, theirs in zip(model.get_weights(), loaded.get_weights(), strict=True):
        np.testing.assert_allclose(mine, theirs, atol=1e-6)


def test_an_optimizer_whose_state_cannot_be_told_apart_is_refused():
    class Keyed(keras.optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.own = {"first": self.add_variable_from_reference(variables[0], "own")}

    model, norm = single()
    model.compile(Keyed(), "mse")
    model.optimizer.build(model.trainable_variables)
    with pytest.raises(ValueError, match="Keyed, would keep state.*new optimizer"):
        sn.convert(model, "frozen")
    assert norm.trainable


def test_ctrl_c_waits_until_every_layer_is_converted(monkeypatch):
    (model, norms), apply = nested(), replacements.Change.apply
    monkeypatch.setattr(
        replacements.Change,
        "apply",
        lambda change: (apply(change), signal.raise_signal(signal.SIGINT)),
    )
    # A job in the background starts with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        sn.convert(model)
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert [type(norm) for norm in norms] == [Sync] * 3


def test_a_frozen_layer_may_have_no_epsilon(tmp_path):
    norm = Stock(epsilon=0, trainable=False)
    model = keras.Sequential([keras.Input((1,)), norm])
    norm.set_weights([np.float32([value]) for value in (1, 0, 1, 4)])
    with pytest.warns(UserWarning, match="frozen"):
        assert sn.convert(model)(tf.constant([[5.0]]), training=True).numpy() == 2
    norm.trainable = True
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    assert loaded(tf.constant([[5.0]])).numpy() == 2
    with pytest.raises(ValueError, match="cannot train with `epsilon=0`"):
        loaded(tf.constant([[5.0]]), training=True)


@pytest.mark.skipif(KERAS_3, reason="Keras 3 takes `training` only by name.")
def test_a_flag_that_keras_group_norm_would_read_as_a_mask_is_refused():
    x = keras.Input(X.shape[1:])
    model = sn.convert(keras.Model(x, Stock()(x, False)), "group")
    with pytest.raises(ValueError, match="`training` in the mask's position"):
        sn.convert(model, "keras_group")


@pytest.mark.skipif(KERAS_3, reason="Keras 3 saves positional arguments by their positions.")
def test_a_positional_mask_that_a_saved_group_norm_would_lose_is_refused():
    x, mask = keras.Input((3, 4)), keras.Input((3,), dtype=bool)
    for y in Stock()(x, None, mask), Stock()(keras.layers.Masking()(x), True):
        with pytest.raises(ValueError, match="`training` and `mask` as keywords"):
            sn.convert(keras.Model([x, mask], y), "group")
    for y in Stock()(x, training=None, mask=mask), Stock()(x, True):
        sn.convert(keras.Model([x, mask], y), "group")
