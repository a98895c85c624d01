"""Synchronised moments and batch normalisation on bare tensors."""

import math
from typing import Any

import tensorflow as tf

from tf_syncnorm import backends
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.core import passes
from tf_syncnorm.core.seam import Norm
from tf_syncnorm.core.statistics import Moments
from tf_syncnorm.layers import arguments, lists
from tf_syncnorm.layers.arguments import Axis
from tf_syncnorm.layers.inputs import align_mask, as_rows, channel_axes, with_dense_channels

__all__ = ["batch_norm", "moments"]


@tf.autograph.experimental.do_not_convert
def moments(
    x: Any,
    axis: Axis = -1,
    *,
    mask: Any = None,
    backend: str = "auto",
    replicas_per_group: int | None = None,
    name: str = "moments",
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the mean and the biased variance of each channel, over all replicas.

    Both are differentiable. They are float64 if `x` is, and float32 otherwise.

    >>> mean, variance = moments([[1.0], [3.0]])
    >>> float(mean[0]), float(variance[0])
    (2.0, 1.0)

    Args:
        x: This replica's shard, of rank 2 or more. Or a list of such tensors, which may differ
            in all but their rank, dtype and channels, and count as one batch.
        axis: The channel axis, or several. Unlike the `axes` of `tf.nn.moments`, these
            are the axes that remain.
        mask: True for the elements that count. It has the shape of `x` without the
            channel axis, or broadcasts to that. For a list, a list of masks or one for all.
        backend: As for `SyncBatchNormalization`.
        replicas_per_group: As for `SyncBatchNormalization`.
        name: Identifies the collective. It must be the same on every replica.

    Returns:
        The mean and the variance, each in the shape of the channel axes.
    """
    return _run(x, axis, mask, backend, replicas_per_group, name, epsilon=1.0)[1:]


@tf.autograph.experimental.do_not_convert
def batch_norm(
    x: Any,
    gamma: Any = None,
    beta: Any = None,
    axis: Axis = -1,
    *,
    epsilon: float = 1e-3,
    mask: Any = None,
    backend: str = "auto",
    replicas_per_group: int | None = None,
    name: str = "batch_norm",
) -> tuple[Any, tf.Tensor, tf.Tensor]:
    """Normalises `x` with the statistics of all replicas.

    >>> y, mean, variance = batch_norm([[1.0], [3.0]], epsilon=1e-12)
    >>> y.numpy().round(3).tolist()
    [[-1.0], [1.0]]

    Args:
        x: This replica's shard, or a list of tensors that count as one batch.
        gamma: The scale of each channel, or None for 1. Its gradient is this replica's share,
            and the optimizer adds the shares up.
        beta: The offset of each channel, or None for 0. Its gradient is a share too.
        axis: The channel axis, or several.
        epsilon: Added to the variance, so that nothing is divided by zero.
        mask: True for the elements that count in the statistics, as for `moments`.
        backend: As for `SyncBatchNormalization`.
        replicas_per_group: As for `SyncBatchNormalization`.
        name: Identifies the collective. It must be the same on every replica.

    Returns:
        The normalised `x`, which is a list if `x` is; the mean; and the biased variance.
    """
    options = {"gamma": gamma, "beta": beta, "epsilon": arguments.check_epsilon(epsilon)}
    return _run(x, axis, mask, backend, replicas_per_group, name, **options)


def _run(
    x: Any, axis: Axis, mask: Any, backend: str, per_group: int | None, name: str, **options: Any
) -> tuple[Any, tf.Tensor, tf.Tensor]:
    def read(x: Any, mask: Any) -> tuple[tf.Tensor, tf.Tensor | None, Any]:
        ragged = isinstance(x, tf.RaggedTensor)
        x, mask, restore = as_rows(with_dense_channels(x), mask, axis)
        x = tf.convert_to_tensor(x)
        if not x.dtype.is_floating:
            raise ValueError(f"`x` must be floating point: use `tf.cast`. Received: {x.dtype.name}")
        return x, align_mask(mask, x, channel_axes(axis, x.shape), leading=ragged), restore

    maps, masks, restores = zip(*lists.each(read, x, mask), strict=True)
    lists.check_alike(axis, [m.shape for m in maps], [m.dtype for m in maps])
    channels = channel_axes(axis, maps[0].shape)
    width = math.prod(maps[0].shape[a] for a in channels)
    for label in ("gamma", "beta"):
        shape = None if options.get(label) is None else tf.convert_to_tensor(options[label]).shape
        if shape is not None and shape.num_elements() not in (None, width):
            raise ValueError(
                f"`{label}` needs one value for each of the {width} channels. "
                f"Received: {label}.shape={shape}"
            )
    name = "ops" if name is None else arguments.check_name("name", name)
    per_group = arguments.check_count("replicas_per_group", per_group)
    replicas = backends.resolve(backend, per_group, Caller(name, name, maps[0].dtype, width))
    norm = Norm(maps, masks, channels, **options)
    ((ys, stack),) = passes.run([norm], replicas)
    found = Moments.unstack(stack)
    ys = [restore(y) for restore, y in zip(restores, ys, strict=True)]
    return ys if lists.is_list(x) else ys[0], found.mean + found.residual, found.variance
