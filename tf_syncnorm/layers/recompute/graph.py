"""Recomputing in a traced function.

The block is traced as usual, and so is its gradient. But where an op of the gradient would read a
tensor of the block, it reads a copy, which copies of the block's ops compute once the gradient of
the block's output is ready. Nothing in the backward pass then needs the original, so it is freed.
"""

import functools
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import gradients, stack, tracing
from tf_syncnorm._compat.masks import attached_mask, with_mask
from tf_syncnorm.layers.recompute import private, repeatable

_MEASURES = "Shape", "ShapeN", "Size", "Rank"


class GraphRecording:
    """One call of a block.

    Attributes:
        pure_ops: For each tensor that can be freed, by its `tape_id`, how to get it again.
    """

    def __init__(self) -> None:
        self.graph, self.xla = tf.compat.v1.get_default_graph(), tracing.in_xla()
        self.pure_ops: dict[int, repeatable.PureOp] = {}

    def on_op(self, kind: str, inputs: Any, attributes: Any, outputs: Any) -> None:
        op = outputs[0].op
        if pure_op := repeatable.as_pure_op(op.type, op.inputs, private.attributes_of(op)):
            freed = filter(repeatable.worth_freeing, outputs)
            self.pure_ops |= dict.fromkeys(map(private.tape_id, freed), pure_op)

    def keep(self, tensor: tf.Tensor) -> None:
        self.pure_ops.pop(private.tape_id(tensor), None)

    def hold(self, tensors: Any) -> Any:
        """A symbolic tensor takes no memory. What counts is which ops read it."""
        return tensors

    def outputs(self, nest: Any) -> Any:
        """The block's outputs, through which we learn that the backward pass has come to it."""
        return tf.nest.map_structure(self._output, nest)

    def _output(self, y: Any) -> Any:
        if not (tf.is_symbolic_tensor(y) and repeatable.worth_freeing(y)):
            return y
        marked = private.noticing_gradient(y, functools.partial(self._reached, object()))
        # Keras's cross-entropies go round the last activation, which they find by its op or by an
        # attribute. Without that they would clip the probabilities, and give other gradients.
        if y.op.type in ("Softmax", "Sigmoid"):
            activation = tf.nn.softmax if y.op.type == "Softmax" else tf.sigmoid
            repeated = activation(self._output(y.op.inputs[0]))
            private.same_to_tapes(
                repeated, marked
            )  # The block may have kept `y`, to differentiate by.
            marked = repeated
        if (logits := getattr(y, "_keras_logits", None)) is not None:
            marked._keras_logits = self._output(logits)
        return with_mask(marked, attached_mask(y))

    def _reached(self, output: object, dy: Any) -> None:
        """The backward pass has come to one of the block's outputs."""
        # A Jacobian would repeat the block for each of its rows.
        if not (dy is None or stack.vectorizing() or private.gradient_keeps_all()):
            ready = dy.values if isinstance(dy, tf.IndexedSlices) else dy
            _Backward.of_this_graph().begin(self, output, ready)


class _Backward:
    """Hands copies to the ops of one graph, which need not be that of the forward pass."""

    def __init__(self, graph: tf.Graph) -> None:
        self.graph, self.copying = graph, False
        self.runs: dict[GraphRecording, _SecondRun] = {}
        self.owners: dict[int, _SecondRun] = {}
        private.replace_inputs(graph, self._replace)

    @classmethod
    def of_this_graph(cls) -> "_Backward":
        """It lives as long as the graph does, and no longer."""
        graph = tf.compat.v1.get_default_graph()
        if not hasattr(graph, "syncnorm_backward"):
            graph.syncnorm_backward = cls(graph)
        found: _Backward = graph.syncnorm_backward
        return found

    def begin(self, recording: GraphRecording, output: object, ready: tf.Tensor) -> None:
        run = self.runs.get(recording)
        # An output that comes again is a new backward pass. To share copies would hold them.
        if run is None or output in run.outputs:
            run = self.runs[recording] = _SecondRun(recording)
            self.owners |= dict.fromkeys(recording.pure_ops, run)
        run.outputs.add(output)
        run.ready = ready

    def _replace(self, kind: str, inputs: list[Any]) -> list[Any]:
        return inputs if self.copying else [self._for(kind, x) for x in inputs]

    def _for(self, kind: str, tensor: Any) -> Any:
        run = self.owners.get(private.tape_id(tensor)) if tf.is_symbolic_tensor(tensor) else None
        # An op that reads only the shape waits for nothing else, so it runs in the forward pass.
        if run is None or (kind in _MEASURES and tensor.graph is self.graph):
            return tensor
        self.copying = True
        try:
            with self.graph.as_default():
                return run.in_place_of(tensor)
        finally:
            self.copying = False


