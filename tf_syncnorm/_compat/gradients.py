"""Gives a computation a hand-written gradient that is freed with its graph.

In a graph, `tf.custom_gradient` puts its closure in a registry that is never cleared, and so
keeps every model that it has seen (`_graph_mode_decorator` in
tensorflow/python/ops/custom_gradient.py). Here the closure belongs to one op.
"""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import private, saved_tensors, stack, tracing

Tensors = Sequence[tf.Tensor | None]
Backward = Callable[[Tensors, Tensors], Tensors]

_thread = threading.local()


def attach(
    forward: Callable[[], Tensors], inputs: Tensors, backward: Backward, after: Tensors = ()
) -> Tensors:
    """Returns `forward()`, a function of `inputs`. Any entry of either may be None.

    `backward(outputs, their gradients or None)` returns the gradients of `inputs`. If it uses the
    outputs that it is handed, and differentiable ops, then every higher derivative is right.

    `tf.vectorized_map` and SavedModel keep ops but not closures. They differentiate the ops of
    `forward` instead, so it must not stop its own gradient.

    The tensors `after` get no gradient, but are differentiated only after `backward` has run.
    """
    with private.stop_recording():
        values = forward()
        made, given, after = _present(values), _present(inputs), _present(after)
        # The tape keeps `gradient` until the backward pass. If its closure held the tensors, a
        # `Recompute` could not free them, so it holds only which entries are None.
        is_output, is_input = ([t is not None for t in own] for own in (values, inputs))
        waiting = [None] * len(after)

        def gradient(*incoming: Any) -> list[Any]:
            # A graph passes None for an output that nothing uses, and a gather passes slices.
            dense = [None if dy is None else tf.convert_to_tensor(dy) for dy in incoming]
            found = backward(_like(is_output, held), _like(is_output, dense))
            return [dx for wanted, dx in zip(is_input, found, strict=True) if wanted] + waiting

        if tf.executing_eagerly():
            made = [tf.identity(y) for y in made]
        else:
            graph, skipped = tf.compat.v1.get_default_graph(), [None] * len(made)
            rule = {"IdentityN": lambda _, *incoming: skipped + gradient(*incoming)}
            with graph._override_gradient_function(rule):
                made = tf.identity_n(made + given + after)[: len(made)]
    # A `ForwardAccumulator` runs `backward` as soon as it is told of the op. A tape around it
    # records that run, and so must have been told of the outputs first.
    held: Sequence[tf.Tensor] = made
    private.record_operation_backprop_only("SyncNorm", made, given + after, gradient)
    private.record_operation_forwardprop_only("SyncNorm", made, given + after, gradient, None)
    held = saved_tensors.hold(made)
    return _like(is_output, made)


def attach_in_order(forward: Callable[[], Tensors], inputs: Tensors, backward: Backward) -> Tensors:
    """As `attach`. A thread's `backward`s run in the reverse order of its calls, whatever the loss.

    That holds within one graph, or between eager calls.
    """
    # We fix the order by making each call's outputs depend on those of the call before it.
    # `tf.custom_gradient` searches such edges for variables, and would demand gradients for those
    # of all earlier layers. Inside one, we do without the order.
    if stack.in_custom_gradient():
        return attach(forward, inputs, backward)
    by_graph = vars(_thread).setdefault("latest", weakref.WeakKeyDictionary())
    # We keep two links: the latest call under a tape, and the latest without one. A tape cannot
    # follow an edge through a call that it did not record, so one link would break the order there.
    latest = by_graph.setdefault(tf.compat.v1.get_default_graph(), {})
    outputs = attach(forward, inputs, backward, [link() for link in latest.values()])
    latest[tracing.recording()] = weakref.ref(outputs[-1])
    return outputs


def _present(tensors: Tensors) -> list[tf.Tensor]:
    return [t for t in tensors if t is not None]


def _like(layout: list[bool], present: Sequence[tf.Tensor]) -> Tensors:
    rest = iter(present)
    return [next(rest) if there else None for there in layout]


def vectorize_elementwise(op_type: str) -> None:
    """Lets `tape.jacobian` run an op once for all rows, under its own name.

    The op has one input. Its first output, if any, is element-wise, and the others are scalars.
    """

    def convert(found: Any) -> Any:
        op, rows = found.op, found.stacked_input(0)
        attributes, dtypes = dict(op.node_def.attr), [y.dtype for y in op.outputs]
        new = rows.graph.create_op(op_type, [rows], dtypes, name=op.name, attrs=attributes)
        return [private.wrap_stacked(y, y.value_index == 0) for y in new.outputs] or new

    private.pfor_converter_registry.setdefault(op_type, convert)
