"""One layer, forward and backward, beside its peers. It is traced as `fit` traces it.

python -m tools.bench.layer
"""

import contextlib
import importlib
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from unittest import mock

import tensorflow as tf

import tf_syncnorm as sn
from tf_syncnorm.core.choice import SWITCH
from tools.bench import timing
from tools.bench.timing import Inputs, Row

Shape = tuple[int, ...]

NAMES = ("ours", "ours_ordinary", "keras", "keras_sync", "tf_keras")


def variant(name: str) -> Any:
    """What is in force while that variant of our layer is traced."""
    if name == "ours_ordinary":
        return mock.patch.dict(os.environ, {SWITCH: "0"})
    return contextlib.nullcontext()


def as_on_gpus() -> Any:
    """While a step is traced in this context, logical CPUs all-reduce, as GPUs must."""
    return mock.patch("tf_syncnorm.backends.strategy.devices.shares_memory", return_value=False)


def train_step(layer: Any, x: tf.Tensor, dy: tf.Tensor) -> list[tf.Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True)
    return [y, *tape.gradient(y, [x, *layer.trainable_weights], dy)]


def make_layer(name: str, **options: Any) -> Any:
    if name.startswith("ours"):
        return sn.SyncBatchNormalization(**options)
    library = importlib.import_module("tf_keras") if name.startswith("tf_keras") else tf.keras
    return library.layers.BatchNormalization(synchronized=name.endswith("_sync"), **options)


def compare(
    strategy: tf.distribute.Strategy,
    shape: Shape,
    names: Sequence[str] = NAMES,
    axis: int = -1,
    dtype: str = "float32",
    sizes: bool = True,
) -> Row:
    """The trace knows no batch size, and without `sizes` no image size either."""
    local = shape if axis == -1 else (shape[0], shape[-1], *shape[1:-1])
    inputs, jobs = Inputs(strategy, local, dtype, None if sizes else (None,) * 3 + shape[-1:]), {}
    for name in names:
        with strategy.scope():
            layer = make_layer(name, axis=axis, dtype=dtype if "32" in dtype else f"mixed_{dtype}")
            layer.build(inputs.known)
        with variant(name), as_on_gpus():
            jobs[name] = inputs.job(partial(train_step, layer))
    return {"shape": shape, "times": timing.interleave(jobs, timing.rounds_for(shape))}


def compare_group_norm(shape: Shape) -> Row:
    inputs, jobs = Inputs(tf.distribute.get_strategy(), shape, "float32"), {}
    for name, layers in {"ours": sn, "keras": tf.keras.layers}.items():
        layer = layers.GroupNormalization(32)
        layer.build(shape)
        jobs[name] = inputs.job(partial(train_step, layer))
    return {"shape": shape, "times": timing.interleave(jobs, timing.rounds_for(shape))}


def compare_fused(shape: Shape) -> Row:
    """A norm, a shortcut and a ReLU, in one layer and in three."""
    strategy = tf.distribute.get_strategy()
    inputs = Inputs(strategy, shape, "float32")
    shortcut, _ = Inputs(strategy, shape, "float32").variables[0]

    def step(layer: Any, x: tf.Tensor, dy: tf.Tensor) -> Any:
        with tf.GradientTape() as tape:
            tape.watch([x, added := shortcut.value()])
            if layer.activation:
                y = layer(x, training=True, shortcut=added)
            else:
                # Keras's own `Add` would broadcast, and so pay more.
                y = tf.nn.relu(tf.add_n([layer(x, training=True), added]))
        return y, tape.gradient(y, [x, added, *layer.trainable_weights], dy)

    jobs = {}
    for name, activation in {"ours": None, "ours_fused": "relu"}.items():
        layer = sn.SyncBatchNormalization(activation=activation)
        layer.build(shape)
        jobs[name] = inputs.job(partial(step, layer))
    return {"shape": shape, "times": timing.interleave(jobs, 25)}


def main() -> None:
    two, alone = tf.distribute.MirroredStrategy(timing.devices(2)), tf.distribute.get_strategy()
    settings: dict[str, Callable[[Shape], Row]] = {
        "One device": partial(compare, alone),
        "Unknown image sizes": partial(compare, alone, sizes=False),
        "Channels first": partial(compare, alone, axis=1),
        "bfloat16": partial(compare, alone, dtype="bfloat16"),
        "2 replicas, through an all-reduce": partial(compare, two),
        "`GroupNormalization`": compare_group_norm,
    }
    found = {name: list(map(measure, timing.SHAPES)) for name, measure in settings.items()}
    timing.emit({"settings": found, "fused": compare_fused(timing.SHAPES[0])})


if __name__ == "__main__":
    main()
