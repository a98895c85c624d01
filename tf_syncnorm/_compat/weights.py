"""The TensorFlow variables behind Keras's weights."""

from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import names, private
from tf_syncnorm._compat.versions import KERAS_3, keras


def tf_variable(weight: Any) -> tf.Variable:
    """The TensorFlow variable behind a Keras weight."""
    return weight._value if KERAS_3 else weight


def plain_variable(value: Any) -> Any:
    """`value`, or the TensorFlow variable behind it if it is a Keras 3 one."""
    return tf_variable(value) if KERAS_3 and isinstance(value, keras.Variable) else value


def copies(weight: Any) -> tuple[tf.Variable, ...]:
    """This process's copies of a weight. Reading or writing them runs no collective."""
    variable = plain_variable(weight)
    if not isinstance(variable, tf.Variable):
        return ()
    mirrored = isinstance(variable, tf.distribute.DistributedValues)
    return tuple(variable.values) if mirrored else (variable,)


@names.in_tensorflow("distribute.values", "distribute_strategy")
def owner_of(weight: Any) -> tf.distribute.Strategy | None:
    """The strategy that keeps copies of a weight, or None if it is a plain variable."""
    return getattr(plain_variable(weight), "distribute_strategy", None)


def stateless() -> bool:
    """Whether Keras 3 collects the weights' new values, in place of assigning them."""
    return KERAS_3 and bool(private.in_stateless_scope())
