"""`fuse` changes which layers do the work, and nothing else. The original model is the oracle."""

import pickle
import random
import warnings
from collections import Counter, OrderedDict

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, assert_same_weights, copies, keras, small_data, trained
from tests.support.others import Block, Named, Net, hub_backbone
from tests.support.random_graphs import SEEDS, Graphs, shuffle
from tf_syncnorm.model_tools.shared import private_graphs

layers, applications = keras.layers, keras.applications
Add, Dense, ReLU, Sync = layers.Add, layers.Dense, layers.ReLU, sn.SyncBatchNormalization
STEPS = (Add, layers.Activation, ReLU, layers.LeakyReLU, layers.ELU, layers.Softmax)
X = np.random.default_rng(0).normal(size=(4, 3, 4)).astype("f4")
X[0, 1:] = X[2, 2] = 0

pytestmark = pytest.mark.filterwarnings("error:These parts are not fully fused")


def graph(function, shape=X.shape[1:], **options):
    x = keras.Input(shape, **options)
    return shuffle(keras.Model(x, function(x)))


def steps_left(model):
    """The number of additions and activations that are still layers."""
    return sum(
        steps_left(layer) if isinstance(layer, keras.Model) else 1
        for layer in model.layers
        if isinstance(layer, (keras.Model, *STEPS))
        and getattr(layer, "activation", None) is not keras.activations.linear
    )


def observe(model, x, training):
    """Outputs, masks, losses, gradients and new weights. The model keeps its old ones."""
    before, x = model.get_weights(), tf.nest.map_structure(tf.constant, x)
    with tf.GradientTape() as tape:
        tape.watch(x)
        ys = tf.nest.flatten(model(x, training=training))
        loss = sum(tf.reduce_sum(tf.sin(tf.cast(y, "float32"))) for y in ys) + sum(model.losses)
    gradients = tape.gradient(loss, [*tf.nest.flatten(x), *model.trainable_weights])
    found = [*ys, loss, *gradients, *model.get_weights()]
    model.set_weights(before)
    masks = [getattr(y, "_keras_mask", None) for y in ys]
    return [None if value is None else np.asarray(value) for value in (*found, *masks)]


def assert_alike(model, other, x=X, tolerance=2e-5):
    for training in (False, True):
        pairs = zip(observe(model, x, training), observe(other, x, training), strict=True)
        for wanted, found in pairs:
            assert getattr(found, "dtype", None) == getattr(wanted, "dtype", None)
            if wanted is not None:
                atol = tolerance * max(1, np.abs(wanted).max())
                np.testing.assert_allclose(found.astype("f8"), wanted.astype("f8"), 0, atol)


def assert_shared(model, fused):
    for kind in ("weights", "trainable_weights"):
        assert list(map(id, getattr(fused, kind))) == list(map(id, getattr(model, kind)))


def assert_files_go_both_ways(model, fused, path):
    for source, target in ((model, fused), (fused, model)):
        wanted = model.get_weights()
        source.save_weights(str(path))
        model.set_weights([0 * w for w in wanted])
        target.load_weights(str(path))
        np.testing.assert_equal(model.get_weights(), wanted)


def residual(x, norm=Sync):
    return ReLU()(Add()([x, norm()(Dense(4)(x))]))


def uneven_branches(x):
    """Fusing shortens one branch, which would move its layers behind those of the other."""
    a = b = x
    for _ in range(2):
        a = ReLU()(Sync()(Dense(4)(a)))
        b = Sync()(Dense(4)(b))
    return layers.Concatenate()([b, a])


def weightless_beside_weighted(x):
    a = ReLU()(Add()([x, sn.GroupNormalization(2, center=False, scale=False)(Dense(4)(x))]))
    return layers.Concatenate()([layers.Dropout(0.0)(sn.GroupNormalization(2)(x)), a])


def stack(*first):
    return keras.Sequential([*first, Dense(4), Sync(), layers.LeakyReLU(0.1), Dense(4)])


def twice(layer, x):
    return layer(layer(x))


