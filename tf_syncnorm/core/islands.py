"""Runs a pure function as an XLA island, with a bounded number of compilations.

XLA compiles again for each new shape and never frees the result. So a kernel is compiled
only where its shapes come from a small set, and runs as ordinary ops everywhere else.
"""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar, cast

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tf_syncnorm._compat import in_xla

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

# A network uses a channel count at a few resolutions. More means retracing per input.
SHAPES_PER_FAMILY = 16

_traced: defaultdict[Any, dict[Any, Any]] = defaultdict(dict)
_portable = ContextVar("portable", default=False)


@contextlib.contextmanager
def portable(wanted: bool) -> Iterator[None]:
    """If `wanted`, kernels keep to the ops that TFLite has: no island, no float64."""
    token = _portable.set(wanted)
    try:
        yield
    finally:
        _portable.reset(token)


def is_portable() -> bool:
    return _portable.get()


def island(kernel: Kernel) -> Kernel:
    """Decorates `kernel(x, *tensors, axes, **options)`, whose keywords are hashable."""

    @functools.wraps(kernel)
    def run(*tensors: Any, **options: Any) -> Any:
        x = tensors[0]
        inline = tf.executing_eagerly() or in_xla() or is_portable()
        if inline or not x.shape[1:].is_fully_defined():
            return kernel(*tensors, **options)

        present = [t for t in tf.nest.flatten(tensors) if t is not None]
        layout = tf.nest.map_structure(
            lambda t: None if t is None else tf.TensorSpec(t.shape, t.dtype), tensors
        )
        channels = tuple(n for a, n in enumerate(x.shape) if a and a not in options["axes"])
        family = _traced[kernel, x.dtype, channels, frozenset(options.items())]
        key = tuple(tf.nest.flatten(layout))
        if key not in family:
            if len(family) >= SHAPES_PER_FAMILY:
                return kernel(*tensors, **options)
            family[key] = _trace(kernel, layout, options)
        return family[key](*present)

    return cast(Kernel, run)


def in_island() -> bool:
    return in_xla() and tf.compat.v1.get_default_graph().name.startswith("syncnorm_")


def fence(value: tf.Tensor) -> tf.Tensor:
    """Makes XLA compute `value` once, rather than anew inside each loop that uses it."""
    if not in_xla():
        return value
    if in_island():
        # No tape is open here, and this is far quicker to trace than a custom gradient.
        graph = tf.compat.v1.get_default_graph()
        with graph.gradient_override_map({"XlaOptimizationBarrier": "IdentityN"}):
            return xla.optimization_barrier(value)[0]

    @tf.custom_gradient
    def fenced(value: tf.Tensor) -> Any:
        whole = tf.stop_gradient(value)
        if value.shape.is_fully_defined():
            return xla.optimization_barrier(whole)[0], tf.identity
        # XLA cannot fence an axis that is padded, as a TPU's short batch is. So the padding
        # passes too, and the zeros bring back the true size.
        for axis in (a for a, size in enumerate(value.shape) if size is None):
            whole = xla.remove_dynamic_dimension_size(whole, axis)
        whole.set_shape(value.shape)
        return xla.optimization_barrier(whole)[0] + tf.zeros_like(value), tf.identity

    return fenced(value)


def _trace(kernel: Callable[..., Any], layout: Any, options: dict[str, Any]) -> Any:
    """One function for every layer and replica with this layout, so they share its code."""
    specs = [spec for spec in tf.nest.flatten(layout) if spec is not None]

    def plain(*present: tf.Tensor) -> Any:
        rest = iter(present)
        tensors = tf.nest.map_structure(lambda spec: None if spec is None else next(rest), layout)
        return kernel(*tensors, **options)

    def by_batch_size(*present: tf.Tensor) -> Any:
        common = _is_common(tf.shape(present[0])[0])
        return tf.cond(common, lambda: compiled(*present), lambda: plain(*present))

    plain.__name__ = by_batch_size.__name__ = f"syncnorm_{kernel.__name__}"
    with tf.init_scope():
        compiled = tf.function(plain, autograph=False, jit_compile=True)
        compiled = compiled.get_concrete_function(*specs)
        if specs[0].shape.is_fully_defined():
            return compiled
        return tf.function(by_batch_size, autograph=False).get_concrete_function(*specs)


def _is_common(size: tf.Tensor) -> tf.Tensor:
    """Whether `size` has at most three significant bits: 1 to 8, 10, 12, 14, 16, 20, ..."""
    lowest_bit = tf.bitwise.bitwise_and(size, -size)
    return size < 8 * lowest_bit
