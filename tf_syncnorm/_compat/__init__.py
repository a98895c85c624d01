"""The private parts of TensorFlow and Keras that several of our folders need.

One that a single feature needs lies in that feature's folder, in a module named `private*.py`.
"""

from tf_syncnorm._compat.versions import KERAS_3, keras

__all__ = ["KERAS_3", "keras"]