def shared(x, first, second):
    norm = Sync()
    return second(Add()([x, norm(first(Add()([x, norm(Dense(4)(x))])))]))


def reused_activation(x):
    leaky = layers.LeakyReLU(0.1)
    return leaky(Dense(4)(leaky(Sync()(leaky(Sync()(x))))))


def ordered_backbone(x):
    ys = graph(lambda x: OrderedDict(low=residual(x), high=residual(Dense(4)(x))))(x)
    return [Dense(1)(ys["low"]), Dense(2)(ys["high"])]


def masked(x):
    return layers.Masking()(x)


class OwnReLU(ReLU):
    def call(self, x):
        return super().call(x) + 1


class OwnAdd(Add):
    def call(self, xs):
        return xs[0] - xs[1]


L2 = {"activity_regularizer": keras.regularizers.L2(0.1)}
# Each graph, and the number of steps that must stay layers.
GRAPHS = {
    "residual": (lambda x: residual(residual(x)), 0),
    "group_norm": (lambda x: residual(x, lambda: sn.GroupNormalization(2)), 0),
    "plus": (lambda x: ReLU()(Sync()(Dense(4)(x)) + x), 0),
    "add_alone": (lambda x: Add()([Sync()(x), x]), 0),
    "two_norms": (lambda x: ReLU()(Add()([Sync()(Dense(4)(x)), Sync()(Dense(4)(x))])), 0),
    "uneven_branches": (uneven_branches, 0),
    "weightless_group_norm": (weightless_beside_weighted, 0),
    "sequential": (lambda x: stack(keras.Input(X.shape[1:]))(x), 0),
    "nested": (lambda x: twice(graph(lambda x: residual(stack()(x))), x), 0),
    "shared_norm": (lambda x: shared(x, ReLU(), ReLU()), 0),
    "reused_activation": (reused_activation, 1),
    "named_outputs": (lambda x: {"a": residual(x), "b": layers.ELU()(Sync()(x))}, 0),
}
LIMITS = {
    "ordered_dict": (ordered_backbone, 0),
    "list_of_one": (lambda x: ReLU()(Add()([x, Sync()([Dense(4)(x)])[0]])), 0),
    "shared_last_layer": (lambda x: (relu := ReLU())(Sync()(relu(x))), 1),
    "gelu": (lambda x: layers.Activation("gelu")(Sync()(x)), 0),
    "softmax": (lambda x: layers.Softmax(axis=1)(Sync()(x)), 0),
    "threshold": (lambda x: ReLU(2, 0.1, 0.5)(Sync()(x)), 0),
    "pinned": (lambda x: ReLU()(Sync()(x, training=False)), 0),
    "regularised_gamma": (lambda x: residual(x, lambda: Sync(gamma_regularizer="l2")), 0),
    "has_a_shortcut": (lambda x: ReLU()(Sync()(Dense(4)(x), shortcut=x)), 0),
    "masked_activation": (lambda x: ReLU()(Sync()(masked(x))), 0),
    "norm_is_an_output": (lambda x: [y := Sync()(x), ReLU()(y)], 1),
    "sum_is_an_output": (lambda x: [y := Add()([Sync()(x), x]), ReLU()(y)], 1),
    "shortcut_from_the_norm": (lambda x: Add()([Dense(4)(y := Sync()(x)), y]), 1),
    "added_to_itself": (lambda x: Add()([Sync()(x)] * 2), 1),
    "three_terms": (lambda x: Add()([x, Sync()(x), x]), 1),
    "constant_term": (lambda x: ReLU()(Sync()(x) + 1.0), 1),
    "broadcast": (lambda x: Add()([Dense(1)(x), Sync()(x)]), 1),
    "add_after_activation": (lambda x: Add()([x, ReLU()(Sync()(x))]), 1),
    "two_activations": (lambda x: layers.ELU()(ReLU(1)(Sync()(x))), 1),
    "has_an_activation": (lambda x: ReLU()(Add()([x, Sync(activation="elu")(x)])), 2),
    "has_another_shortcut": (lambda x: Add()([x, Sync()(Dense(4)(x), shortcut=x)]), 1),
    "calls_differ": (lambda x: shared(x, ReLU(), ReLU(1)), 2),
    "mask_on_the_norm": (lambda x: Add()([x, Sync()(masked(x))]), 1),
    "mask_on_the_shortcut": (lambda x: Add()([masked(x), Sync()(x)]), 1),
    "mask_from_outside": (lambda x: graph(residual)(masked(x)), 2),
    "mask_from_inside": (lambda x: Sync()(Add()([x, Sync()(graph(masked)(x))])), 1),
    "mask_through_a_model": (lambda x: Add()([x, Sync()(stack()(masked(x)))]), 1),
    "mask_elsewhere": (lambda x: [residual(x), Sync()(masked(x))], 0),
    "masked_softmax": (lambda x: layers.Softmax()(Sync()(x), mask=x > 0), 1),
    "other_dtype": (lambda x: ReLU(dtype="float16")(Sync()(x)), 1),
    "add_in_other_dtype": (lambda x: Add(dtype="float64")([x, Sync()(x)]), 1),
    "regularised_norm": (lambda x: ReLU()(Sync(**L2)(x)), 1),
    "regularised_add": (lambda x: Add(**L2)([x, Sync()(x)]), 1),
    "regularised_activation": (lambda x: ReLU(**L2)(Sync()(x)), 1),
    "own_activation": (lambda x: OwnReLU()(Sync()(x)), 1),
    "own_add": (lambda x: OwnAdd()([x, Sync()(x)]), 1),
    "weighted_activation": (lambda x: layers.PReLU("ones")(Sync()(x)), 0),
    "stock_norm": (lambda x: ReLU()(layers.BatchNormalization()(Sync()(x))), 1),
}


