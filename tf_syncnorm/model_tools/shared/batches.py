"""Reads the kinds of data that `fit` takes as `fit` does, and gives each replica its share."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers import arguments
from tf_syncnorm.model_tools.shared import arrays, private_calls, unpacking
from tf_syncnorm.model_tools.shared.job import Job

BATCH_SIZE = 32
SURVEYED = 50  # The most batches that `check` reads.
_DATASETS = (tf.data.Dataset, tf.distribute.DistributedDataset)


class Source(NamedTuple):
    """The data that a tool was given, and how to read it.

    Attributes:
        data: Arrays, a `tf.data` dataset, a `PyDataset` or an iterable of batches.
        steps: The most batches to read, or None for all.
        batch_size: The size of the batches into which arrays are cut.
        whole: True keeps all of a batch, as `train_step` would get it. False keeps only the inputs.
    """

    data: Any
    steps: int | None
    batch_size: int = BATCH_SIZE
    whole: bool = False

    def check(self) -> None:
        """Refuses what it can without reading the data."""
        data, steps, batch_size, _ = self
        arguments.check_count("steps", steps)
        arguments.check_count("batch_size", batch_size)
        if isinstance(data, str | bytes) or not (
            arrays.is_arrays(data) or isinstance(data, (*_DATASETS, keras.utils.Sequence, Iterable))
        ):
            raise TypeError(
                "`data` must be arrays, a `tf.data.Dataset`, a `PyDataset` or a generator of "
                f"batches. Received: data={data!r}"
            )
        if batch_size not in (BATCH_SIZE, None) and not arrays.is_arrays(data):
            raise ValueError(
                f"`batch_size` is for arrays. A {type(data).__name__} comes in batches of its "
                f"own, so leave it out. Received: batch_size={batch_size}"
            )
        if length(data) == tf.data.INFINITE_CARDINALITY and steps is None:
            raise ValueError("`data` never ends: say how many batches to use. Received: steps=None")

    def read(self, model: Layer, job: Job, verbose: int) -> Iterator[tuple[Any, bool]]:
        """Yields (batch for `strategy.run`, whether it counts), while any process has data.

        The layers' collectives need every process, so one that stopped early would leave the others
        waiting for ever. Before each step, the processes therefore tell each other how they stand.
        One that has run out repeats a batch as a filler, which does not count. One whose data has
        failed says so before it raises, so that the others raise too.
        """
        own, x = self._own(model, job.strategy, verbose if 0 in job.ranks else 0), None
        while True:
            failure, batch = None, None
            try:
                if (batch := next(own, None)) is not None:
                    x = batch
                elif x is None and not self.whole:
                    x = _blank(model, job.strategy)
            except BaseException as error:
                failure = error
            flags = np.array([batch is not None, failure is not None, x is None], "float64")
            busy, failed, idle = job.total(flags, "step")
            if failure is not None:
                raise failure
            if failed:
                raise RuntimeError(
                    "Another rank failed to read its `data`, so nothing was changed."
                )
            if not busy:
                return
            if idle:
                raise ValueError(
                    "`data` is empty on some rank, and the shape of a batch is not fully known. "
                    "Give every rank at least one batch."
                )
            yield x, batch is not None

    def _own(self, model: Layer, strategy: tf.distribute.Strategy, verbose: int) -> Iterator[Any]:
        """This process's batches, each split among its replicas. It also draws the progress bar."""
        self.check()
        data, count, distributed = self.data, length(self.data), isinstance(self.data, _DATASETS)
        if isinstance(data, keras.utils.Sequence):
            source = _epoch(data, count, self.steps)
        else:
            if distributed:
                data = _distributed(model, data, strategy)
            elif arrays.is_arrays(data):
                data, count = self._slices(model)
            source = itertools.islice(data, self.steps)
        known = min((n for n in (count, self.steps) if n and n > 0), default=None)
        progress, done = keras.utils.Progbar(known, verbose=verbose), 0
        for done, batch in enumerate(source, 1):
            yield self._part(batch) if distributed else _share(self._ready(model, batch), strategy)
            progress.update(done, finalize=False)
        if done:
            progress.target = done
            progress.update(done, finalize=True)

    def _part(self, batch: Any) -> Any:
        """What the tool needs of a batch: all of it, or the `x` of a tuple (x, y, ...)."""
        return batch[0] if isinstance(batch, tuple) and batch and not self.whole else batch

    def _ready(self, model: Layer, batch: Any) -> Any:
        """A batch from Python code, preprocessed and turned into tensors."""
        if isinstance(batch, list) and unpacking.lists_targets(model, batch):
            batch = tuple(batch)
        if unpacking.preprocesses(model):
            batch = model.preprocess_samples(*(batch if isinstance(batch, tuple) else [batch]))
        return tf.nest.map_structure(
            lambda array: arrays.to_tensor(model, array), self._part(batch)
        )

    def _slices(self, model: Layer) -> tuple[Iterator[Any], int]:
        """The arrays in `data`, shuffled and cut into batches, and the number of those."""
        data = arrays.indexable(self.data)
        if not (self.whole or unpacking.preprocesses(model)):
            data = (unpacking.inputs_among(model, data),)
        elif isinstance(data, list):
            unpacking.refuse_batches(model, data)
        shapes = [tuple(a.shape) for a in tf.nest.flatten(data) if a is not None]
        if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
            raise ValueError(
                "`data` must hold arrays with the same number of samples. "
                f"Received: shapes {shapes}"
            )
        order, size = _shuffled(shapes[0][0]), self.batch_size or BATCH_SIZE
        starts = range(0, len(order), size)
        return (arrays.take_rows(data, order[i : i + size]) for i in starts), len(starts)


