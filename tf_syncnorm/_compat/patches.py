"""Wraps private functions of TensorFlow and Keras, where they offer no hook.

A patch holds for the whole process, so each feature makes its own only when it is first used.
`docs/development.md` lists them all.
"""

import functools
from collections.abc import Callable
from typing import Any

import wrapt

from tf_syncnorm._compat.private import Moved


@functools.cache
def wrap(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """From now on, a call of that function runs `wrapper(function, self, args, kwargs)` instead.

    To ask for the same patch again does nothing, unless it failed: then it raises again.
    """
    try:
        wrapt.wrap_function_wrapper(module, name, wrapper)
    except (ImportError, AttributeError) as error:
        raise Moved.of(f"{module}:{name}") from error
