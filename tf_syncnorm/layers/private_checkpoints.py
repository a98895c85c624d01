"""Restores float32 moving statistics from a checkpoint that holds them in 16 bits.

A `tf.train.Checkpoint` restores a variable only from its own dtype, and offers no hook. So we wrap
a private method of tensorflow/python/checkpoint/restore.py.
"""

import contextlib
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import keras, patches, private
from tf_syncnorm._compat.stock import STATISTICS, TOO_NARROW
from tf_syncnorm._compat.weights import copies


def widen_statistics() -> None:
    """From now on, float32 moving statistics are also restored from 16 bits, which loses nothing.

    Keras 3's 16-bit batch norm saves them so, and ours do in the files of release 0.2.0.
    """
    # Most programs restore no such checkpoint, so a patch that cannot be made must not stop them.
    # One that does gets TensorFlow's own error about the dtype.
    with contextlib.suppress(private.Moved):
        patches.wrap(
            "tensorflow.python.checkpoint.restore",
            "CheckpointPosition.gather_ops_or_named_saveables",
            _restore,
        )


def _restore(usual: Any, position: Any, args: Any, kwargs: Any) -> Any:
    weight = position.trackable
    if not (isinstance(weight, keras.Variable) and weight.name in STATISTICS):
        return usual(*args, **kwargs)
    keys = [entry.checkpoint_key for entry in position.object_proto.attributes]
    saved = [position.checkpoint.dtype_map[key].name for key in keys]
    if weight.dtype != "float32" or len(saved) != 1 or saved[0] not in TOO_NARROW:
        return usual(*args, **kwargs)
    (value,) = position.value_tensors().values()
    # The method returns the ops that restore the variable, and the work that is left for each of
    # TensorFlow's three kinds of savers, which is none.
    return [copy.assign(tf.cast(value, tf.float32)) for copy in copies(weight)], {}, [], {}
