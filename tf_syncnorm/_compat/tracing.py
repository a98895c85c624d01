"""What TensorFlow is doing with the ops that are being made, and where it will put them."""

import tensorflow as tf

from tf_syncnorm._compat import private


def in_xla(if_unknown: bool | None = None) -> bool:
    """Whether the caller is being traced for XLA, by `jit_compile=True` or for a TPU."""
    return _ask("get_enclosing_xla_context", if_unknown)


def recording() -> bool:
    """Whether a gradient tape is recording."""
    return _ask("could_possibly_record", if_unknown=False)


def under_tape() -> bool:
    """Whether a tape is open, even if `tf.recompute_grad` has paused it."""
    try:
        paused, resume, pause = private.tapes_paused, private.resume_tapes, private.pause_tapes
    except private.Moved:
        return recording()
    if not paused():
        return recording()
    resume()
    try:
        return recording()
    finally:
        pause()


def saving() -> bool:
    """Whether `tf.saved_model.save` is tracing the caller. Such a trace serves no other call."""
    return _ask("in_save_context", if_unknown=False)


def _ask(question: str, if_unknown: bool | None) -> bool:
    """Inference must outlive a private part, so what it asks comes with a safe answer.

    With no tape known, for one, group norm takes the stock form, which suits all.
    """
    try:
        return bool(getattr(private, question)())
    except private.Moved:
        if if_unknown is None:
            raise
        return if_unknown


def building() -> bool:
    """Whether Keras is calling a layer only to learn its shapes."""
    graph = tf.compat.v1.get_default_graph()
    # Not past a user's `tf.function`, whose trace is kept and may run later.
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return not tf.executing_eagerly() and "scratch_graph" in getattr(graph, "name", "")
