"""`sn.prepare` in one process. tests/support/workers/fit.py has it on several workers."""

import types

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.fitting import (
    Y,
    accumulating,
    assert_an_overflow_on_the_last_replica_skips_the_step,
    assert_fits_like_one_device,
    assert_same_logs,
    assert_saves_no_trace,
    data,
    network,
)
from tests.support.helpers import (
    KERAS_3,
    assert_same_weights,
    keras,
    keras_3_before,
)
from tests.support.small_models import Gan, X, chain, dataset, layers
from tf_syncnorm.backends.horovod import private_step
from tf_syncnorm.model_tools.prepare import private_fit
from tf_syncnorm.model_tools.shared import private_fitting

keras_3 = pytest.mark.skipif(not KERAS_3, reason="Keras 2 has no `gradient_accumulation_steps`.")


@keras_3
@pytest.mark.parametrize(
    "optimizer",
    [
        accumulating,
        lambda: keras.optimizers.LossScaleOptimizer(accumulating()),
        lambda: keras.optimizers.Nadam(0.01, clipnorm=0.05),
    ],
    ids=["all options", "loss scale", "only clipped"],
)
def test_accumulated_and_clipped_gradients_match_one_device(mirrored, optimizer):
    assert_fits_like_one_device(mirrored(2), optimizer)


@keras_3
def test_accumulation_takes_sparse_gradients_and_missing_ones(mirrored):
    def trained():
        start = keras.initializers.RandomNormal(seed=1)
        model = chain(layers.Embedding(5, 2, embeddings_initializer=start), shape=())
        model.layers[0]._trainable_variables.append(keras.Variable(1.0))
        model.compile(keras.optimizers.SGD(0.5, gradient_accumulation_steps=2), "mse")
        with pytest.warns(UserWarning, match="Gradients do not exist"):
            sn.prepare(model).fit(np.arange(16) % 5, Y[:16], 4, shuffle=False, verbose=0)
        return model

    with mirrored(2).scope():
        model = trained()
    assert_same_weights(model, trained())


@keras_3
def test_a_model_without_call_has_its_own_optimizer_and_late_metrics_mended(mirrored):
    class Scored(Gan):
        def train_step(self, batch):
            super().train_step(batch)
            self._compile_metrics.update_state(batch[0], 0 * batch[0])
            return self.get_metrics_result()

    def trained():
        model = Scored()
        model.own_optimizer = keras.optimizers.SGD(0.1, gradient_accumulation_steps=2)
        sn.prepare(model).compile(metrics=["mae"])
        return model, model.fit(dataset(X[:32], 8), verbose=0).history

    with mirrored(2).scope():
        model, logs = trained()
    reference, wanted = trained()
    assert_same_logs(logs, wanted | {"mae": [abs(X[:32]).mean()]})
    assert_same_weights(model, reference)


@keras_3
@pytest.mark.parametrize("place", ["a part", "a plain object", "a closure"])
def test_an_optimizer_is_mended_wherever_the_step_finds_it(mirrored, place):
    def make():
        optimizer, net = keras.optimizers.SGD(0.5, clipnorm=0.05), network()
        enclosed = optimizer if place == "a closure" else None

        class Trainer(keras.Model):
            def train_step(self, batch):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_sum((self.net(batch[0], training=True) - batch[1]) ** 2)
                used = enclosed or self.tools.optimizers.get("net") or self.net.optimizer
                weights = self.net.trainable_weights
                used.apply(tape.gradient(loss, weights), weights)
                return {"loss": loss}

        model = Trainer()
        held = {"net": optimizer} if place == "a plain object" else {}
        model.net, model.tools = net, types.SimpleNamespace(optimizers=held)
        if place == "a part":
            net.compile(optimizer, "mse")
        model.compile()
        return model

    with mirrored(2).scope():
        model = make()
    assert "clips each replica's part" in "".join(sn.check(model).findings)
    assert sn.check(sn.prepare(model)).ok
    reference = make()
    for each in model, reference:
        each.fit(data(24), verbose=0)
    assert_same_weights(model.net, reference.net, 2e-5)


def test_an_overflow_on_one_replica_skips_the_step_on_all(mirrored):
    assert_an_overflow_on_the_last_replica_skips_the_step(mirrored(2))


@keras_3
def test_check_finds_what_fit_needs_prepare_for(mirrored):
    with mirrored(2).scope():
        model = network()
        model.compile("sgd", "mse")
        assert sn.check(model).ok != keras_3_before(10)
        for words, optimizer in {
            "`gradient_accumulation_steps` fails": accumulating(),
            "clips each": keras.optimizers.SGD(clipvalue=1.0),
            "overflow": keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD()),
        }.items():
            model.compile(optimizer, "mse")
            (finding,) = sn.check(model).findings
            assert words in finding and "sn.prepare(model)" in finding
    assert sn.check(sn.prepare(model)).ok


def test_nothing_changes_where_nothing_is_needed(mirrored):
    with mirrored(1 if KERAS_3 else 2).scope():
        mirror = network()
    for model in network(), mirror:
        before = dict(vars(model))
        assert sn.prepare(model) is model
        assert vars(model) == before
    with pytest.raises(TypeError, match="model=<.*Dense"):
        sn.prepare(layers.Dense(1))


def test_saved_files_hold_no_trace(mirrored, tmp_path):
    assert_saves_no_trace(mirrored(2), tmp_path)


def test_the_place_at_which_fit_resumes_can_be_read_moved_and_forgotten(tmp_path):
    model, places = chain(layers.Dense(2)), []
    model.compile("adam", "mse")

    def skip_two_epochs(logs):
        private_fit.create_variables(model)
        places.append((private_fit.resumes_at(model), len(private_fitting.variables(model))))
        private_fit.resume_at(model, [2] if KERAS_3 else [1, -1])

    callbacks = [
        keras.callbacks.BackupAndRestore(str(tmp_path / "backup")),
        keras.callbacks.LambdaCallback(on_train_begin=skip_two_epochs),
    ]
    assert model.fit(data(8), epochs=3, callbacks=callbacks, verbose=0).epoch == [2]
    assert places == [([0] if KERAS_3 else [-1, -1], len(private_fitting.variables(model)))]
    private_fit.forget_resuming(model)
    assert model.fit(data(8), verbose=0).epoch == [0]


@pytest.mark.skipif(KERAS_3, reason="Only Keras 2 has the legacy optimizers.")
def test_the_variables_of_a_legacy_optimizer_are_created_before_its_first_step():
    model = chain(layers.Dense(2))
    model.compile(keras.optimizers.legacy.Adam(), "mse")
    private_fit.create_variables(model)
    assert len(model.optimizer.variables()) == 5


def test_a_layer_can_tell_that_it_runs_in_the_stock_train_step():
    seen = []
    model = chain(layers.Lambda(lambda x: (seen.append(private_step.model_in_stock_step()), x)[1]))
    model.add(layers.Dense(2))
    model.compile("sgd", "mse")
    model.train_on_batch(X, Y)
    assert (seen[0], seen[-1]) == (None, model)


@pytest.mark.skipif(KERAS_3, reason="Keras 3 always waits for the logs.")
def test_a_quiet_callback_does_not_make_keras_wait_for_the_logs():
    class Quiet(private_fitting.QuietCallback):
        def on_train_batch_end(self, batch, logs=None):
            self.loss = logs["loss"]

    listed = keras.callbacks.CallbackList([quiet := Quiet(keras.Model())])
    listed.on_train_batch_begin(0)
    listed.on_train_batch_end(0, {"loss": tf.ones(())})
    assert tf.is_tensor(quiet.loss)
