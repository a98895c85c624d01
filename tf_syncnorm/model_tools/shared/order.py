"""Finds out whether the workers of a strategy read their data in the same order.

A strategy does not send data from one worker to another. Every worker reads each batch and keeps
its own rows, or reads the list of files and keeps its own files
(tensorflow/python/distribute/input_lib.py, `DistributedDataset`). If their orders differ, some
samples are used twice and others never, and nothing fails. So the workers compare the seeds of
their pipelines, and fingerprints of their first elements.
"""

import itertools
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat import keras
from tf_syncnorm.backends.identity import digest
from tf_syncnorm.backends.strategy.devices import spans_processes
from tf_syncnorm.model_tools.shared import arrays, batches, private_datasets
from tf_syncnorm.model_tools.shared.job import Job

# How many elements the workers compare, and how many values of each.
_ELEMENTS, _VALUES = 8, 4096
_Policy = tf.data.experimental.AutoShardPolicy


def fault(strategy: tf.distribute.Strategy, data: Any, argument: str) -> str | None:
    """Why the workers cannot share `data`, with the cure, or None if they can.

    This runs collectives, so every worker must call it. All get the same answer. `argument` is the
    name that the user knows `data` by.
    """
    if isinstance(data, tf.distribute.DistributedDataset):
        data = private_datasets.undistributed(data)
    if data is None or strategy.num_replicas_in_sync == 1 or not spans_processes(strategy):
        return None
    cause = _cause(Job(strategy, "strategy", "the comparison of the data"), data)
    return cause and (
        f"Each worker keeps its own part of `{argument}`, so all must read it in the same order, "
        f"or some samples are used twice and others never. But {cause}. Or give each worker "
        "samples of its own, with `strategy.distribute_datasets_from_function`, which `fit` takes "
        "on Keras 2 and from Keras 3.9 on."
    )


def require(strategy: tf.distribute.Strategy, data: Any, argument: str) -> None:
    """Raises the `fault` of `data`, if it has one."""
    if why := fault(strategy, data, argument):
        raise ValueError(why)


def _cause(job: Job, data: Any) -> str | None:
    """What makes the workers' orders differ, as a clause for the message of `fault`, or None."""
    parts: list[Iterable[Any]]
    if isinstance(data, tf.data.Dataset):
        policy = data.options().experimental_distribute.auto_shard_policy
        if policy in (_Policy.OFF, _Policy.HINT):  # The user has said how to shard it.
            return None
        if policy != _Policy.DATA and _is_split_by_files(job.strategy, data):
            # TensorFlow splits the list of files at its source, ahead of any shuffle. So only the
            # sources need to agree.
            parts = private_datasets.sources(data)
        elif cause := _in_pipeline(job, data):
            return cause
        else:
            parts = private_datasets.repeatable_parts(data)
    elif arrays.is_arrays(data):
        parts = [arrays.samples(data, _ELEMENTS)]
    elif isinstance(data, keras.utils.Sequence):
        parts = [batches.in_order(data)]
    elif isinstance(data, Iterator):
        return (
            "a generator can be read only once, and Keras reads ahead by chance. Pass a "
            "`PyDataset`, or use `tf.data.Dataset.from_generator`"
        )
    else:
        parts = [data] if isinstance(data, Iterable) else []
    fingerprints = list(map(_fingerprints, parts))
    # An all-reduce needs tensors of one size, so the workers first compare the shapes.
    layout = digest(batches.length(data), *(own.shape for own in fingerprints))
    if job.agrees(layout, "layout") and all(
        _same_samples(job, own) for own in fingerprints if own.size
    ):
        return None
    return (
        "the workers' first samples, or their numbers of samples, differ. Make it from the same "
        "data with the same seeds on every worker"
    )


def _is_split_by_files(strategy: tf.distribute.Strategy, dataset: tf.data.Dataset) -> bool:
    """Whether the strategy would give each worker files of its own, and not rows of each batch.

    TensorFlow decides that as it rewrites the pipeline, so we find out by asking it to split by
    files. A failed attempt logs an error that would alarm the user, so we make none if no file is
    read.
    """
    if not private_datasets.has_reader(dataset):
        return False
    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = _Policy.FILE
    try:
        strategy.experimental_distribute_dataset(dataset.with_options(options))
    except tf.errors.NotFoundError:
        return False
    return True


def _in_pipeline(job: Job, dataset: tf.data.Dataset) -> str | None:
    """Looks for an unseeded shuffle or a race in the pipeline itself.

    These can leave the first elements equal on all workers, so comparing those would not be enough.
    """
    seeds = private_datasets.seeds(dataset)
    own = [digest(repr(seeds)), private_datasets.UNSEEDED in seeds, private_datasets.races(dataset)]
    digests, unseeded, races = np.rint(job.gather(own, "seeds")).T
    if unseeded.any() or len(set(digests)) > 1:
        return (
            "it is shuffled with no seed, or with different ones. Pass the same `seed` on every "
            "worker to `shuffle`, and to whatever else shuffles it, such as `list_files`"
        )
    return "it has `deterministic=False`. Leave that out" if races.any() else None


def _fingerprints(elements: Iterable[Any]) -> np.ndarray:
    """A fingerprint for each array of the first elements, in the shape [element, array]."""
    rows = [
        list(map(_fingerprint, tf.nest.flatten(element, expand_composites=True)))
        for element in itertools.islice(elements, _ELEMENTS)
    ]
    return np.array(list(zip(*rows, strict=False)), "float64").T


def _fingerprint(array: Any) -> float:
    """One number that depends on the values of `array`, or of a sample of them, and their order."""
    if tf.is_tensor(array) and array.dtype in (tf.variant, tf.resource):
        return 0.0
    values = np.ravel(array.toarray() if hasattr(array, "toarray") else array)
    values = values[:: values.size // _VALUES + 1]
    # Two machines may round the same preprocessing differently, and a checksum would take that for
    # other data. A random projection changes only as little as the values do.
    if values.dtype.kind == "f":
        weights = np.random.default_rng(0).normal(size=values.size)
        return float(np.where(np.isfinite(values), values, 0) @ weights)
    # The values may be paths, and the same files may lie in another folder on each machine. So only
    # what follows the last slash counts.
    names = [str(value).rpartition("/")[2] for value in values.tolist()]
    return zlib.crc32(repr(names).encode())


def _same_samples(job: Job, fingerprints: np.ndarray) -> bool:
    """Whether the fingerprints show that all workers have the same samples in the same order.

    Random augmentation may make the inputs differ between workers although the order is right. So
    it is enough that one array, such as the targets, is the same everywhere. That array must vary
    from element to element, or it would say nothing of the order.
    """
    everyones = job.gather(fingerprints.ravel(), "samples").reshape(-1, *fingerprints.shape)
    same = np.isclose(everyones, everyones[0], rtol=1e-4, atol=0).all((0, 1))
    varies = (everyones[0] != everyones[0, 0]).any(0)
    return bool(same.all() or (same & varies).any())
