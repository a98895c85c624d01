"""`sn.Recalibrate` in one process. tests/support/workers/recalibrate.py runs it in several."""

import itertools

import numpy as np
import pytest

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, Counting, keras
from tests.support.recalibration import (
    Watch,
    assert_holds,
    assert_suits,
    assert_the_callback_measures,
    averaged_model,
)
from tests.support.small_models import Batches, Counts, Gan, Sync, X, chain, dataset, layers

needs_swap = pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no `SwapEMAWeights`.")


def test_on_replicas_and_over_a_registered_backend(mirrored):
    with mirrored(2).scope():
        model = sn.prepare(averaged_model())
    Counting()
    for each in model, averaged_model(backend="counting"):
        assert_the_callback_measures(each, dataset(X[:40], 8), X[:40])


@needs_swap
@pytest.mark.parametrize("on_epoch", [False, True])
def test_any_order_of_callbacks_sees_statistics_that_suit_averaged_weights(on_epoch):
    model = averaged_model()
    for order in itertools.permutations(range(3)):
        parts = [Watch(), keras.callbacks.SwapEMAWeights(on_epoch), sn.Recalibrate(X[:32])]
        callbacks = [parts[i] for i in order]
        model.fit(X, X, 16, 2, 0, callbacks, validation_data=(X[:8], X[:8]), validation_freq=2)
        assert len(parts[0].seen) == 4
        for weights in (*parts[0].seen, model.get_weights()):
            assert_suits(weights, X[:32])


def test_a_checkpoint_that_comes_first_holds_the_statistics(tmp_path):
    model, path = averaged_model(), str(tmp_path / "last.weights.h5")
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    model.fit(X, X, callbacks=[checkpoint, sn.Recalibrate(X)], verbose=0)
    averaged = model.get_weights()
    model.load_weights(path)
    assert not np.allclose(averaged[0], model.get_weights()[0])
    assert_suits(averaged, X)
    assert_suits(model.get_weights(), X)


def test_training_the_logs_and_the_metrics_stay_as_they_were():
    def run(*callbacks):
        start = keras.initializers.GlorotUniform(seed=1)
        dropout, counts = layers.Dropout(0.3, seed=1), Counts()
        model = chain(counts, layers.Dense(3, kernel_initializer=start), Sync(), dropout)
        model.compile("sgd", "mse", metrics=["mae"])
        keras.utils.set_random_seed(0)
        options = {"validation_data": dataset(X[:8]), "callbacks": list(callbacks), "verbose": 0}
        logs = model.fit(dataset(), epochs=2, **options).history
        return logs, [w.numpy() for w in model.trainable_weights], model

    reads = []

    def endless():
        while True:
            reads.append(1)
            yield X

    plain, weights, _ = run()
    logs, same_weights, model = run(sn.Recalibrate(endless(), steps=1))
    np.testing.assert_equal(same_weights, weights)
    assert logs.keys() == plain.keys()
    for name in "loss", "mae", "samples", "val_samples":
        assert logs[name] == plain[name]
    assert logs["val_loss"][-1] == pytest.approx(np.mean((model(X[:8]) - X[:8]) ** 2), rel=1e-5)
    assert len(reads) == 2


def test_the_options_reach_recalibrate():
    gan = Gan()
    gan.compile()
    gan.fit(dataset(), callbacks=[sn.Recalibrate((X, -3 * X), forward=gan.score)], verbose=0)
    assert_holds(gan.critic.layers[0], -2 * X)


@pytest.mark.once
def test_mistakes_are_refused_before_the_first_step():
    with pytest.raises(ValueError, match="only once.*steps=None"):
        sn.Recalibrate(iter([X]))
    with pytest.raises(ValueError, match="never ends"):
        sn.Recalibrate(dataset().repeat())
    model = averaged_model()
    with pytest.raises(ValueError, match="matches no batch"):
        model.fit(X, X, callbacks=[sn.Recalibrate(X, exclude="typo")], verbose=0)
    assert model.optimizer.iterations.numpy() == 0


def test_bad_data_is_refused_before_the_first_step():
    model = averaged_model()
    for data, words in (X[:, :2], "shape"), (X[:0], "empty"), (dataset(X[:, :2]), "shape"):
        with pytest.raises(ValueError, match=words):
            model.fit(X, X, callbacks=[sn.Recalibrate(data)], verbose=0)
    assert model.optimizer.iterations.numpy() == 0


