"""Compares an example that trains the digits network with one process on the joined batch."""

import tensorflow as tf

from examples import digits
from tests.support.helpers import assert_same_weights, keras, stock_batch_norm
from tools import launch


def assert_trains_like_one_process(command, count, folder):
    path = folder / "trained.weights.h5"
    command = [*launch.AS_USERS, *command]
    output = launch.run(*command, "--images", count, "--epochs", 1, "--save", path)
    assert "Test accuracy" in output

    images, labels = (array[:count] for array in digits.load()[0])
    reference = digits.network(lambda: stock_batch_norm(momentum=0.9))
    variables = reference.trainable_variables
    optimizer = keras.optimizers.SGD(0.05, momentum=0.9)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for first in range(0, count, 16):
        with tf.GradientTape() as tape:
            value = loss(labels[first:][:16], reference(images[first:][:16], training=True))
        optimizer.apply_gradients(zip(tape.gradient(value, variables), variables, strict=True))

    trained = digits.network()
    trained.load_weights(str(path))
    assert_same_weights(trained, reference, 2e-5)
    return reference
