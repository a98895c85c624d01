"""What the tools that run inside `fit` need of Keras's private parts."""

from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, names, optimizers


def variables(model: Any) -> list[Any]:
    """Those of the model and its optimizers that exist so far, in the same order everywhere."""
    if KERAS_3:
        found = list(model.variables)
    else:  # Its lists leave out the learning rate and the loss scale, and need a built model.
        tracked = tf.train.TrackableView(model).descendants()
        found = [value for value in tracked if isinstance(value, tf.Variable)]
    for optimizer in optimizers.of(model):
        found += optimizer.variables() if callable(optimizer.variables) else optimizer.variables
    return list({id(variable): variable for variable in found}.values())


class QuietCallback(keras.callbacks.Callback):
    """Its batch hooks read no logs, so Keras 2 need not wait for them."""

    @names.in_keras_2("callbacks", "_supports_tf_logs")
    def __init__(self, model: Any = None) -> None:
        super().__init__()
        self.set_model(model)
        self._supports_tf_logs = True
