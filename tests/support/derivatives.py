"""The textbook normalisation, and ways to differentiate a function once or twice."""

import tensorflow as tf


def standardised(x, axes):
    centred = x - tf.reduce_mean(x, axes, True)
    return centred / tf.sqrt(tf.reduce_mean(centred**2, axes, True) + 1e-3)


def jacobian(f):
    def rows(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = f(x)[0, 0]
        return tape.jacobian(y, x)

    return rows


def penalty_gradient(f, first):
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            penalty = tf.reduce_sum(tf.sin(3 * first(f)(x)) * 0.1)
        return tape.gradient(penalty, x)

    return run


def slope(f):
    def run(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = tf.sin(f(x))
        return tape.gradient(y, x)

    return run
