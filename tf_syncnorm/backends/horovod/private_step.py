"""Finds the model that is being trained, which Keras does not tell a layer."""

import inspect
import traceback
from typing import Any

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.models import is_stock


def model_in_stock_step() -> Any:
    """The model in whose `train_step` the caller runs, if that is Keras's own. Or None."""
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "train_step":
            model = frame.f_locals.get("self")
            return model if isinstance(model, keras.Model) and is_stock(model.train_step) else None
    return None
