"""The callback that keeps the moving statistics true to the weights during `fit`."""

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.model_tools.recalibrate import (
    Patterns,
    Recalibration,
    check_order,
    check_verbose,
    chosen,
    private_callbacks,
    reached,
)
from tf_syncnorm.model_tools.shared import batches, private_fitting, tree, variables
from tf_syncnorm.model_tools.shared.forward import Function, check_function
from tf_syncnorm.model_tools.shared.job import Job
from tf_syncnorm.model_tools.shared.tally import Tally

# The callbacks that do not need fresh statistics when their turn comes.
_NO_READERS = ("History", "ProgbarLogger", "SwapEMAWeights")


class Recalibrate(private_fitting.QuietCallback):
    """Runs `recalibrate` before each validation, and before other callbacks see an epoch's weights.

    Its place among the callbacks does not matter. It measures again whenever the weights are
    replaced, as by `SwapEMAWeights` or at the end of a `fit` with `use_ema`. The logs and the
    metrics stay as they are. Every worker or rank must have this callback.

    It tries one batch of `data` before the first step, so that a mistake costs no epoch. If a
    later pass fails, it warns, and training goes on with the moving averages. As in training, a
    channel leaves out a batch in which it overflows.

    >>> model = keras.Sequential([keras.Input([1]), keras.layers.BatchNormalization()])
    >>> model.compile("sgd", "mse")
    >>> x = np.array([[1.0], [3.0]])
    >>> history = model.fit(x, x, callbacks=[Recalibrate(x)], verbose=0)
    >>> [weight.item() for weight in model.get_weights()[2:]]
    [2.0, 1.0]

    Args:
        data: What `recalibrate` takes. A generator goes on from where it stopped, so it needs
            `steps`, and must not end.
        steps, batch_size, include, exclude, forward, verbose: As for `recalibrate`.
    """

    def __init__(
        self,
        data: Any,
        steps: int | None = None,
        batch_size: int = 32,
        include: Patterns = None,
        exclude: Patterns = None,
        forward: Function | None = None,
        verbose: int | str = 0,
    ) -> None:
        super().__init__()
        self._source = batches.Source(data, steps, batch_size, whole=forward is not None)
        self._source.check()
        if isinstance(data, Iterator) and steps is None:
            raise ValueError(
                "A generator can be read only once, and `Recalibrate` reads `data` in every epoch. "
                "Pass a dataset, or an endless generator with `steps`. Received: steps=None"
            )
        self._verbose = check_verbose(verbose)
        self._include, self._exclude, self._forward = include, exclude, forward
        self._guard = keras.callbacks.LambdaCallback(
            on_epoch_end=self._refresh, on_train_end=self._refresh
        )
        self._recalibration: _Lenient | None = None
        # The checksum of the weights that the present statistics were measured with.
        self._measured: int | None = None
        self._tried = False

    def set_model(self, model: Any) -> None:
        super().set_model(model)
        self._recalibration = self._measured = None

    def on_train_begin(self, logs: Any = None) -> None:
        check_function(self.model, self._forward)
        check_order(self.model, self._source)
        self._tried = False
        # Any other callback may read the weights, as `ModelCheckpoint` does, or replace them, as
        # `EarlyStopping` may. So a guard goes in ahead of each, and another at the end. A guard
        # measures only if the weights have changed since the last time, so most cost just a
        # checksum.
        listed, guarded = private_callbacks.list_that_calls(self), []
        for callback in (c for c in listed.callbacks if c is not self._guard):
            reads = callback is not self and type(callback).__name__ not in _NO_READERS
            guarded += [self._guard, callback] if reads else [callback]
        listed.callbacks = [*guarded, self._guard]

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._measured = None
        # With `forward`, only the model's parts are ever called, and so built.
        parts = list(tree.layer_paths(self.model))[1 if self._forward else 0 :]
        if not self._tried and all(part.built for part in parts):
            self._try()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # If the model was not built when the epoch began, the trial had to wait for the first step.
        if batch > 0 and not self._tried:
            self._try()

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        # `SwapEMAWeights` swaps the weights in `on_test_begin`
        # (keras/src/callbacks/swap_ema_weights.py), and may come after us in the list. By the first
        # batch, every such swap is done.
        if batch == 0:
            self._refresh()

    def _try(self) -> None:
        """Tries the first batch, to raise whatever is wrong with `data`. It changes nothing."""
        self._tried, recalibration = True, self._current()
        if not recalibration.layers:
            return
        job = recalibration.job()
        # If one batch reaches no layer, it may just be wholly masked. So we read on before we
        # raise.
        for steps in 1, self._source.steps:
            tallies = recalibration.measure(job, self._peek(steps), verbose=0)
            if recalibration.overflowed or any(tally.count.any() for tally in tallies):
                return
        reached(tallies)

    def _peek(self, steps: int | None) -> batches.Source:
        """A source of the first `steps` batches, which does not use them up for the real pass."""
        data = self._source.data
        if isinstance(data, Iterator):
            data, kept = itertools.tee(data)
            self._source = self._source._replace(data=kept)
        elif isinstance(data, keras.utils.Sequence):
            # `fit` may be reading this very object. Its epoch hooks might shuffle it in the middle
            # of that, so we read it without them.
            data = batches.in_order(data)
        return self._source._replace(data=data, steps=steps)

    def _current(self) -> "_Lenient":
        """The recalibration for the layers that train now.

        It is reused where possible, which saves a trace. But another callback may freeze or thaw a
        layer at any time, and then we need a new one.
        """
        found, known = tree.layer_paths(self.model), self._recalibration
        layers = chosen(found, self._include, self._exclude)
        if known is None or (known.chosen, known.found) != (layers, found):
            known = _Lenient(self.model, self._include, self._exclude, self._forward)
        self._recalibration = known
        return known

    def _refresh(self, *args: Any, **kwargs: Any) -> None:
        """Measures the statistics, unless the weights are those of the last measurement."""
        if (weights := variables.checksum(self.model)) == self._measured:
            return
        self._measured = weights
        # Training has diverged. The pass could only fail, and add a warning that points the wrong
        # way.
        if not all(np.isfinite(value).all() for value in variables.trained(self.model)):
            return
        recalibration, problems = None, []
        try:
            recalibration = self._current()
            recalibration.run(self._source, self._verbose)
        except Exception as error:
            if recalibration and recalibration.stranded:
                raise
            problems.append(
                f"failed, and kept the moving averages. {type(error).__name__}: {error}"
            )
        if recalibration and (names := tree.named(recalibration.found, recalibration.overflowed)):
            problems.insert(0, f"left out the batches in which NaN or Inf reached {names}.")
        if problems:
            warnings.warn(f"`Recalibrate` {' It '.join(problems)}", stacklevel=2)


