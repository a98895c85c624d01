"""Tells which layer of one process is which layer of another.

Names alone cannot: Keras numbers them in each process, so a rank that builds a model of its own has
other names than the rest, and nested models may repeat one. Nor can the order in which layers are
made, which differs where one rank loads the model that the others build.

So a layer has two pairs of fingerprints. If the processes have made equally many layers, the first
pair is compared, which goes by the order of making. Otherwise the second is, which goes by the
order in which layers send their first message. Two layers are the same if either one of the pair
agrees.
"""

import collections
import functools
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf


class Fingerprints(NamedTuple):
    """Hashes that processes compare. They are fixed when the layer sends its first message.

    Attributes:
        made: How many layers the process had made by then. It decides which pair is compared.
        by_making: The layer's place among those.
        by_name: Its name, and its place among the layers of that name.
        by_use: How many layers sent a message before it, and how many of those were made before it.
        by_name_and_use: Its name, the first of those numbers, and the second among its namesakes.
    """

    made: int
    by_making: int
    by_name: int
    by_use: int
    by_name_and_use: int


class Identity:
    """That of one layer. A copy of the layer gets a new one."""

    _made: collections.Counter[str] = collections.Counter()
    # Layers that were made together, with no first message in between, share one list, `_used`,
    # which each joins at its first message. This is the list of the newest layers. With one list
    # for the whole process, a Horovod rank that sat out an earlier model, after `hvd.join()`, would
    # count fewer layers than the others for all later ones.
    _used_of_newest: list["Identity"] = []

    def __init__(self, name: str) -> None:
        self._name, self._serial, self._namesakes = name, self._made.total(), self._made[name]
        self._made[name] += 1
        if Identity._used_of_newest:  # A message has been sent, so a new set of layers begins.
            Identity._used_of_newest = []
        self._used = Identity._used_of_newest

    def __reduce__(self) -> Any:
        return Identity, (self._name,)

    @functools.cached_property
    def fingerprints(self) -> Fingerprints:
        """Read this only to send a message: the first reading counts as the first use."""
        older = [other._name for other in self._used if other._serial < self._serial]
        self.use_order = len(self._used)
        self._used.append(self)
        return Fingerprints(
            digest(self._made.total()),
            digest(self._serial),
            digest(self._name, self._namesakes),
            digest(self.use_order, len(older)),
            digest(self._name, self.use_order, older.count(self._name)),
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
