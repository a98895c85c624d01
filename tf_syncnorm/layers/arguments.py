"""Checks of the settings that the layers, the ops and the tools take.

Each `check_` function raises a ValueError that names the argument. Most also return the value as a
plain Python one, so that a NumPy scalar, say, does not end up in a config.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat.weights import plain_variable

Axis = int | Sequence[int]


def is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def check_count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not is_integer(value) or value < 1:
        raise ValueError(f"`{name}` must be a positive integer or None. Received: {name}={value!r}")
    return int(value)


def check_epsilon(epsilon: Any, frozen: bool = False) -> float:
    """`epsilon` as a float. It may be 0 only if the statistics are `frozen`.

    A batch whose values are all equal has no variance, so with `epsilon=0` it would normalise to
    NaN. A frozen layer never divides by the batch's variance.
    """
    if not is_number(epsilon) or not (0 < float(epsilon) < math.inf or (frozen and epsilon == 0)):
        raise ValueError(
            f"`epsilon` must be a positive number, such as 0.001. Received: epsilon={epsilon!r}"
        )
    return float(epsilon)


def check_momentum(name: str, value: Any) -> Any:
    """A fixed momentum as a float. A variable or a graph's tensor is returned as it is.

    Those are how a schedule changes the momentum during training, so they must be read anew at each
    step. Their range can be checked only if their value is at hand.
    """
    value = plain_variable(value)
    number, live = value, isinstance(value, tf.Variable) or tf.is_symbolic_tensor(value)
    if tf.is_tensor(value) and value.shape == () and value.dtype.is_floating:
        if tf.is_symbolic_tensor(value) or not tf.executing_eagerly():
            return value
        number = value.numpy()
    if not is_number(number) or not 0 <= number <= 1:
        raise ValueError(
            f"`{name}` must be a number from 0 to 1, such as 0.99. Received: {name}={value!r}"
        )
    return value if live else float(number)


def check_axis(axis: Any, several: bool = True) -> list[int]:
    """`axis` as a list of integers. It may be given as a list only if `several` is True."""
    axes = list(axis) if several and isinstance(axis, Sequence) else [axis]
    if not axes or not all(map(is_integer, axes)):
        raise ValueError(
            f"`axis` must be an integer{' or a list of them' if several else ''}: -1 for "
            f"channels last, 1 for channels first. Received: axis={axis!r}"
        )
    return [int(a) for a in axes]


def check_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_ | Integral) or value not in (0, 1):
        raise ValueError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def check_name(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"`{name}` must be a string. Received: {name}={value!r}")
    return value


def check_clipping(clipping: Any) -> None:
    if clipping is not None and not (
        isinstance(clipping, Mapping)
        and all(b is None or is_number(b) or tf.is_tensor(b) for b in clipping.values())
    ):
        raise ValueError(
            "`renorm_clipping` must be a dict of numbers, such as {'rmax': 3.0}. "
            f"Received: renorm_clipping={clipping!r}"
        )


def by_name(function: Callable[..., Any], skip: int, args: Sequence[Any]) -> dict[str, Any]:
    """`args`, which follow the first `skip` positional arguments of `function`, as keywords.

    The stock layers' later arguments differ between versions of Keras. Our constructors take them
    as `*args`, and learn their names from the installed layer's signature.
    """
    bound = inspect.signature(function).bind_partial(*[None] * skip, *args)
    return dict(list(bound.arguments.items())[skip:])
