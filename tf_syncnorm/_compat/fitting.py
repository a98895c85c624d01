"""The private state of a running `fit`: its callbacks, its optimizers and where it resumes."""

import inspect
import traceback
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, attributes, keras
from tf_syncnorm._compat.models import is_stock

_OPTIMIZERS: Any = (keras.optimizers.Optimizer,)
if not KERAS_3:
    _OPTIMIZERS += keras.optimizers.legacy.Optimizer, keras.mixed_precision.LossScaleOptimizer

# The callbacks that would write their files on every worker. Keras 2's others know of the chief.
_CHECKPOINTS = ("BackupAndRestore", "ModelCheckpoint", "OrbaxCheckpoint") if KERAS_3 else ()
CHECKPOINTS_EVERYWHERE = tuple(getattr(keras.callbacks, name, ()) for name in _CHECKPOINTS)
# With the attribute that holds the path.
LOGS_EVERYWHERE = {keras.callbacks.CSVLogger: "filename"}
if KERAS_3:
    LOGS_EVERYWHERE[keras.callbacks.TensorBoard] = "log_dir"


def is_validation(options: dict[str, Any]) -> bool:
    """Whether these keywords of `evaluate` come from `fit`."""
    return "_use_cached_eval_dataset" in options


def list_that_calls(callback: Any) -> Any:
    """The `CallbackList` that is calling `callback`. Keras tells a callback of no others."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        caller = frame.f_locals.get("self")
        if isinstance(caller, keras.callbacks.CallbackList) and callback in caller.callbacks:
            return caller
    raise RuntimeError(
        f"`{type(callback).__name__}` must be one of the `callbacks` of `fit`, or of a "
        "`keras.callbacks.CallbackList`."
    )


def model_in_stock_step() -> Any:
    """The model in whose `train_step` the caller runs, if that is Keras's own. Or None."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "train_step":
            model = frame.f_locals.get("self")
            return model if isinstance(model, keras.Model) and is_stock(model.train_step) else None
    return None


def optimizers(model: Any) -> list[Any]:
    """All that a step of `model` may apply, in the same order in every process.

    Besides the compiled one, a GAN may hold some itself, use those that its parts were compiled
    with, or name a global one in its `train_step`. An optimizer may also wrap another.
    """
    holders, seen = [model], {id(model)}
    for holder in holders:
        parts = [value for _, value in sorted(vars(holder).items())]
        if isinstance(holder, keras.Model):
            parts.append(inspect.unwrap(type(holder).train_step))
        for held in attributes.within(parts, (keras.layers.Layer, *_OPTIMIZERS)):
            if id(held) not in seen:
                seen.add(id(held))
                holders.append(held)
    return [holder for holder in holders if isinstance(holder, _OPTIMIZERS)]


def create_variables(model: Any) -> None:
    """Creates those that the restoring of a backup would."""
    if state := getattr(model, "_training_state", None):
        state.read_checkpoint_manager.checkpoint.save_counter  # noqa: B018 (reading creates it)
    optimizer = model.optimizer
    if not (model.built and isinstance(optimizer, _OPTIMIZERS)):
        return
    if not hasattr(optimizer, "build"):
        optimizer._create_all_weights(model.trainable_variables)
    elif not (KERAS_3 and optimizer.built):
        optimizer.build(model.trainable_variables)


def variables(model: Any) -> list[Any]:
    """Those of the model and its optimizers that exist so far, in the same order everywhere."""
    if KERAS_3:
        found = list(model.variables)
    else:  # Its lists leave out the learning rate and the loss scale, and need a built model.
        tracked = tf.train.TrackableView(model).descendants()
        found = [value for value in tracked if isinstance(value, tf.Variable)]
    for optimizer in optimizers(model):
        found += optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    return list({id(variable): variable for variable in found}.values())


def forget_resuming(model: Any) -> None:
    """Keras keeps the place at which one `fit` resumed for the next, or fails for want of it."""
    setattr(model, "_initial_epoch" if KERAS_3 else "_training_state", None)


def resumes_at(model: Any) -> list[int]:
    """Where `BackupAndRestore` has told `fit` to start."""
    if KERAS_3:
        return [model._initial_epoch or 0]
    return [int(counter.numpy()) for counter in _counters(model)] or [-1, -1]


def resume_at(model: Any, place: list[int]) -> None:
    if KERAS_3:
        model._initial_epoch = place[0]
        return
    for counter, value in zip(_counters(model), place, strict=False):
        counter.assign(value)


def _counters(model: Any) -> list[tf.Variable]:
    state = getattr(model, "_training_state", None)
    return [state._ckpt_saved_epoch, state._ckpt_saved_batch] if state else []


class QuietCallback(keras.callbacks.Callback):
    """Its batch hooks read no logs, so Keras 2 need not wait for them."""

    def __init__(self, model: Any = None) -> None:
        super().__init__()
        self.set_model(model)
        self._supports_tf_logs = True
