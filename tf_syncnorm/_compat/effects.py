"""Tells TensorFlow what to do with the ops that are being made: run, record or save them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import names, private


def forbid_saving(reason: str) -> None:
    """Makes `tf.saved_model.save` refuse the functions that are being traced."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function:
        graph.mark_as_unsaveable(reason)
        graph = graph.outer_graph


@contextlib.contextmanager
def outside_everything() -> Iterator[None]:
    """Eager execution, from inside any graph."""
    with private.eager_mode(), private.stop_recording():
        yield


def unrecorded() -> Any:
    """A context in which no tape records."""
    return private.stop_recording()


@names.in_tensorflow("framework.auto_control_deps", "_add_control_dependencies")
def must_run(*ops: Any) -> None:
    """Makes the graph that is being traced run `ops`, although no result depends on them.

    A `tf.function` does so for every stateful op. But the backward graph that TensorFlow builds for
    a tape around a function does not, and would drop an assertion.
    """
    graph = tf.compat.v1.get_default_graph()
    if tf.inside_function() and not getattr(graph, "_add_control_dependencies", False):
        graph.control_outputs.extend(ops)
