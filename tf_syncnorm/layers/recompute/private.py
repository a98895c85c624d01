"""The private parts of TensorFlow through which `Recompute` watches ops and repeats them."""

import contextlib
import functools
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import names, private, stack

Attributes = dict[str, Any]
OnOp = Callable[[str, Sequence[Any], Attributes, Sequence[Any]], None]


_thread = threading.local()


@contextlib.contextmanager
def watching_ops(on_op: OnOp) -> Iterator[None]:
    """Calls `on_op(type, inputs, attributes, outputs)` after each op of this thread and graph.

    An eager op may be reported twice. The last time, the tapes have recorded it.
    """
    thread, eager = threading.get_ident(), tf.executing_eagerly()
    own = None if eager else tf.compat.v1.get_default_graph()

    def callback(kind: Any, inputs: Any, flat: Any, outputs: Any, *rest: Any, **named: Any) -> None:
        # The threads of a strategy's replicas share one list of callbacks.
        if outputs and named.get("graph") is own and threading.get_ident() == thread:
            attributes = dict(zip(flat[::2], flat[1::2], strict=True)) if flat else {}
            on_op(tf.compat.as_text(kind), inputs, attributes, outputs)

    if eager:
        _watch_slow_path()
    outer, _thread.callback = getattr(_thread, "callback", None), callback if eager else None
    private.add_op_callback(callback)
    try:
        yield
    finally:
        private.remove_op_callback(callback)
        _thread.callback = outer


@functools.cache
def _watch_slow_path() -> None:
    """Reports eager ops once more after the tapes have recorded them, for the whole process.

    An eager op whose arguments need converting, as Keras 3's weights do, goes through `execute` in
    tensorflow/python/eager/execute.py. That runs the op callbacks before the tapes are told, so our
    callback could not yet replace a tape's entry.
    """
    record = private.execute.record_gradient

    def record_and_tell(*op: Any) -> None:
        record(*op)
        if (callback := getattr(_thread, "callback", None)) and tf.executing_eagerly():
            callback(*op)

    private.execute.record_gradient = record_and_tell


def tape_id(tensor: tf.Tensor) -> int:
    """The number by which tapes know `tensor`. No other tensor ever gets it."""
    return int(tensor._id)


@names.in_tensorflow("framework.ops", "_id")
def stand_in(tensor: tf.Tensor) -> Any:
    """What a tape takes for `tensor` as an op's input, even once the tensor has been freed."""
    return SimpleNamespace(_id=tensor._id, dtype=tensor.dtype)


def same_to_tapes(copy: tf.Tensor, original: Any) -> None:
    """From now on, the gradient that a tape finds for `copy` goes on to `original`."""
    private.record_operation_backprop_only("Identity", [copy], [original], lambda dy: [dy])


