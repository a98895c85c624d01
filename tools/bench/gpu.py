"""One GPU in mixed float16: the layer beside cuDNN's and the bandwidth floor, and ResNet-50.

python -m tools.bench.gpu [layers] [compiled] [resnet]
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tools.bench import layer, models, timing
from tools.bench.timing import Job, Row
from tools.gpu_check.times import PASSES, SHAPES

DEPTH, ROUNDS = 20, 30


def chain(name: str, inputs: timing.Inputs, compiled: bool) -> Job:
    """Many layers in a row spread the cost of the call thin."""
    norms = [layer.make_layer(name, dtype="mixed_float16") for _ in range(DEPTH)]
    for norm in norms:
        norm.build(inputs.known)

    def step(x: tf.Tensor, dy: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(y := x)
            for norm in norms:
                y = norm(y, training=True)
        dx, *dweights = tape.gradient(y, [x, *(w for n in norms for w in n.trainable_weights)], dy)
        # Python would take longer over many results than the GPU over a small layer.
        return y, dx, tf.concat(dweights, 0)

    with layer.variant(name):
        return inputs.job(
            tf.function(step, jit_compile=True, autograph=False) if compiled else step
        )


def seconds_for_a_byte() -> float:
    """Read or written, by TensorFlow's quickest op on a tensor that no cache can hold."""
    x = tf.Variable(tf.ones(2**28))
    job = timing.finished(lambda: [x * float(factor) for factor in range(2, 10)])
    return timing.interleave({"": job}, ROUNDS)[""]["ms"] / 1e3 / (8 * 2 * 4 * 2**28)


def layers(names: Sequence[str], compiled: bool = False) -> list[Row]:
    """Times for one layer. Only a compiled step knows its sizes."""
    rows, byte = [], seconds_for_a_byte()
    for shape in SHAPES:
        known = shape if compiled else (None, None, None, shape[-1])
        inputs = timing.Inputs(tf.distribute.get_strategy(), shape, "float16", known)
        times = timing.interleave({n: chain(n, inputs, compiled) for n in names}, ROUNDS)
        times = {n: {k: round(v / DEPTH, 4) for k, v in own.items()} for n, own in times.items()}
        floor = round(PASSES * 2 * math.prod(shape) * byte * 1e3, 4)
        rows.append({"shape": shape, "times": times, "floor_ms": floor})
    return rows


def resnet() -> list[Row]:
    plain = models.Task("ResNet50", 512, policy="mixed_float16", replicas=1, steps=20)
    variants: dict[models.Task, tuple[str, ...]] = {
        plain: ("ours", "ours_fused", "keras", "tf_keras"),
        plain._replace(compiled=1): ("ours", "keras"),
    }
    return models.compare_all(variants, rounds=9, together=True)


PARTS = {
    "layers": lambda: layers(["ours", "ours_ordinary", "keras", "tf_keras"]),
    "compiled": lambda: layers(["ours", "keras"], compiled=True),
    "resnet": resnet,
}

if __name__ == "__main__":
    timing.devices(1)
    timing.emit({part: PARTS[part]() for part in sys.argv[1:] or PARTS})
