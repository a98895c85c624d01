"""Which ops `Recompute` may run again. The results of all others stay in memory."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tf_syncnorm._compat import private

T = TypeVar("T")

# Ops that may be registered as stateless, but talk to other replicas, run Python, or write into
# their input.
_IMPURE = re.compile("Horovod|Collective|AllReduce|AllToAll|ReduceScatter|Replica|PyFunc|Inplace")


class PureOp(NamedTuple):
    """An op that gives the same outputs whenever it runs, and does nothing else.

    Attributes:
        kind: The type of the op, such as "Conv2D".
        inputs: Its tensors. In eager execution, recipes take the place of those that may be freed.
        attributes: Its attributes, by name.
    """

    kind: str
    inputs: Sequence[Any]
    attributes: dict[str, Any]


def as_pure_op(kind: str, inputs: Sequence[tf.Tensor], attributes: dict[str, Any]) -> PureOp | None:
    """How to get the outputs of this op again, or None if there is no way."""
    if kind == "SyncNormApplyAndMove":
        # This op normalises, and also updates the moving statistics, which must happen only once.
        # `SyncNormApply` gives the same outputs without the update. It takes the same inputs, but
        # for the rate and the handles of the statistics, which come last.
        handles = sum(x.dtype == tf.resource for x in inputs)
        rest = {name: value for name, value in attributes.items() if name != "Nmoving"}
        return PureOp("SyncNormApply", inputs[: -handles - 1], rest)
    # A resource or a variant is a handle, such as a variable's. What it points to may have changed
    # by the backward pass, so an op that reads one could give another result.
    plain = inputs and all(x.dtype not in (tf.resource, tf.variant) for x in inputs)
    return PureOp(kind, inputs, attributes) if plain and _is_pure(kind) else None


def worth_freeing(tensor: tf.Tensor) -> bool:
    """Whether `tensor` is an activation, which we take any floating-point tensor to be.

    The others are shapes, seeds and masks. They are small, and XLA needs some of them as constants.
    """
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


@functools.lru_cache(maxsize=1024)
def _is_pure(kind: str) -> bool:
    """Whether ops of this type have no state and no side effect, going by their definition.

    An eager call of a `tf.function` is reported under the function's name, which has no definition.
    It may hold any op, so it does not count as pure.
    """
    definition = private.op_definition(kind)
    if definition is None or definition.is_stateful or _IMPURE.search(kind):
        return False
    # An op that runs a function, such as `StatelessIf`, hides what is inside. And an op with a
    # `seed` may be random although it is registered as stateless, as `FractionalMaxPool` is.
    return not any("func" in own.type or own.name == "seed" for own in definition.attr)


def in_order(last: Iterable[T], before: Callable[[T], Iterable[T]]) -> list[T]:
    """The ops `last` and all that they need, each listed after the ops that `before` gives for it.

    This is a topological sort. It keeps a stack of its own, because a block such as an unrolled RNN
    may chain more ops than Python can recurse through.
    """
    seen, ordered, stack = set[T](), [], [(op, False) for op in last]
    while stack:
        op, ready = stack.pop()
        if ready:
            ordered.append(op)
        elif op not in seen:
            seen.add(op)
            stack += [(op, True), *((earlier, False) for earlier in before(op))]
    return ordered
