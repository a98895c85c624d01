"""Exports one replica's step as StableHLO, and has the child process execute it."""

import atexit
import functools
import os
import pickle
import re
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.eager.polymorphic_function import compiler_ir

if not find_spec("jax"):
    raise ImportError("The simulator runs its programs in jaxlib: run `pip install jax`.")

_one_at_a_time = threading.Lock()

# An op without a name, on a tensor and some int32 scalars.
_UNKNOWN_OP = re.compile(
    r'(%\w+) = "mhlo\.unknown"\((.*?)\) : \((tensor<.*?>)(?:, tensor<i32>)+\) -> (tensor<.*>)'
)


class Program:
    """`step` as a pure function: (arguments, captures) → (outputs, final values of variables)."""

    def __init__(self, step: Callable[..., list[tf.Tensor]], arguments: Sequence[Any]) -> None:
        def pure(*arguments: tf.Tensor) -> Any:
            outputs = step(*arguments)
            captured = tf.compat.v1.get_default_graph().external_captures
            self.variables = [t for t in captured if t.dtype == tf.resource]
            self.outputs = len(outputs)
            padded, shapes = map(_with_padding, outputs), map(tf.shape, outputs)
            return [*padded, *shapes, *map(read, self.variables)]

        specs = [tf.TensorSpec(a.shape, a.dtype) for a in arguments]
        function = tf.function(pure, jit_compile=True, autograph=False)
        self.function = function.get_concrete_function(*specs)

    @functools.cached_property
    def text(self) -> str:
        text = compiler_ir.from_concrete_function(self.function)(stage="stablehlo")
        return _UNKNOWN_OP.sub(_dynamic_reshape, text)

    def unpack(self, results: list[np.ndarray]) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """One replica's outputs without their padding, and the values of its variables."""
        n = self.outputs
        pairs = zip(results[:n], results[n : 2 * n], strict=True)
        outputs = [array[(*map(slice, shape), ...)] for array, shape in pairs]
        return outputs, results[2 * n : 2 * n + len(self.variables)]


def _dynamic_reshape(unknown: re.Match[str]) -> str:
    """TensorFlow 2.20 cannot export the reshape of a padded tensor, given a size for each axis."""
    name, operands, before, after = unknown.groups()
    source, *sizes = operands.split(", ")
    parts = [f"%size{axis}_{name[1:]}" for axis in range(len(sizes))]
    shape, one, vector = f"%shape_{name[1:]}", "tensor<1xi32>", f"tensor<{len(sizes)}xi32>"
    lines = [
        f"{part} = stablehlo.reshape {size} : (tensor<i32>) -> {one}"
        for part, size in zip(parts, sizes, strict=True)
    ]
    joined, kinds = ", ".join(parts), ", ".join([one] * len(parts))
    lines += [
        f"{shape} = stablehlo.concatenate {joined}, dim = 0 : ({kinds}) -> {vector}",
        f"{name} = stablehlo.dynamic_reshape {source}, {shape} : ({before}, {vector}) -> {after}",
    ]
    return "\n".join(lines)


def _with_padding(tensor: tf.Tensor) -> tf.Tensor:
    for axis in range(tensor.shape.rank):
        tensor = xla.remove_dynamic_dimension_size(tensor, axis)
    return tensor


def read(tensor: tf.Tensor) -> tf.Tensor:
    """The value of a variable, given its handle. Any other tensor is its own value."""
    if tensor.dtype != tf.resource:
        return tensor
    dtype = tensor._handle_data.shape_and_type[0].dtype
    return tf.raw_ops.ReadVariableOp(resource=tensor, dtype=dtype)


def execute(text: str, arguments: list[list[Any]]) -> list[list[np.ndarray]]:
    """Runs `text` with one list of arguments for each replica. Returns each one's results."""
    request = text, [[np.asarray(a) for a in own] for own in arguments]
    with _one_at_a_time:
        worker = _worker()
        try:
            pickle.dump(request, worker.stdin)
            worker.stdin.flush()
            reply = pickle.load(worker.stdout)
        except BaseException as error:
            # A reply that is left in the pipe would be taken for the next one.
            worker.kill()
            _worker.cache_clear()
            if isinstance(error, EOFError | BrokenPipeError):
                raise RuntimeError("The simulator's jaxlib process died: see stderr.") from error
            raise
    if isinstance(reply, str):
        raise RuntimeError(f"jaxlib could not run the program. {reply}")
    return list(reply)


@functools.cache
def _worker() -> Any:
    # XLA's own passes all run. LLVM's would cost more time than these small programs take.
    flags = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": "--xla_backend_optimization_level=0"}
    worker = subprocess.Popen(
        [sys.executable, Path(__file__).with_name("worker.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | flags,
    )
    atexit.register(worker.__exit__, None, None, None)
    return worker
