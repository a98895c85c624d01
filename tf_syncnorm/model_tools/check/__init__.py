"""Shows whether a job is synchronised, and whether it needs to be.

`agreement` compares the processes, `reach` counts the replicas that each layer hears from, and
`survey` measures the layers on data. `advice` turns those figures into sentences, and `cures`
writes the calls that they recommend. A finding is a fault, and makes the report not OK. Advice is
not.
"""

import math
from typing import Any

import numpy as np

from tf_syncnorm._compat import keras, placement  # noqa: F401 (`keras` is for the example)
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.backends import launchers
from tf_syncnorm.backends.direct import routes
from tf_syncnorm.backends.tpu import TPU_STRATEGIES
from tf_syncnorm.core import choice
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.group_norm import GroupNormalization
from tf_syncnorm.layers.shards import sync_settings, uses_batch
from tf_syncnorm.model_tools import prepare
from tf_syncnorm.model_tools.check import advice, agreement, cures, reach
from tf_syncnorm.model_tools.check.reach import Prober, Reach
from tf_syncnorm.model_tools.check.report import CheckReport, CheckRow
from tf_syncnorm.model_tools.check.survey import Figures, Survey
from tf_syncnorm.model_tools.shared import arrays, batches, order, tree, variables
from tf_syncnorm.model_tools.shared.forward import Function, check_function


def check(model: Layer, data: Any = None, forward: Function | None = None) -> CheckReport:
    """Reports which replicas each norm layer really reaches, and with data, whether it needs them.

    Every process of the job must make this call. It changes no weight, and does not disturb
    the training that follows.

    >>> model = keras.Sequential([keras.Input([4]), keras.layers.BatchNormalization(name="bn")])
    >>> report = check(model)
    >>> report.ok, [(row.name, row.state, row.replicas) for row in report.layers]
    (True, [('bn', 'local', 1)])

    Args:
        model: A built model or layer, created under the strategy that will train it, if any.
        data: What `recalibrate` takes, batched as in training. At most 50 batches are read. With
            None, the model is not run, so a layer that it calls with `training=False` is not
            known to be frozen.
        forward: As for `recalibrate`: a function that runs the model on one batch of `data`.

    Returns:
        A report that prints as a table, and whose `plot(path)` draws its figures. It has:
        ok: False if anything looks unintended.
        findings: What does, each with its cure.
        advice: What could be better. With data, where sync is needed and if `recalibrate` is due.
        kernels: "native" or "ordinary", the ops that train the layers. The text says why.
        exchange: "direct" or "all-reduce", the route of their messages, and the text says why. It
            is "direct" only if that holds for all of them, and None on one replica.
        backend, replicas: What connects the job's replicas, and their number.
        layers: For each batch norm and group norm its `name`; its `state`, which is
            "synchronised", "local", "frozen" or "group"; the `replicas` that it reached, and
            over which `backend`; and whether their moving statistics `agree`. With data also the
            `values` that one replica sees for each channel, the `spread` of the replicas'
            statistics about the whole batch's, and the `lag` of the moving statistics.
    """
    found = tree.layer_paths(model)
    if data is not None:
        check_function(model, forward)
    elif forward is not None:
        raise ValueError("`forward` runs on the batches of `data`: pass both. Received: data=None")
    with launchers.isolation_allowed():
        return _Check(model, found, forward).run(data)


