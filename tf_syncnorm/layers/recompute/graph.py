"""Recomputing in a traced function.

TensorFlow frees a tensor after the last op that reads it, so an activation stays in memory for as
long as an op of the gradient is still to read it. The block is traced as usual, and so is its
gradient. But where an op of the gradient would read a tensor of the block, we hand it a copy.
Copies of the block's ops compute that copy, once the gradient of the block's output is ready.
Nothing in the backward pass then needs the original, so it is freed in the forward pass.

`GraphRecording` lists the block's ops, `_Backward` swaps the inputs of the gradient's ops, and
`_SecondRun` makes the copies.
"""

import functools
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import gradients, stack, tracing
from tf_syncnorm._compat.masks import attached_mask, with_mask
from tf_syncnorm.layers.recompute import private, repeatable

# The ops that read only the shape of their input.
_MEASURES = "Shape", "ShapeN", "Size", "Rank"


class GraphRecording:
    """The ops of one call of a block. It is the `Saver` of `_compat.saved_tensors`.

    Attributes:
        pure_ops: For each tensor that can be freed, by its `tape_id`, the op that makes it again.
    """

    def __init__(self) -> None:
        self.graph, self.xla = tf.compat.v1.get_default_graph(), tracing.in_xla()
        self.pure_ops: dict[int, repeatable.PureOp] = {}

    def on_op(self, kind: str, inputs: Any, attributes: Any, outputs: Any) -> None:
        """Runs after each op that the block adds to the graph."""
        op = outputs[0].op
        if pure_op := repeatable.as_pure_op(op.type, op.inputs, private.attributes_of(op)):
            freed = filter(repeatable.worth_freeing, outputs)
            self.pure_ops |= dict.fromkeys(map(private.tape_id, freed), pure_op)

    def keep(self, tensor: tf.Tensor) -> None:
        """Makes the gradient read `tensor` itself, and never a copy."""
        self.pure_ops.pop(private.tape_id(tensor), None)

    def hold(self, tensors: Any) -> Any:
        """`tensors`, unchanged. Holding a symbolic tensor costs nothing until an op reads it."""
        return tensors

    def outputs(self, nest: Any) -> Any:
        """The block's outputs, each with a hook that tells us when its gradient is being traced."""
        return tf.nest.map_structure(self._output, nest)

    def _output(self, y: Any) -> Any:
        if not (tf.is_symbolic_tensor(y) and repeatable.worth_freeing(y)):
            return y
        marked = private.noticing_gradient(y, functools.partial(self._reached, object()))
        # Keras's cross-entropies compute from the logits if they can find them: in the attribute
        # `_keras_logits`, or as the input of the output's op
        # (keras/src/backend/tensorflow/ops/nn.py, `_get_logits`). The hook is an Identity op, which
        # would hide both. The loss would then clip the probabilities instead, and give other
        # gradients. So we hook the logits too, and apply the activation to them again.
        if y.op.type in ("Softmax", "Sigmoid"):
            activation = tf.nn.softmax if y.op.type == "Softmax" else tf.sigmoid
            repeated = activation(self._output(y.op.inputs[0]))
            # The block may have kept `y`, and the user may ask for the gradient by it. So the
            # gradient of the new output must pass through `y`.
            private.same_to_tapes(repeated, marked)
            marked = repeated
        private.copy_logits(y, marked, self._output)
        return with_mask(marked, attached_mask(y))

    def _reached(self, output: object, dy: Any) -> None:
        """The hook: the gradient `dy` of an output has been traced, and the block's comes next."""
        # Copies would not pay in two cases. A Jacobian would repeat the block for each of its rows.
        # And some gradients, such as a loop's, store the originals whether they read them or not.
        if not (dy is None or stack.vectorizing() or private.gradient_keeps_all()):
            ready = dy.values if isinstance(dy, tf.IndexedSlices) else dy
            _Backward.of_this_graph().begin(self, output, ready)


