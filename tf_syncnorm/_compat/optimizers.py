"""Finds the optimizers that a model's step may apply. Keras knows only of the compiled one."""

import inspect
from typing import Any

from tf_syncnorm._compat import KERAS_3, attributes, keras

OPTIMIZERS: Any = (keras.optimizers.Optimizer,)
if not KERAS_3:
    OPTIMIZERS += keras.optimizers.legacy.Optimizer, keras.mixed_precision.LossScaleOptimizer


def of(model: Any) -> list[Any]:
    """All that a step of `model` may apply, in the same order in every process.

    Besides the compiled one, a GAN may hold some itself, use those that its parts were compiled
    with, or name a global one in its `train_step`. An optimizer may also wrap another.
    """
    holders, seen = [model], {id(model)}
    for holder in holders:
        parts = [value for _, value in sorted(vars(holder).items())]
        if isinstance(holder, keras.Model):
            parts.append(inspect.unwrap(type(holder).train_step))
        for held in attributes.within(parts, (keras.layers.Layer, *OPTIMIZERS)):
            if id(held) not in seen:
                seen.add(id(held))
                holders.append(held)
    return [holder for holder in holders if isinstance(holder, OPTIMIZERS)]
