"""Keeps the number of compilations bounded, by rounding sizes up to a few.

XLA compiles again for each new shape, and never frees the result. So an axis whose size may
change is padded with zeros to the next bucket, and the result is cut back. Padding is a copy,
unless the size is a bucket already, as most batch sizes are. An image's number of pixels seldom
is, so its rows are passed in two pieces: a view of the bucket below, and the padded rest.

The sizes are worked out with int32 ops that a GPU's graph runs on the host. With `Prod`,
`Gather`, `Cast` or a bitwise op among them, the host would wait for the device.
"""

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable

import numpy as np
import tensorflow as tf

from tf_syncnorm.core.statistics import Axes

# A tensor in one or more parts along its first axis.
Pieces = tuple[tf.Tensor, ...]

# Four to each doubling, so at most a quarter more: 0 to 8, 10, 12, 14, 16, 20, ...
BUCKETS = sorted({digits << shift for digits in range(8) for shift in range(29)})

# A network uses a channel count at a few resolutions. More means a new trace for each input.
EXACT_SHAPES = 16

_exact: defaultdict[Hashable, set[Hashable]] = defaultdict(set)


class Frame:
    """The shape in which the kernels see `x`, and tensors like it.

    Attributes:
        axes, channels: Where the given axes lie in the frame.
        padded: Those of `axes` that may end in padding.
        sizes: The frame's shape without its padding, or None if nothing is padded.
    """

    def __init__(self, x: tf.Tensor, axes: Axes, channels: Axes, compiled: bool) -> None:
        self.static = x.shape
        self.loose = _changing_axes(x, channels) if compiled else ()
        self.runs = [[a] for a in range(x.shape.rank)]
        if self.loose not in ((), (0,)):
            # Neighbours become one axis, or each would multiply the buckets and the padding.
            for a in reversed(axes):
                if a - 1 in axes:
                    self.runs[a - 1] += self.runs.pop(a)
        self.axes, self.channels, self.loose = map(self._find, (axes, channels, self.loose))
        self.padded = tuple(a for a in self.loose if a in self.axes)
        self.sizes: tf.Tensor = None
        self.head = None
        if self.loose:
            self.shape = tf.shape(x)
            self.sizes = self._merged(sizes(x)) if self._merges else self.shape
            self.paddings = _paddings(self.sizes, self.loose)
        if self._merges and self.loose == self.padded == (0,):
            rows = self.sizes[:1]
            self.head = rows - tf.reduce_min((rows - np.int32(BUCKETS)) % tf.int32.max)

    def pad(self, tensor: tf.Tensor | None) -> Pieces | None:
        """`tensor` has the shape of `x`, or size 1 on the channel axes."""
        if tensor is None or not self.loose:
            return None if tensor is None else (tensor,)
        known = [
            None if at in self.loose else math.prod(tensor.shape[a] for a in run)
            for at, run in enumerate(self.runs)
        ]
        if self._merges:
            alike = all(known[a] == self.static[self.runs[a][0]] for a in self.channels)
            tensor = tf.reshape(tensor, self.sizes if alike else self._merged(sizes(tensor)))
        first = []
        if self.head is not None:
            first = [tf.strided_slice(tensor, [0], self.head)]
            tensor = tf.strided_slice(tensor, self.head, [0], end_mask=1)
        pieces = *first, tf.pad(tensor, self.paddings)
        for piece in pieces:
            piece.set_shape(known)
        return pieces

    def cut(self, tensor: tf.Tensor | None) -> tf.Tensor | None:
        """Takes the padding off a result. Along the first axis, that needs no copy."""
        if tensor is None or not self.loose:
            return tensor
        tensor = tf.slice(tensor, [0] * len(self.runs), self.sizes)
        tensor = tf.reshape(tensor, self.shape) if self._merges else tensor
        tensor.set_shape(self.static)
        return tensor

    @property
    def _merges(self) -> bool:
        return bool(len(self.runs) < self.static.rank)

    def _merged(self, sizes: list[tf.Tensor | int]) -> tf.Tensor:
        return tf.stack([functools.reduce(operator.mul, (sizes[a] for a in r)) for r in self.runs])

    def _find(self, axes: Axes) -> Axes:
        return tuple(at for at, run in enumerate(self.runs) if set(run) & set(axes))


def sizes(x: tf.Tensor) -> list[tf.Tensor | int]:
    """The size of each axis: a number where it is known, and a scalar tensor elsewhere."""
    if x.shape.is_fully_defined():
        return list(x.shape)
    found = zip(x.shape, tf.unstack(tf.shape(x)), strict=True)
    return [size if known is None else known for known, size in found]


def _changing_axes(x: tf.Tensor, channels: Axes) -> Axes:
    shapes = _exact[x.dtype, tuple(x.shape[a] for a in channels)]
    if len(shapes) < EXACT_SHAPES:
        shapes.add(tuple(x.shape))
    exact = tuple(x.shape) in shapes
    return tuple(a for a, n in enumerate(x.shape) if n is None or not (exact or a in channels))


def _paddings(sizes: tf.Tensor, loose: Axes) -> tf.Tensor:
    """For `tf.pad`: the distance to the next bucket after each loose axis, and 0 elsewhere."""
    modulus = np.ones((sizes.shape[0], 2), "int32")
    modulus[loose, 1] = tf.int32.max
    distances = np.int32(BUCKETS)[:, None, None] - tf.expand_dims(sizes, 1)
    # The modulus makes the distance to a smaller bucket huge.
    return tf.reduce_min(distances % modulus, 0)