@pytest.mark.parametrize("name", GRAPHS | LIMITS)
def test_it_takes_in_what_it_can_and_computes_the_same(name):
    function, left = (GRAPHS | LIMITS)[name]
    model = graph(function)
    before, wanted = steps_left(model), observe(model, X, False)
    fused = sn.fuse(model)
    assert (steps_left(fused), steps_left(model)) == (left, before)
    assert (fused.name, fused.output_names) == (model.name, model.output_names)
    np.testing.assert_equal(observe(model, X, False), wanted)
    assert_shared(model, fused)
    assert_alike(model, fused)


def reloaded(model, path):
    model.save(str(path))
    return keras.models.load_model(str(path))


@pytest.mark.parametrize("name", GRAPHS)
def test_files_of_either_model_serve_the_other(name, tmp_path):
    model = graph(GRAPHS[name][0])
    fused = sn.fuse(model)
    assert_files_go_both_ways(model, fused, tmp_path / "model.weights.h5")
    loaded = reloaded(fused, tmp_path / "fused.keras")
    assert steps_left(loaded) == steps_left(fused)
    np.testing.assert_equal(loaded.get_weights(), model.get_weights())
    for other in (loaded, reloaded(model, tmp_path / "original.keras")):
        np.testing.assert_allclose(*(tf.nest.flatten(m(X)) for m in (other, model)), atol=1e-5)


def test_copies_and_extensions_keep_the_order_of_the_weights(tmp_path):
    model, head = graph(lambda x: uneven_branches(residual(x))), Dense(1)
    fused = sn.fuse(model)
    assert any(layer.name.startswith("keep_order") for layer in fused.layers)
    assert_shared(*(keras.Model(m.input, head(m.output)) for m in (model, fused)))
    clone = keras.models.clone_model(fused)
    clone.set_weights(model.get_weights())
    for copy in (clone, pickle.loads(pickle.dumps(fused)), reloaded(fused, tmp_path / "model.h5")):
        np.testing.assert_equal(copy.get_weights(), model.get_weights())
        np.testing.assert_allclose(copy(X), model(X), atol=1e-5)
    if not KERAS_3:
        assert_files_go_both_ways(model, fused, tmp_path / "legacy.h5")
        assert_files_go_both_ways(model, fused, tmp_path / "checkpoint")