class _Check:
    """One run of `check`, in one process.

    Most of its steps run collectives, so a process that skipped one would leave the others waiting.
    Every decision about the next step therefore depends only on what all processes know.

    Attributes:
        reached: For each batch norm that trains, the replicas that it reaches.
        agree: For each batch norm, whether its moving statistics are the same on all replicas.
        figures: For each batch norm, what the data showed.
    """

    def __init__(self, model: Layer, found: tree.Found, forward: Function | None) -> None:
        self.model, self.found, self.forward = model, found, forward
        self.norms = tree.of_kind(found, agreement.NORMS)
        batch_norms = tree.of_kind(found, compat.AnyBatchNorm)
        self.built = [layer for layer in batch_norms if layer.built]
        self.job = agreement.meet(compat.strategy_of(model), self.norms)
        self.probe = Prober(self.job)
        # Until the layers have been probed, this is only what their settings say.
        self.reached = {
            x: Reach(None if reach.asks_for_sync(x) else 1) for x in batch_norms if uses_batch(x)
        }
        self.agree: dict[Layer, bool] = {}
        self.figures: dict[Layer, Figures] = {}
        self.findings = agreement.of_processes(self.job)
        self.advice: list[str] = []

    def run(self, data: Any) -> CheckReport:
        self._check_arguments(data)
        if different := agreement.of_models(self.job, self.found):
            self.findings += different
        else:
            self._check_layers(data)
            self._check_fit()
        job, rows = self.job, tuple(map(self._row, self.norms))
        remarks = tuple(self.findings), tuple(self.advice)
        return CheckReport(job.name, job.size, rows, *remarks, *self._kernels(), *self._exchange())

    def _check_arguments(self, data: Any) -> None:
        """Refuses an unbuilt model, or `data` in only some processes.

        The processes compare their answers first. If one raised alone, the others would wait for
        it.
        """
        # A model whose `train_step` calls only its parts, as a GAN's does, never counts as built
        # itself. So unless we must call the whole model, one built part is enough.
        parts = self.found if data is None or self.forward else [self.model]
        # Keras 3's default `build` marks a model as built without creating any weights. We need
        # weights, because they tell us which strategy the model belongs to.
        built = any(part.built and part.weights for part in parts)
        built = built or (self.model.built and not self.reached)
        flags = np.rint(self.job.gather([built, data is None], "arguments"))
        if not (built and flags[:, 0].all()):
            where = " in another process" if built else ""
            raise ValueError(f"'{self.model.name}' is not built{where}: call it on a batch first.")
        if len(np.unique(flags[:, 1])) > 1:
            raise ValueError(
                "Either every process passes `data` to `check`, or none does. Received: "
                f"data=None on {int(flags[:, 1].sum())} of {len(flags)} replicas"
            )

    def _check_layers(self, data: Any) -> None:
        """Probes each layer, reads the data if all is well so far, and compares the statistics."""
        job, found = self.job, self.found
        recalibrate = cures.recalibrate_call(found, data, self.forward)
        self.reached = {layer: self.probe(layer) for layer in self.reached}
        if batches.is_dataset(data) and (fault := order.fault(job.strategy, data, "data")):
            self.findings.append(fault)
        if data is not None and self.built:
            if self.findings or any(own.error for own in self.reached.values()):
                self.advice += ["The data was not read. Mend the findings, and call `check` again."]
            else:
                self._read(data, recalibrate)
        # A user's `build` may create a batch norm.
        custom = {x for x in found if not (x in self.norms or compat.is_stock(type(x).build))}
        if unbuilt := [layer for layer in (*self.reached, *custom) if not layer.built]:
            self.advice.append(
                f"Not built yet, and so not measured: {tree.named(found, unbuilt)}. If training "
                "uses them, call them on a batch, and call `check` again."
            )
        self.findings += reach.findings(job, found, self.reached)
        if self.built:
            findings, self.agree = agreement.of_statistics(job, found, self.built, recalibrate)
            self.findings += findings
        if poisoned := [x for x, own in self.figures.items() if not math.isfinite(own.spread)]:
            self.findings.append(
                f"NaN or Inf reached {tree.named(found, poisoned)}. Check `data` and the model's "
                "weights."
            )

    def _read(self, data: Any, recalibrate: str) -> None:
        """Measures the layers on `data`, and advises. `recalibrate` is the call to recommend."""
        job, found = self.job, self.found
        self.figures, idle = Survey(self.model, found, self.built, self.forward).run(job, data)
        if not (self.figures or idle):
            raise ValueError(
                "No element of `data` reached a batch normalisation layer: it is empty or wholly "
                "masked, or the model calls no such layer."
            )
        # A layer that was called but never trained is in effect frozen. That does not follow for a
        # subclass that does its own statistics, whose training we would not have seen.
        inferring = [layer for layer in idle if not reach.opaque(layer)]
        for layer in inferring:
            del self.reached[layer]
        # Keras 3's layer does not synchronise when it has a mask, so we probe again with one.
        for layer in (x for x, own in self.figures.items() if own.masked and uses_batch(x)):
            self.reached[layer] = self.probe(layer, masked=True)

        synced = {layer for layer, own in self.reached.items() if (own.replicas or 0) > 1}
        self.advice += advice.on_sync(job, found, self.figures, synced)
        self.advice += advice.on_moving_statistics(job, found, self.figures, recalibrate)
        if inferring:
            self.advice.append(
                f"The model calls {tree.named(found, inferring)} with `training=False`, which "
                "freezes their statistics. If you did not mean that, pass `training` on."
            )
        if missed := self.reached.keys() - self.figures.keys():
            self.advice.append(f"No data reached {tree.named(found, missed)} in training mode.")
        if arrays.is_arrays(data):
            self.advice.append(
                f"Arrays are read in batches of {batches.BATCH_SIZE}. If you train with another "
                "size, pass a dataset with that size."
            )

    def _check_fit(self) -> None:
        """Reports whether `fit` needs `prepare`, and whether all processes have equal weights."""
        job, cure = self.job, "Call `sn.prepare(model)` in every process"
        if fault := prepare.fault(self.model):
            self.findings.append(f"{fault}. {cure}.")
        elif prepare.advisable(self.model):
            self.advice += [f"{cure} if you train with `fit`, so that all start and resume alike."]
        if job.processes == 1 or job.agrees(variables.checksum(self.model), "weights"):
            return
        # A strategy creates equal weights on all workers, so there a difference is a fault. Under
        # Horovod, each rank has its own until the user's broadcast, which often follows the first
        # step.
        if job.size == job.strategy.num_replicas_in_sync:
            self.findings.append(
                "The workers hold different trainable weights. Load the same ones on every "
                "worker. After `sn.prepare(model)`, `fit` gives all of them the chief's."
            )
        else:
            self.advice.append(
                "The processes hold different weights. Broadcast them before you train. Until "
                "then, they make the spread look larger than it is."
            )

    def _kernels(self) -> tuple[str, str]:
        """Which ops train the model's layers, "native" or "ordinary", and why."""
        ours = [x for x in self.norms if isinstance(x, BatchNormalization | GroupNormalization)]
        strategy = self.job.strategy
        if not ours:
            return "ordinary", "The model has no layer of this package."
        if all(layer.compute_dtype == "float64" for layer in ours):
            return "ordinary", "The native ops take no float64."
        if isinstance(strategy, TPU_STRATEGIES) or getattr(self.model, "jit_compile", None) is True:
            return "ordinary", "XLA compiles the whole step."
        devices = strategy.extended.worker_devices if strategy.num_replicas_in_sync > 1 else ()
        names = list(map(placement.short_name, devices))
        return choice.describe(names or [placement.device()])

    def _exchange(self) -> tuple[str | None, str]:
        """The route that the layers' messages take, and why. If they differ, the slower one."""
        job = self.job
        if job.size == 1:
            return None, ""
        ours = (x for x in self.reached if isinstance(x, BatchNormalization))
        settings = [sync_settings(x) for x in ours if (self.reached[x].replicas or 0) > 1]
        if not settings:
            return routes.ALL_REDUCE, "No layer of this package was seen to reach another replica."
        found = [routes.find(job.strategy, *own) for own in dict.fromkeys(settings)]
        return next((own for own in found if own[0] != routes.DIRECT), found[0])

    def _row(self, layer: Layer) -> CheckRow:
        name, own = tree.name(self.found, layer), self.reached.get(layer, Reach(1))
        if not isinstance(layer, compat.AnyBatchNorm):
            return CheckRow(name, "group", 1)
        state = self.probe.state(layer, own) if layer in self.reached else "frozen"
        figures = self.figures[layer][:3] if layer in self.figures else ()
        return CheckRow(name, state, own.replicas, own.backend, self.agree.get(layer), *figures)
