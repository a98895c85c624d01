"""Asks what TensorFlow or Keras will do with the ops that are being made."""

import warnings

import tensorflow as tf

from tf_syncnorm._compat import names, private

_ANSWERS = (
    *("get_enclosing_xla_context", "could_possibly_record", "in_save_context"),
    *("tapes_paused", "resume_tapes", "pause_tapes"),
)


def require_answers() -> None:
    """Raises if a question below would get a guess. A guess can serve inference, not training."""
    for name in _ANSWERS:
        getattr(private, name)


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
    except private.Moved as error:
        _warn(error)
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
    """The answer of a private function, or `if_unknown` and a warning if that has moved.

    A saved model should still predict on a TensorFlow that is newer than this package. So each
    question that inference asks comes with the answer that keeps the result right. If we cannot
    tell whether a tape records, for example, group norm takes the ops of Keras's own layer.
    """
    try:
        return bool(getattr(private, question)())
    except private.Moved as error:
        if if_unknown is None:
            raise
        _warn(error)
        return if_unknown


def _warn(error: private.Moved) -> None:
    cost = "Until then, batch norm cannot train, and other layers may take more time and memory."
    warnings.warn(f"{error} {cost}", stacklevel=1)


@names.in_tensorflow("framework.func_graph", "is_control_flow_graph")
@names.in_keras_3("backend:compute_output_spec", "scratch_graph")
@names.in_keras_2("engine.base_layer", "_scratch_graph")
def building() -> bool:
    """Whether Keras is calling a layer only to learn its shapes, in a graph that never runs."""
    graph = tf.compat.v1.get_default_graph()
    # Look past loops and branches, but not past a user's `tf.function`: its trace may run later.
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return bool(tf.inside_function()) and "scratch_graph" in graph.name
