"""Recomputing in eager execution.

A tape's entry for an op holds the op's tensors. After each op of the block we swap that entry for
one that holds a recipe in place of each tensor: the op that made it, and that op's own inputs.
"""

import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import effects
from tf_syncnorm.layers.recompute import private, repeatable


class EagerRecording:
    """One call of a block."""

    def __init__(self) -> None:
        self._recipes: dict[int, _Recipe] = {}

    def on_op(self, kind: str, inputs: Any, attributes: dict[str, Any], outputs: Any) -> None:
        if (pure_op := repeatable.as_pure_op(kind, inputs, attributes)) is None:
            return
        op = _Op(pure_op._replace(inputs=list(map(self._source, pure_op.inputs))), len(outputs))
        for index, y in enumerate(outputs):
            if repeatable.worth_freeing(y):
                self._recipes[private.tape_id(y)] = _Recipe(y, op, index)
        private.record_anew(kind, inputs, attributes, outputs, self._held)
        self._keep_traces(outputs)

    def keep(self, tensor: tf.Tensor) -> None:
        self._recipes.pop(private.tape_id(tensor), None)

    def hold(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        self._keep_traces(tensors)
        return self._held(tensors)

    def outputs(self, nest: Any) -> Any:
        return nest

    def _held(self, tensors: Sequence[tf.Tensor]) -> Sequence[tf.Tensor]:
        # An accumulator forgets a tangent when its tensor is freed.
        return tensors if private.has_tangents(tensors) else _Held([*map(self._source, tensors)])

    def _keep_traces(self, outputs: Sequence[tf.Tensor]) -> None:
        """A tape forgets a freed tensor that no op has read. But an op's gradient may be the first
        to read its second output, as a cross-entropy's is, and a second derivative goes through it.
        """
        if len(outputs) > 1:
            reader = private.recorded_reader(outputs)
            for recipe in _recipes([*map(self._source, outputs)]):
                recipe.traces.append(reader)

    def _source(self, tensor: tf.Tensor) -> Any:
        return self._recipes.get(private.tape_id(tensor), tensor)


class _Op:
    """A `PureOp` whose inputs are recipes, or tensors that stay in memory."""

    def __init__(self, pure_op: repeatable.PureOp, outputs: int) -> None:
        self.pure_op, self.outputs, self.device = pure_op, outputs, private.eager_device()
        self.recipes = weakref.WeakSet[_Recipe]()

    def run(self, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        with tf.device(self.device):
            return [
                *private.execute(self.pure_op.kind, inputs, self.pure_op.attributes, self.outputs)
            ]


class _Recipe:
    """One tensor of the block.

    Attributes:
        readers: How many times a backward pass reads it.
        copy, unread: Once computed again, it stays until the last of those reads.
        traces: As long as these live, the tapes know where it came from.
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
        if (found := self.original()) is None:
            # `tape.jacobian` traces the backward pass, but all that a recipe reads is eager.
            with effects.outside_everything():
                # Each read gets a tensor of its own, as other tapes may be open each time.
                found = tf.raw_ops.Identity(input=_compute(self))
            private.same_to_tapes(found, self.stand_in)
        self.unread -= 1
        if self.unread <= 0:
            self.copy = None
        return found


class _Held(Sequence[tf.Tensor]):
    """Tensors that the backward pass will read once."""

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
    """Runs the ops that `wanted` follows from. Results that no gradient reads are soon freed."""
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
