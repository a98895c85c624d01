"""What a hand-written gradient tells a `Recompute` around it. Outside one, these do nothing."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

import tensorflow as tf


class Saver(Protocol):
    """Decides which of a block's tensors stay in memory until the backward pass."""

    def keep(self, tensor: tf.Tensor) -> None: ...

    def hold(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]: ...


_thread = threading.local()


def current() -> Saver | None:
    """That of the innermost block that this thread is running, if the block is in this graph."""
    graph, saver = getattr(_thread, "current", (None, None))
    return saver if saver and graph is _graph() else None


@contextlib.contextmanager
def using(saver: Saver) -> Iterator[None]:
    outer = getattr(_thread, "current", (None, None))
    _thread.current = _graph(), saver
    try:
        yield
    finally:
        _thread.current = outer


def keep(*tensors: tf.Tensor) -> None:
    """These are never computed again."""
    if saver := current():
        for tensor in tensors:
            saver.keep(tensor)


def hold(tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
    """`tensors`, for a gradient's closure. They may be freed, and computed again when read."""
    return saver.hold(tensors) if (saver := current()) else tensors


def _graph() -> tf.Graph | None:
    return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()
