"""Makes Keras's `fit`, `evaluate` and `predict` work on several replicas and workers.

`private_trainer` mends Keras 3's trainer and optimizers. On several workers, `chief` starts all of
them from the state of the chief, which is the first worker, and `feeding` makes them read the data
in one order. All changes go on the one model object, and never on its class.
"""

import functools
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, names, optimizers
from tf_syncnorm._compat.models import is_stock
from tf_syncnorm.backends.strategy.devices import spans_processes
from tf_syncnorm.model_tools.prepare import chief, private_trainer

_MIRRORED = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.experimental.MultiWorkerMirroredStrategy,
)
_MARK = "_tf_syncnorm_prepared"


def prepare(model: Any) -> Any:
    """Makes `fit`, `evaluate` and `predict` work under the strategy that holds `model`.

    On several workers, every `fit` then starts from the chief's weights, optimizer state and
    epoch, and only the chief keeps checkpoints, backups and logs. It sees each sample once an
    epoch, or refuses data that the workers read in different orders. On any mirrored strategy,
    Keras 3's optimizers accumulate, clip and scale gradients as on one device. With one replica,
    on a TPU and under Horovod, nothing changes.

    Call it on every worker, before or after `compile`. Saved files hold no trace of it, so call
    it again on a model that you load.

    >>> model = keras.Sequential([keras.Input([4]), keras.layers.Dense(1)])
    >>> prepare(model) is model
    True

    Args:
        model: A Keras model that was created or loaded in the strategy's scope.

    Returns:
        The same model.
    """
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a `tf.keras` model. Received: model={model!r}")
    if not _pending(model):
        return model
    names.require_all(__name__)  # Now, and not at the end of the first epoch.
    workers = spans_processes(model.distribute_strategy)
    if KERAS_3:
        private_trainer.mend(model, workers)
    elif all(map(is_stock, (model.train_step, model.test_step))):
        # Keras 2 sums the logs of a step over the replicas (tf_keras/src/engine/training.py,
        # `reduce_per_replica`). But each worker's metrics already cover the whole batch, so the
        # logs would be too large by the number of workers. A user's own step may rely on that sum,
        # and is left alone.
        model.distribute_reduction_method = "first"
    for method in (chief.fit, chief.evaluate) if workers else ():
        own = getattr(model, method.__name__)
        vars(model)[method.__name__] = functools.wraps(own)(functools.partial(method, model, own))
    vars(model)[_MARK] = True
    return model


def _pending(model: Any) -> bool:
    """Whether `prepare` has something left to change."""
    if not isinstance(model, keras.Model) or _MARK in vars(model):
        return False
    strategy = model.distribute_strategy
    mirrored = isinstance(strategy, _MIRRORED) and strategy.num_replicas_in_sync > 1
    return mirrored and (KERAS_3 or spans_processes(strategy))


def fault(model: Any) -> str | None:
    """What would go wrong in `fit` if `prepare` were not called, or None. `check` reports it."""
    if not (KERAS_3 and _pending(model) and model.compiled):
        return None
    if spans_processes(model.distribute_strategy):
        return "Keras 3's `fit` and `evaluate` fail on several workers"
    used = optimizers.of(model)
    if any(optimizer.gradient_accumulation_steps for optimizer in used):
        return "Keras 3's `gradient_accumulation_steps` fails on several replicas"
    if any(map(private_trainer.clips, used)):
        return "Keras 3 clips each replica's part of the gradient, and not their sum"
    if any(isinstance(own, keras.mixed_precision.LossScaleOptimizer) for own in used):
        return "Keras 3's loss scaling sees an overflow only if it is on the first replica"
    if private_trainer.miscounts(model):
        return f"Keras {keras.version()} reports a wrong loss and wrong metrics on several replicas"
    return None


def advisable(model: Any) -> bool:
    """Whether `prepare` would help: without it, each worker's `fit` starts from its own weights."""
    return _pending(model) and spans_processes(model.distribute_strategy)
