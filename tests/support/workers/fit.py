"""`sn.prepare` on 2 workers. They train, are killed, and start again."""

import functools
import shutil
import time

import numpy as np
import pytest

import tf_syncnorm as sn
from tests.support import fitting
from tests.support.advised import follow
from tests.support.findings import saying
from tests.support.fitting import Y, assert_same_logs, data, network
from tests.support.helpers import KERAS_3, assert_same_weights, keras, stock_batch_norm
from tests.support.small_models import Gan, X, dataset, layers
from tests.support.workers import checks, feeding, recalibrate
from tf_syncnorm._compat.weights import copies
from tools import fork

EPOCHS, STOPS_IN = 4, 2
_unbroken = {}


def fit_evaluate_and_predict_match_one_device(world):
    """The last batch of 41 samples leaves three replicas empty."""
    optimizer = fitting.accumulating if KERAS_3 else lambda: keras.optimizers.Adam(0.05)
    model, reference = fitting.assert_fits_like_one_device(
        world.strategy, optimizer, validation_data=data(41)
    )
    quiet = {"verbose": 0, "batch_size": 6}
    logs, wanted = (m.evaluate(X, Y, return_dict=True, **quiet) for m in (model, reference))
    predictions = model.predict(X, **quiet), model.predict(data(41), verbose=0)
    assert_same_logs(logs, wanted)
    np.testing.assert_allclose(predictions, [reference(X)] * 2, atol=1e-4)


def each_output_has_its_own_loss_with_several_steps_at_a_time(world):
    with world.strategy.scope():
        x = keras.Input([3])
        outputs = {name: layers.Dense(2, name=name)(x) for name in "ab"}
        model = sn.prepare(keras.Model(x, outputs))
        model.compile("sgd", dict.fromkeys("ab", "mse"), steps_per_execution=4)
    logs = model.evaluate(X, {"a": Y, "b": -Y}, 8, verbose=0, return_dict=True)
    a, b = (np.mean((model(X)[name] - y) ** 2) for name, y in [("a", Y), ("b", -Y)])
    assert_same_logs(logs, {"loss": a + b, "a_loss": a, "b_loss": b})


def an_overflow_on_one_worker_skips_the_step_on_both(world):
    fitting.assert_an_overflow_on_the_last_replica_skips_the_step(world.strategy)


def saved_files_hold_no_trace(world):
    folder = world.folder / f"saved_by_{world.rank}"
    folder.mkdir()
    fitting.assert_saves_no_trace(world.strategy, folder)


def check_finds_the_need_for_prepare_and_weights_that_differ(world):
    with world.strategy.scope():
        model = network()
        for_a_loop = sn.check(model)
        model.compile("sgd", "mse")
    plain, prepared = sn.check(model), sn.check(sn.prepare(model))
    if world.rank:
        model.set_weights([w + (i == 0) for i, w in enumerate(model.get_weights())])
    different = sn.check(model)
    assert for_a_loop.ok and saying("sn.prepare(model)", for_a_loop.advice)
    assert saying("sn.prepare(model)", plain.findings if KERAS_3 else plain.advice)
    assert prepared.ok and not prepared.advice
    assert saying("different trainable weights", different.findings)
    for report in for_a_loop, plain, different:
        follow(report, model)


def fit_starts_from_the_chiefs_weights_optimizer_and_epoch(world):
    with world.strategy.scope():
        model = sn.prepare(compiled())
    reference = compiled(stock_batch_norm)
    steps = []
    note = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: steps.append(logs))
    for each in model, reference:
        each.fit(data(8), callbacks=[note], verbose=0)
    if world.rank:
        model.optimizer.learning_rate = 1.0
        for variable in (*model.weights, *model.optimizer.variables):
            for copy in copies(variable):
                copy.assign(copy + 1)
    listed = keras.callbacks.CallbackList([], add_history=True, model=model)
    history = model.fit(data(), None, None, 3, 0, listed, initial_epoch=1 + world.rank)
    reference.fit(data(), epochs=2, verbose=0)
    assert_same_logs(*steps)
    assert history.epoch == [1, 2] and listed.callbacks == [history]
    assert_same_weights(model, reference, 2e-5)


