"""Finds the other callbacks of a running `fit`, which Keras keeps to itself."""

import inspect
import traceback
from typing import Any

from tf_syncnorm._compat import keras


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
