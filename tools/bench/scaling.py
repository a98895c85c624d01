"""A new image size at every step, what a message adds to a layer, and what `Recompute` saves."""

import os
import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow as tf

import tf_syncnorm as sn
from tools.bench import timing
from tools.bench.layer import make_layer, train_step
from tools.bench.timing import Inputs, Row


def new_sizes(steps: int = 100) -> Row:
    """Seconds in all, tracing included, for images from 40x140 to 139x41."""
    runs, totals = {}, {"ours": 0.0, "keras": 0.0}
    for name in totals:
        (layer := make_layer(name)).build((None, None, None, 64))
        signature = [tf.TensorSpec((2, None, None, 64))] * 2
        runs[name] = tf.function(partial(train_step, layer), signature, autograph=False)
    for step in range(steps):
        x = tf.random.normal((2, 40 + step, 140 - step, 64))
        for name in sorted(runs, reverse=step % 2 == 1):
            totals[name] += timing.seconds(partial(runs[name], x, x))
    return {name: round(total, 2) for name, total in totals.items()}


class Idle(sn.Communicator):
    size, rank = 1, 0

    def all_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor


def messages() -> Row:
    """50 small layers alone, and with headers and the watchdog around a sum that does nothing."""
    sn.register_backend("idle", Idle)
    inputs, jobs = Inputs(tf.distribute.get_strategy(), (2, 7, 7, 64), "float32"), {}
    for backend in ("auto", "idle"):
        norms = [sn.SyncBatchNormalization(backend=backend) for _ in range(50)]
        stack = tf.keras.Sequential([tf.keras.Input(inputs.known[1:]), *norms])
        jobs[backend] = inputs.job(partial(_without_weights, stack))
    return timing.interleave(jobs, 201)


def _without_weights(model: Any, x: tf.Tensor, dy: tf.Tensor) -> list[tf.Tensor]:
    """Python would take longer over a hundred results than the layers take."""
    return train_step(model, x, dy)[:2]


def compiled_mb(model: Any, shape: tuple[int, ...], dumps: Path) -> float:
    """All the buffers that XLA assigns to a step, from the report that it writes into `dumps`."""
    step, x = tf.function(partial(train_step, model), jit_compile=True), tf.zeros(shape)
    step.experimental_get_compiler_ir(x, x)("optimized_hlo")
    report = max(dumps.glob("*memory-usage-report.txt"), key=os.path.getmtime)
    return round(int(re.findall(r"Total bytes: (\d+)", report.read_text())[0]) / 2**20, 1)


def recomputing(dumps: Path) -> Row:
    """A 3-D network of 8 blocks, each with two convolutions, norms and ReLUs."""
    shape, layers = (1, 32, 64, 64, 16), tf.keras.layers

    def block() -> Any:
        kinds = partial(layers.Conv3D, 16, 1), sn.SyncBatchNormalization, layers.ReLU
        return tf.keras.Sequential([tf.keras.Input(shape[1:]), *(kind() for kind in kinds * 2)])

    inputs, jobs = Inputs(tf.distribute.get_strategy(), shape, "float32"), {}
    compiled = {}
    for name in ("plain", "recompute"):
        blocks = (block() if name == "plain" else sn.Recompute(block()) for _ in range(8))
        model = tf.keras.Sequential([tf.keras.Input(shape[1:]), *blocks])
        jobs[name] = inputs.job(partial(train_step, model))
        compiled[name] = compiled_mb(model, shape, dumps)
    times = timing.interleave(jobs, 15)
    return {
        name: times[name] | {"step_mb": timing.step_memory_mb(job), "xla_mb": compiled[name]}
        for name, job in jobs.items()
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as dumps:
        os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_dump_to={dumps}"
        # The first use of the native ops, which may build them, is not timed.
        sn.ops.moments(tf.ones((2, 1)))
        timing.emit(
            {"sizes": new_sizes(), "messages": messages(), "recompute": recomputing(Path(dumps))}
        )
