"""Trains a small feature pyramid network to segment images of many sizes, at 1 image a replica.

python examples/segmentation.py                               # digits on photos
python examples/segmentation.py --images photos --masks labels  # photos/a.jpg, labels/a.png, ...
"""

import argparse
import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import pictures
import scenes
import tensorflow as tf
from matplotlib.figure import Figure
from scenes import UNKNOWN, Scene

import tf_syncnorm as sn

keras, layers = tf.keras, tf.keras.layers

NORMS: dict[str, Callable[[], Any]] = {
    "plain": lambda: sn.SyncBatchNormalization(momentum=0.9, activation="relu", synchronized=False),
    "synchronised": lambda: sn.SyncBatchNormalization(momentum=0.9, activation="relu"),
    "group": lambda: sn.GroupNormalization(channels_per_group=8, activation="relu"),
}
STRIDES, WIDTH = (4, 8, 16), 24


class Clear(tf.keras.layers.Layer):
    """Clears the padding, so that no convolution reads anything from it."""

    def call(self, x: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        return x * tf.cast(real[..., None], x.dtype)

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None


def network(norm: Callable[[], Any], classes: int) -> tf.keras.Model:
    """It takes padded images, and a mask that is 1 for their real pixels. It returns logits."""
    image = keras.Input((None, None, 3), name="image")
    # Under a strategy, Keras 3's `fit` cannot take a boolean input.
    real = keras.Input((None, None), name="real")
    masks = [real[:, ::stride, ::stride] > 0 for stride in STRIDES]

    def conv(size: int = 3, stride: int = 1) -> Any:
        return layers.Conv2D(WIDTH, size, stride, "same", use_bias=False)

    def cleared(levels: list[Any]) -> list[Any]:
        return [Clear()(x, mask) for x, mask in zip(levels, masks, strict=True)]

    x, levels = image, []
    for mask, size, stride in zip(masks, (7, 3, 3), (4, 2, 2), strict=True):
        x = Clear()(norm()(conv(size, stride)(x), mask=mask), mask)
        x = Clear()(norm()(conv()(x), mask=mask, shortcut=x), mask)
        levels.append(x)

    # Each level has a norm of its own, and the three send one message.
    levels = [conv(1)(x) for x in levels]
    levels = cleared(sn.Parallel([norm() for _ in levels])(levels, mask=masks))
    for at in (1, 0):
        levels[at] += layers.UpSampling2D()(levels[at + 1])

    # The levels share the head, and are one batch to its norm. Group norm has no batch.
    head, shared = conv(), norm()
    if isinstance(shared, sn.GroupNormalization):
        shared = sn.Parallel([shared] * len(levels))
    levels = cleared(shared([head(x) for x in levels], mask=masks))

    x = layers.Add()([layers.UpSampling2D(2**at)(x) for at, x in enumerate(levels)])
    logits = layers.Conv2D(classes, 1)(x)
    enlarge = layers.UpSampling2D(STRIDES[0], interpolation="bilinear", dtype="float32")
    return keras.Model({"image": image, "real": real}, enlarge(logits))


def pad(batch: list[Scene]) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
    """(inputs, labels, the loss's weights), padded to one size that every stride divides."""
    size = -(-np.max([labels.shape for _, labels in batch], 0) // 32) * 32
    image = np.zeros((len(batch), *size, 3), "float32")
    real = np.zeros(image.shape[:3], "float32")
    labels = np.full(real.shape, UNKNOWN, "int32")
    for at, (pixels, own) in enumerate(batch):
        box = np.s_[at, : own.shape[0], : own.shape[1]]
        image[box], real[box], labels[box] = pixels / 255, 1, own
    return {"image": image, "real": real}, labels.clip(0), (labels != UNKNOWN).astype("float32")


def batches(data: list[Scene], size: int) -> tf.data.Dataset:
    """Random batches without end, which are the same for every model."""

    def generate() -> Any:
        rng = np.random.default_rng(0)
        while True:
            yield pad([data[at] for at in rng.integers(len(data), size=size)])

    def spec(array: np.ndarray) -> tf.TensorSpec:
        return tf.TensorSpec((size, None, None, *array.shape[3:]), array.dtype)

    specs = tf.nest.map_structure(spec, pad(data[:1]))
    return tf.data.Dataset.from_generator(generate, output_signature=specs)


def predict(model: tf.keras.Model, data: list[Scene]) -> list[np.ndarray]:
    run = tf.function(lambda x: model(x, training=False), reduce_retracing=True)
    logits = (run(pad([scene])[0])[0].numpy() for scene in data)
    return [
        y.argmax(-1)[: len(own), : own.shape[1]] for y, (_, own) in zip(logits, data, strict=True)
    ]


def mean_iou(guesses: list[np.ndarray], data: list[Scene], classes: int) -> float:
    metric = keras.metrics.MeanIoU(classes, ignore_class=UNKNOWN)
    for guess, (_, labels) in zip(guesses, data, strict=True):
        metric.update_state(labels, guess)
    return float(metric.result())


def draw(data: list[Scene], guesses: dict[str, list[np.ndarray]], classes: int) -> Figure:
    """A column for each of the first scenes: the image, its labels, and each model's guess."""
    images, labels = zip(*data[:6], strict=True)
    rows = {"image": images, "labels": labels, **guesses}
    figure = Figure(figsize=(1.6 * len(images), 1.6 * len(rows)), layout="constrained")
    grid = figure.subplots(len(rows), len(images), squeeze=False)
    for line, (name, row) in zip(grid, rows.items(), strict=True):
        line[0].set_ylabel(name)
        for axes, picture in zip(line, row, strict=False):
            axes.imshow(picture, "turbo", vmin=0, vmax=classes - 1, interpolation="nearest")
            axes.set(xticks=[], yticks=[])
    return figure


def optimizer(steps: int) -> Any:
    """The learning rate rises over the first fifth of the steps, and then falls.

    Group norm does not centre each channel, as batch norm does. Large first steps can push a whole
    channel below zero, where its ReLU passes no gradient that could bring it back.
    """
    warmup = steps // 5
    rate = keras.optimizers.schedules.CosineDecay(
        0.0, steps - warmup, warmup_target=0.01, warmup_steps=warmup
    )
    return keras.optimizers.Adam(rate)


def make_strategy() -> tf.distribute.Strategy:
    """All GPUs in mixed precision, or else the CPU split into 2 replicas."""
    if tf.config.list_physical_devices("GPU"):
        keras.mixed_precision.set_global_policy("mixed_float16")
        return tf.distribute.MirroredStrategy()
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"], tf.distribute.ReductionToOneDevice())


def options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--images", type=Path, help="a folder of your own images")
    parser.add_argument("--masks", type=Path, help="their masks, with a value or colour a class")
    parser.add_argument(
        "--unlabelled", type=pictures.value, help="the value that is no class, such as 255 or white"
    )
    parser.add_argument("--white", type=float, help=pictures.WHITE_HELP)
    parser.add_argument("--longest", type=int, default=256, help="shrinks larger images to this")
    parser.add_argument("--steps", type=int, default=1500, help="default: %(default)s")
    parser.add_argument("--out", type=Path, default="segmentation", help="default: %(default)s")
    arguments = parser.parse_args()
    if bool(arguments.images) != bool(arguments.masks):
        parser.error("--images and --masks go together: give both, or neither.")
    for name in ("longest", "steps"):
        if (value := getattr(arguments, name)) < 1:
            parser.error(f"--{name} must be at least 1. Received: {value}")
    return arguments


def main() -> None:
    arguments = options()
    if arguments.images:
        folders = arguments.images.expanduser(), arguments.masks.expanduser()
        data = scenes.read(*folders, arguments.longest, arguments.unlabelled, arguments.white)
    else:
        data = scenes.compose(500)
    arguments.out.mkdir(parents=True, exist_ok=True)
    data = [data[at] for at in np.random.default_rng(0).permutation(len(data))]
    test, train = data[: len(data) // 5], data[len(data) // 5 :]
    classes = 1 + max(int(labels.max()) for _, labels in data)

    strategy = make_strategy()
    dataset = batches(train, strategy.num_replicas_in_sync)
    print(f"1 image a replica, on {', '.join(strategy.extended.worker_devices)}")

    models = {}
    for name, norm in NORMS.items():
        print(f"Training with {name} norm")
        keras.utils.set_random_seed(0)
        with strategy.scope():
            models[name] = model = network(norm, classes)
            loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
            # On one GPU, Keras 3 would otherwise compile the whole step for each image size.
            model.compile(optimizer(arguments.steps), loss, weighted_metrics=[], jit_compile=False)
        sn.prepare(model)  # Some versions of Keras would report a wrong loss on several replicas.
        model.fit(dataset, steps_per_epoch=arguments.steps, shuffle=False)

    some = dataset.take(min(25, arguments.steps))
    print(sn.check(models["synchronised"], some))
    for name in ("plain", "synchronised"):
        sn.recalibrate(models[name], some)
    with contextlib.redirect_stdout(io.StringIO()):  # Keras lists every weight.
        models["synchronised"].export(str(arguments.out / "model"))

    guesses = {name: predict(model, test) for name, model in models.items()}
    for name, own in guesses.items():
        print(f"Mean IoU with {name} norm: {mean_iou(own, test, classes):.3f}")
    draw(test, guesses, classes).savefig(arguments.out / "predictions.png")
    print(f"Saved the synchronised model and a picture of the predictions in {arguments.out}")


if __name__ == "__main__":
    main()
