"""Tells which layer of one process is which layer of another, without their names.

Keras numbers its default names by process, so a rank that builds a model of its own has other
names than the rest; and nested models may repeat a name. Two orders serve instead. If all
processes have made equally many layers, the order of making pairs them. Otherwise the order of
first use does, along with each layer's age among those used so far.
"""

import functools
import zlib
from typing import Any, NamedTuple

import tensorflow as tf


class Marks(NamedTuple):
    """Hashes that agree between two processes if their callers are the same."""

    made: int
    by_making: int
    by_use: int


class Identity:
    """That of one layer. A copy of the layer gets a new one."""

    _made = 0
    _used: list[int] = []

    def __init__(self) -> None:
        self._serial = Identity._made
        Identity._made += 1

    def __reduce__(self) -> Any:
        return Identity, ()

    @functools.cached_property
    def marks(self) -> Marks:
        """Read this only to send a message: the first reading counts as the first use."""
        older = sum(serial < self._serial for serial in self._used)
        self._used.append(self._serial)
        return Marks(digest(self._made), digest(self._serial), digest(len(self._used), older))


class Caller(NamedTuple):
    """Who sends a message.

    Attributes:
        name: What errors call it.
        identity: A layer's, the marks of several, or a string that is the same on every replica.
        dtype: That of its input.
        width: Its number of channels.
    """

    name: str
    identity: Identity | Marks | str
    dtype: tf.DType
    width: int

    @property
    def marks(self) -> Marks:
        if isinstance(self.identity, Identity):
            return self.identity.marks
        if isinstance(self.identity, Marks):
            return self.identity
        return Marks(0, digest(self.identity), digest(self.identity))


def digest(*values: int | str) -> int:
    return zlib.crc32(repr(values).encode())
