"""Turns the kinds of data that `fit` takes into each replica's inputs, batch by batch."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat import models as compat

BATCH_SIZE = 32


def batches(
    model: compat.Layer, data: Any, steps: int | None, strategy: tf.distribute.Strategy
) -> tuple[Iterator[Any], int | None]:
    """The model's inputs for `strategy.run`, and their number if that is known."""
    source: Iterable[Any]
    count: int | None = None
    endless = False
    if isinstance(data, tf.data.Dataset | tf.distribute.DistributedDataset):
        if isinstance(data, tf.data.Dataset):
            size = int(data.cardinality())
            count, endless = size if size >= 0 else None, size == tf.data.INFINITE_CARDINALITY
            data = strategy.experimental_distribute_dataset(data)
        else:
            endless = data.cardinality == tf.data.INFINITE_CARDINALITY
        source = map(_inputs, data)
    else:
        if isinstance(data, compat.Batches):
            with contextlib.suppress(NotImplementedError, TypeError):
                count = len(data)
            endless = count is None
            indices = itertools.count() if count is None else range(count)
            source = (_python_inputs(model, data[i]) for i in indices)
        elif is_arrays(data):
            source, count = _slices(model, data)
        elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
            source = (_python_inputs(model, batch) for batch in data)
        else:
            raise TypeError(
                "`data` must be arrays, a `tf.data.Dataset`, a `PyDataset` or a generator of "
                f"batches. Received: data={data!r}"
            )
        source = (shard(x, strategy) for x in source)
    if endless and steps is None:
        raise ValueError("`data` never ends: say how many batches to use. Received: steps=None")
    return itertools.islice(source, steps), min(filter(None, (count, steps)), default=None)


def is_arrays(data: Any) -> bool:
    """Whether `data` holds samples, which are read in batches of `BATCH_SIZE`."""
    return isinstance(data, list | tuple | dict) or hasattr(data, "shape")


def shard(x: Any, strategy: tf.distribute.Strategy) -> Any:
    """Gives each replica its rows of the batch `x`."""
    x = tf.nest.map_structure(_tensor, x)
    if strategy.num_replicas_in_sync == 1:
        return x

    def own(context: Any) -> Any:
        size = -(-tf.nest.flatten(x)[0].shape[0] // context.num_replicas_in_sync)
        return _rows(x, context.replica_id_in_sync_group * size, size)

    return strategy.experimental_distribute_values_from_function(own)


def _slices(model: compat.Layer, data: Any) -> tuple[Iterator[Any], int]:
    listed = isinstance(data, list) and all(hasattr(a, "shape") for a in tf.nest.flatten(data))
    if listed or isinstance(data, tuple):
        _refuse_batches(model, data)
        if (len(data) == 1 and not listed) or _has_targets(model, data):
            data = data[0]
    if isinstance(data, list) and not any(hasattr(a, "shape") for a in tf.nest.flatten(data)):
        data = np.asarray(data)
    data = tf.nest.map_structure(lambda a: a.to_numpy() if hasattr(a, "iloc") else a, data)
    shapes = [tuple(getattr(a, "shape", ())) for a in tf.nest.flatten(data)]
    if not all(shapes) or len({shape[0] for shape in shapes}) != 1:
        raise ValueError(
            f"`data` must hold arrays with the same number of samples. Received: shapes {shapes}"
        )
    starts = range(0, shapes[0][0], BATCH_SIZE)
    return (_rows(data, start, BATCH_SIZE) for start in starts), len(starts)


def _refuse_batches(model: compat.Layer, data: Any) -> None:
    """Keras would take the first of several batches for the input, and drop the others."""
    specs = compat.input_specs(model)
    if isinstance(data, list) and data and isinstance(data[0], tuple):
        unclear = True
    elif specs is None or not _has_targets(model, data):
        unclear = False
    else:
        # Only the shapes can tell [x, y] from two batches.
        forms = [[np.shape(a)[1:] for a in tf.nest.flatten(entry)] for entry in data[1:]]
        wanted = [spec.shape[1:] for spec in tf.nest.flatten(specs)]
        like_inputs = any(
            len(form) == len(wanted) and all(map(tf.TensorShape.is_compatible_with, wanted, form))
            for form in forms
        )
        unclear = len(data) > 3 or (isinstance(data, list) and like_inputs)
    if unclear:
        raise ValueError(
            "A list holds one array for each input of the model, and a tuple is (x, y) or (x, y, "
            "sample_weight). For a list of batches, pass `iter(data)`. "
            f"Received: a {type(data).__name__} of {len(data)}"
        )


def _inputs(batch: Any) -> Any:
    """The x of x, (x,), (x, y) or (x, y, sample_weight)."""
    return batch[0] if isinstance(batch, tuple) and batch else batch


def _python_inputs(model: compat.Layer, batch: Any) -> Any:
    """As `_inputs`, where a list may hold either the model's inputs or [x, y]."""
    return batch[0] if isinstance(batch, list) and _has_targets(model, batch) else _inputs(batch)


def _has_targets(model: compat.Layer, data: Any) -> bool:
    specs = compat.input_specs(model)
    if specs is None:
        return isinstance(data, tuple)
    return len(tf.nest.flatten(data)) > len(tf.nest.flatten(specs))


def _rows(x: Any, start: int, size: int) -> Any:
    return tf.nest.map_structure(lambda array: array[start : start + size], x)


def _tensor(array: Any) -> Any:
    if tf.is_tensor(array):
        return array
    return tf.convert_to_tensor(array.toarray() if hasattr(array, "toarray") else np.asarray(array))
