"""Counts the multiply-adds of the convolutions and matrix products in a traced graph."""

import math
from collections.abc import Iterator

import tensorflow as tf

from tf_syncnorm.model_tools.shared import private_ops

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def multiply_adds(results: list[tf.Tensor]) -> Iterator[tuple[str, float]]:
    """Yields (name, multiply-adds) for each op that `results` need. An unknown count is NaN.

    The name of an op inside a function, a loop or a branch starts with those of the ops around it.
    A loop counts its body once for each iteration, and a `tf.cond` counts its dearer branch.
    """
    for op in _needed(results):
        if op.type in ("While", "StatelessWhile"):
            # The second input of a `While` op is its `maximum_iterations`, or -1 if it has none.
            iterations = private_ops.constant_value(op.inputs[1])
            inner = _inside(
                op, "body", math.nan if iterations is None or iterations < 0 else int(iterations)
            )
        elif op.type in ("If", "StatelessIf"):
            branches = (_inside(op, "then_branch"), _inside(op, "else_branch"))
            inner = max(branches, key=_cost)
        elif op.type in _CALLS:
            inner = _inside(op, "f")
        else:
            inner = [(op.name, count)] if (count := _count(op)) else []
        yield from inner


def _needed(results: list[tf.Tensor]) -> set[tf.Operation]:
    ops, waiting = set(), [tensor.op for tensor in results]
    while waiting:
        if (op := waiting.pop()) not in ops:
            ops.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return ops


def _inside(op: tf.Operation, attribute: str, times: float = 1) -> list[tuple[str, float]]:
    counts = multiply_adds(private_ops.subgraph(op, attribute).outputs)
    return [(f"{op.name}/{name}", times * count) for name, count in counts]


def _cost(counts: list[tuple[str, float]]) -> float:
    """The total of one branch. An unknown total counts as the largest, so that it is reported."""
    total = sum(count for _, count in counts)
    return math.inf if math.isnan(total) else total


def size(shape: tf.TensorShape) -> float:
    """The number of elements, or NaN if a dimension is not known."""
    return shape.num_elements() if shape.is_fully_defined() else math.nan


def _cropped(y: tf.Tensor) -> tf.Tensor:
    """The final output of the convolution that gave `y`, which differs if it is dilated.

    TensorFlow dilates by padding the input and moving parts of it into the batch, and crops the
    result afterwards (tensorflow/python/ops/nn_ops.py, `with_space_to_batch`). The op's own output
    includes the padding, which would inflate the count.
    """
    for op in y.consumers():
        if op.type == "BatchToSpaceND":
            return op.outputs[0]
        if op.type == "Squeeze":  # A 1-D convolution is a 2-D one with one row.
            return _cropped(op.outputs[0])
    return y


def _unpadded(x: tf.Tensor) -> tf.Tensor:
    """The input of a transposed convolution, from before any padding of the kind in `_cropped`."""
    if x.op.type == "ExpandDims":
        return _unpadded(x.op.inputs[0])
    return x.op.inputs[0] if x.op.type == "SpaceToBatchND" else x


def _count(op: tf.Operation) -> float:
    """The multiply-adds of one op: as a rule, its outputs times the terms that each one sums."""
    if op.type in ("Conv", "Conv2D", "Conv3D"):
        return size(_cropped(op.outputs[0]).shape) * size(op.inputs[1].shape[:-1])
    if op.type == "DepthwiseConv2dNative":
        return size(_cropped(op.outputs[0]).shape) * size(op.inputs[1].shape[:2])
    if op.type in ("Conv2DBackpropInput", "Conv3DBackpropInputV2"):  # Transposed convolutions.
        return size(_unpadded(op.inputs[2]).shape) * size(op.inputs[1].shape[:-1])
    if op.type == "MatMul" or op.type.startswith("BatchMatMul"):
        flipped = op.get_attr("transpose_b" if op.type == "MatMul" else "adj_y")
        right = op.inputs[1].shape
        return size(op.outputs[0].shape) * size(right[-1:] if flipped else right[-2:-1])
    if op.type == "Einsum" and len(op.inputs) == 2:
        operands, result = op.get_attr("equation").decode().split("->")
        summed: dict[str, float] = {}
        for labels, operand in zip(operands.split(","), op.inputs, strict=True):
            before, _, after = labels.partition("...")
            for axis, label in (*enumerate(before), *enumerate(after, -len(after))):
                if label not in result:
                    summed[label] = size(operand.shape[axis:][:1])
        return size(op.outputs[0].shape) * math.prod(summed.values())
    return 0