class _Backward:
    """Swaps the inputs of each op that is added to one graph, for copies where there are any.

    That graph is the gradient's. It differs from the block's if the tape is outside the function.

    Attributes:
        copying: True while the copies themselves are being made, whose inputs must not be swapped.
        runs: The latest second run of each call of a block.
        owners: For each freed tensor, by its `tape_id`, the run that can copy it.
    """

    def __init__(self, graph: tf.Graph) -> None:
        self.graph, self.copying = graph, False
        self.runs: dict[GraphRecording, _SecondRun] = {}
        self.owners: dict[int, _SecondRun] = {}
        private.replace_inputs(graph, self._replace)

    @classmethod
    def of_this_graph(cls) -> "_Backward":
        """The one for the current graph. It is stored on the graph, and so is freed with it."""
        graph = tf.compat.v1.get_default_graph()
        if not hasattr(graph, "syncnorm_backward"):
            graph.syncnorm_backward = cls(graph)
        found: _Backward = graph.syncnorm_backward
        return found

    def begin(self, recording: GraphRecording, output: object, ready: tf.Tensor) -> None:
        """From now on, ops get copies of the tensors of `recording`, which wait for `ready`."""
        run = self.runs.get(recording)
        # One backward pass reaches each output once, so an output that comes again starts another
        # pass, as on a persistent tape. If it reused the first pass's copies, those would stay in
        # memory from one pass to the next.
        if run is None or output in run.outputs:
            run = self.runs[recording] = _SecondRun(recording)
            self.owners |= dict.fromkeys(recording.pure_ops, run)
        run.outputs.add(output)
        run.ready = ready

    def _replace(self, kind: str, inputs: list[Any]) -> list[Any]:
        return inputs if self.copying else [self._for(kind, x) for x in inputs]

    def _for(self, kind: str, tensor: Any) -> Any:
        """What an op of the type `kind` should read in place of `tensor`."""
        run = self.owners.get(private.tape_id(tensor)) if tf.is_symbolic_tensor(tensor) else None
        # An op that reads only a shape depends on no gradient. It runs as soon as the original
        # exists, and so does not keep it in memory.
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
        # With a tape outside the function, the forward and the backward pass are two functions, and
        # the first returns each tensor that the second names. No optimiser sees both, so even an
        # unused edge from an original would keep it in memory. `in_place_of` avoids that edge if it
        # knows that no higher derivative will be taken.
        self._last_derivative = private.last_derivative_of(recording.graph)

    def in_place_of(self, tensor: tf.Tensor) -> tf.Tensor:
        """A copy of `tensor`, for an op of the gradient to read.

        If the gradient is differentiated in turn, what arrives at the copy goes on to `tensor`. So
        higher derivatives are those of the plain block.
        """
        if not self._last_derivative:
            # This leaves an edge from `tensor` whose value nothing uses. Grappler and XLA drop it.
            return gradients.attach(lambda: [self._copy(tensor)], [tensor], lambda _, dys: dys)[0]
        # Without that edge, only tapes can follow the copy back to the original. A user's custom
        # gradient may call `tf.gradients`, which follows edges, so it gets the original.
        if private.in_custom_gradient_function():
            return tensor
        copy = tf.stop_gradient(self._copy(tensor))
        private.same_to_tapes(copy, tensor)
        return copy

    def _copy(self, tensor: tf.Tensor) -> tf.Tensor:
        """The copy of `tensor`. It first repeats those ops before it that have no copy yet."""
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
        """What a repeated op reads: an earlier copy, or a tensor that has stayed in memory."""
        if (key := private.tape_id(tensor)) not in self._copies:
            self._copies[key] = self._delayed(self._constant(tensor))
        return self._copies[key]

    def _constant(self, tensor: tf.Tensor) -> tf.Tensor:
        """`tensor`, behind a `StopGradient` if it comes from another graph than the current one.

        To take a higher derivative of a function or a `tf.cond`, TensorFlow differentiates by every
        tensor that the gradient's graph reads from the forward one. That would fail for one that
        has no gradient, such as the total of a message. And it is not needed, since `in_place_of`
        sends the copy's gradient to the original.
        """
        here = tensor.graph is tf.compat.v1.get_default_graph()
        if here or self._last_derivative or not repeatable.worth_freeing(tensor):
            return tensor
        with tensor.graph.as_default(), tf.device(tensor.device or None):
            return tf.raw_ops.StopGradient(input=tensor)

    def _delayed(self, tensor: tf.Tensor) -> tf.Tensor:
        """`tensor`, which becomes available only once the gradient of the block's output is ready.

        A repeated op with the very inputs of its original would save nothing. The optimiser would
        merge the two, or the executor would run the repeat in the forward pass, as soon as it
        could.
        """
        # Integers and scalars may give an op its shape or its range. XLA needs to know those while
        # it compiles, which a barrier would prevent.
        if not repeatable.worth_freeing(tensor) or tensor.shape.rank == 0:
            return tensor
        # XLA ignores control dependencies, so it needs an optimisation barrier instead.
        if self.recording.xla or tracing.in_xla():
            return private.barrier(tensor, self.ready)
        with tf.control_dependencies([self.ready]):
            return tf.raw_ops.Identity(input=tensor)