def random_graph(x, rng):
    values, reused = [x], [Dense(4), Sync()]
    for _ in range(7):
        y = rng.choice([Dense(4), Dense(4), reused[0]])(rng.choice(values))
        y = rng.choice([Sync(), Sync(), Sync(), reused[1]])(y)
        if rng.random() < 0.5:
            y = Add()(rng.sample([y, rng.choice(values)], 2))
        values.append(ReLU()(y) if rng.random() < 0.6 else y)
    return rng.sample(values[1:], 3)


def test_random_graphs_keep_their_outputs_gradients_names_and_order():
    warnings.filterwarnings("ignore", "These parts are not fully fused")
    counts = Counter()
    for seed in range(SEEDS):
        model, x = Graphs(seed).model_and_input()
        order = private_graphs.layer_order(private_graphs.nodes(model), model.outputs, Counter())
        assert [own for own in order if isinstance(own, layers.Layer)] == [
            own for own in model.layers if not isinstance(own, layers.InputLayer)
        ]
        fused = sn.fuse(model)
        assert fused.output_names == model.output_names, seed
        assert_shared(model, fused)
        tf.nest.assert_same_structure(fused(x), model(x))
        assert_alike(model, fused, x, tolerance=2e-4)
        counts.update(before=steps_left(model), after=steps_left(fused))
    assert counts["after"] < counts["before"] * 0.6, counts


def test_a_model_whose_order_no_padding_restores_is_left_with_a_warning():
    model = graph(lambda x: random_graph(x, random.Random(112)))
    with pytest.warns(UserWarning, match="its layers would change places in weights files"):
        fused = sn.fuse(model)
    assert steps_left(fused) == steps_left(model)
    assert_shared(model, fused)


@pytest.mark.parametrize("start", ["input", "call"])
def test_a_sequential_model_stays_one(start, tmp_path):
    model = stack(*[keras.Input(X.shape[1:])] * (start == "input"))
    model(X)
    fused = sn.fuse(shuffle(model))
    assert type(fused) is keras.Sequential
    assert [x.name for x in fused.layers] == [model.layers[i].name for i in (0, 1, 3)]
    assert_alike(model, fused)
    assert_alike(model, fused, X[:3])
    assert_files_go_both_ways(model, fused, tmp_path / "model.weights.h5")
    np.testing.assert_allclose(reloaded(fused, tmp_path / "model.keras")(X), model(X), atol=1e-5)


def test_the_output_of_a_sequential_model_keeps_its_name():
    model = keras.Sequential([keras.Input([4]), Sync(), ReLU(name="out")])
    fused = sn.fuse(model)
    assert (steps_left(fused), fused.layers[-1].name) == (0, "out")


def test_dropout_still_follows_the_training_flag():
    fused = sn.fuse(graph(lambda x: layers.Dropout(0.5)(layers.ELU()(Sync()(x)))))
    assert np.all(fused(X)) and not np.all(fused(X, training=True))


def test_inputs_keep_their_names_and_structure():
    inputs = {name: keras.Input((None, 4), name=name) for name in "ba"}
    model = shuffle(keras.Model(inputs, ReLU()(Add()([inputs["a"], Sync()(inputs["b"])]))))
    fused, x = sn.fuse(model), {"a": X, "b": X[::-1]}
    assert steps_left(fused) == 0
    np.testing.assert_allclose(fused(x), model(x), atol=1e-6)


def test_frozen_layers_stay_so_and_can_be_thawed():
    model = graph(lambda x: residual(graph(residual)(residual(x))))
    model.trainable = False
    fused = sn.fuse(model)
    assert not fused.trainable and not fused.trainable_weights
    assert_alike(model, fused)
    fused.trainable = model.trainable = True
    model.layers[2].trainable = False
    assert_shared(model, partly := sn.fuse(model))
    assert_alike(model, partly)
    model.trainable = True
    assert_shared(model, fused)