def is_dataset(data: Any) -> bool:
    return isinstance(data, _DATASETS)


def in_order(data: Any) -> Iterator[Any]:
    """The batches of a `PyDataset`, without running its epoch hooks, which may shuffle it."""
    count = length(data)
    return map(data.__getitem__, itertools.count() if count < 0 else range(count))


def is_known_to_end(data: Any) -> bool:
    return arrays.is_arrays(data) or length(data) >= 0


def _share(batch: Any, strategy: tf.distribute.Strategy) -> Any:
    """Gives each replica its rows of the tensors in `batch`."""
    if strategy.num_replicas_in_sync == 1:
        return batch
    rows = np.arange(tf.nest.flatten(batch)[0].shape[0])

    def own(context: Any) -> Any:
        size = -(-len(rows) // context.num_replicas_in_sync)
        return arrays.take_rows(batch, rows[context.replica_id_in_sync_group * size :][:size])

    return strategy.experimental_distribute_values_from_function(own)


def _blank(model: Layer, strategy: tf.distribute.Strategy) -> Any:
    """A filler batch of zeros for a process with no data, or None if its shape is not known."""
    specs = private_calls.input_specs(model)
    if specs is None or not all(s.shape[1:].is_fully_defined() for s in tf.nest.flatten(specs)):
        return None
    x = tf.nest.map_structure(lambda s: tf.zeros([s.shape[0] or 1, *s.shape[1:]], s.dtype), specs)
    return _share(x, strategy)


def length(data: Any) -> int:
    """The number of batches, in the terms of `tf.data.Dataset.cardinality`."""
    if isinstance(data, _DATASETS):
        return int(data.cardinality() if isinstance(data, tf.data.Dataset) else data.cardinality)
    if not isinstance(data, keras.utils.Sequence):
        return tf.data.UNKNOWN_CARDINALITY
    with contextlib.suppress(NotImplementedError, TypeError):
        count = data.num_batches if hasattr(type(data), "num_batches") else len(data)
        if count is not None:
            return count
    return tf.data.INFINITE_CARDINALITY


def _shuffled(count: int) -> np.ndarray:
    """A random order of `count` items. The seed is fixed, so that all workers get the same."""
    return np.random.default_rng(0).permutation(count)


def _distributed(model: Layer, data: Any, strategy: tf.distribute.Strategy) -> Any:
    """The dataset `data`, preprocessed, and distributed over the replicas if it is not yet."""
    if isinstance(data, tf.data.Dataset):
        data = data.map(model.preprocess_samples) if unpacking.preprocesses(model) else data
        return strategy.experimental_distribute_dataset(data)
    if unpacking.preprocesses(model):
        raise ValueError(
            f"The preprocessor of '{model.name}' cannot run on a distributed dataset. Pass the "
            "`tf.data.Dataset` itself, as you do to `fit`."
        )
    return data


def _epoch(data: Any, count: int, steps: int | None) -> Iterator[Any]:
    """The batches of one epoch of a `PyDataset`, in a shuffled order.

    Both epoch hooks run, as in `fit`, since the class may shuffle its samples in either.
    """
    getattr(data, "on_epoch_begin", lambda: None)()
    indices = (range(steps or 0) if count < 0 else _shuffled(count).tolist())[:steps]
    yield from (data[index] for index in indices)
    data.on_epoch_end()
