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
from tf_syncnorm.backends.watchdog import private_waits
from tf_syncnorm.core.passes import Phase


class Ranks:
    """All of Horovod's ranks.

    An elastic job changes its size between steps, so a traced step reads size and rank through ops.
    """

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
        # Horovod pairs messages by name, so ranks that sent different names would wait for ever.
        # Layers of one width therefore share a name: ranks at different layers then meet, and fail
        # the check of the header. The name starts as it does because `hvd.elastic.run` recovers
        # only from an error that says "HorovodAllreduce" (horovod/tensorflow/elastic.py). It
        # swallows any other, and training ends as if it were complete.
        name = f"HorovodAllreduce_syncnorm_{message.dtype.name}_{self.caller.width}_{phase.order}"
        nested = self.graph.building_function and self.graph.outer_graph.building_function
        if nested and tf.compat.v1.get_default_graph() is not self.graph:
            # The backward graphs of several nested functions may run at the same time, and Horovod
            # refuses a name that is still under way. So there, each layer has its own.
            name += (
                f"_{getattr(self.caller.members[0], 'use_order', self.caller.fingerprints.by_name)}"
            )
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
    """All ranks, for a message that no output waits for. Those of different widths may overlap."""

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        # Horovod refuses a name that is still under way, so messages of one name take turns.
        chain = f"aside{message.dtype.name}w{self.caller.width}"
        all_reduce = _named_all_sum(f"HorovodAllreduce_syncnorm_{chain}", message.dtype)
        return tf.ensure_shape(private_ordering.in_turn(all_reduce, message, chain), message.shape)


@functools.cache
def _named_all_sum(name: str, dtype: tf.DType) -> Any:
    """A function that all-reduces a vector under exactly this name.

    Horovod takes the name from the op, and a graph adds a number to each name that it has seen
    before. In a function of its own, the op has the same name whether a rank runs eagerly, traces
    or retraces.
    """
    hvd = require()
    private_waits.check_horovod()
    # Otherwise `tape.jacobian` would call the op once for each row, side by side, and Horovod would
    # refuse the repeated name.
    gradients.vectorize_elementwise("HorovodAllreduce")

    def all_sum(tensor: tf.Tensor) -> tf.Tensor:
        # Horovod registers its op as stateless (horovod/tensorflow/mpi_ops.cc), so TensorFlow may
        # reorder it, merge it with an equal one, or prune it on one rank alone. We put it between
        # two stateful ops, which run in program order. The first link must carry data, because
        # TensorFlow ignores a control edge when it folds an op whose inputs are constants. A slice
        # from 0 does that for free: it shares its input's memory, and reads its start on the host.
        # To multiply by 1 would copy that factor to the GPU, which TensorFlow does only once the
        # GPU has drained.
        tensor = tf.slice(tensor, tf.minimum(hvd.size_op(), [0]), [-1])
        total = hvd.allreduce(tensor, name=name, op=hvd.Sum, ignore_name_scope=True)
        with tf.control_dependencies([total]):
            done = hvd.size_op()
        with tf.control_dependencies([done]):
            return tf.identity(total)

    with tf.init_scope():
        function = tf.function(all_sum, autograph=False)
        return function.get_concrete_function(tf.TensorSpec([None], dtype))
