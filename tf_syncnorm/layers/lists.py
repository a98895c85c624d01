"""Lists of maps: tells one from a single input, and names the entry that does not fit.

A batch norm takes either one tensor or a list of them, such as the levels of a feature pyramid,
which it treats as one batch. These functions let the rest of the code handle both alike.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tf_syncnorm.layers.arguments import Axis
from tf_syncnorm.layers.inputs import channel_axes

T = TypeVar("T")


def is_list(inputs: Any) -> bool:
    """Whether `inputs` is a list of maps. Nested numbers, or a list of vectors, are one tensor."""
    return isinstance(inputs, list | tuple) and (not inputs or any(map(_is_map, inputs)))


def is_list_of_shapes(shape: Any) -> bool:
    """Whether the argument of `build` holds several shapes, and not the sizes of one."""
    return isinstance(shape, list | tuple) and any(
        isinstance(entry, list | tuple | tf.TensorShape) for entry in shape
    )


def masks(inputs: Sequence[Any], mask: Any) -> list[Any]:
    """A mask or None for each of `inputs`."""
    if not isinstance(mask, list | tuple):
        return [mask] * len(inputs)
    if len(mask) != len(inputs):
        raise ValueError(
            f"`mask` needs an entry for each of the {len(inputs)} inputs: use None for one that "
            f"has no mask. Received: a list of {len(mask)}"
        )
    return list(mask)


def has_mask(mask: Any) -> bool:
    """Whether `mask`, which may be a list with None for some maps, holds any mask at all."""
    return any(entry is not None for entry in tf.nest.flatten(mask))


def each(function: Callable[[Any, Any], T], inputs: Any, mask: Any) -> list[T]:
    """`function(map, its mask)` for each map of a list, or for the one input."""
    if isinstance(inputs, dict):
        raise ValueError(
            "Pass the maps as a list, such as `list(inputs.values())`. Received: a dict with the "
            f"keys {list(inputs)}"
        )
    if not is_list(inputs):
        return [function(inputs, mask)]
    if not inputs:
        raise ValueError(f"A list of inputs needs at least one map. Received: {inputs!r}")
    results = []
    for index, (x, own) in enumerate(zip(inputs, masks(inputs, mask), strict=True)):
        with entry(index):
            if not _is_map(x):
                shown = f"shape {tuple(x.shape)}" if hasattr(x, "shape") else repr(x)
                raise ValueError(f"Each must be a tensor of rank 2 or more. Received: {shown}")
            results.append(function(x, own))
    return results


def check_alike(axis: Axis, shapes: Sequence[Any], dtypes: Sequence[tf.DType] = ()) -> None:
    """Refuses maps that cannot be one batch."""
    first = tf.TensorShape(shapes[0])
    for index, shape in enumerate(map(tf.TensorShape, shapes)):
        with entry(index):
            channels = channel_axes(axis, shape)
            if shape.rank != first.rank or any(shape[a] != first[a] for a in channels):
                raise ValueError(
                    f"The maps of one batch need the rank and the channels of entry 0, whose shape "
                    f"is {first}. For different widths, give each a layer in `sn.Parallel`. "
                    f"Received: axis={axis}, shape {shape}"
                )
            if dtypes and dtypes[index] != dtypes[0]:
                raise ValueError(
                    f"The maps of one batch need the dtype of entry 0, {dtypes[0].name}: use "
                    f"`tf.cast`. Received: {dtypes[index].name}"
                )


@contextlib.contextmanager
def entry(index: int) -> Iterator[None]:
    """Adds the index of the list's entry to any ValueError that is raised inside."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"Entry {index} of the list of inputs does not fit. {error}") from None


def _is_map(value: Any) -> bool:
    """Whether `value` is a tensor whose rank is 2 or more, or not known."""
    shape = getattr(value, "shape", ())
    return getattr(shape, "rank", 0) is None or len(shape) >= 2
