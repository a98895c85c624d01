import io
import threading

import h5py
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import PINS_TRAINING, Counting, needs_renorm
from tests.support.others import hub_backbone, import_keras_hub
from tests.support.recalibration import assert_holds, batches_read
from tests.support.small_models import (
    Batches,
    Counts,
    Gan,
    Stock,
    Sync,
    X,
    chain,
    dataset,
    deep,
    hidden,
    keras,
    layers,
    state,
)


class ForInference(layers.Wrapper):
    def call(self, x):
        return self.layer(x, training=False)


@pytest.mark.parametrize("kind", [Stock, Sync])
def test_deep_layers_see_batch_statistics_and_no_dropout(kind, capsys):
    model = deep(kind)
    before = state(model)
    sn.recalibrate(model, dataset())
    assert_holds(model.layers[0], X)
    assert_holds(model.layers[-1], hidden([X[:32], X[32:]]))
    changed = [not np.array_equal(*pair) for pair in zip(state(model), before, strict=True)]
    assert sum(changed) == 4
    assert "2/2" in capsys.readouterr().out
    assert [type(model.layers[0]), model.layers[0].momentum] == [kind, 0.99]
    assert not np.array_equal(model(X, training=True), model(X, training=True))


@pytest.mark.parametrize(
    "data",
    [
        lambda: X,
        lambda: X.tolist(),
        lambda: tf.constant(X),
        lambda: (X, X[:, 0]),
        lambda: [X, X[:, 0]],
        lambda: dataset().map(lambda x, y: x),
        lambda: ((x, x, x[:, 0]) for x in (X[:5], X[5:])),
        Batches,
        lambda: scipy.sparse.coo_matrix(X),
        lambda: h5py.File(io.BytesIO(), "w").create_dataset("x", data=X),
        lambda: (X.tolist(), None),
    ],
    ids=[
        "array",
        "list",
        "tensor",
        "pair",
        "listed pair",
        "bare dataset",
        "generator",
        "PyDataset",
        "SciPy",
        "HDF5",
        "no targets",
    ],
)
def test_takes_what_fit_takes(data):
    model = chain(Stock())
    model.compile(run_eagerly=True)
    sn.recalibrate(model, data())
    assert_holds(model.layers[0], X)


@pytest.mark.parametrize("pack", [list, tuple, lambda pair: dict(zip("ab", pair, strict=True))])
def test_a_shared_layer_pools_its_calls(pack):
    norm, inputs = Stock(), [keras.Input([3], name="a"), keras.Input([2, 3], name="b")]
    outputs = [
        norm(layers.Reshape([1, 3])(inputs[0])),
        norm(layers.Reshape([1, 3])(inputs[1][:, 0])),
    ]
    model = keras.Model(pack(inputs), outputs)
    sn.recalibrate(model, pack([X, np.stack([2 * X, X], 1)]))
    assert_holds(norm, np.concatenate([X, 2 * X]))


def test_steps_limits_endless_data():
    model = chain(Stock())
    with pytest.raises(ValueError, match="never ends.*steps=None"):
        sn.recalibrate(model, dataset().repeat())
    sn.recalibrate(model, dataset(size=4).repeat(), steps=3)
    assert_holds(model.layers[0], X[:12])


def test_data_far_from_zero():
    model = chain(Stock())
    sn.recalibrate(model, dataset(X + 1e5, 8).take(5))
    assert_holds(model.layers[0], (X + 1e5)[:40])


def test_masked_elements_do_not_count_and_lengths_may_differ():
    batches = [X[:10].reshape(2, 5, 3).copy(), X[10:31].reshape(3, 7, 3).copy()]
    for batch in batches:
        batch[0, 2:] = 0
    model = chain(layers.Masking(), Stock(), shape=(None, 3))
    sn.recalibrate(model, iter(batches))
    assert_holds(model.layers[1], np.concatenate([b[b.any(-1)] for b in batches]))


def test_channels_first_in_half_precision():
    x = X[:40].reshape(10, 4, 3).astype("f2")
    model = chain(Stock(axis=1, dtype="mixed_float16"), shape=(4, 3))
    sn.recalibrate(model, x)
    assert_holds(model.layers[0], x.transpose(0, 2, 1))


