"""Recomputing in eager execution.

A gradient tape keeps an entry for each op, and that entry holds the op's inputs and outputs until
the backward pass. That is what fills the memory. So after each op of the block, we swap its entry
for one that holds a recipe in place of each tensor: the op that made the tensor, and that op's own
inputs. The tensor is then freed as soon as the block's code drops it. When a gradient function asks
for it, the recipe computes it again.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import effects
from tf_syncnorm.layers.recompute import private, repeatable


class EagerRecording:
    """The recipes of one call of a block. It is the `Saver` of `_compat.saved_tensors`."""

    def __init__(self) -> None:
        self._recipes: dict[int, _Recipe] = {}

    def on_op(self, kind: str, inputs: Any, attributes: dict[str, Any], outputs: Any) -> None:
        """Runs after each op of the block. If the op can be repeated, the tapes let go of it."""
        if (pure_op := repeatable.as_pure_op(kind, inputs, attributes)) is None:
            return
        op = _Op(pure_op._replace(inputs=list(map(self._source, pure_op.inputs))), len(outputs))
        for index, y in enumerate(outputs):
            if repeatable.worth_freeing(y):
                self._recipes[private.tape_id(y)] = _Recipe(y, op, index)
        private.record_anew(kind, inputs, attributes, outputs, self._held)
        self._keep_traces(outputs)

    def keep(self, tensor: tf.Tensor) -> None:
        """Drops the recipe of `tensor`, so that later ops hold the tensor itself."""
        self._recipes.pop(private.tape_id(tensor), None)

    def hold(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        """What a hand-written gradient should keep in place of `tensors`, so they can be freed."""
        self._keep_traces(tensors)
        return self._held(tensors)

    def outputs(self, nest: Any) -> Any:
        """The block's outputs, unchanged. Only in a graph do they need marking."""
        return nest

    def _held(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        # In forward-mode differentiation, a `ForwardAccumulator` keeps a tensor's tangent only
        # while the tensor lives. A recomputed one would have no tangent, so such tensors stay.
        return tensors if private.has_tangents(tensors) else _Held([*map(self._source, tensors)])

    def _keep_traces(self, outputs: Sequence[tf.Tensor]) -> None:
        """Makes the tapes remember where each of an op's several outputs came from.

        A tape forgets a tensor that is freed before any op has read it. But the first reader may be
        the op's own gradient: `SoftmaxCrossEntropyWithLogits` has a second output for that alone
        (tensorflow/python/ops/nn_grad.py). A second derivative goes through that output, and would
        be wrong if the tape had forgotten it. So we record a dummy op that reads them all.
        """
        if len(outputs) > 1:
            reader = private.recorded_reader(outputs)
            for recipe in _recipes([*map(self._source, outputs)]):
                recipe.traces.append(reader)

    def _source(self, tensor: tf.Tensor) -> Any:
        """The recipe of `tensor`, or the tensor itself if it has none and must stay in memory."""
        return self._recipes.get(private.tape_id(tensor), tensor)


class _Op:
    """One op of the block, ready to run again. Its inputs are recipes, or tensors that stay."""

    def __init__(self, pure_op: repeatable.PureOp, outputs: int) -> None:
        self.pure_op, self.outputs, self.device = pure_op, outputs, private.eager_device()
        self.recipes = weakref.WeakSet[_Recipe]()

    def run(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.device(self.device):
            return [
                *private.execute(self.pure_op.kind, inputs, self.pure_op.attributes, self.outputs)
            ]


class _Recipe:
    """How to get one tensor of the block again, after it has been freed.

    Attributes:
        original: A weak reference to the tensor. While something else holds it, nothing is run.
        stand_in: What the tapes take for the tensor, so that gradients still reach its op.
        op, index: The op that made the tensor, and which of its outputs the tensor is.
        readers: How many gradient functions read the tensor in one backward pass.
        copy: The recomputed value. It is kept for the other readers, and dropped after the last.
        unread: How many of those reads are still to come.
        traces: The dummy outputs from `_keep_traces`. The tapes remember the tensor while they
            live.
    """

    def __init__(self, tensor: tf.Tensor, op: _Op, index: int) -> None:
        self.original, self.stand_in = weakref.ref(tensor), private.stand_in(tensor)
        self.op, self.index, self.readers, self.unread = op, index, 0, 0
        self.copy: tf.Tensor | None = None
        self.traces: list[tf.Tensor] = []
        op.recipes.add(self)

    def at_hand(self) -> tf.Tensor | None:
        return self.original() if self.copy is None else self.copy

    def read(self) -> tf.Tensor:
        """The tensor, for one of its readers. It is computed again if it has been freed."""
        if (found := self.original()) is None:
            # The backward pass may be running in a graph, as under `tape.jacobian`. But the
            # recipe's inputs are eager tensors, so its ops run eagerly, and unseen by any tape.
            with effects.outside_everything():
                # The next line tells the open tapes that `found` is the original. Other tapes may
                # be open at the next read, so each read needs a tensor with a new id.
                found = tf.raw_ops.Identity(input=_compute(self))
            private.same_to_tapes(found, self.stand_in)
        self.unread -= 1
        if self.unread <= 0:
            self.copy = None
        return found


class _Held(Sequence[tf.Tensor]):
    """A list of tensors for one gradient function. Reading an entry computes it if need be."""

    def __init__(self, sources: list[Any]) -> None:
        self._sources = sources
        for recipe in _recipes(sources):
            recipe.readers += 1

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: Any) -> Any:
        source = self._sources[index]
        return source.read() if isinstance(source, _Recipe) else source


def _recipes(sources: Sequence[Any]) -> Iterator[_Recipe]:
    return (source for source in sources if isinstance(source, _Recipe))


def _compute(wanted: _Recipe) -> tf.Tensor:
    """Runs the ops that lead to `wanted`, starting from the tensors that are still in memory.

    A result on the way that some gradient will read is kept as its recipe's `copy`, so that no op
    runs twice. Any other is freed after the last op here that needs it.
    """
    values: dict[_Recipe, tf.Tensor] = {}

    def missing(sources: Sequence[Any]) -> list[_Op]:
        for recipe in _recipes(sources):
            if (found := recipe.at_hand()) is not None:
                values[recipe] = found
        return [recipe.op for recipe in _recipes(sources) if recipe not in values]

    ops = repeatable.in_order(missing([wanted]), lambda op: missing(op.pure_op.inputs))
    last_reader = {recipe: op for op in ops for recipe in _recipes(op.pure_op.inputs)}
    for op in ops:
        outputs = op.run([values[x] if isinstance(x, _Recipe) else x for x in op.pure_op.inputs])
        for recipe in op.recipes:
            values[recipe] = outputs[recipe.index]
            if recipe.readers and recipe.at_hand() is None:
                recipe.copy, recipe.unread = values[recipe], recipe.readers
        for recipe in _recipes(op.pure_op.inputs):
            if last_reader[recipe] is op:
                values.pop(recipe, None)
    return values[wanted]
