"""Tests under the strategies of `tf.distribute`."""