def test_dtypes_stay_whatever_the_policy_is_by_then():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        half = graph(lambda x: residual(stack()(x)))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    fused = sn.fuse(half)
    assert steps_left(fused) == 0
    assert {x.dtype_policy.name for x in (fused, *fused.layers[1:-1])} == {"mixed_float16"}
    # The separate layers round to float16 twice more.
    assert_alike(half, fused, tolerance=2e-2)


@pytest.mark.parametrize("changed", ["original", "fused"])
def test_a_setting_of_either_model_holds_for_both(changed):
    model = graph(lambda x: residual(stack()(x)))
    fused = sn.fuse(model)
    either, before = model if changed == "original" else fused, model.get_weights()
    either.trainable = False
    for own in (model, fused):
        own(X, training=True)
        assert not own.trainable_weights
    np.testing.assert_equal(model.get_weights(), before)
    either.trainable = True
    (norm,) = (layer for layer in either.layers if isinstance(layer, Sync))
    norm.momentum, norm.epsilon = 0.5, 0.25
    assert_shared(model, fused)
    assert_alike(model, fused)


@pytest.mark.parametrize("changed", ["original", "fused"])
@pytest.mark.parametrize(
    "options",
    [{"momentum": 0.5, "epsilon": 0.25}, {"frozen_statistics": True}, {"to": "group", "groups": 2}],
    ids=str,
)
def test_converting_either_model_converts_both(changed, options):
    model = graph(residual)
    fused = sn.fuse(model)
    sn.convert(model if changed == "original" else fused, **options)
    assert_shared(model, fused)
    for own in (model, fused):
        assert_alike(sn.convert(graph(residual), **options), own)


@pytest.mark.parametrize("to", ["batch", "frozen"])
@pytest.mark.slow
def test_a_compiled_fused_model_follows_a_conversion_of_the_original(mirrored, to):
    def network(x):
        return layers.GlobalAveragePooling2D()(Dense(1)(residual(Dense(4)(x))))

    with mirrored(2).scope():
        model = graph(network, (4, 4, 2))
        fused = trained(sn.fuse(model), batch_size=16)
    alone = trained(graph(network, (4, 4, 2)), batch_size=16)
    options = {"momentum": 0.5} if to == "batch" else {}
    sn.convert(model, to, **options)
    # Keras's layer takes no activation, so the fused one stays ours.
    sn.convert(alone, "sync" if to == "batch" else to, **options)
    for own in (fused, alone):
        own.fit(*small_data(), batch_size=16, verbose=0)
    assert_same_weights(model, alone)


def test_the_fused_model_has_the_strategy_of_the_original(mirrored):
    with mirrored(2).scope():
        model = graph(lambda x: residual(x, lambda: sn.GroupNormalization(2)))
    assert sn.fuse(model).distribute_strategy is mirrored(2)
    assert sn.fuse(graph(residual)).distribute_strategy.num_replicas_in_sync == 1


def test_it_trains_on_two_replicas_as_the_original_does_on_one(mirrored):
    def network(x):
        return layers.GlobalAveragePooling2D()(Dense(1)(residual(Dense(4)(x))))

    with mirrored(2).scope():
        model = graph(network, (4, 4, 2))
    fused = sn.fuse(model)
    with mirrored(2).scope():
        trained(fused)
    assert_same_weights(model, trained(graph(network, (4, 4, 2))))
    for weight in model.weights:
        np.testing.assert_array_equal(*copies(weight))


def test_fusing_again_changes_nothing():
    fused = sn.fuse(graph(uneven_branches))
    again = sn.fuse(fused)
    assert [x.name for x in again.layers] == [x.name for x in fused.layers]
    assert_alike(fused, again)


def test_the_original_can_still_become_a_stock_model():
    model = graph(residual)
    fused, y = sn.fuse(model), model(X)
    for other in (sn.convert(model, "batch"), fused):
        np.testing.assert_allclose(other(X), y, atol=1e-6)
    model.trainable = False
    assert_alike(model, fused)


