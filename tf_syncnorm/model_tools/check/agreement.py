"""Finds out whether the processes reach each other, and hold the same model and statistics.

An all-reduce hangs or fails if its tensors differ in size. Processes whose models differ must still
get through these exchanges, to be told so. So no size here depends on the model until the processes
have agreed on it.
"""

from itertools import compress
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm import backends
from tf_syncnorm._compat import keras
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.models import Layer
from tf_syncnorm._compat.weights import copies
from tf_syncnorm.backends import launchers
from tf_syncnorm.backends.identity import digest
from tf_syncnorm.model_tools.check import cures
from tf_syncnorm.model_tools.shared import tree, variables
from tf_syncnorm.model_tools.shared.job import Job

NORMS = compat.AnyBatchNorm, keras.layers.GroupNormalization
# How far apart two replicas' moving statistics may be: for the mean in standard deviations, and for
# the variance as a fraction of it. Replicas that share them agree to the last bit, as a rule.
TOLERANCE = 1e-4

_SETTINGS = (
    *("synchronized", "backend", "replicas_per_group", "frozen_statistics"),
    *("momentum", "epsilon", "renorm", "groups"),
)


def meet(strategy: tf.distribute.Strategy, norms: tree.Found) -> Job:
    """The job that the strategy or Horovod connects, or else the user's own backend."""
    job, known = Job(strategy, "auto", "check"), set(backends.registered())
    named = known & {getattr(layer, "backend", None) for layer in norms}
    # A process whose layers do not name the registered backend must still join the others over it.
    # Otherwise they would wait for it, and could not report that very mistake.
    if not named and len(known) == 1 and launchers.announced()[1] > 1:
        named = known
    if named and job.processes == 1:
        job = Job(strategy, min(named), "check")
    job.call_roll()
    return job


def of_processes(job: Job) -> list[str]:
    """The finding, if some replicas are missing from the sum, or some processes from the job."""
    source, count = launchers.announced()
    if not job.heard.all():
        return [
            f"The processes do not reach each other: the backend {job.name!r} has {job.size} "
            f"replicas, but its sum holds the message of {job.heard.sum()}. Every replica must "
            "call `check`, each with a `rank` of its own, and `all_sum` must return the sum over "
            "all of them."
        ]
    if count > job.processes:
        return [
            f"The processes do not reach each other: {source} says that there are {count}, and "
            f"this one reaches {job.processes - 1 or 'none'} of the others. {launchers.CURE}"
        ]
    return []


def of_models(job: Job, found: tree.Found) -> list[str]:
    """The finding, if the processes' models differ, with the first layer at which they do."""
    layers = [layer for layer in found if _own_weights(layer) or tree.is_leaf(layer)]
    digests = [digest(_describe(layer)) for layer in layers]
    wholes = np.rint(job.gather([len(digests), digest(*digests)], "models"))
    if not (differs := (wholes != wholes[:1]).any(1)).any():
        return []
    # Now that all know the longest model's length, they can compare layer by layer.
    padding = [-1] * (int(wholes[:, 0].max()) - len(digests))
    parts = np.rint(job.gather(digests + padding, "layers"))
    first = int((parts != parts[0]).any(0).argmax())
    here = "this process's model has ended"
    if first < len(layers):
        here = f"this process has '{tree.name(found, layers[first])}' ({_describe(layers[first])})"
    ranks = np.flatnonzero(job.heard).astype(str)
    return [
        f"The ranks' models differ: that of replica {tree.some(list(ranks[differs]))} is not that "
        f"of replica {ranks[0]}. Where they first differ, {here}. Build, convert and freeze the "
        "model with the same code and settings in every process."
    ]


def of_statistics(
    job: Job, found: tree.Found, layers: list[Layer], cure: str
) -> tuple[list[str], dict[Layer, bool]]:
    """The findings, and whether each layer's replicas agree, if there are several to compare.

    `cure` is the call of `recalibrate`.
    """
    own = [moving_statistics(job, layer) for layer in layers]
    # This broadcasts the statistics of replica 0, since the other processes add zeros to the sum.
    first = job.total(np.concatenate(own, 2)[np.equal(job.ranks, 0)].sum(0), "moving statistics")
    firsts = np.split(first, np.cumsum([values.shape[2] for values in own])[:-1], 1)
    flags = []
    with np.errstate(invalid="ignore"):
        for layer, values, reference in zip(layers, own, firsts, strict=True):
            variance = reference[1] + layer.epsilon
            apart = abs(values - reference) > TOLERANCE * np.stack([np.sqrt(variance), variance])
            apart |= np.isfinite(values) != np.isfinite(reference)
            flags += [apart.any(), not (np.isfinite(values).all() and (values[:, 1] >= 0).all())]
    drifted, spoilt = job.total(np.array(flags, "float64"), "drift").reshape(-1, 2).T != 0
    compared = job.size > 1 and job.heard.all()
    faults = {
        "are not finite, or hold a negative variance. Load an earlier checkpoint": spoilt,
        "have drifted apart between the replicas, which will predict differently. Load the same "
        "weights in every process": drifted & ~spoilt & compared,
    }
    findings = []
    for fault, where in faults.items():
        if faulty := list(compress(layers, where)):
            able = any(map(cures.can_recalibrate, faulty))
            other = f", or run {cure}, which skips frozen layers" if able else ""
            findings.append(f"The moving statistics of {tree.named(found, faulty)} {fault}{other}.")
    return findings, dict(zip(layers, (~drifted).tolist(), strict=True)) if compared else {}


def moving_statistics(job: Job, layer: Layer) -> np.ndarray:
    """The layer's moving statistics, in the shape [local replica, mean or variance, channel].

    It reads each replica's copy directly. To read the distributed variable might run a collective,
    or average away the very differences that we look for.
    """
    pairs = zip(copies(layer.moving_mean), copies(layer.moving_variance), strict=True)
    values = np.array([[copy.numpy().ravel() for copy in pair] for pair in pairs], "float64")
    return np.broadcast_to(values, (len(job.ranks), *values.shape[1:]))


def _describe(layer: Layer) -> str:
    """A description of `layer` that must be the same in every process.

    It leaves out the name, which Keras may number differently, and the values of the weights, which
    may differ until they are broadcast.
    """
    parts = [type(layer).__name__]
    if weights := _own_weights(layer):
        parts += [layer.compute_dtype, *(str(list(weight.shape)) for weight in weights)]
        parts += [f"trainable={layer.trainable}"]
    for name in _SETTINGS if isinstance(layer, NORMS) else ():
        if (value := getattr(layer, name, None)) is not None:
            value = float(value.numpy()) if hasattr(value, "numpy") else value
            # A number that has been through a saved file may have been rounded to float32. So only
            # six digits count, or a process that has loaded the model would seem to differ.
            parts.append(f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}")
    return ", ".join(parts)


def _own_weights(layer: Layer) -> list[Any]:
    # From its first step on, a model also holds the variables of its metrics. Those must not count,
    # since one process may have run a step where another has not.
    weights = layer.trainable_weights if isinstance(layer, keras.Model) else layer.weights
    return variables.own(layer, weights)
