"""Horovod, which is imported only when a layer asks for it."""

import functools
import os
import sys
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import gradients, ordering
from tf_syncnorm._compat.tracing import in_xla
from tf_syncnorm.backends.direct import ranks
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.transport import message_name
from tf_syncnorm.core.passes import Phase

_INIT = "Run `import horovod.tensorflow as hvd; hvd.init()` before the first training step."


def running() -> Any:
    """`horovod.tensorflow`, if the program has imported and initialised it, else None."""
    hvd = sys.modules.get("horovod.tensorflow")
    return hvd if hvd is not None and hvd.is_initialized() else None


def own_layer() -> type | None:
    """Horovod's synchronised layer, if the program has imported it."""
    return getattr(sys.modules.get("horovod.tensorflow"), "SyncBatchNormalization", None)


def refuse_own_layer(layers: Iterable[Any], tool: str) -> None:
    """The tools cannot see that layer's collectives, and would take it to be unsynchronised."""
    kind: Any = own_layer() or ()
    if names := [x.name for x in layers if isinstance(x, kind) and x.trainable]:
        raise ValueError(
            f"`{tool}` would take Horovod's own layer to be unsynchronised: call "
            f"`sn.convert(model)` first. Received: the layer '{names[0]}'"
        )


def check_not_forgotten() -> None:
    """A program that imports Horovod and is one of several ranks does not mean to be alone."""
    sizes = (os.environ.get(name, "1") for name in ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE"))
    if "horovod.tensorflow" in sys.modules and any(size != "1" for size in sizes):
        raise RuntimeError(
            f"This process is one of several ranks, but Horovod is not initialised. {_INIT} "
            "For ranks that train on their own, pass `synchronized=False`."
        )


def check_not_bypassed() -> None:
    """For `backend="strategy"`, as a model that was saved under a strategy may hold."""
    if (hvd := running()) and hvd.size() > 1 and not tf.distribute.has_strategy():
        raise RuntimeError(
            f"backend='strategy' has no strategy here, and would ignore the other {hvd.size() - 1} "
            "Horovod rank(s). Use `sn.convert(model, backend='auto')`, or for ranks that train on "
            "their own, `synchronized=False`."
        )


def require() -> Any:
    try:
        import horovod.tensorflow as hvd
    except ImportError as error:
        raise ImportError(
            "backend='horovod' needs Horovod, built for this TensorFlow. Run "
            "`python -m tf_syncnorm install-horovod`."
        ) from error
    if not hvd.is_initialized():
        raise RuntimeError(f"backend='horovod' needs Horovod to be initialised. {_INIT}")
    return hvd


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
        self.detour = ranks.detour(self.hvd, per_group or self.hvd.size())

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
        nested = getattr(getattr(self.graph, "outer_graph", None), "building_function", False)
        if nested and tf.compat.v1.get_default_graph() is not self.graph:
            # The backward graphs of several nested functions may run at the same time.
            name += f"_{getattr(self.caller.members[0], 'turn', self.caller.fingerprints.by_name)}"
        about, all_reduce = message_name(self.caller, phase), _named_all_sum(name, message.dtype)
        total = ordering.in_turn(lambda own: self.detour.all_sum(own, about, all_reduce), message)
        total.set_shape(message.shape)
        return total


class Group(Ranks):
    """This rank's run of `per_group` ranks, in a job that is not elastic."""

    @property
    def size(self) -> int:
        return self.detour.place.size

    @property
    def rank(self) -> int:
        return self.detour.place.replica % self.size


class Aside(Ranks):
    """All ranks, for a message that no output waits for. Those of different widths overlap."""

    def all_sum(self, message: tf.Tensor, phase: Phase) -> tf.Tensor:
        # Horovod refuses a name that is still under way, so messages of one name take turns.
        lane = f"aside{message.dtype.name}w{self.caller.width}"
        all_reduce = _named_all_sum(f"HorovodAllreduce_syncnorm_{lane}", message.dtype)
        return tf.ensure_shape(ordering.in_turn(all_reduce, message, lane), message.shape)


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
