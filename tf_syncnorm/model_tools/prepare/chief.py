"""Starts each worker's `fit` from the chief's state, and leaves the files to the chief."""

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
    """Calls `own_fit`, the model's usual `fit`."""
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
        setting_up = undo.enter_context(contextlib.ExitStack())
        setting_up.enter_context(feeding.in_one_order(model, options, seed))
        callbacks: list[Any] = [
            keras.callbacks.LambdaCallback(on_train_begin=lambda logs: setting_up.close()),
            _Build(model),
        ]
        for callback in own:
            if 0 in job.ranks or not isinstance(callback, private_fit.CHECKPOINTS_EVERYWHERE):
                callbacks.append(callback)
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
    """Calls `own_evaluate`, the model's usual `evaluate`."""
    if not private_fit.is_validation(kwargs):
        order.require(model.distribute_strategy, args[0] if args else kwargs.get("x"), "x")
    return own_evaluate(*args, **kwargs)


def _discard_logs(callback: Any, undo: contextlib.ExitStack) -> None:
    """The callback still runs, since a subclass may call `predict`, which needs every worker."""
    for kind, path in private_fit.LOGS_EVERYWHERE.items():
        if isinstance(callback, kind):
            folder = undo.enter_context(tempfile.TemporaryDirectory())
            undo.callback(setattr, callback, path, getattr(callback, path))
            setattr(callback, path, os.path.join(folder, "log"))
            if callback.model is not None:  # It is in a `CallbackList`, and has chosen its files.
                callback.set_model(callback.model)


def _positional(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]


class _Build(private_fitting.QuietCallback):
    """Workers must create a variable together, and one that has a backup would do so alone."""

    def on_train_begin(self, logs: Any = None) -> None:
        with self.model.distribute_strategy.scope():
            private_fit.create_variables(self.model)


class _FollowChief(private_fitting.QuietCallback):
    """It comes after every callback that may restore something."""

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
        # Keras 2 restores the variables that the first step creates, as of a GAN's optimizers,
        # only then. The chief took that step rightly, since all had the same gradients.
        if self.copied is not None and len(state := _state(self.model)) > self.copied:
            _copy(self.job, self.model, state)
        self.copied = None

    def on_train_end(self, logs: Any = None) -> None:
        # No worker goes on to read the chief's last checkpoint before it is written.
        _broadcast(self.job, [0])


def _state(model: Any) -> list[tuple[tf.Variable, ...]]:
    """This process's copies of each variable. Every epoch resets the metrics, which are sums."""
    return [
        own
        for variable in private_fitting.variables(model)
        if (own := copies(variable))
        and own[0].dtype != tf.string
        and plain_variable(variable).aggregation != tf.VariableAggregation.SUM
    ]


def _copy(job: Job, model: Any, state: list[tuple[tf.Variable, ...]]) -> None:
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
    """The chief's integers. A sum of integers keeps every bit, of a NaN too."""

    def all_sum(part: np.ndarray) -> np.ndarray:
        shares = job.strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(part * (context.replica_id_in_sync_group == 0))
        )
        return job.strategy.reduce("SUM", shares, axis=None).numpy()

    parts = np.split(np.asarray(words, "int64"), range(_MESSAGE, len(words), _MESSAGE))
    return np.concatenate([all_sum(part) for part in parts])
