"""The moving statistics. As a rule, the pass works out their new values inside its kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm.backends.worker_groups import WorkerGroup
from tf_syncnorm.core import islands
from tf_syncnorm.core.context import Context
from tf_syncnorm.core.passes import Batch, Moving, Result
from tf_syncnorm.core.statistics import Moments

# Returns the weights' new values, given the batch's moments, the settings and the old values.
Follow = Callable[..., list[tf.Tensor]]


def track(
    normalize: Callable[[Moving | None], Result],
    batch: Batch,
    context: Context,
    weights: Sequence[Any],
    follow: Follow,
    *settings: tf.Tensor,
) -> Result:
    """Runs the pass `normalize`, and lets `weights` follow its statistics."""

    def state() -> tuple[tf.Tensor, ...]:
        return *settings, *map(tf.convert_to_tensor, weights)

    def write(values: Sequence[tf.Tensor]) -> list[Any]:
        return [weight.assign(value) for weight, value in zip(weights, values, strict=True)]

    def update(average: tf.Tensor) -> None:
        write(islands.run(context, _from_stack, follow, average, state()))

    if isinstance(batch, WorkerGroup):
        found = normalize(None)
        batch.when_averaged(found.moments, update, context)
        return found
    found = normalize(Moving(follow, state()))
    writes = write(found.moved)
    if tf.compat.v1.executing_eagerly_outside_functions():
        return found
    # A session runs only what its results need.
    with tf.control_dependencies(writes):
        return found._replace(y=tf.identity(found.y))


def _from_stack(follow: Follow, stack: tf.Tensor, state: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    return follow(Moments.unstack(stack), *state)


def follow_mean_and_variance(
    batch: Moments, rate: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor
) -> list[tf.Tensor]:
    new = blend(mean, batch.mean + batch.residual, rate), blend(variance, batch.variance, rate)
    return usable(batch, (mean, variance), new)


def rate(layer: Any, momentum: Any) -> tf.Tensor:
    """The batch's share in the new value. `momentum` may be a variable."""
    dtype = tf.float64 if layer.compute_dtype == "float64" else tf.float32
    return tf.cast(tf.convert_to_tensor(1 - momentum, dtype_hint=dtype), dtype)


def blend(old: tf.Tensor, value: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    """The new value of a moving statistic, in the shape and dtype of the batch's `value`."""
    rate = tf.cast(rate, value.dtype)
    old = tf.reshape(tf.cast(old, value.dtype), value.shape)
    return old * (1 - rate) + value * rate


def usable(batch: Moments, old: Sequence[tf.Tensor], new: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """`new`, like `old`; but `old` for each channel whose batch is empty or not finite."""
    pairs = list(zip(old, new, strict=True))
    new = [tf.reshape(tf.cast(after, before.dtype), before.shape) for before, after in pairs]
    # Each new value is checked too, since a float16 weight can overflow.
    good = tf.reshape(tf.math.is_finite(batch.variance) & (batch.count > 0), old[0].shape)
    good &= tf.reduce_all(tf.math.is_finite(tf.stack(new)), 0)
    return [tf.where(good, after, before) for before, after in zip(old, new, strict=True)]
