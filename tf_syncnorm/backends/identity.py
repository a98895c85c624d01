"""Tells which layer of one process is which layer of another.

Names alone cannot: Keras numbers them by process, so a rank that builds a model of its own has
other names than the rest, and nested models may repeat one. Nor can the order in which layers
are made, which differs where one rank loads the model that the others build. So a layer has
several fingerprints, and is the same layer if either fingerprint of the pair that applies agrees.
"""

import collections
import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf


class Fingerprints(NamedTuple):
    """Hashes that processes compare.

    Attributes:
        made: How many layers the process has made. If that agrees, the next two apply.
        by_making: The layer's place among those.
        by_name: Its name, and its place among those of that name.
        by_use: Otherwise: its turn of first use, and its age among the layers used before it.
        by_name_and_use: Its name and turn, and its age among those of that name.
    """

    made: int
    by_making: int
    by_name: int
    by_use: int
    by_name_and_use: int


class Identity:
    """That of one layer. A copy of the layer gets a new one."""

    _made: collections.Counter[str] = collections.Counter()
    # A layer's turn is the number of layers that sent their first message before it. Only layers
    # that were made together count, with no first message between their making. Otherwise a Horovod
    # rank that sat out an earlier model, after `hvd.join()`, would count fewer than the others for
    # all later ones.
    _used_of_newest: list["Identity"] = []

    def __init__(self, name: str) -> None:
        self._name, self._serial, self._namesakes = name, self._made.total(), self._made[name]
        self._made[name] += 1
        if Identity._used_of_newest:
            Identity._used_of_newest = []
        self._used = Identity._used_of_newest

    def __reduce__(self) -> Any:
        return Identity, (self._name,)

    @functools.cached_property
    def fingerprints(self) -> Fingerprints:
        """Read this only to send a message: the first reading counts as the first use."""
        older = [other._name for other in self._used if other._serial < self._serial]
        self.turn = len(self._used)
        self._used.append(self)
        return Fingerprints(
            digest(self._made.total()),
            digest(self._serial),
            digest(self._name, self._namesakes),
            digest(self.turn, len(older)),
            digest(self._name, self.turn, older.count(self._name)),
        )


class Caller(NamedTuple):
    """Who sends a message.

    Attributes:
        name: What errors call it.
        identity: A layer's, or a string that is the same on every replica. Where several layers
            share a message, a tuple of theirs.
        dtype: That of its input.
        width: Its number of channels.
    """

    name: str
    identity: Identity | str | tuple[Identity | str, ...]
    dtype: tf.DType
    width: int

    @classmethod
    def joint(cls, callers: Sequence["Caller"]) -> "Caller":
        """The sender of a message that carries those of `callers`."""
        first, *others = callers
        if not others:
            return first
        members = tuple(member for caller in callers for member in caller.members)
        name = f"{first.name} and {len(others)} more"
        return cls(name, members, first.dtype, sum(caller.width for caller in callers))

    @property
    def members(self) -> tuple[Identity | str, ...]:
        return self.identity if isinstance(self.identity, tuple) else (self.identity,)

    @property
    def fingerprints(self) -> Fingerprints:
        each = [
            member.fingerprints
            if isinstance(member, Identity)
            else Fingerprints(0, *[digest(member)] * 4)
            for member in self.members
        ]
        if len(each) == 1:
            return each[0]
        # `made` stays comparable with the fingerprints of any other sender.
        return Fingerprints(
            each[0].made, *(digest(*kind) for kind in list(zip(*each, strict=True))[1:])
        )


def digest(*values: int | str) -> int:
    return zlib.crc32(repr(values).encode())