class _SecondRun:
    """The copies of one call's ops, for one backward pass. Each is made when it is first needed.

    Attributes:
        outputs: The block's outputs that the pass has reached.
        ready: The gradient of the latest. New copies wait for it.
    """

    ready: tf.Tensor

    def __init__(self, recording: GraphRecording) -> None:
        self.recording, self.outputs = recording, set[object]()
        self._copies: dict[int, tf.Tensor] = {}
        # Between two functions that are run one by one, no optimiser could drop an unused edge.
        self._last_derivative = private.last_derivative_of(recording.graph)

    def in_place_of(self, tensor: tf.Tensor) -> tf.Tensor:
        """A copy, whose own gradient goes to `tensor`. So higher derivatives are the plain ones."""
        if not self._last_derivative:
            # This leaves an edge from `tensor` whose value nothing uses. Grappler and XLA drop it.
            return gradients.attach(lambda: [self._copy(tensor)], [tensor], lambda _, dys: dys)[0]
        # A custom gradient may itself call `tf.gradients`, which would need that edge.
        if private.in_custom_gradient_function():
            return tensor
        copy = tf.stop_gradient(self._copy(tensor))
        private.same_to_tapes(copy, tensor)
        return copy

    def _copy(self, tensor: tf.Tensor) -> tf.Tensor:
        pure_ops: dict[tf.Operation, repeatable.PureOp] = {}

        def missing(tensors: Any) -> list[tf.Operation]:
            keys = ((private.tape_id(x), x.op) for x in tensors)
            freed = self.recording.pure_ops
            found = {op: freed[key] for key, op in keys if key in freed and key not in self._copies}
            pure_ops.update(found)
            return list(found)

        for op in repeatable.in_order(missing([tensor]), lambda op: missing(pure_ops[op].inputs)):
            with tf.device(op.device or None):
                self._repeat(op, pure_ops[op])
        return self._copies[private.tape_id(tensor)]

    def _repeat(self, op: tf.Operation, pure_op: repeatable.PureOp) -> None:
        new = tf.compat.v1.get_default_graph().create_op(
            pure_op.kind,
            list(map(self._input, pure_op.inputs)),
            [y.dtype for y in op.outputs],
            name=f"recomputed/{op.name}",
            attrs=pure_op.attributes,
        )
        for y, copy in zip(op.outputs, new.outputs, strict=True):
            if (key := private.tape_id(y)) in self.recording.pure_ops:
                copy.set_shape(y.shape)
                self._copies[key] = copy

    def _input(self, tensor: tf.Tensor) -> tf.Tensor:
        if (key := private.tape_id(tensor)) not in self._copies:
            self._copies[key] = self._delayed(self._constant(tensor))
        return self._copies[key]

    def _constant(self, tensor: tf.Tensor) -> tf.Tensor:
        """A higher derivative of a branch or a function covers all that its gradient's graph reads.

        But a copy's inputs need no derivative, and a message, for one, has none.
        """
        here = tensor.graph is tf.compat.v1.get_default_graph()
        if here or self._last_derivative or not repeatable.worth_freeing(tensor):
            return tensor
        with tensor.graph.as_default(), tf.device(tensor.device or None):
            return tf.raw_ops.StopGradient(input=tensor)

    def _delayed(self, tensor: tf.Tensor) -> tf.Tensor:
        """A copy with the inputs of its original would be merged with it, or run just as early."""
        # XLA must see through a tensor that gives an op its shape or its range.
        if not repeatable.worth_freeing(tensor) or tensor.shape.rank == 0:
            return tensor
        if self.recording.xla or tracing.in_xla():  # It ignores control dependencies.
            return private.barrier(tensor, self.ready)
        with tf.control_dependencies([self.ready]):
            return tf.raw_ops.Identity(input=tensor)
