"""What a pass needs to know about its surroundings. It is decided once, and handed down."""

import functools
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import tensorflow as tf

from tf_syncnorm._compat import gradients, tracing

SWITCH = "TF_SYNCNORM_COMPILE"
_SETTINGS = {"": True, "1": True, "true": True, "0": False, "false": False}


@dataclass(frozen=True)
class Context:
    """By default, kernels run as ordinary ops.

    Attributes:
        xla: XLA compiles the kernels, as islands or as part of the caller's whole step.
        islands: Each kernel is a compiled function of its own.
        cpu: The islands run on a CPU.
        portable: The kernels add no float64 of their own, which a TPU lacks.
    """

    xla: bool = False
    islands: bool = False
    cpu: bool = False
    portable: bool = False

    def fence(self, value: tf.Tensor) -> tf.Tensor:
        """Makes XLA compute `value` once, rather than anew inside each loop that uses it."""
        if not self.xla:
            return value
        if self.islands or value.shape.is_fully_defined():
            return tracing.barrier(value)

        def fenced() -> list[tf.Tensor]:
            # XLA cannot fence an axis that it has padded. The zeros bring back the true size.
            return [tracing.barrier(tracing.with_padding(value)) + tf.zeros_like(value)]

        return gradients.attach(fenced, [value], lambda _, dy: dy)[0]


def current(portable: bool = False) -> Context:
    """The context of the caller. `portable` rules out islands and float64."""
    wanted = _switched_on()
    if tracing.vectorizing():  # Neither an island nor a fence can be vectorised.
        return Context(portable=portable or tracing.in_xla())
    if tracing.in_xla():
        return Context(xla=True, portable=portable)
    # XLA refuses the ops that a debugger adds.
    in_function = tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions()
    if portable or not wanted or not in_function or tracing.instrumented():
        return Context(portable=portable)
    kind = _device_kind()
    return Context(xla=True, islands=True, cpu=kind == "CPU") if _compiles(kind) else Context()


def _switched_on() -> bool:
    value = os.environ.get(SWITCH, "")
    if value.strip().lower() not in _SETTINGS:
        raise ValueError(
            f"The environment variable {SWITCH} must be 0, which turns the layers' own "
            f"compilation off, or 1. Received: {SWITCH}={value!r}"
        )
    return _SETTINGS[value.strip().lower()]


def _device_kind() -> str:
    """Where a new op will run: in the enclosing `tf.device`, or on an accelerator if any."""
    named = tf.DeviceSpec.from_string(tf.constant(0).device).device_type
    return str(named or ("GPU" if tf.config.get_visible_devices("GPU") else "CPU"))


@functools.cache
def _compiles(kind: str) -> bool:
    """Tries XLA once. A plug-in device has none, and a GPU's fails without CUDA's libdevice."""
    try:
        # A new thread is outside the caller's graph, tape and strategy.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_try_xla, kind).result()
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        warnings.warn(
            f"XLA cannot run on this {kind}, so tf_syncnorm's layers run uncompiled, which is "
            f"slower. Set {SWITCH}=0 to skip this check. The error was: {reason}",
            stacklevel=2,
        )
        return False
    return True


def _try_xla(kind: str) -> None:
    with tf.device(f"{kind}:0"):
        compiled = tf.function(lambda x: tf.math.rsqrt(x), jit_compile=True, autograph=False)
        compiled(tf.ones(2)).numpy()