@pytest.mark.parametrize("pinned_by", ["wrapper", "graph"] if PINS_TRAINING else ["wrapper"])
def test_frozen_layers_and_those_called_for_inference_keep_their_statistics(pinned_by):
    frozen, pinned, live = Stock(trainable=False), Stock(name="pinned"), Stock()
    if pinned_by == "wrapper":
        model = chain(frozen, live, ForInference(pinned))
    else:
        x = keras.Input([3])
        model = keras.Model(x, pinned(live(frozen(x)), training=False))
    before = state(frozen), state(pinned)
    with pytest.warns(UserWarning, match="no data in training mode: pinned"):
        sn.recalibrate(model, X)
    np.testing.assert_equal((state(frozen), state(pinned)), before)
    assert_holds(live, X / np.sqrt(1.001))
    with pytest.warns(UserWarning, match="nothing to recalibrate"):
        sn.recalibrate(sn.convert(model, "frozen"), X)


def test_a_subclass_keeps_its_behaviour():
    class Rectified(Stock):
        def call(self, inputs, training=None):
            return tf.nn.relu(super().call(inputs, training=training))

    model = chain(Rectified(), Stock())
    sn.recalibrate(model, dataset())
    assert_holds(model.layers[1], hidden([X[:32], X[32:]]))


@needs_renorm
def test_renorm_statistics_follow():
    model = chain(Sync(renorm=True))
    sn.recalibrate(model, X)
    model(X, training=True)
    assert_holds(model.layers[0], X)


def test_a_layer_inside_a_function_and_a_cond():
    class Branching(keras.Model):
        def __init__(self):
            super().__init__()
            self.norm = Stock(momentum=0.0)
            self.norm.build((None, 3))

        @tf.function
        def call(self, x, training=False):
            return tf.cond(tf.size(x) > 0, lambda: self.norm(x, training=training), lambda: x)

    model = Branching()
    model(X[:32], training=True)
    sn.recalibrate(model, X)
    assert_holds(model.norm, X)
    model(X[32:], training=True)
    assert_holds(model.norm, X[32:])


class Cell(layers.Layer):
    state_size = output_size = 1

    def __init__(self, kind):
        super().__init__()
        self.norm = kind()
        self.norm.build((None, 1))

    def call(self, x, states, training=None):
        y = self.norm(x, training=training)
        return y, [y]


@pytest.mark.parametrize("kind", [Stock, Sync])
@pytest.mark.parametrize("unroll", [False, True])
def test_each_step_of_an_rnn_counts_once(kind, unroll):
    cell, x = Cell(kind), np.float32([[[0], [3], [6]]])
    sn.recalibrate(chain(layers.RNN(cell, unroll=unroll), shape=(3, 1)), x)
    assert_holds(cell.norm, x)


@pytest.mark.parametrize(("steps", "batch_size"), [(None, None), (4, 2)])
def test_each_step_of_time_distributed_counts_once(steps, batch_size):
    norm, x = Stock(), X[:24].reshape(6, 4, 3)
    inputs = keras.Input((steps, 3), batch_size=batch_size)
    spec = tf.TensorSpec((batch_size, steps, 3))
    data = tf.data.Dataset.from_generator(lambda: np.split(x, 3), output_signature=spec)
    sn.recalibrate(keras.Model(inputs, layers.TimeDistributed(norm)(inputs)), data)
    assert_holds(norm, x)


def test_what_cannot_be_counted_is_refused():
    class Mapped(layers.Wrapper):
        def call(self, x, training=None):
            return tf.vectorized_map(lambda a: self.layer(a, training=training), x)

    norm = Stock()
    norm.build((None, 3))
    with pytest.raises(ValueError, match="inside `tf.vectorized_map`"):
        sn.recalibrate(chain(Mapped(norm), shape=(4, 3)), X[:24].reshape(6, 4, 3))


def interrupted():
    yield X
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("data", "steps", "error", "message"),
    [
        (interrupted, None, KeyboardInterrupt, None),
        (lambda: X[:0], None, ValueError, "empty"),
        (lambda: dataset().take(0), None, ValueError, "empty"),
        (lambda: iter([X[:0]]), None, ValueError, "empty"),
        (lambda: iter([X, X * np.nan]), None, ValueError, "NaN or Inf"),
        (lambda: X[:, :2], None, ValueError, "shape"),
        (lambda: {"a": X, "b": X[:2]}, None, ValueError, "same number of samples"),
        (lambda: [X[:9], X[9:18], X[18:27]], None, ValueError, r"`iter\(data\)`.*list of 3"),
        (lambda: [X, X[:2]], None, ValueError, r"`iter\(data\)`"),
        (lambda: [(X, X), (X, X)], None, ValueError, r"`iter\(data\)`"),
        (lambda: (X, X, X, X), None, ValueError, r"`iter\(data\)`.*tuple of 4"),
        (lambda: "data.npy", None, TypeError, "data='data.npy'"),
        (lambda: X, 0, ValueError, "steps=0"),
    ],
)
def test_a_failure_leaves_everything_as_it_was(data, steps, error, message):
    model = deep(Stock, momentum=0.0)
    model.compile(run_eagerly=True)
    before = state(model)
    with pytest.raises(error, match=message):
        sn.recalibrate(model, data(), steps)
    np.testing.assert_equal(state(model), before)
    model(X, training=True)
    assert_holds(model.layers[0], X)