def test_a_model_that_its_first_step_builds_loses_at_most_that_step():
    model = keras.Sequential([layers.Dense(3), Sync()])
    model.compile("sgd", "mse")
    with pytest.raises(ValueError, match="shape"):
        model.fit(X, X, 8, callbacks=[sn.Recalibrate(X[:, :2])], verbose=0)
    assert model.optimizer.iterations.numpy() <= 1
    model.fit(X, X, 8, callbacks=[sn.Recalibrate(X)], verbose=0)
    assert_suits(model.get_weights(), X)


@pytest.mark.once
def test_the_trial_runs_no_hook_of_a_pydataset_that_fit_may_be_reading():
    class Hooked(Batches):
        def on_epoch_end(self):
            events.append("hook")

    events, model = [], averaged_model()
    step = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: events.append("step"))
    model.fit(X, X, 64, callbacks=[sn.Recalibrate(Hooked()), step], verbose=0)
    assert events[:2] == ["step", "hook"]


def test_a_layer_that_a_callback_freezes_keeps_its_statistics_until_it_is_thawed():
    model, seen = chain(layers.Dense(3), norm := Sync(), Sync()), []
    model.compile("sgd", "mse")

    def switch(epoch, logs):
        norm.trainable = epoch != 1
        model.compile(model.optimizer, "mse")
        model.make_train_function(force=True)

    def note(epoch, logs):
        seen.append(model.get_weights())

    hooks = keras.callbacks.LambdaCallback(on_epoch_begin=switch, on_epoch_end=note)
    model.fit(X, X, epochs=3, callbacks=[hooks, sn.Recalibrate(X)], verbose=0)
    np.testing.assert_equal(seen[1][4:6], seen[0][4:6])
    assert not np.allclose(seen[1][0], seen[0][0])
    assert_suits(seen[2][:6], X)


def checkpointed(model, x, recalibrate, folder):
    """The weights in the checkpoint of each of two epochs."""
    path = str(folder / "{epoch}.weights.h5")
    checkpoint = keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    model.fit(x, X[:32], 8, 2, 0, [recalibrate, checkpoint])
    return [(model.load_weights(path.format(epoch=n)), model.get_weights())[1] for n in (1, 2)]


@pytest.mark.parametrize("size", [8, 32], ids=["one batch of four", "the only batch"])
def test_an_overflow_that_fit_survives_costs_no_checkpoint(size, tmp_path):
    start, x = keras.initializers.Constant(2.0), X[:32].copy()
    x[0] = 3e4
    half = {"dtype": "mixed_float16"}
    model = chain(layers.Dense(3, kernel_initializer=start, **half), Sync(**half))
    model.compile(keras.mixed_precision.LossScaleOptimizer(keras.optimizers.SGD(1e-3)), "mse")
    with pytest.warns(UserWarning, match="left out the batches in which NaN or Inf reached"):
        saved = checkpointed(model, x, sn.Recalibrate(dataset(x, size)), tmp_path)
    for kernel, bias, _, _, mean, variance in saved:
        assert np.isfinite([mean, variance]).all()
        if size == 8:
            inputs = x[8:] @ kernel + bias
            np.testing.assert_allclose([mean, variance], [inputs.mean(0), inputs.var(0)], 2e-3)


def test_data_that_fails_later_costs_no_checkpoint(tmp_path):
    def failing():
        yield X
        raise OSError("The disk has gone.")

    with pytest.warns(UserWarning, match="kept the moving averages. OSError: The disk"):
        saved = checkpointed(averaged_model(), X[:32], sn.Recalibrate(failing(), 1), tmp_path)
    assert_suits(saved[0], X)
    assert not np.allclose(saved[0][0], saved[1][0])


def test_a_run_that_diverges_can_still_go_back_to_its_best_weights():
    def spoil(epoch, logs):
        if epoch == 1:
            model.set_weights([w * np.nan for w in model.get_weights()])

    model = averaged_model()
    model.compile("sgd", "mse")
    best = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=spoil), best, sn.Recalibrate(X)]
    assert model.fit(X, X, epochs=3, callbacks=callbacks, verbose=0).epoch == [0, 1]
    assert_suits(model.get_weights(), X)
