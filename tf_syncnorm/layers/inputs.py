"""Brings an input and its mask into the form that the pass takes: dense, and of known channels.

All of this happens before the first collective, so that a bad input raises an error on its own
replica, and does not send the others a message of the wrong size.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat import tracing
from tf_syncnorm._compat.masks import attached_mask, with_mask
from tf_syncnorm._compat.stock import BATCH_NORM_WEIGHS_MASKS
from tf_syncnorm._compat.weights import plain_variable
from tf_syncnorm.core import statistics
from tf_syncnorm.core.statistics import Axes, dtype_for
from tf_syncnorm.layers.arguments import Axis, check_axis

# Turns a dense output back into the form of the input, which may have been ragged.
Restore = Callable[[tf.Tensor], Any]


def floating(x: tf.Tensor, dtype: Any) -> tf.Tensor:
    """`x` as a floating-point tensor, given the layer's compute `dtype`.

    Keras casts only floating-point inputs for a layer (keras/src/dtype_policies/dtype_policy.py,
    `_should_cast`), and Keras 3's group norm turns even that off. So integers are cast here, and so
    is any input of a float64 layer, which would otherwise compute with fewer digits than it
    promises.
    """
    return x if x.dtype.is_floating and dtype != "float64" else tf.cast(x, dtype)


def channel_axes(axis: Axis, shape: Any) -> tuple[int, ...]:
    """`axis` as sorted, non-negative axes of `shape`, each of a known size."""
    shape = tf.TensorShape(shape)
    received = f"Received: axis={axis}, input shape {shape}"
    if shape.rank is None or shape.rank < 2:
        raise ValueError(
            "The input needs a known rank, with a batch and a channel axis: reshape it, or "
            f"declare its shape with `tf.ensure_shape`. {received}"
        )
    given = check_axis(axis)
    axes = tuple(sorted({a % shape.rank for a in given if -shape.rank <= a < shape.rank}))
    if len(axes) < len(given):
        raise ValueError(
            f"`axis` must lie between {-shape.rank} and {shape.rank - 1}, and name no axis "
            f"twice. {received}"
        )
    if any(shape[a] is None for a in axes):
        raise ValueError(
            "The number of channels must be known: give `axis` a size in `keras.Input` or "
            f"with `tf.ensure_shape`, or lower a ragged input's `ragged_rank`. {received}"
        )
    return axes


@tf.autograph.experimental.do_not_convert
def admit(x: Any, spec: Any) -> Any:
    """A layer's input, in a form that passes Keras's check against the layer's `InputSpec`.

    A variable becomes a tensor, and a ragged input gets a dense channel axis. A graph's tensor
    whose rank or number of channels is unknown gets those of `spec`, which are then checked when
    the graph runs. `spec` is None until the layer is built.
    """
    if isinstance(plain_variable(x), tf.Variable):
        return tf.convert_to_tensor(x)
    if spec is None or not tf.is_symbolic_tensor(x) or x.shape.rank not in (None, spec.ndim):
        return with_dense_channels(x, spec)
    missing = {a % spec.ndim: n for a, n in spec.axes.items() if not x.shape.rank or not x.shape[a]}
    if not missing:
        return x
    return with_mask(tf.ensure_shape(x, [*map(missing.get, range(spec.ndim))]), attached_mask(x))


@tf.autograph.experimental.do_not_convert
def with_dense_channels(x: Any, spec: Any = None) -> Any:
    """`x` with a dense last axis, if it is a ragged tensor whose last axis is ragged too.

    `tf.ragged.constant` makes every inner axis ragged by default, even where all its rows have one
    length, and a layer needs a known number of channels. That number comes from the `InputSpec`
    `spec`, or else from the rows themselves. If neither tells it, `x` stays as it is, and
    `channel_axes` will refuse it.
    """
    if (
        not isinstance(x, tf.RaggedTensor)
        or x.shape[-1] is not None
        or x.flat_values.shape.rank > 1
    ):
        return x
    *outer, last = x.nested_row_splits
    lengths, known = last[1:] - last[:-1], getattr(spec, "axes", {})
    width = known.get(-1) or known.get(x.shape.rank - 1)
    width = width or tf.get_static_value(tf.reduce_max(lengths))
    if not width or width < 0:
        return x
    message = f"Each element of a ragged input needs the same number of channels, {width}."
    tf.debugging.assert_equal(lengths, tf.cast(width, lengths.dtype), message)
    values = tf.reshape(x.flat_values, [-1, width])
    return tf.RaggedTensor.from_nested_row_splits(values, outer, validate=False)


def as_rows(x: Any, mask: Any, axis: Axis) -> tuple[tf.Tensor, Any, Restore]:
    """A ragged `x` as a dense tensor of its rank, with all its values along the first axis.

    Batch norm pools all samples, so it does not matter which sample a value came from, and no
    padding is needed. Each ragged axis becomes an axis of size 1, so `axis` keeps its meaning.

    Returns:
        The dense tensor, the mask to match, and the function that makes an output ragged again. A
            dense `x` stays as it is.
    """
    if not isinstance(x, tf.RaggedTensor):
        return x, mask, lambda y: y
    flat_mask, ragged = _ragged_mask(x, mask, axis), tuple(range(1, 1 + x.ragged_rank))
    new_axes = (slice(None), *[None] * x.ragged_rank)
    flat_mask = None if flat_mask is None else flat_mask[new_axes]
    return x.flat_values[new_axes], flat_mask, lambda y: x.with_flat_values(tf.squeeze(y, ragged))


def as_samples(x: Any, mask: Any, axis: Axis) -> tuple[tf.Tensor, Any, Restore]:
    """As `as_rows`, but for group norm, which must keep the samples apart.

    It pads the samples to one length, and returns a mask that leaves the padding out.
    """
    if not isinstance(x, tf.RaggedTensor):
        return x, mask, lambda y: y
    flat_mask = _ragged_mask(x, mask, axis)
    present = x.with_flat_values(tf.ones(tf.shape(x.flat_values)[:1], tf.bool)).to_tensor()
    mask = present if mask is None else x.with_flat_values(flat_mask).to_tensor()
    return x.to_tensor(), mask, lambda y: x.with_flat_values(tf.boolean_mask(y, present))


def _ragged_mask(x: tf.RaggedTensor, mask: Any, axis: Axis) -> tf.Tensor | None:
    """The mask of `x.flat_values`, or None. It refuses an axis or a mask that does not suit `x`."""
    if min(channel_axes(axis, x.shape)) <= x.ragged_rank:
        raise ValueError(
            "The channels of a ragged input must come after its ragged axes: use axis=-1. "
            f"Received: axis={axis}, ragged_rank={x.ragged_rank}"
        )
    if mask is not None and getattr(mask, "ragged_rank", 0) != x.ragged_rank:
        raise ValueError(
            "The `mask` of a ragged input must be ragged in the same way: make it with "
            f"`inputs.with_flat_values`. Received: mask={tf.type_spec_from_value(mask)}"
        )
    return None if mask is None else mask.flat_values


def align_mask(
    mask: Any, x: tf.Tensor, channels: Axes, *, leading: bool = False, weights: bool = False
) -> tf.Tensor | None:
    """`mask` as booleans in the shape of `x`, or with size 1 on the axes `channels`.

    A mask with fewer axes than `x` can be read in two ways. Keras's own masks cover the leading
    axes: (batch, time) for an input of (batch, time, height, channels). Broadcasting, on the other
    hand, aligns a mask with the trailing axes other than `channels`.

    Args:
        leading: True reads the mask in Keras's way. False takes whichever reading fits, and refuses
            a mask that fits both.
        weights: True keeps a mask of numbers as numbers, in the whole shape of `x`.
    """
    if mask is None:
        return None
    mask, rank = tf.convert_to_tensor(mask), x.shape.rank
    others = [a for a in range(rank) if a not in channels]
    if mask.shape.rank is None:
        mask = tf.ensure_shape(mask, [None] * len(others))
    first, last = range(mask.shape.rank), others[max(len(others) - mask.shape.rank, 0) :]
    readings = [first] if leading else [last, first][: 1 if mask.shape.rank >= rank else 2]
    covered = next((axes for axes in readings if _fits(mask, x, axes)), None)
    if covered is None:
        raise ValueError(
            f"`mask` must have the shape {tuple(x.shape[a] for a in others)}, broadcast to it, or "
            f"cover the leading axes of an input of shape {x.shape}. "
            f"Received: mask.shape={mask.shape}"
        )
    if not leading and mask.shape.rank < len(others):
        mask = _check_one_reading(mask, x, first, last, len(others))
    weights = weights and mask.dtype != tf.bool
    mask = tf.cast(mask, dtype_for(x) if weights else tf.bool)
    # `mask[..., None]` would be shorter, but TFLite has no slice that adds an axis.
    for axis in sorted(set(range(rank)) - set(covered)):
        mask = tf.expand_dims(mask, axis)
    single = [a for a in channels if mask.shape[a] == 1 and not weights]
    sizes = [1 if a in single else size for a, size in enumerate(statistics.sizes(x))]
    mask = tf.broadcast_to(mask, sizes)
    mask.set_shape([None if tf.is_tensor(size) else size for size in sizes])
    return mask


def refuse_weights(mask: Any, name: str) -> Any:
    """`mask`, unless it holds numbers that the stock batch norm would read as weights.

    Keras 2, and Keras 3 before 3.15, weigh each element by its value in the mask
    (tf_keras/src/layers/normalization/batch_normalization.py, `_calculate_mean_and_var`). Our layer
    only counts an element or leaves it out. For values other than 0 and 1, it would silently give
    other results than the layer that it replaces.
    """
    if not BATCH_NORM_WEIGHS_MASKS or mask is None:
        return mask
    if (mask := tf.convert_to_tensor(mask)).dtype != tf.bool:
        known = tf.get_static_value(mask)
        mask = _refuse_if(
            mask,
            tf.reduce_any(tf.not_equal(mask, 0) & tf.not_equal(mask, 1))
            if known is None
            else not np.isin(known, (0, 1)).all(),
            f"'{name}' cannot read a `mask` as weights, as Keras's own layer does, and this one "
            "may hold other numbers than 0 and 1. Pass `mask != 0`, or use Keras's layer.",
        )
    return mask


def _check_one_reading(
    mask: tf.Tensor, x: tf.Tensor, first: Sequence[int], last: Sequence[int], rank: int
) -> tf.Tensor:
    """`mask`, unless it fits both the leading axes `first` and the trailing axes `last` of `x`.

    Take a mask of shape (8,) and an input of shape (batch, 8, channels). The mask fits the second
    axis, and on a replica that happens to have 8 samples, it fits the first too. If we picked one
    reading, the size of a replica's batch could decide which elements count.
    """
    long = [a for a in first if mask.shape[a] != 1]
    if all(last[a] == a for a in long) or not (_fits(mask, x, first) and _fits(mask, x, last)):
        return mask
    # If the mask's shape is known and the input's is not, as with a batch size of None, the two
    # readings may never really collide. So the sizes are compared when the graph runs.
    open_axes = [a for a in long if x.shape[a] is None]
    both: Any = True
    if open_axes and mask.shape.is_fully_defined():
        both = tf.reduce_all([tf.equal(tf.shape(x)[a], mask.shape[a]) for a in open_axes])
    added = ", ".join(["None"] * (rank - len(first)))
    return _refuse_if(
        mask,
        both,
        f"`mask` fits both the leading and the trailing axes of an input of shape {x.shape}. Add "
        f"axes of size 1: pass `mask[..., {added}]` for the leading axes, or `mask[{added}]` for "
        f"the trailing ones. Received: mask.shape={mask.shape}",
    )


def _refuse_if(mask: tf.Tensor, condition: Any, message: str) -> tf.Tensor:
    """Raises `message` if `condition` holds: now, or for a symbolic one, when the graph runs.

    XLA drops assertions. So under XLA a symbolic condition raises at once, whatever its value.
    """
    if tf.is_symbolic_tensor(condition) and not tracing.in_xla(if_unknown=True):
        # The statistics depend on the returned mask, so they wait for the assertion. Otherwise the
        # step could update the moving statistics first, and fail afterwards.
        with tf.control_dependencies([tf.debugging.Assert(tf.logical_not(condition), [message])]):
            return tf.identity(mask)
    if tf.is_symbolic_tensor(condition) or condition:
        raise ValueError(message)
    return mask


def _fits(mask: tf.Tensor, x: tf.Tensor, axes: Sequence[int]) -> bool:
    """Whether `mask` can broadcast to those `axes` of `x`, as far as their sizes are known."""
    return len(axes) == mask.shape.rank <= x.shape.rank and all(
        size in (None, 1) or x.shape[a] in (None, size)
        for a, size in zip(axes, mask.shape, strict=True)
    )