def test_an_unbuilt_model_is_refused():
    with pytest.raises(ValueError, match="call it on a batch first"):
        sn.recalibrate(keras.Sequential([Stock()]), X)


@pytest.mark.parametrize(
    ("kind", "options", "data", "cuts"),
    [
        (Sync, {}, lambda strategy: dataset(X[:33]), [32]),
        (Sync, {}, lambda strategy: iter([X[:32], X[32:33]]), [32]),
        (Sync, {"replicas_per_group": 2}, lambda strategy: iter([X[:32], X[32:33]]), [16, 32]),
        (Stock, {}, lambda s: s.experimental_distribute_dataset(dataset(X[:33])), [8, 16, 24, 32]),
    ],
    ids=["dataset", "generator", "groups", "stock"],
)
def test_replicas_pool_their_data_and_normalise_as_in_training(mirrored, kind, options, data, cuts):
    with mirrored(4).scope():
        model = deep(kind, **options)
    model.compile(run_eagerly=bool(options))
    sn.recalibrate(model, data(mirrored(4)))
    assert_holds(model.layers[0], X[:33])
    assert_holds(model.layers[-1], hidden(np.split(X[:33], cuts)))


@pytest.mark.parametrize("wrap", [tuple, lambda batch: iter([batch])], ids=["tuple", "list"])
def test_targets_are_told_from_a_second_input(wrap):
    inputs = [keras.Input((3,)), keras.Input((3,))]
    model = keras.Model(inputs, Sync()(layers.Add()(inputs)))
    sn.recalibrate(model, wrap([[X, 2 * X], X]))
    np.testing.assert_allclose(model.get_weights()[2], 3 * X.mean(0), rtol=1e-5)


def test_layers_that_would_count_different_data_are_refused():
    Counting()
    with pytest.raises(ValueError, match="different backends"):
        sn.recalibrate(chain(Sync(), Sync(backend="counting")), X)


def test_arrays_sorted_by_class_give_the_statistics_of_shuffled_ones():
    rng = np.random.default_rng(0)
    x = rng.normal(np.repeat([-3, 3], 64), 0.5)[:, None].astype("f4")
    model = chain(Stock(), layers.Lambda(lambda x: x**4), Stock(), shape=(1,))
    sn.recalibrate(model, x)
    # Batches of 32 differ from the whole by chance. In order, the result is 0.22.
    assert 0.7 < np.std(model(x)) < 1.1


def test_arrays_are_shuffled_alike_each_time_and_keep_their_targets():
    data = X.astype("f8"), np.arange(41)
    first, second = (batches_read(data, batch_size=16) for _ in range(2))
    assert [len(y) for _, y in first] == [16, 16, 9]
    order = np.concatenate([y for _, y in first])
    assert sorted(order) == list(range(41)) and list(order[:16]) != sorted(order[:16])
    np.testing.assert_array_equal(np.concatenate([x for x, _ in first]), X[order], strict=True)
    np.testing.assert_array_equal(np.concatenate([y for _, y in second]), order)


def test_replicas_share_the_shuffled_batches_of_arrays(mirrored):
    with mirrored(2).scope():
        model = deep()
    sn.recalibrate(model, X, batch_size=20)
    assert_holds(model.layers[-1], hidden([b.numpy() for b in batches_read(X, batch_size=20)]))


@pytest.mark.once
def test_a_sparse_tensor_is_cut_into_batches():
    inputs = keras.Input([3], sparse=True)
    dense = layers.Dense(3, kernel_initializer="identity")
    model = keras.Model(inputs, Stock()(dense(inputs)))
    sn.recalibrate(model, tf.sparse.from_dense(X))
    assert_holds(model.layers[-1], X)


def test_a_py_dataset_is_read_in_a_shuffled_order_and_told_of_the_epochs_end():
    class Sorted(keras.utils.Sequence):
        epochs = 0

        def __len__(self):
            return 20

        def __getitem__(self, i):
            return X[2 * i : 2 * i + 2], np.full(2, i)

        def on_epoch_end(self):
            self.epochs += 1

    data = Sorted()
    order = [int(y[0]) for _, y in batches_read(data, steps=10)]
    assert len(set(order)) == 10 and min(order) < 10 <= max(order)
    assert data.epochs == 1