class Backbone(keras.Model):
    def __init__(self, **kwargs):
        x = keras.Input(X.shape[1:])
        super().__init__(x, residual(x), **kwargs)


class Doubling(Backbone):
    def call(self, x, **kwargs):
        return 2 * super().call(x, **kwargs)


def in_two_models(x):
    norm = Sync(name="part")
    return graph(lambda x: ReLU()(norm(x)))(ReLU()(norm(x)))


def converted(layer):
    layer(X)
    return sn.convert(layer)


@pytest.mark.parametrize(
    ("part", "why"),
    [
        (lambda x: converted(Block(True, name="part"))(x), "part: it calls its layers in its own"),
        (lambda x: sn.Parallel([Sync()], name="part")([x])[0], "part: it calls its layers"),
        (lambda x: Backbone(name="part")(x), "part: it is a subclass"),
        (lambda x: Doubling(name="part")(x), "part: it has its own `call`"),
        (lambda x: ReLU()(converted(Named(name="part"))(x)), "part: it is a subclass of our layer"),
        (in_two_models, "part: several models share it"),
        (lambda x: Add()([Sync(name="part")(x), Dense(4)(x)]), "part: .* first input of the `Add`"),
    ],
)
def test_it_names_what_it_leaves_and_fuses_the_rest(part, why, tmp_path):
    model = graph(lambda x: residual(part(x)))
    with pytest.warns(UserWarning, match=why):
        fused = sn.fuse(model)
    assert steps_left(fused) == steps_left(model) - 2
    assert_shared(model, fused)
    assert_alike(model, fused)
    assert_files_go_both_ways(model, fused, tmp_path / "model.weights.h5")


def test_a_subclass_that_only_builds_a_graph_becomes_a_plain_model(tmp_path):
    model = shuffle(Backbone())
    assert steps_left(sn.fuse(model)) == 0
    model.stem = model.layers[1]
    if KERAS_3:
        assert_files_go_both_ways(model, sn.fuse(model), tmp_path / "model.weights.h5")
    else:
        with pytest.raises(ValueError, match="holds layers in `stem`"):
            sn.fuse(model)


def with_a_loss():
    model = graph(residual)
    if KERAS_3:
        model.extra = Dense(1)
        model.extra.build((None, 1))
    else:
        model.add_loss(tf.reduce_sum(model.layers[2].output))
    return model


@pytest.mark.parametrize(
    ("create", "why"),
    [
        (lambda: converted(Net(4)), "in its own code"),
        (stack, "no known input"),
        (Doubling, "its own `call`"),
        (with_a_loss, "outside its layers"),
        (lambda: graph(lambda x: residual(x, layers.BatchNormalization)), "call `sn.convert`"),
    ],
)
def test_a_model_that_it_cannot_rebuild_is_refused(create, why):
    with pytest.raises(ValueError, match=why):
        sn.fuse(create())


@pytest.mark.slow
@pytest.mark.once
@pytest.mark.parametrize(
    ("create", "left"),
    [
        (applications.ResNet50, 0),
        # Those of the 9 squeeze-and-excite blocks, which follow no norm. Keras 2 also spells out
        # each of the 18 hard swishes, with a ReLU on `x + 3`.
        (applications.MobileNetV3Small, 18 if KERAS_3 else 36),
        # Dropout comes between the norm and each addition.
        (applications.EfficientNetB0, 9),
        pytest.param(hub_backbone, 0, marks=pytest.mark.newest),
    ],
)
def test_published_architectures(create, left, tmp_path):
    model = sn.convert(create(input_shape=(32, 32, 3), weights=None, include_top=False))
    for layer in model.layers:
        if isinstance(layer, layers.Dropout):
            layer.rate = 0.0
    fused = sn.fuse(shuffle(model))
    assert steps_left(fused) == left
    assert_shared(model, fused)
    assert_files_go_both_ways(model, fused, tmp_path / "model.weights.h5")
    x = np.random.default_rng(0).uniform(0, 255, (4, 32, 32, 3)).astype("f4")
    assert_alike(model, fused, x, tolerance=1e-3)
