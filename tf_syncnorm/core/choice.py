"""The rule that chooses between the native ops and the ordinary ones.

The native ops are faster, but only a process that has loaded them can run them. So no graph that
may be stored or converted can hold them, and XLA and `tf.vectorized_map` do not know them. Nothing
says what a graph is traced for, but one that is traced under a gradient tape is a training step.

A training call therefore uses the native ops if it runs eagerly or is traced under a tape, unless
XLA compiles it, `tf.saved_model.save` traces it, or it is in float64.
"""

import os
from collections.abc import Sequence

import tensorflow as tf

from tf_syncnorm._compat import placement, stack, tracing
from tf_syncnorm.core import ordinary, private_retracing
from tf_syncnorm.core.native import devices
from tf_syncnorm.core.native import ops as native
from tf_syncnorm.core.seam import Kernels, Norm

SWITCH = "TF_SYNCNORM_COMPILE"
_SETTINGS = {"": True, "1": True, "true": True, "0": False, "false": False}


def exportable() -> bool:
    """Whether the call is traced into a graph that a converter may be handed, now or later."""
    return not tf.executing_eagerly() and (tracing.saving() or not tracing.under_tape())


def kernels_for(norms: Sequence[Norm]) -> Kernels:
    """The kernels for the forward pass of `norms`, which share one message."""
    # Outside TensorFlow 2's eager mode, the graph belongs to a session. Such a graph is often
    # stored whole, tape or no tape.
    stored = exportable() or not tf.compat.v1.executing_eagerly_outside_functions()
    wanted = switched_on() and not stored and _may_run_natively() and all(map(native.fits, norms))
    if not wanted or obstacle(placement.device()) is not None:
        return ordinary
    if tf.inside_function():
        private_retracing.trace_anew_for_xla()
    return native


def backward_kernels(forward: Kernels) -> Kernels:
    """The kernels for the backward pass of a call whose forward pass used `forward`.

    If an eager tape is recording, it may want a second derivative. The native ops have gradients
    only in a graph (see the end of `native/ops.py`), so that case takes the ordinary ones.
    """
    recorded = tf.executing_eagerly() and tracing.recording()
    return forward if _may_run_natively() and not recorded else ordinary


def _may_run_natively() -> bool:
    return not (tracing.in_xla() or stack.vectorizing())


def describe(names: Sequence[str]) -> tuple[str, str]:
    """Whether those devices train with the "native" or the "ordinary" ops, and why."""
    if "TPU" in names[0]:
        return "ordinary", "A TPU compiles every step."
    if cause := next(filter(None, map(obstacle, names)), None):
        return "ordinary", cause
    return "native", "They are built, and agree with the ordinary ops here."


def obstacle(device: str) -> str | None:
    """Why `device` runs the ordinary ops, or None. The first answer may take a build."""
    if not switched_on():
        return f"{SWITCH}=0 turns the native ops off."
    if placement.has_remote_devices():
        return "This process drives devices in others, which have not loaded the native ops."
    return devices.obstacle(device)


def switched_on() -> bool:
    return read_switch(SWITCH, "the layers' native ops")


def read_switch(variable: str, feature: str) -> bool:
    """Whether an environment variable leaves `feature` on, as it does if it is not set."""
    value = os.environ.get(variable, "")
    if value.strip().lower() not in _SETTINGS:
        raise ValueError(
            f"The environment variable {variable} must be 0, which turns {feature} off, or 1. "
            f"Received: {variable}={value!r}"
        )
    return _SETTINGS[value.strip().lower()]
