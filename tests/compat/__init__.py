"""Tests of what the package takes from private parts of TensorFlow and Keras."""
