"""Notices a `fit` whose Horovod ranks share their statistics, but not their gradients."""

from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import optimizers
from tf_syncnorm._compat.models import is_stock
from tf_syncnorm.backends import horovod
from tf_syncnorm.backends.horovod import private_step


def check(layer: Any) -> None:
    """Raises if Keras's own `train_step` is about to apply an optimizer that does not average.

    It happens when a model is loaded with Keras's `load_model`, which gives a plain optimizer. A
    user's own step may average its gradients in some other way, so we say nothing there.
    """
    hvd = horovod.running()
    if not (hvd and hvd.size() > 1 and layer.synchronized and layer.backend in ("auto", "horovod")):
        return
    if tf.distribute.has_strategy() or (model := private_step.model_in_stock_step()) is None:
        return
    if model.trainable_weights and all(map(_is_plain, optimizers.of(model))):
        raise RuntimeError(
            f"'{model.name}' trains on {hvd.size()} Horovod ranks with an optimizer that does not "
            "average, so their weights would drift apart. Load it with `hvd.load_model`, or "
            "compile it with `hvd.DistributedOptimizer(optimizer)`. For ranks that train on their "
            "own, call `sn.convert(model, synchronized=False)`. "
            f"Received: optimizer={type(model.optimizer).__name__}"
        )


def _is_plain(optimizer: Any) -> bool:
    """Whether Horovod has not wrapped it.

    Horovod's class takes the name and the module of the one that it wraps, so only a method tells.
    """
    return is_stock(type(optimizer)) and not hasattr(optimizer, "register_local_var")
