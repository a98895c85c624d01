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
    """An op that gives the same outputs whenever it runs, and does nothing else."""

    kind: str
    inputs: Sequence[Any]
    attributes: dict[str, Any]


def as_pure_op(kind: str, inputs: Sequence[tf.Tensor], attributes: dict[str, Any]) -> PureOp | None:
    """How to get the outputs of this op again, or None if there is no way."""
    if kind == "SyncNormApplyAndMove":
        # This is `SyncNormApply`, with a rate and the handles of the moving statistics at the end.
        handles = sum(x.dtype == tf.resource for x in inputs)
        rest = {name: value for name, value in attributes.items() if name != "Nmoving"}
        return PureOp("SyncNormApply", inputs[: -handles - 1], rest)
    # A resource or a variant may change behind its handle.
    plain = inputs and all(x.dtype not in (tf.resource, tf.variant) for x in inputs)
    return PureOp(kind, inputs, attributes) if plain and _is_pure(kind) else None


def worth_freeing(tensor: tf.Tensor) -> bool:
    """Shapes, seeds and masks are small, and XLA needs some of them as constants."""
    return bool(tensor.dtype.is_floating or tensor.dtype.is_complex)


@functools.lru_cache(maxsize=1024)
def _is_pure(kind: str) -> bool:
    """An eager call of a `tf.function` has the function's name for its type, and no definition."""
    definition = private.op_definition(kind)
    if definition is None or definition.is_stateful or _IMPURE.search(kind):
        return False
    # A function may hold any op. `FractionalMaxPool` has a seed, yet is registered as stateless.
    return not any("func" in own.type or own.name == "seed" for own in definition.attr)


def in_order(last: Iterable[T], before: Callable[[T], Iterable[T]]) -> list[T]:
    """The ops `last` and all that they need, each after those `before` it.

    A block may chain more ops than Python can recurse through, as an unrolled RNN does.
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
