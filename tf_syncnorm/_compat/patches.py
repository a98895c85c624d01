"""Wraps private functions of TensorFlow and Keras, for the whole process."""

import contextlib
from collections.abc import Callable
from typing import Any

import wrapt


def patch(module: str, name: str, wrapper: Callable[..., Any]) -> None:
    """Wraps a private function, unless it has moved: that must not stop the import."""
    with contextlib.suppress(ImportError, AttributeError):
        wrapt.wrap_function_wrapper(module, name, wrapper)
