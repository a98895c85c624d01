"""What each backend supplies: a size, a rank and a sum."""

from typing import Protocol, TypeAlias

import tensorflow as tf

from tf_syncnorm.backends import private_ordering
from tf_syncnorm.backends.communicator import Communicator
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.core.passes import Phase

Number: TypeAlias = int | tf.Tensor


def message_name(caller: Caller, phase: Phase) -> str:
    return f"The {'backward' if phase.order else 'forward'} message of '{caller.name}'"


class Transport(Protocol):
    """Carries the messages of one call of a layer.

    Attributes:
        remote: The replicas cannot compare their calls in Python, so a message needs a header.
    """

    @property
    def size(self) -> Number: ...

    @property
    def rank(self) -> Number: ...

    @property
    def remote(self) -> bool: ...

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        """The sum of a flat `message` over all replicas."""


class Registered:
    """The user's own backend, which pairs messages by their order."""

    remote = True

    def __init__(self, communicator: Communicator) -> None:
        self.communicator = communicator

    @property
    def size(self) -> Number:
        return self.communicator.size

    @property
    def rank(self) -> Number:
        return self.communicator.rank

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        total = tf.convert_to_tensor(private_ordering.in_turn(self.communicator.all_sum, message))
        if total.dtype != message.dtype or not total.shape.is_compatible_with(message.shape):
            raise ValueError(
                f"{type(self.communicator).__name__}.all_sum must keep its argument's dtype and "
                f"shape, {message.dtype.name} {message.shape}. "
                f"Received: {total.dtype.name} {total.shape}"
            )
        total.set_shape(message.shape)
        return total


class Rehearsal:
    """Its messages go nowhere but into the list `sent`."""

    rank, remote = 0, False

    def __init__(self, size: int, sent: list[tf.Tensor]) -> None:
        self.size, self.sent = size, sent

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        self.sent.append(message)
        return message