@pytest.mark.newest
@pytest.mark.once
def test_the_preprocessor_of_a_task_runs_as_in_fit(mirrored):
    hub = import_keras_hub()
    converter = hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = hub.models.ResNetImageClassifierPreprocessor(converter)
    task = hub.models.ResNetImageClassifier(hub_backbone(), 2, preprocessor=preprocessor)
    images = np.random.default_rng(0).integers(0, 256, (8, 8, 8, 3), "uint8")
    labels = np.arange(8) % 2
    first = next(layer for layer in task.backbone.layers if isinstance(layer, Stock))
    seen = keras.Model(task.backbone.input, first.input)(images / 255).numpy()

    raw = tf.data.Dataset.from_tensor_slices((images, labels)).batch(4)
    for data in raw, (images, labels), iter([[images, labels]]):
        first.moving_variance.assign(first.moving_variance * 0 + 1)
        sn.recalibrate(task, data, include=first.name)
        np.testing.assert_allclose(first.moving_variance, seen.var((0, 1, 2)), rtol=1e-4)
    assert sn.check(task, raw).layers[0].lag < 1e-3
    with pytest.raises(ValueError, match="preprocessor.*distributed dataset"):
        sn.recalibrate(task, mirrored(2).experimental_distribute_dataset(raw))


@pytest.mark.parametrize("tool", [sn.recalibrate, sn.check])
def test_what_a_layer_counts_in_its_call_stays_as_it_was(tool):
    counts = Counts()
    model = chain(keras.Sequential([counts]), Stock())
    counts.samples.reset_state()
    model(X[:8])
    calls = counts.calls.numpy()
    tool(model, X[:8])
    assert (float(counts.samples.result()), counts.calls.numpy()) == (8, calls)


@pytest.mark.parametrize("tool", [sn.recalibrate, sn.check, lambda model, _: sn.profile(model)])
def test_a_function_in_another_thread_stays_a_graph(tool):
    eager = []

    class Waits(layers.Layer):
        def call(self, x):
            ask = tf.function(lambda: eager.append(tf.executing_eagerly()), autograph=False)
            thread = threading.Thread(target=ask)
            thread.start()
            thread.join()
            return x

    model = chain(Waits(), Stock())
    eager.clear()
    tool(model, X[:8])
    assert eager and not any(eager)


def test_a_model_without_call_is_checked_and_is_read_through_forward():
    gan = Gan()
    gan.compile()
    gan.fit(dataset(), verbose=0)
    assert [row.state for row in sn.check(gan).layers] == ["synchronised"]
    for tool in sn.recalibrate, sn.check:
        with pytest.raises(ValueError, match="has no `call`. Pass `forward`"):
            tool(gan, dataset())
    before = state(gan), gan.own_optimizer.iterations.numpy()
    with pytest.raises(ValueError, match="`forward` changed the trainable weights"):
        sn.recalibrate(gan, dataset(), forward=gan.train_step)
    np.testing.assert_equal((state(gan), gan.own_optimizer.iterations.numpy()), before)
    assert sn.check(gan, dataset(), forward=gan.score).layers[0].lag > 1
    sn.recalibrate(gan, (X, X), forward=gan.score)
    assert_holds(gan.critic.layers[0], 2 * X)
    assert sn.check(gan, dataset(), forward=gan.score).layers[0].lag < 1e-5


@pytest.mark.parametrize("options", [{"include": "b*"}, {"exclude": ["a", "p/c"]}])
def test_layers_that_are_left_out_keep_their_statistics_and_use_them(options):
    x, a, b, c = keras.Input([3]), Stock(name="a"), Sync(name="b"), Sync(name="c")
    last = Sync(name="b_last")
    model = keras.Model(x, last(sn.Parallel([c, b], name="p")([a(x), a(x)])[0]))
    before = state(a), state(c)
    sn.recalibrate(model, X, **options)
    np.testing.assert_equal((state(a), state(c)), before)
    assert_holds(b, X / 1.001**0.5)
    assert_holds(last, X / 1.001)
    assert not c.frozen_statistics


@pytest.mark.once
@pytest.mark.parametrize(("verbose", "lines"), [(0, 0), (2, 1)])
def test_verbose(capsys, verbose, lines):
    sn.recalibrate(chain(Stock()), X, verbose=verbose)
    output = capsys.readouterr().out
    assert (len(output.splitlines()), output.count("2/2")) == (lines, lines)


@pytest.mark.once
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 8}, "is for arrays.*batch_size=8"),
        ({"include": "nothing"}, "matches no batch"),
        ({"forward": 3}, "forward=3"),
        ({"verbose": "yes"}, "verbose='yes'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sn.recalibrate(chain(Stock()), dataset(), **options)
