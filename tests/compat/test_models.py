"""What the model tools read from a model of either Keras."""

import pytest
import tensorflow as tf

from tests.support.helpers import KERAS_3, keras
from tf_syncnorm._compat.models import strategy_of


@pytest.mark.parametrize("beside_an_unbuilt_part", [False, True])
@pytest.mark.parametrize("in_a_module", [False] if KERAS_3 else [False, True])
@pytest.mark.parametrize("in_a_child", [False, True])
def test_the_strategy_of_a_model_is_that_of_its_weights(
    mirrored, in_a_child, in_a_module, beside_an_unbuilt_part
):
    model = keras.Model()
    inputs = keras.Input((3, 2))
    model.elsewhere = keras.Model(inputs, keras.layers.LSTM(2, dropout=0.5)(inputs))
    model.elsewhere.compile("adam", "mse", metrics=["mae"])
    if beside_an_unbuilt_part:
        model.unbuilt = keras.Sequential([keras.layers.Dense(2)])
    model.child = keras.layers.Layer()
    holder = model.child if in_a_child else model
    assert strategy_of(model) is tf.distribute.get_strategy()
    with mirrored(2).scope():
        if in_a_module:  # Keras 2 also counts the variables of a plain module.
            holder.module = tf.Module()
            holder.module.weight = tf.Variable(1.0)
        else:
            holder.add_weight(name="weight", shape=())
    assert strategy_of(model) is mirrored(2)
