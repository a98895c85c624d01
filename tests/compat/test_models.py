"""What the model tools read from a model of either Keras."""

import pytest
import tensorflow as tf

from tests.support.helpers import KERAS_3, keras
from tf_syncnorm._compat.models import strategy_of


@pytest.mark.parametrize("beside_an_unbuilt_part", [False, True])
def test_the_strategy_of_a_model_is_that_of_its_weights(mirrored, beside_an_unbuilt_part):
    with mirrored(2).scope():
        model, holder = keras.Model(), keras.layers.Layer()
        if KERAS_3:
            holder.add_weight(shape=())
        else:  # Keras 2 also counts the variables of a plain module.
            holder.module = tf.Module()
            holder.module.weight = tf.Variable(1.0)
    if beside_an_unbuilt_part:
        model.unbuilt = keras.Sequential([keras.layers.Dense(2)])
    model.holder = holder
    assert strategy_of(model) is mirrored(2)
