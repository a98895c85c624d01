"""What a prepared `fit` reads and writes on 2 workers. Each sample is its own number."""

import random
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, keras, keras_3_before
from tests.support.workers import checks
from tf_syncnorm.model_tools.shared.job import Job

COUNT = 40
IDS = np.arange(COUNT, dtype="f4")[:, None]
Dataset = tf.data.Dataset


class Run:
    """A prepared model that notes the samples which this worker trains on, epoch by epoch."""

    def __init__(self, world):
        self.world, self.seen = world, []
        run = self

        class Notes(keras.layers.Layer):
            def call(self, x, training=None):
                if training:
                    tf.numpy_function(lambda own: run.seen[-1].extend(own.ravel()), [x], [])
                return x

        with world.strategy.scope():
            parts = Notes(), sn.SyncBatchNormalization()
            self.model = sn.prepare(keras.Sequential([keras.Input([1]), *parts]))
            self.model.compile("sgd", "mse")

    def fit(self, *data, callbacks=(), **options):
        self.seen.clear()
        begin = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: self.seen.append([]))
        self.model.fit(*data, epochs=2, callbacks=[begin, *callbacks], verbose=0, **options)

    def assert_sees_each_sample_once(self, *data, **options):
        self.fit(*data, **options)
        own = [np.bincount(np.rint(ids).astype(int), minlength=COUNT) for ids in self.seen]
        counts = Job(self.world.strategy, "strategy", "test").total(np.array(own, "f8"), "counts")
        np.testing.assert_equal(counts, np.ones((2, COUNT)))

    def assert_refuses(self, words, *data, **options):
        with pytest.raises(ValueError, match=f"in the same order.*{words}"):
            self.fit(*data, **options)
        assert not self.seen


class Batches(keras.utils.Sequence):
    """It shuffles between epochs, as most do, and adds noise."""

    def __init__(self, generator=np.random, **options):
        super().__init__(**options)
        self.generator, self.rows = generator, np.arange(COUNT)

    def __len__(self):
        return COUNT // 8

    def __getitem__(self, index):
        ids = IDS[self.rows[8 * index :][:8]]
        return ids + np.random.uniform(0, 0.1, ids.shape).astype("f4"), ids

    def on_epoch_end(self):
        if self.generator:
            self.generator.shuffle(self.rows)


def pairs(ids=IDS):
    return Dataset.from_tensor_slices((ids, ids))


def noisy(*pair):
    return tuple(x + tf.random.uniform([1], 0, 0.1) for x in pair)


def from_files(folder, order=range(4), shuffle=1):
    paths = [folder / f"{index}.txt" for index in order]
    for index, path in zip(order, paths, strict=True):
        path.write_text("\n".join(map(str, range(index, COUNT, 4))))
    names = Dataset.from_tensor_slices(list(map(str, paths))).shuffle(shuffle)
    lines = names.interleave(tf.data.TextLineDataset).shuffle(COUNT)
    return lines.map(lambda line: (tf.strings.to_number([line]),) * 2).batch(8)


def fit_sees_each_sample_once_or_refuses(world):
    # As in two programs that set no seed.
    random.seed(world.rank), np.random.seed(world.rank), tf.random.set_seed(None)
    run, folder = Run(world), world.folder / f"files_of_{world.rank}"
    folder.mkdir()

    run.assert_sees_each_sample_once(IDS, IDS, batch_size=8)
    assert run.seen[0] != sorted(run.seen[0])
    assert tf.compat.v1.get_seed(None) == (None, None)
    run.assert_sees_each_sample_once(Batches())
    assert set(np.rint(run.seen[0])) != set(np.rint(run.seen[1]))
    if KERAS_3:
        run.assert_sees_each_sample_once(Batches(workers=2), validation_data=Batches(workers=2))
        run.fit(Batches(None), steps_per_epoch=3, shuffle=False)
        assert [np.rint(ids[::4]).tolist() for ids in run.seen] == [
            [8 * batch + 4 * world.rank for batch in epoch] for epoch in ([0, 1, 2], [3, 4, 0])
        ]
    run.assert_sees_each_sample_once(pairs().map(noisy).shuffle(COUNT, seed=1).batch(8))
    run.assert_sees_each_sample_once(from_files(folder, shuffle=4))
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    own = pairs().shard(2, world.rank).shuffle(COUNT).batch(4).with_options(options)
    with pytest.raises(ValueError, match="repeat it and pass `steps_per_epoch`"):
        run.fit(own)
    run.assert_sees_each_sample_once(own.repeat(), steps_per_epoch=10)
    own = world.strategy.distribute_datasets_from_function(lambda _: own.repeat())
    if keras_3_before(9):
        with pytest.raises(ValueError, match="Unrecognized data type"):
            run.fit(own, steps_per_epoch=5)
    else:
        run.assert_sees_each_sample_once(own, steps_per_epoch=5)

    unseeded, mixed = pairs().shuffle(COUNT).batch(8), np.random.permutation(IDS)
    run.assert_refuses("no seed", unseeded)
    run.assert_refuses("no seed", world.strategy.experimental_distribute_dataset(unseeded))
    run.assert_refuses("different ones", pairs().batch(8).shuffle(2, seed=world.rank + 1))
    run.assert_refuses("no seed", pairs().batch(8), validation_data=unseeded)
    run.assert_refuses("deterministic", pairs().map(noisy, 2, deterministic=False).batch(8))
    run.assert_refuses("first samples", mixed, mixed)
    run.assert_refuses("first samples", pairs(mixed).map(noisy).batch(8))
    run.assert_refuses("first samples", pairs(IDS[: COUNT - 8 * world.rank]).batch(1))
    run.assert_refuses("first samples", from_files(folder, np.roll(range(4), world.rank)))
    run.assert_refuses("first samples", Batches(np.random.default_rng(world.rank)))
    run.assert_refuses("generator", ((IDS, IDS) for _ in range(2)))
    for tool in run.model.evaluate, lambda data: sn.recalibrate(run.model, data):
        with pytest.raises(ValueError, match="no seed"):
            tool(unseeded)
    assert "no seed" in "".join(sn.check(run.model, unseeded).findings)


def each_fit_of_a_seeded_program_has_another_order(world):
    tf.random.set_seed(3)
    run = Run(world)
    # Keras 3.16 orders arrays by the number of the epoch alone, on one device too.
    for data in [(Batches(None),), *([] if KERAS_3 else [(IDS, IDS)])]:
        run.fit(*data)
        first = np.rint(run.seen).tolist()
        run.fit(*data)
        assert np.rint(run.seen).tolist() != first


def callbacks_write_their_files_once(world):
    run, folder = Run(world), world.folder / "logs"
    folder.mkdir(exist_ok=True)
    log = keras.callbacks.CSVLogger(str(folder / "log.csv"), append=True)
    board = keras.callbacks.TensorBoard(str(folder), write_graph=False)
    # Without the package `tensorboard`, TensorFlow can open an event file but write no scalar.
    with mock.patch("tensorflow.summary.scalar"), mock.patch.object(tf.compat.v2.summary, "scalar"):
        run.fit(pairs().batch(8), callbacks=[log, board])
    assert [line[0] for line in (folder / "log.csv").read_text().split()] == ["e", "0", "1"]
    assert len(list(folder.glob("train/events*"))) == 1
    assert log.filename == str(folder / "log.csv")


CHECKS = checks.named(
    fit_sees_each_sample_once_or_refuses,
    each_fit_of_a_seeded_program_has_another_order,
    callbacks_write_their_files_once,
)
