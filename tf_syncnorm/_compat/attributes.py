"""Finds the objects that a layer holds where Keras does not track them."""

import inspect
from collections import deque
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat.models import is_stock


def within(value: Any, kind: Any, depth: int = 5) -> Iterator[Any]:
    """The instances of `kind` in a container, a closure, a plain object or a `tf.Module`."""
    if isinstance(value, kind):
        yield value
        return
    parts: Any = ()
    if depth == 0 or inspect.ismodule(value) or inspect.isclass(value):
        return
    if isinstance(value, dict):
        parts = value.values()
    elif isinstance(value, list | tuple | set | deque):
        parts = value
    elif inspect.isfunction(value) and not is_stock(value):
        try:
            names = inspect.getclosurevars(value)
        except ValueError:  # A variable of the closure has no value yet.
            return
        parts = [*names.nonlocals.values(), *names.globals.values(), value.__defaults__]
    elif isinstance(value, tf.Module) or not is_stock(type(value)):
        parts = getattr(value, "__dict__", {}).values()
    for part in list(parts):
        yield from within(part, kind, depth - 1)