def workers_whose_variables_differ_are_refused(world):
    with world.strategy.scope():
        model = sn.prepare(compiled())
        spare = keras.optimizers.SGD()
    model.spare = spare if world.rank else None
    with pytest.raises(ValueError, match="different variables"):
        model.fit(data(), verbose=0)


def compiled(norm=sn.SyncBatchNormalization):
    model = network(norm)
    model.compile(keras.optimizers.Adam(0.05), "mse", metrics=["mae"])
    return model


def gan():
    model = Gan()
    model.compile()
    return model


# The way to make a model, and each worker's folder.
JOBS = {
    "a_shared_folder": (compiled, ["shared", "shared"]),
    "a_folder_each": (compiled, ["own_0", "own_1"]),
    # Keras 2 restores its optimizer during the first step. Keras 3 backs up only what is built.
    **({} if KERAS_3 else {"a_gan": (gan, ["gan_0", "gan_1"])}),
    "a_new_machine": (compiled, ["copy_0", "empty"]),
    "a_new_chief": (compiled, ["bare", "copy_1"]),
}


def train(world, make, *callbacks):
    with world.strategy.scope():
        model = sn.prepare(make())
    batches = dataset(X[:40], 8) if make is gan else data()
    return model, model.fit(batches, epochs=EPOCHS, callbacks=list(callbacks), verbose=0)


def saving(world, job):
    folder = world.folder / JOBS[job][1][world.rank]
    return [
        keras.callbacks.ModelCheckpoint(str(folder / "last.weights.h5"), save_weights_only=True),
        keras.callbacks.BackupAndRestore(str(folder / "backup")),
    ]


def until_killed(job, world):
    class Wait(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.stops = epoch == STOPS_IN

        def on_train_batch_end(self, batch, logs=None):
            if self.stops and batch == 2:
                (world.folder / f"{job}.{world.rank}.waits").touch()
                time.sleep(600)

    train(world, JOBS[job][0], *saving(world, job), Wait())


def kill(job, folder, workers):
    while len(list(folder.glob(f"{job}.*.waits"))) < 2 and all(w.is_alive() for w in workers):
        time.sleep(0.05)
    for worker in workers:
        worker.kill()
        worker.join()


def resumes(job, world):
    make = JOBS[job][0]
    model, history = train(world, make, *saving(world, job))
    if make not in _unbroken:
        _unbroken[make] = train(world, make)
    unbroken, whole = _unbroken[make]
    first = 0 if job == "a_new_chief" else STOPS_IN
    assert history.epoch == list(range(first, EPOCHS))
    np.testing.assert_equal(model.get_weights(), unbroken.get_weights())
    assert_same_logs(history.history, {k: v[first:] for k, v in whole.history.items()})
    if job == "a_shared_folder":
        assert model.fit(data(), verbose=0).epoch == [0]


CHECKS = checks.named(
    fit_evaluate_and_predict_match_one_device,
    each_output_has_its_own_loss_with_several_steps_at_a_time,
    an_overflow_on_one_worker_skips_the_step_on_both,
    saved_files_hold_no_trace,
    check_finds_the_need_for_prepare_and_weights_that_differ,
    fit_starts_from_the_chiefs_weights_optimizer_and_epoch,
    workers_whose_variables_differ_are_refused,
)
RESUMES = {f"resumes_with_{job}": functools.partial(resumes, job) for job in JOBS}
ONE_DEVICE_EACH = (
    RESUMES | feeding.CHECKS | checks.named(recalibrate.the_tools_pool_the_data_of_workers)
)


def kill_and_resume(folder):
    def worker(run, rank):
        world = checks.World(folder, rank, 2)
        world.strategy = fork.multi_worker_strategy(devices=1, timeout=120)
        run(world)

    for job in list(JOBS)[:-2]:
        doomed = functools.partial(worker, functools.partial(until_killed, job))
        fork.workers(2, doomed, functools.partial(kill, job, folder))
    for name in "copy_0", "copy_1":
        shutil.copytree(folder / "own_0", folder / name)
    fork.workers(2, functools.partial(worker, lambda world: world.run(ONE_DEVICE_EACH)))
