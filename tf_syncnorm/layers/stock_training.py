"""A batch norm layer's training call on one device, in ops like the stock layer's.

A graph that is traced with no gradient tape may end up in a SavedModel or a converter, such as
TFLite's or ONNX's. Those cannot be relied on to know the ops of our training pass, so such a graph
gets this form instead. `modes.train` makes the choice.
"""

import functools
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import gradients
from tf_syncnorm._compat.gradients import Tensors
from tf_syncnorm.core import passes, stock_form
from tf_syncnorm.core.statistics import Moments, dtype_for, shaped
from tf_syncnorm.layers import renorm
from tf_syncnorm.layers.shards import Shard


def train(shard: Shard, for_file: bool) -> Any:
    """Returns the layer's output, and moves its statistics.

    Args:
        shard: The layer and its input.
        for_file: Whether `tf.saved_model.save` is tracing the call. The graph then has as few ops
            as possible, and no custom gradient.
    """
    layer, first, dtype = shard.layer, shard.maps[0], dtype_for(shard.maps[0])
    axes = tuple(a for a in range(first.shape.rank) if a not in shard.channels)
    found = stock_form.Measured(shard.maps, shard.masks, axes, layer.epsilon, folded=for_file)

    def number(value: Any) -> tf.Tensor:
        return tf.cast(tf.convert_to_tensor(value, dtype_hint=dtype), dtype)

    @functools.cache
    def read(name: str) -> Any:
        weight = getattr(layer, name)
        return None if weight is None else shaped(number(weight), found.mean.shape)

    def blend(name: str, value: tf.Tensor, momentum: Any = layer.momentum) -> tf.Tensor:
        return read(name) * number(momentum) + value * number(1 - momentum)

    gamma, beta = read("gamma"), read("beta")
    new = {"moving_mean": blend("moving_mean", found.mean)}
    if renormed := getattr(layer, "renorm", False):
        used = Moments(None, found.mean, 0.0, found.variance)
        r, d = renorm.corrections(layer, used, read("renorm_mean"), read("renorm_stddev"))
        r, d = (r, d) if gamma is None else (r * gamma, d * gamma)
        gamma, beta = r, d if beta is None else d + beta
        stddev = tf.sqrt(found.variance + layer.epsilon)
        new["moving_stddev"] = moved = blend("moving_stddev", stddev)
        new["moving_variance"] = tf.nn.relu(moved * moved - layer.epsilon)
        new["renorm_mean"] = blend("renorm_mean", found.mean, layer.renorm_momentum)
        new["renorm_stddev"] = blend("renorm_stddev", stddev, layer.renorm_momentum)
    else:
        new["moving_variance"] = blend("moving_variance", found.variance)

    usable, stored = found.usable, tf.as_dtype(layer.moving_mean.dtype)
    # A value that is finite in float32 may overflow when it is stored in a float16 weight.
    if stored.size < dtype.size:
        usable &= functools.reduce(tf.maximum, map(tf.abs, new.values())) <= float(stored.max)
    # A channel keeps its old statistics if its batch is empty or not finite. That takes a
    # `tf.where` for each weight. Renorm has five weights, which would make an exported graph larger
    # than the stock layer's, so there we go without, as the stock layer does.
    if not (renormed and for_file):
        new = {name: tf.where(usable, value, read(name)) for name, value in new.items()}
    for name, value in new.items():
        weight = getattr(layer, name)
        weight.assign(shaped(tf.cast(value, weight.dtype), weight.shape))
    ys = found.normalize(gamma, beta)
    return shard.finish(ys if for_file else gradients.attach(lambda: ys, ys, _checked))


def _checked(_: Tensors, dys: Tensors) -> Tensors:
    """Passes the gradients on unchanged, unless `tf.recompute_grad` has repeated the call.

    A `tf.function` that was traced earlier does not run our Python again when it is repeated, so it
    would move the statistics twice. Its backward pass is the first place where we can notice.
    """
    passes.check_not_recomputed()
    return dys
