"""Checks that the layers and the ops share. All of them run before any collective."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import tensorflow as tf

from tf_syncnorm.core import frames

Axis = int | Sequence[int]


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def divisors(number: int) -> list[int]:
    return [n for n in range(1, number + 1) if number % n == 0]


def check_count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not is_integer(value) or value < 1:
        raise ValueError(f"`{name}` must be a positive integer or None. Received: {name}={value!r}")
    return int(value)


def check_epsilon(epsilon: Any) -> float:
    if not isinstance(epsilon, Real) or not 0 < float(epsilon) < math.inf:
        raise ValueError(
            f"`epsilon` must be a positive number, such as 0.001. Received: epsilon={epsilon!r}"
        )
    return float(epsilon)


def check_momentum(name: str, value: Any) -> None:
    if not tf.is_tensor(value) and not (isinstance(value, Real) and 0 <= float(value) <= 1):
        raise ValueError(
            f"`{name}` must be a number from 0 to 1, such as 0.99. Received: {name}={value!r}"
        )


def check_axis(axis: Any, several: bool = True) -> list[int]:
    axes = list(axis) if several and isinstance(axis, Sequence) else [axis]
    if not axes or not all(map(is_integer, axes)):
        raise ValueError(
            f"`axis` must be an integer{' or a list of them' if several else ''}: -1 for "
            f"channels last, 1 for channels first. Received: axis={axis!r}"
        )
    return [int(a) for a in axes]


def floating(x: tf.Tensor, dtype: Any) -> tf.Tensor:
    """Keras casts floating-point inputs to a layer's `dtype`, and leaves the others alone."""
    return x if x.dtype.is_floating else tf.cast(x, dtype)


def channel_axes(axis: Axis, shape: Any) -> tuple[int, ...]:
    """`axis` as sorted, non-negative axes of `shape`, each of a known size."""
    shape = tf.TensorShape(shape)
    received = f"Received: axis={axis}, input shape {shape}"
    if shape.rank is None or shape.rank < 2:
        raise ValueError(
            "The input needs a known rank, with a batch and a channel axis: reshape it, or "
            f"declare its shape with `tf.ensure_shape`. {received}"
        )
    given = check_axis(axis)
    axes = tuple(sorted({a % shape.rank for a in given if -shape.rank <= a < shape.rank}))
    if len(axes) < len(given):
        raise ValueError(
            f"`axis` must lie between {-shape.rank} and {shape.rank - 1}, and name no axis "
            f"twice. {received}"
        )
    if any(shape[a] is None for a in axes):
        raise ValueError(
            "The number of channels must be known: give `axis` a size in `keras.Input` or "
            f"with `tf.ensure_shape`. {received}"
        )
    return axes


def align_mask(mask: Any, x: tf.Tensor, channels: tuple[int, ...]) -> tf.Tensor | None:
    """`mask` as booleans in the shape of `x`, with size 1 on the axes `channels`."""
    if mask is None:
        return None
    mask = tf.convert_to_tensor(mask)
    others = [a for a in range(x.shape.rank) if a not in channels]
    wanted = [x.shape[a] for a in others]
    if mask.shape.rank is not None and (
        mask.shape.rank > len(wanted)
        or any(
            size not in (None, 1) and full not in (None, size)
            for size, full in zip(reversed(mask.shape), reversed(wanted), strict=False)
        )
    ):
        raise ValueError(
            f"`mask` must have the shape {tuple(wanted)}, or broadcast to it, for an input of "
            f"shape {x.shape}. Received: mask.shape={mask.shape}"
        )
    sizes = frames.sizes(x)
    mask = tf.broadcast_to(tf.cast(mask, tf.bool), [sizes[a] for a in others])
    mask.set_shape(wanted)
    for axis in channels:
        mask = tf.expand_dims(mask, axis)
    return mask