def recorded_reader(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """A scalar that the tapes take to follow from `tensors`. It holds none of their memory."""
    reader, none = tf.constant(0.0), [None] * len(tensors)
    private.record_operation_backprop_only("Reader", [reader], list(tensors), lambda _: none)
    return reader


def has_tangents(tensors: Sequence[tf.Tensor]) -> bool:
    """Whether a `ForwardAccumulator` follows any of them."""
    return bool(private.pack_tangents(list(tensors))[1])


def record_anew(
    kind: str,
    inputs: Sequence[tf.Tensor],
    attributes: Attributes,
    outputs: Sequence[tf.Tensor],
    hold: Callable[[Sequence[tf.Tensor]], Sequence[tf.Tensor]],
) -> None:
    """Replaces the tapes' entry for the eager op that has just run, which holds its tensors.

    The new one calls the same gradient function, on whatever `hold` gives back by then.
    """
    # To delete an entry would also delete the tangents of its outputs.
    if not private.should_record_backprop(list(outputs)) or has_tangents(outputs):
        return
    held_inputs, held_outputs = hold(inputs), hold(outputs)

    def backward(*dys: Any) -> Any:
        xs, ys = list(held_inputs), list(held_outputs)
        flat = _flat(attributes)
        return tf.nest.flatten(private.op_gradient(kind, flat, len(xs), xs, ys, dys, None, None))

    for y in outputs:
        private.delete_trace(y._id)
    private.record_operation_backprop_only(kind, list(outputs), list(inputs), backward)


def eager_device() -> str | None:
    """That of the enclosing `tf.device`."""
    return private.eager_context().device_name or None


def execute(kind: str, inputs: Sequence[tf.Tensor], attributes: Attributes, outputs: int) -> Any:
    given = _flat({name: value for name, value in attributes.items() if value is not None})
    return private.execute.quick_execute(
        kind, outputs, list(inputs), given, private.eager_context()
    )


def _flat(attributes: Attributes) -> tuple[Any, ...]:
    return tuple(part for pair in attributes.items() for part in pair)


def attributes_of(op: tf.Operation) -> Attributes:
    """Without those that the scopes around a new op will set, such as a TPU's cluster."""
    own = op.node_def.attr.items()
    return {name: value for name, value in own if name[0] != "_"}


def last_derivative_of(graph: tf.Graph) -> bool:
    """Whether the gradient of the function `graph` is being traced, and none will follow it."""
    own = next(_gradient_builders(), None)
    return own is not None and own._func_graph is graph and _is_first_order(own)


def gradient_keeps_all() -> bool:
    """Whether the gradient that is being traced stores each tensor that it names, used or not.

    That of a loop does, and that of a function whose tapes may differentiate it twice.
    """
    of_loop = isinstance(tf.compat.v1.get_default_graph(), private.LoopGradientGraph)
    return of_loop or not all(map(_is_first_order, _gradient_builders()))


@names.in_tensorflow("ops.custom_gradient", "tape_grad_fn")
def in_custom_gradient_function() -> bool:
    """Whether a graph's `tf.custom_gradient` is running the user's backward function."""
    return stack.called_from("tape_grad_fn")


@names.in_tensorflow("eager.polymorphic_function.concrete_function", "_build_functions_for_outputs")
def _gradient_builders() -> Iterator[Any]:
    """What is tracing the gradient of a function for the tapes around its call, innermost first."""
    name = "_build_functions_for_outputs"
    callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return (f.f_locals["self"] for f in callers if f.f_code.co_name == name)


def _is_first_order(builder: Any) -> bool:
    """TensorFlow has this kind of builder for a single eager tape that is not persistent."""
    return (
        isinstance(builder, private.FirstOrderGradient) and not builder._forwardprop_input_indices
    )


@names.in_tensorflow("framework.ops", "_gradient_function")
def noticing_gradient(tensor: tf.Tensor, notice: Callable[[Any], None]) -> tf.Tensor:
    """A copy of `tensor` in a graph. Whoever differentiates it calls `notice(its gradient)` on the
    way.
    """

    def backward(dy: Any) -> list[Any]:
        notice(dy)
        return [dy]

    marked = tf.raw_ops.Identity(input=tensor)
    marked.op._gradient_function = lambda _, dy: backward(dy)
    private.record_operation_backprop_only("Identity", [marked], [tensor], backward)
    return marked


@names.in_keras_3("activations.activations", "_keras_logits")
@names.in_keras_2("backend", "_keras_logits")
def copy_logits(y: tf.Tensor, to: tf.Tensor, convert: Callable[[tf.Tensor], tf.Tensor]) -> None:
    """Keras's softmax and sigmoid leave their input on their output, for its cross-entropies."""
    if (logits := getattr(y, "_keras_logits", None)) is not None:
        to._keras_logits = convert(logits)


@names.in_keras_3("layers.layer", "_allow_non_tensor_positional_args")
def allow_any_arguments(layer: Any) -> None:
    """Keras 3 would refuse a positional argument that is no tensor, even if the block takes it."""
    layer._allow_non_tensor_positional_args = True


def barrier(tensor: tf.Tensor, after: tf.Tensor) -> tf.Tensor:
    """`tensor`, which XLA may not use before `after` is ready, nor take for the same value."""
    return private.optimization_barrier([tensor, after])[0]


@names.in_tensorflow("framework.op_def_library", "_create_op_internal")
def replace_inputs(graph: tf.Graph, replace: Callable[[str, list[Any]], list[Any]]) -> None:
    """Each op that is made in `graph` from now on reads `replace(its type, its inputs)`."""
    create = graph._create_op_internal

    def creating(op_type: str, inputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        return create(op_type, replace(op_type, list(inputs)), *args, **kwargs)

    graph._create_op_internal = creating
