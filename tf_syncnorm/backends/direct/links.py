"""A replica's link to the other processes of its machine, which add messages in shared memory.

Whether the processes do share memory is known only once they have run a step together, and a rank
that traces alone must not wait for that. So a trace holds both routes, and the link chooses one as
each message is sent. `core/native/src/exchange_link.h` has the agreement and the protocol.
"""

import atexit
import ctypes
import enum
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from tf_syncnorm._compat import effects, gradients, tracing
from tf_syncnorm.backends import private_captures
from tf_syncnorm.backends.direct import switch
from tf_syncnorm.core import choice
from tf_syncnorm.core.native import library

AllReduce = Callable[[tf.Tensor], tf.Tensor]

_UNSAVEABLE = (
    "This trace holds tf_syncnorm's direct exchange, which no file may hold. Save the "
    "`tf.function` itself, with an `input_signature`, in place of its concrete function."
)


class Route(enum.IntEnum):
    """How a link's messages travel. The values are those of `exchange_link.h`."""

    UNDECIDED = 0
    DIRECT = 1
    ALL_REDUCE = 2


class Place(NamedTuple):
    """This is replica `replica` of `replicas`, in a group of `size` consecutive ones."""

    replica: int
    replicas: int
    size: int

    @property
    def members(self) -> range:
        first = self.replica - self.replica % self.size
        return range(first, first + self.size)


def obstacle() -> str | None:
    """Why this process cannot offer to exchange directly, or None. It may take a build."""
    if not switch.switched_on():
        return f"{switch.SWITCH}=0 turns the direct exchange off."
    if sys.platform != "linux":
        return "The direct exchange needs Linux."
    if tracing.saving() or not tf.compat.v1.executing_eagerly_outside_functions():
        return "The graph may be stored, and no file holds a native op."
    if choice.obstacle("CPU:0"):
        return "The direct exchange needs the native ops, which this process lacks."
    return None


class Link:
    """One replica's end. It belongs to no layer or trace, and lasts as long as the process.

    Args:
        place: Who shares the table.
        steps_agree: Whether every replica must call every traced function that sends a message.
        frozen_limit: Seconds for which a peer's process may stand still, or 0 for any time.
        late_limit: Seconds for which a message may wait, or 0 for any time.
    """

    def __init__(
        self, place: Place, steps_agree: bool, frozen_limit: float = 0, late_limit: float = 0
    ) -> None:
        self.place, self._native = place, library.load()
        limits = map(ctypes.c_double, (frozen_limit, late_limit))
        self.index: int = self._native.functions.syncnorm_link_create(
            place.replica % place.size, place.size, place.replicas, steps_agree, *limits
        )
        with effects.outside_everything(), tf.device("CPU:0"):
            self._zero = tf.constant(0)
        gradients.vectorize_elementwise("SyncNormExchange")
        gradients.vectorize_elementwise("SyncNormReadOffers")
        _links.append(self)
        # Peers notice a process that has died. But one that has failed may live on, because
        # Horovod's or TensorFlow's own exit handler waits for those very peers. So we tell them
        # first.
        atexit.register(self.leave)

    @property
    def route(self) -> Route:
        return Route(self._call("route"))

    @property
    def refusal(self) -> str:
        """Why the route is not direct."""
        if error := self._call("obstacle"):
            return (
                f"This process cannot share memory with replica {self.place.members[0]} "
                f"({os.strerror(error)}). They must run as one user, in one container."
            )
        return "Another process cannot use the direct exchange. The report there says why."

    def exchange(self, message: tf.Tensor, about: str) -> tuple[tf.Tensor, tf.Tensor]:
        """Tries to add `message` in shared memory. Errors call it `about`.

        Returns the total and 1 if it could. Otherwise it returns the message, with this replica's
        offer to share memory in its header, and 0. `complete` then sends that through the
        all-reduce.
        """
        if not tf.executing_eagerly():
            effects.forbid_saving(_UNSAVEABLE)
            self._count_calls()
        with tf.device("CPU:0"):
            value, added = self._native.ops.sync_norm_exchange(
                message,
                link=self.index,
                about=about,
                first_replica=self.place.members[0],
                # If a user compiles a function around this trace, XLA's error shows the op's name.
                # So the name gives the cure.
                name="syncnorm_needs_jit_compile_False",
            )
        return value, added

    def complete(self, value: tf.Tensor, added: tf.Tensor, all_reduce: AllReduce) -> tf.Tensor:
        """The total, given what `exchange` has returned."""

        def through_the_engine() -> tf.Tensor:
            total = all_reduce(value)
            with tf.device("CPU:0"):
                read = self._native.ops.sync_norm_read_offers(total, link=self.index)
            with tf.control_dependencies([read]):
                return tf.identity(total)

        if tf.executing_eagerly():
            return value if added else through_the_engine()
        total = tf.switch_case(added, [through_the_engine, lambda: value], name="syncnorm_route")
        total.set_shape(value.shape)
        return total

    def sit_out(self) -> None:
        """Lets the others go on without this replica, until they too have called this."""
        self._call("sit_out")

    def leave(self) -> None:
        """Fails the others' waits from now on."""
        self._call("leave")

    def _count_calls(self) -> tf.Tensor:
        """Tells the link of each call of the outermost function, even one that fails at once.

        The link can then tell a message of a failed step from one of the next. TensorFlow runs
        this method again at each such call, or as it traces another function around this one.
        """
        if tf.executing_eagerly():
            self._call("begin_step")
        elif private_captures.can_take_at_call():
            return private_captures.at_call(self._count_calls, tf.int32, f"link_{self.index}")
        return self._zero

    def _call(self, name: str, *arguments: Any) -> Any:
        return getattr(self._native.functions, f"syncnorm_link_{name}")(self.index, *arguments)


_links: list[Link] = []


def abort_all(reason: str) -> None:
    """Makes this process's direct messages fail, now and from now on."""
    for link in _links:
        link._call("abort", reason.encode())
