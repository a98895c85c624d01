"""The private state of a running `fit`: which callbacks write files, and where it resumes."""

from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, names
from tf_syncnorm._compat.optimizers import OPTIMIZERS

# The callbacks that would write their files on every worker. Keras 2's others know of the chief.
CHECKPOINTS_EVERYWHERE: tuple[Any, ...] = ()
if KERAS_3:
    _ORBAX = getattr(keras.callbacks, "OrbaxCheckpoint", ())  # Only the newest versions have it.
    CHECKPOINTS_EVERYWHERE = (
        keras.callbacks.BackupAndRestore,
        keras.callbacks.ModelCheckpoint,
        _ORBAX,
    )
# With the attribute that holds the path.
LOGS_EVERYWHERE = {keras.callbacks.CSVLogger: "filename"}
if KERAS_3:
    LOGS_EVERYWHERE[keras.callbacks.TensorBoard] = "log_dir"


@names.in_keras_3("backend.tensorflow.trainer", "_use_cached_eval_dataset")
@names.in_keras_2("engine.training", "_use_cached_eval_dataset")
def is_validation(options: dict[str, Any]) -> bool:
    """Whether these keywords of `evaluate` come from `fit`."""
    return "_use_cached_eval_dataset" in options


@names.in_keras_2("callbacks", "_training_state")
def create_variables(model: Any) -> None:
    """Creates the variables that restoring a backup would.

    Only the chief restores one, but every worker must create the same variables, to receive their
    values.
    """
    if state := getattr(model, "_training_state", None):
        state.read_checkpoint_manager.checkpoint.save_counter  # noqa: B018 (reading creates it)
    optimizer = model.optimizer
    if not (model.built and isinstance(optimizer, OPTIMIZERS)):
        return
    if not hasattr(optimizer, "build"):
        optimizer._create_all_weights(model.trainable_variables)
    elif not (KERAS_3 and optimizer.built):
        optimizer.build(model.trainable_variables)


@names.in_keras_3("backend.tensorflow.trainer", "_initial_epoch")
@names.in_keras_2("engine.training", "_training_state")
def forget_resuming(model: Any) -> None:
    """Clears where the last `fit` resumed. Keras would start the next one there too, or fail."""
    setattr(model, "_initial_epoch" if KERAS_3 else "_training_state", None)


def resumes_at(model: Any) -> list[int]:
    """Where `BackupAndRestore` has told `fit` to start."""
    if KERAS_3:
        return [model._initial_epoch or 0]
    return [int(counter.numpy()) for counter in _counters(model)] or [-1, -1]


@names.in_keras_3("backend.tensorflow.trainer", "_initial_epoch")
@names.in_keras_2("engine.training", "_training_state")
def resume_at(model: Any, place: list[int]) -> None:
    if KERAS_3:
        model._initial_epoch = place[0]
        return
    for counter, value in zip(_counters(model), place, strict=False):
        counter.assign(value)


@names.in_keras_2("callbacks", "_training_state")
def _counters(model: Any) -> list[tf.Variable]:
    state = getattr(model, "_training_state", None)
    return [state._ckpt_saved_epoch, state._ckpt_saved_batch] if state else []
