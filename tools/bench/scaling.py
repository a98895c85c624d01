"""Ten times the elements, ten times the layers, and a new image size at every step."""

from functools import partial
from typing import Any

import tensorflow as tf

import tf_syncnorm as sn
from tools.bench import timing
from tools.bench.layer import Inputs, make_layer, train_step
from tools.bench.timing import Row

BASE = (2, 56, 56, 64)


def growth(strategy: tf.distribute.Strategy) -> Row:
    jobs = {}
    cases = {"base": (5, BASE), "elements": (5, (20, *BASE[1:])), "layers": (50, BASE)}
    for name, (depth, shape) in cases.items():
        with strategy.scope():
            stack = tf.keras.Sequential([sn.SyncBatchNormalization() for _ in range(depth)])
            stack.build(shape)
        jobs[name] = Inputs(strategy, shape, "float32").job(partial(train_step, stack))
    times = timing.interleave(jobs, 11)
    return {name: times[name] | {"step_mb": timing.step_memory_mb(jobs[name])} for name in jobs}


def changing_sizes(strategy: tf.distribute.Strategy, steps: int = 200) -> Row:
    """Total time, tracing included, for images from 40x140 to 139x41, all different."""

    def stepper(layer: Any) -> Any:
        def replica(x: tf.Tensor) -> list[tf.Tensor]:
            return train_step(layer, x, x)

        signature = [tf.TensorSpec((2, None, None, 64))]
        return tf.function(lambda x: strategy.run(replica, (x,)), signature, autograph=False)

    runs = {}
    for name in ("ours", "keras_sync"):
        with strategy.scope():
            layer = make_layer(name)
            layer.build((None, None, None, 64))
        runs[name] = stepper(layer)

    times: dict[str, list[float]] = {name: [] for name in runs}
    resident = []
    for step in range(steps):
        x = tf.random.normal((2, 40 + step // 2, 140 - (step + 1) // 2, 64))
        for name in sorted(runs, reverse=step % 2 == 1):
            times[name].append(timing.seconds(partial(runs[name], x)))
        resident.append(timing.resident_mb())
    return {
        "times": {k: timing.quartiles(t) | {"total_s": round(sum(t), 2)} for k, t in times.items()},
        "resident_mb": [round(max(resident[i : i + 50])) for i in range(0, steps, 50)],
    }


if __name__ == "__main__":
    mirrored = tf.distribute.MirroredStrategy(timing.devices(2))
    timing.emit({"sizes": changing_sizes(mirrored), "growth": growth(mirrored)})
