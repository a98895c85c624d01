"""Replicas that cannot meet in Python, and so check and watch their messages as the step runs."""

import abc
import weakref

import tensorflow as tf

from tf_syncnorm._compat import tracing
from tf_syncnorm.backends import watchdog
from tf_syncnorm.backends.communicator import Communicator
from tf_syncnorm.backends.envelopes import Envelopes
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.replicas import SAME_CALLS, SAME_LOSSES, Number, Replicas
from tf_syncnorm.core.context import Context


class Processes(Replicas):
    def __init__(self, caller: Caller, per_group: int | None) -> None:
        super().__init__(caller, per_group)
        self.envelopes = Envelopes(caller)

    @abc.abstractmethod
    def send(self, sealed: tf.Tensor, direction: int) -> tf.Tensor:
        """The bare all-reduce."""

    def add(self, message: tf.Tensor, direction: int, context: Context) -> tf.Tensor:
        sealed = self.envelopes.seal(message, direction)
        if tracing.in_xla():  # XLA can neither assert nor reach the host. A mismatch gives NaN.
            return self.envelopes.open(self.send(sealed, direction), direction, context)[0]

        cure = SAME_LOSSES if direction else f"Unless another replica is only slow: {SAME_CALLS}"
        text, flag = f"{self.describe(direction)} {{state}}. {cure}", watchdog.shared().flag
        left = flag(text, True, [sealed])
        total = self.send(sealed, direction)
        returned = flag(text, False, [left, total])
        total, matched = self.envelopes.open(total, direction, context)
        complaint = self.mismatch(direction).replace("'", "`", 2)  # The op would escape quotes.
        checked = tf.raw_ops.Assert(condition=matched, data=[complaint])
        tracing.must_run(returned, checked)
        return total


class Ordered(Processes):
    """For libraries that pair messages by their order.

    A `tf.function` keeps stateful ops in order, but the backward graph of a tape around it
    does not: there, parallel branches would send their messages at once.
    """

    _latest: weakref.WeakKeyDictionary[tf.Graph, str] = weakref.WeakKeyDictionary()

    @abc.abstractmethod
    def all_sum(self, sealed: tf.Tensor, direction: int) -> tf.Tensor: ...

    def send(self, sealed: tf.Tensor, direction: int) -> tf.Tensor:
        if tf.executing_eagerly():
            return self.all_sum(sealed, direction)
        graph = tf.compat.v1.get_default_graph()
        name = self._latest.get(graph)
        with tf.control_dependencies([graph.get_operation_by_name(name)] if name else []):
            total = tf.identity(self.all_sum(sealed, direction))
        self._latest[graph] = total.op.name
        return total


class Registered(Ordered):
    """The user's own backend."""

    def __init__(self, caller: Caller, per_group: int | None, communicator: Communicator) -> None:
        self.communicator = communicator
        super().__init__(caller, per_group)

    @property
    def size(self) -> Number:
        return self.communicator.size

    @property
    def rank(self) -> Number:
        return self.communicator.rank

    def all_sum(self, sealed: tf.Tensor, direction: int) -> tf.Tensor:
        total = tf.convert_to_tensor(self.communicator.all_sum(sealed))
        if total.dtype != sealed.dtype or not total.shape.is_compatible_with(sealed.shape):
            raise ValueError(
                f"{type(self.communicator).__name__}.all_sum must keep its argument's dtype and "
                f"shape, {sealed.dtype.name} {sealed.shape}. "
                f"Received: {total.dtype.name} {total.shape}"
            )
        total.set_shape(sealed.shape)
        return total
