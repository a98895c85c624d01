"""Lists of feature maps, and all that a training step on them computes."""

import numpy as np
import tensorflow as tf


def maps(*shapes):
    rng = np.random.default_rng(0)
    return [tf.constant(rng.normal(i, 1 + i, shape), "float32") for i, shape in enumerate(shapes)]


def gradients(function, xs, layers):
    """The outputs, every gradient, and the weights afterwards."""
    with tf.GradientTape() as tape:
        tape.watch(xs)
        ys = function(xs)
        loss = sum(tf.reduce_sum(tf.sin(tf.cast(y, "float32"))) for y in tf.nest.flatten(ys))
    found = tape.gradient(loss, [xs, [layer.trainable_weights for layer in layers]])
    return tf.nest.flatten([ys, found, [[*map(tf.convert_to_tensor, x.weights)] for x in layers]])
