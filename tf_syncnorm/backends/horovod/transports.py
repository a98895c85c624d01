"""Carries a layer's messages between Horovod's ranks."""

import functools
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import gradients
from tf_syncnorm._compat.tracing import in_xla
from tf_syncnorm.backends import private_ordering
from tf_syncnorm.backends.direct import ranks
from tf_syncnorm.backends.horovod import require
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.transport import message_name
from tf_syncnorm.core.passes import Phase


class Ranks:
    """Size and rank are read when the step runs, so a traced step survives a resize."""

    remote = True

    def __init__(self, caller: Caller, per_group: int | None = None) -> None:
        self.caller, self.hvd, self.graph = caller, require(), tf.compat.v1.get_default_graph()
        if in_xla():
            raise RuntimeError(
                f"'{caller.name}' cannot synchronise through Horovod inside a `jit_compile=True` "
                "step. Use `jit_compile=False`."
            )
        self.router = ranks.router(self.hvd, per_group or self.hvd.size())

    @property
    def size(self) -> tf.Tensor:
        return self.hvd.size_op()

    @property
    def rank(self) -> tf.Tensor:
        return self.hvd.rank_op()

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        # Horovod pairs messages by name. Layers of one width share theirs, so ranks at different
        # layers meet and fail on the header, where they would otherwise wait for ever.
        # `hvd.elastic.run` recovers only from an error that says "HorovodAllreduce". Any
        # other it swallows, and training ends as if it were complete.
        name = f"HorovodAllreduce_syncnorm_{message.dtype.name}_{self.caller.width}_{phase.order}"
        nested = self.graph.building_function and self.graph.outer_graph.building_function
        if nested and tf.compat.v1.get_default_graph() is not self.graph:
            # The backward graphs of several nested functions may run at the same time.
            name += f"_{getattr(self.caller.members[0], 'turn', self.caller.fingerprints.by_name)}"
        about, all_reduce = message_name(self.caller, phase), _named_all_sum(name, message.dtype)
        total = private_ordering.in_turn(
            lambda own: self.router.all_sum(own, about, all_reduce), message
        )
        total.set_shape(message.shape)
        return total


class Group(Ranks):
    """This rank's run of `per_group` ranks, in a job that is not elastic."""

    @property
    def size(self) -> int:
        return self.router.place.size

    @property
    def rank(self) -> int:
        return self.router.place.replica % self.size


class Aside(Ranks):
    """All ranks, for a message that no output waits for. Those of different widths overlap."""

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        # Horovod refuses a name that is still under way, so messages of one name take turns.
        chain = f"aside{message.dtype.name}w{self.caller.width}"
        all_reduce = _named_all_sum(f"HorovodAllreduce_syncnorm_{chain}", message.dtype)
        return tf.ensure_shape(private_ordering.in_turn(all_reduce, message, chain), message.shape)


@functools.cache
def _named_all_sum(name: str, dtype: tf.DType) -> Any:
    """In a graph of its own the op keeps `name`, whether a rank runs eagerly, in a
    `tf.function`, or in a retraced one."""
    hvd = require()
    # Or `tape.jacobian` would send its rows at once, all under one name.
    gradients.vectorize_elementwise("HorovodAllreduce")

    def all_sum(tensor: tf.Tensor) -> tf.Tensor:
        # Horovod's op is stateless. Between two stateful ones it runs in program order, so
        # a name can be reused, and it is never merged or pruned on one rank alone. The link must
        # carry data: TensorFlow ignores a control edge when it folds an op on constants.
        # A slice from 0 shares its input's memory, and reads its start on the host. A factor
        # would be copied to a GPU, which TensorFlow does only once that GPU has drained.
        tensor = tf.slice(tensor, tf.minimum(hvd.size_op(), [0]), [-1])
        total = hvd.allreduce(tensor, name=name, op=hvd.Sum, ignore_name_scope=True)
        with tf.control_dependencies([total]):
            done = hvd.size_op()
        with tf.control_dependencies([done]):
            return tf.identity(total)

    with tf.init_scope():
        function = tf.function(all_sum, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([None], dtype))
