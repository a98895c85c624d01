"""Notices a process that is one of several, while its layers reach no other."""

import contextlib
import functools
import json
import os
import warnings
from collections.abc import Iterator

import tensorflow as tf

from tf_syncnorm._compat import tracing
from tf_syncnorm.backends import horovod
from tf_syncnorm.backends.strategy import devices

# Horovod, Open MPI, MPICH and Intel MPI, MVAPICH, and Slurm's `srun`.
SIZES = (
    "HOROVOD_SIZE",
    "OMPI_COMM_WORLD_SIZE",
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS",
)

CURE = (
    "To share statistics, create the model in the scope of `MultiWorkerMirroredStrategy` and train "
    "it with `fit` or `strategy.run`, or call `hvd.init()` and use backend='auto'."
)


def announced() -> tuple[str, int]:
    """Who says that the job has the most processes, and how many."""
    sizes = {name: os.environ.get(name, "") for name in SIZES}
    counts = {name: int(size) for name, size in sizes.items() if size.isdigit()}
    counts["TF_CONFIG"] = _workers(os.environ.get("TF_CONFIG", ""))
    counts["Horovod"] = _ranks()
    return max(counts.items(), key=lambda item: item[1])


def report_isolation() -> None:
    """Call this when a synchronised layer trains with the replicas of this process alone.

    It raises if `TF_CONFIG` or Horovod shows that the process is part of a larger job. MPI and
    Slurm are also used to start independent jobs, so their environment variables alone give only a
    warning.
    """
    source, count = announced()
    if count == 1 or _excused or tracing.saving():  # To save a graph is not to train.
        return
    if job := _one_job():
        source, count, cure = job
    fault = (
        f"{source} says that this process is one of {count}, but its synchronised layers "
        "share nothing with the others."
    )
    if job:
        raise RuntimeError(f"{fault} {CURE} If they are independent jobs, {cure}.")
    if not _told:
        _told.append(source)
        warnings.warn(f"{fault} {CURE} If they are independent jobs, ignore this.", stacklevel=2)


def _one_job() -> tuple[str, int, str] | None:
    """Who shows that the layer should have reached other processes, how many, and the way out."""
    if (ranks := _ranks()) > 1:
        # Only `backend="strategy"` gets here under a strategy, and it asks for just this.
        asked = tf.distribute.has_strategy()
        return None if asked else ("Horovod", ranks, "call `sn.convert(model, synchronized=False)`")
    workers = _workers(os.environ.get("TF_CONFIG", ""))
    # In the scope of the workers' strategy, but outside `run`, the tensor is the whole batch.
    scoped = tf.distribute.has_strategy() and devices.spans_processes(tf.distribute.get_strategy())
    if workers <= 1 or scoped:
        return None
    return "TF_CONFIG", workers, "run `del os.environ['TF_CONFIG']` first"


@contextlib.contextmanager
def isolation_allowed() -> Iterator[None]:
    """Silences `report_isolation`, for `check`, which reports the same as one of its findings."""
    _excused.append(None)
    try:
        yield
    finally:
        _excused.pop()


_told: list[str] = []
_excused: list[None] = []


def _ranks() -> int:
    hvd = horovod.running()
    return int(hvd.size()) if hvd else 1


@functools.cache
def _workers(tf_config: str) -> int:
    """The processes that train, if this is one of them. An evaluator is meant to be alone."""
    try:
        config, training = json.loads(tf_config), ("chief", "master", "worker")
        if config.get("task", {}).get("type", "worker") not in training:
            return 1
        return sum(len(config["cluster"].get(kind, ())) for kind in training)
    except (ValueError, KeyError, AttributeError, TypeError):
        return 1