class _Lenient(Recalibration):
    """Leaves out the moments that are not finite, as the moving averages do in training.

    Attributes:
        chosen: The layers that it was asked for, whether built or not.
        overflowed: The layers that had such moments in the last pass, in any process.
        stranded: Whether the model failed in the middle of a step, in a job of several processes.
            The others may then be waiting for its messages, so this one cannot train on.
    """

    def __init__(
        self, model: Layer, include: Patterns, exclude: Patterns, function: Function | None
    ) -> None:
        super().__init__(model, include, exclude, function)
        self.chosen = chosen(self.found, include, exclude)
        self.overflowed: list[Layer] = []
        self.stranded = False

    def measure(self, job: Job, source: batches.Source, verbose: int) -> list[Tally]:
        self.overflowed, self._several = [], job.processes > 1
        self._left_out = np.zeros(len(self.layers))
        tallies = super().measure(job, source, verbose)
        self.overflowed = list(itertools.compress(self.layers, job.total(self._left_out, "skips")))
        return tallies

    def run_step(self, x: Any, counted: bool) -> Any:
        self.stranded = self._several
        replicas = super().run_step(x, counted)
        self.stranded = False
        return [
            {index: [self._finite(index, own) for own in calls] for index, calls in found.items()}
            for found in replicas
        ]

    def _finite(self, index: int, moments: Any) -> np.ndarray:
        """`moments`, with zeros for each channel that is not finite, so that it adds nothing."""
        rows = np.reshape(moments, (4, -1))
        finite = np.isfinite(rows).all(0)
        self._left_out[index] += not finite.all()
        return np.where(finite, rows, 0)
