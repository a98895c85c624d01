"""Exports a model, and runs the file in the runtime that it is for."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf


class Ran(NamedTuple):
    outputs: np.ndarray
    ops: list[str]


def to_int8(converter, samples):
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x] for x in samples)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    return converter


def in_litert(converter, samples):
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_content=converter.convert())
    ops = [op["op_name"] for op in interpreter._get_ops_details()]
    run = interpreter.get_signature_runner()
    (name,) = run.get_input_details()
    return Ran(np.concatenate([y for x in samples for y in run(**{name: x}).values()]), ops)


def in_onnx_runtime(content, samples):
    import onnx
    import onnxruntime

    session = onnxruntime.InferenceSession(content)
    outputs = [session.run(None, {session.get_inputs()[0].name: x})[0] for x in samples]
    ops = [node.op_type for node in onnx.load_from_string(content).graph.node]
    return Ran(np.concatenate(outputs), ops)


def rms(found, expected):
    return float(np.sqrt(np.mean((found - expected) ** 2)))
