"""Starts each worker's `fit` from the chief's state, and leaves the files to the chief.

The workers apply the same gradients, so they stay equal only if they start equal. But each may have
loaded other weights, or found another backup, or none. So the chief, the worker that has replica 0,
sends its state to the others. Only it writes checkpoints and logs, since workers that share a disk
would overwrite each other's.
"""

import contextlib
import inspect
import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.weights import copies, plain_variable
from tf_syncnorm.backends.identity import digest
from tf_syncnorm.model_tools.prepare import feeding, private_fit
from tf_syncnorm.model_tools.shared import order, private_fitting
from tf_syncnorm.model_tools.shared.job import Job

# The most 8-byte words in one message.
_MESSAGE = 2**23


def fit(model: Any, own_fit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `own_fit`, the model's usual `fit`, with the chief's epoch and with our callbacks."""
    # All arguments become keywords, so that we can read and replace them. A subclass's `fit` may
    # take `*args`, whose names are then those of Keras's own.
    names = _positional(own_fit)
    names += _positional(keras.Model.fit)[1 + len(names) :]
    options = dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)
    job = Job(model.distribute_strategy, "strategy", "fit")

    epoch = options.get("initial_epoch", 0)
    first, seed = _broadcast(job, [epoch, feeding.propose_seed(model)]).tolist()
    if first != epoch:
        options["initial_epoch"] = first
    private_fit.forget_resuming(model)

    given: Any = options.get("callbacks")
    listed = isinstance(given, keras.callbacks.CallbackList)
    own = given.callbacks if listed else tf.nest.flatten(given or [])
    with contextlib.ExitStack() as undo:
        # `in_one_order` changes global seeds, which must be back before the first step. So the
        # first callback closes it.
        setting_up = undo.enter_context(contextlib.ExitStack())
        setting_up.enter_context(feeding.in_one_order(model, options, seed))
        callbacks: list[Any] = [
            keras.callbacks.LambdaCallback(on_train_begin=lambda logs: setting_up.close()),
            _Build(model),
        ]
        for callback in own:
            if 0 in job.ranks or not isinstance(callback, private_fit.CHECKPOINTS_EVERYWHERE):
                callbacks.append(callback)
            # Keras 2's callback sets up a checkpoint, whose variables must be created too.
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                callbacks.append(_Build(model))
            if 0 not in job.ranks:
                _discard_logs(callback, undo)
        callbacks.append(_FollowChief(model, job))
        if not listed:
            return own_fit(**options | {"callbacks": callbacks})
        undo.callback(setattr, given, "callbacks", own)
        given.callbacks = callbacks
        return own_fit(**options)


def evaluate(model: Any, own_evaluate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls `own_evaluate`, the model's usual `evaluate`, once the order of the data is checked.

    `fit` has checked its validation data already, and need not do so in every epoch.
    """
    if not private_fit.is_validation(kwargs):
        order.require(model.distribute_strategy, args[0] if args else kwargs.get("x"), "x")
    return own_evaluate(*args, **kwargs)


def _discard_logs(callback: Any, undo: contextlib.ExitStack) -> None:
    """Points a logging callback at a temporary folder, until `undo` closes.

    We cannot drop the callback instead. A subclass of it may call `predict`, whose collectives need
    every worker.
    """
    for kind, path in private_fit.LOGS_EVERYWHERE.items():
        if isinstance(callback, kind):
            folder = undo.enter_context(tempfile.TemporaryDirectory())
            undo.callback(setattr, callback, path, getattr(callback, path))
            setattr(callback, path, os.path.join(folder, "log"))
            # A callback in a `CallbackList` has its model already, and chose its files when it got
            # it. So we make it choose again.
            if callback.model is not None:
                callback.set_model(callback.model)


def _positional(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


class _Build(private_fitting.QuietCallback):
    """Creates, on every worker, the variables that restoring a backup would create.

    Creating a mirrored variable is a collective, which broadcasts the chief's initial value. A
    backup is restored only where it exists, and builds the optimizer on the way
    (keras/src/callbacks/backup_and_restore.py). That worker would then wait for the others for
    ever.
    """

    def on_train_begin(self, logs: Any = None) -> None:
        with self.model.distribute_strategy.scope():
            private_fit.create_variables(self.model)


class _FollowChief(private_fitting.QuietCallback):
    """Copies the chief's state to all workers. It is the last callback, after any that restores.

    Attributes:
        copied: How many variables were copied when training began. None after the first step.
    """

    def __init__(self, model: Any, job: Job) -> None:
        super().__init__(model)
        self.job = job
        self.copied: int | None = None

    def on_train_begin(self, logs: Any = None) -> None:
        private_fit.resume_at(
            self.model, _broadcast(self.job, private_fit.resumes_at(self.model)).tolist()
        )
        state = _state(self.model)
        _copy(self.job, self.model, state)
        self.copied = len(state)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        # Some variables exist only after the first step, such as those of a GAN's own optimizers.
        # Keras 2 restores them as they are created, so only the chief has their saved values, and
        # we copy once more. The chief's first step was right, because all workers had the same
        # weights for it.
        if self.copied is not None and len(state := _state(self.model)) > self.copied:
            _copy(self.job, self.model, state)
        self.copied = None

    def on_train_end(self, logs: Any = None) -> None:
        # This is a barrier. Without it, another worker could go on to read the chief's last
        # checkpoint before it has been written.
        _broadcast(self.job, [0])


def _state(model: Any) -> list[tuple[tf.Variable, ...]]:
    """This process's copies of each variable that the chief must send.

    Variables that are summed over the replicas are left out. Those are the metrics, which every
    epoch resets, and a copy on each replica would multiply their totals.
    """
    return [
        own
        for variable in private_fitting.variables(model)
        if (own := copies(variable))
        and own[0].dtype != tf.string
        and plain_variable(variable).aggregation != tf.VariableAggregation.SUM
    ]


def _copy(job: Job, model: Any, state: list[tuple[tf.Variable, ...]]) -> None:
    """Gives `state` the chief's values. They travel as raw bytes, packed into 64-bit words."""
    if not job.agrees(digest(*(f"{own[0].shape} {own[0].dtype.name}" for own in state)), "layout"):
        raise ValueError(
            f"The workers' versions of '{model.name}' or of its optimizer have different "
            "variables. Build and compile the model with the same code on every worker. "
            "`sn.check(model)` names the first layer that differs."
        )
    values = [np.asarray(own[0].numpy()) for own in state]
    sent = b"".join(value.tobytes() for value in values)
    words = _broadcast(job, np.frombuffer(sent + bytes(-len(sent) % 8), "int64"))
    start = 0
    for own, value in zip(state, values, strict=True):
        chiefs = np.frombuffer(words, value.dtype, value.size, start).reshape(value.shape)
        start += value.nbytes
        for copy in own:
            copy.assign(chiefs)


def _broadcast(job: Job, words: Any) -> np.ndarray:
    """The chief's `words`, on every worker.

    The others add zeros to them in an all-reduce. A sum of integers keeps every bit, where one of
    floats could change a NaN or the sign of a zero.
    """

    def all_sum(part: np.ndarray) -> np.ndarray:
        shares = job.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(part * (context.replica_id_in_sync_group == 0))
        )
        return job.strategy.reduce("SUM", shares, axis=None).numpy()

    parts = np.split(np.asarray(words, "int64"), range(_MESSAGE, len(words), _MESSAGE))
    return np.concatenate([all_sum(part) for part in parts])
