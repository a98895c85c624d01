"""What a `Parallel` must set and see in Keras's private parts, to be saved and cloned whole."""

import sys
import traceback
from typing import Any

from tf_syncnorm._compat import keras, names
from tf_syncnorm._compat.versions import KERAS_SOURCE


@names.in_keras_2("engine.node", "_preserve_input_structure_in_config")
def keep_lists_of_one(layer: Any) -> None:
    """Keras 2 would call a loaded or cloned `layer` on `x`, where the model called it on `[x]`."""
    layer._preserve_input_structure_in_config = True


def being_copied() -> set[Any]:
    """The models that Keras is cloning or writing in this thread. It does not tell their layers.

    Each such call starts in a method of the model, or in a public function that takes `model`.
    """
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    in_keras = (f for f in frames if f.f_globals.get("__name__", "").startswith(KERAS_SOURCE))
    held = (frame.f_locals.get(name) for frame in in_keras for name in ("self", "model"))
    return {model for model in held if isinstance(model, keras.Model)}
