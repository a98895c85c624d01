"""`DistributedOptimizer` for Keras 3. The build copies this file into `horovod/_keras/`.

Horovod averages in `compute_gradients`, which Keras 3 neither has nor calls. Every update there
passes through `apply`, so that is where this optimizer averages.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf
from horovod.tensorflow.util import tf_variable


class Distributed:
    """A mixin. Its settings live in the class, so a copy made by `from_config` keeps them."""

    _reduce: Callable[..., list[Any]]
    _scale_local: bool
    process_set: Any
    _local_vars: frozenset[Any] = frozenset()
    _reduced_already = False

    @property
    def variables(self) -> list[Any]:
        from horovod._keras import CallableList  # for scripts that call `variables()`

        return CallableList(super().variables)  # type: ignore[misc]

    def register_local_var(self, var: Any) -> None:
        self._local_vars |= {tf_variable(var).ref()}

    def apply(self, grads: Sequence[Any], trainable_variables: Any = None) -> None:
        if not self._reduced_already:
            grads, trainable_variables = self._allreduce(grads, trainable_variables)
        super().apply(grads, trainable_variables)  # type: ignore[misc]

    def _allreduce(self: Any, grads: Sequence[Any], variables: Any) -> tuple[list[Any], Any]:
        variables = None if variables is None else list(variables)
        # In Keras 3.8, a `LossScaleOptimizer` leaves the list of variables to the one inside it.
        built_for = getattr(self, "inner_optimizer", self)._trainable_variables
        known = built_for if variables is None else variables
        grads, sources = list(grads), list(map(tf_variable, known))
        if not grads:
            return grads, variables
        if len(grads) != len(sources):
            raise ValueError(
                f"Got {len(grads)} gradients for {len(sources)} variables. Pass the variables "
                "too, or first call `optimizer.build(variables)`."
            )
        shared = [i for i, source in enumerate(sources) if source.ref() not in self._local_vars]
        reduced = self._reduce([grads[i] for i in shared], [sources[i] for i in shared])
        by_index = dict(zip(shared, reduced, strict=True))
        grads = [by_index[i] if i in by_index else self._local(g) for i, g in enumerate(grads)]
        return grads, variables

    def _local(self, grad: Any) -> Any:
        if grad is None or not self._scale_local:
            return grad
        size = hvd.size_op(self.process_set.process_set_id)
        return tf.scalar_mul(1 / tf.cast(size, grad.dtype), grad)


@functools.cache
def _reduce_before_the_overflow_check() -> None:
    """Under mixed_float16, `compile` wraps the optimizer in a `LossScaleOptimizer`, which skips
    it when a gradient overflows. One rank alone would skip, and leave the others waiting."""
    apply = keras.optimizers.LossScaleOptimizer.apply

    @functools.wraps(apply)
    def reduce_and_apply(self: Any, grads: Sequence[Any], trainable_variables: Any = None) -> Any:
        inner = self.inner_optimizer
        if not isinstance(inner, Distributed):
            return apply(self, grads, trainable_variables)
        reduced = inner._allreduce(grads, trainable_variables)
        inner._reduced_already = True
        try:
            return apply(self, *reduced)
        finally:
            inner._reduced_already = False

    keras.optimizers.LossScaleOptimizer.apply = reduce_and_apply


def distribute(
    optimizer: Any, reduce: Callable[..., list[Any]], process_set: Any, scale_local: bool
) -> Any:
    if isinstance(optimizer, Distributed):
        raise ValueError("This optimizer is a `DistributedOptimizer` already: use it as it is.")
    _reduce_before_the_overflow_check()
    plain = type(optimizer)
    members = {
        # With the plain optimizer's name and module, a saved model loads without Horovod.
        "__module__": plain.__module__,
        "_reduce": staticmethod(reduce),
        "_scale_local": scale_local,
        "process_set": process_set,
    }
    kind: Any = type(plain.__name__, (Distributed, plain), members)
    return kind.from_config(optimizer.get_config())
