"""What `convert` must know of a save or a graph, and Keras does not tell."""

from typing import Any

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.stack import called_from


def writing_preset() -> bool:
    """Whether KerasHub is asking for a config, which it does before it writes anything."""
    return called_from("save_to_preset")


def in_a_graph(layer: Any) -> bool:
    """Whether `layer` has been called on the symbolic tensors of a functional model."""
    return bool(layer._inbound_nodes) and not isinstance(layer, keras.Model)
