"""Batch renormalisation (Ioffe, 2017): y = (x̂ · r + d) · gamma + beta.

x̂ is the input normalised with the batch's statistics. The corrections r and d turn it into what
running averages of the statistics would have given, and count as constants in the gradient.
"""

from typing import Any

import tensorflow as tf

from tf_syncnorm._compat.stock import STATISTICS
from tf_syncnorm.core import passes
from tf_syncnorm.core.statistics import Moments, dtype_for
from tf_syncnorm.layers import moving
from tf_syncnorm.layers.shards import Shard


def train(shard: Shard, replicas: passes.ReplicaSet) -> Any:
    """The layer's output in training. It also moves all five of the layer's statistics.

    The corrections depend on the batch's statistics, which are known only after the pass. So the
    pass computes the bare x̂, and gamma, beta, the shortcut and the activation follow in ordinary
    ops.
    """
    layer, first = shard.layer, shard.maps[0]
    dtype = dtype_for(first)
    # The corrections need the averages from before this batch, and the pass will overwrite them.
    old = tuple(map(tf.convert_to_tensor, (layer.renorm_mean, layer.renorm_stddev)))
    maps = [tf.cast(x, dtype) for x in shard.maps]
    norm = shard.norm()._replace(maps=maps, gamma=None, beta=None, shortcuts=(), activation=None)
    weights = [getattr(layer, name) for name in STATISTICS]
    rates = (moving.rate(layer, momentum) for momentum in (layer.momentum, layer.renorm_momentum))
    tracker = moving.Tracker(weights, _follow, [tf.constant(layer.epsilon, dtype), *rates])
    (found,) = moving.track([norm], [tracker], replicas)

    def per_channel(value: Any) -> tf.Tensor:
        shape = [size if a in shard.channels else 1 for a, size in enumerate(first.shape)]
        return tf.reshape(tf.cast(tf.convert_to_tensor(value), dtype), shape)

    used = Moments(*map(per_channel, Moments.unstack(tf.stop_gradient(found.moments))))
    r, d = corrections(layer, used, *map(per_channel, old))
    gamma = 1 if layer.gamma is None else per_channel(layer.gamma)
    beta = 0 if layer.beta is None else per_channel(layer.beta)
    scale, shift = r * gamma, d * gamma + beta
    return shard.finish([y * scale + shift for y in found.ys])


def corrections(
    layer: Any, used: Moments, mean: tf.Tensor, stddev: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """r and d, from the batch's moments `used` and the running `mean` and `stddev`, clipped."""
    stddev = tf.maximum(stddev, layer.epsilon**0.5)
    r = tf.sqrt(used.variance + layer.epsilon) / stddev
    d = ((used.mean - mean) + used.residual) / stddev
    rmin, rmax, dmax = map(layer.renorm_clipping.get, ("rmin", "rmax", "dmax"))
    if rmin is not None:
        r = tf.maximum(r, rmin)
    if rmax is not None:
        r = tf.minimum(r, rmax)
    if dmax is not None:
        d = tf.clip_by_value(d, -dmax, dmax)
    return tf.stop_gradient(r), tf.stop_gradient(d)


def _follow(
    moments: Moments, epsilon: tf.Tensor, rate: tf.Tensor, renorm_rate: tf.Tensor, *old: tf.Tensor
) -> list[tf.Tensor]:
    """The `moving.UpdateRule` of renorm. `old` and the result are in the order of `STATISTICS`."""
    moving_mean, _, moving_stddev, renorm_mean, renorm_stddev = old
    mean, stddev = moments.mean + moments.residual, tf.sqrt(moments.variance + epsilon)
    moved_stddev = moving.blend(moving_stddev, stddev, rate)
    new = (
        moving.blend(moving_mean, mean, rate),
        tf.nn.relu(moved_stddev * moved_stddev - epsilon),
        moved_stddev,
        moving.blend(renorm_mean, mean, renorm_rate),
        moving.blend(renorm_stddev, stddev, renorm_rate),
    )
    return moving.usable(moments, old, new)
