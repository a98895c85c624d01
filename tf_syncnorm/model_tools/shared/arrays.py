"""Reads data that is given as arrays of samples, which may be nested in lists, tuples and dicts.

As in `fit`, an array may be NumPy's, a tensor, a pandas frame, a SciPy matrix or an HDF5 dataset.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.models import Layer


def is_arrays(data: Any) -> bool:
    """Whether `data` holds samples, and not batches."""
    return isinstance(data, list | tuple | dict) or hasattr(data, "shape")


def samples(arrays: Any, count: int) -> Iterator[Any]:
    """`count` samples, evenly spaced from the first to the last. Each has a row of every array."""
    leaves = [a for a in tf.nest.flatten(indexable(arrays)) if a is not None and len(a.shape)]
    lengths = [leaf.shape[0] for leaf in leaves]
    for place in np.linspace(0, 1, count) if all(lengths) else ():
        rows = (np.array([int(place * (n - 1))]) for n in lengths)
        yield list(map(take_rows, leaves, rows))


def indexable(data: Any) -> Any:
    """`data`, with leaves that can be indexed by rows."""
    if isinstance(data, dict):
        return {key: indexable(value) for key, value in data.items()}
    if isinstance(data, list) and not any(hasattr(a, "shape") for a in tf.nest.flatten(data)):
        return np.asarray(data)
    if isinstance(data, list | tuple):
        return (list if isinstance(data, list) else tuple)(map(indexable, data))
    if hasattr(data, "iloc"):
        return data.to_numpy()
    if hasattr(data, "tocsr"):
        return data.tocsr()
    return data if data is None or hasattr(data, "shape") else np.asarray(data)


def take_rows(arrays: Any, rows: np.ndarray) -> Any:
    """Those `rows` of each array in the nest `arrays`, in the given order."""

    def take(array: Any) -> Any:
        if isinstance(array, tf.SparseTensor):
            # `tf.gather` takes no sparse tensor, so each row is sliced out. The empty slice at the
            # start gives `tf.sparse.concat` an input even if there are no rows.
            rest = array.shape[1:].as_list()
            cuts = [(0, 0), *((row, 1) for row in rows)]
            parts = [tf.sparse.slice(array, [i] + [0] * len(rest), [n, *rest]) for i, n in cuts]
            return tf.sparse.concat(0, parts)
        if tf.is_tensor(array):
            return tf.gather(array, rows)
        # An HDF5 dataset takes indices only in ascending order. So we read the rows in that order,
        # and then put them into the one that was asked for.
        return None if array is None else array[np.sort(rows)][rows.argsort().argsort()]

    return tf.nest.map_structure(take, arrays)


def to_tensor(model: Layer, array: Any) -> Any:
    """`array` as a tensor. NumPy's float64 becomes Keras's `floatx`, except for a float64 model."""
    if array is None or tf.is_tensor(array):
        return array
    array = array.toarray() if hasattr(array, "toarray") else np.asarray(array)
    narrow = array.dtype == "float64" and model.compute_dtype != "float64"
    return tf.convert_to_tensor(array.astype(keras.backend.floatx()) if narrow else array)
