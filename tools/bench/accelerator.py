"""The figures that decide a design on a GPU. `make hardware ARGS=--full` prints them."""

from collections.abc import Iterator

import tensorflow as tf

from tools.bench import layer, models, report, timing

LARGE = [(2, 128, 128, 256), (2, 256, 256, 256), (8, 256, 256, 256)]


def tables(strategy: tf.distribute.Strategy, side: int) -> Iterator[tuple[str, str]]:
    """(title, table), each as soon as it is measured. On CPUs this is only a rehearsal."""
    gpu = bool(tf.config.list_logical_devices("GPU"))
    alone, shapes = tf.distribute.get_strategy(), timing.SHAPES if gpu else timing.SHAPES[-1:]
    for dtype in ("float32", "float16"):
        rows = [layer.compare(strategy, shape, -1, dtype) for shape in shapes]
        yield f"{dtype}, {strategy.num_replicas_in_sync} replicas", report.layer_table(rows)
        rows = [layer.compare(alone, s, -1, dtype, peers=True) for s in (LARGE if gpu else shapes)]
        yield f"{dtype}, one device (on a GPU, tf-keras is cuDNN)", report.layer_table(rows)
        rows = [layer.compare_sizes(shape, dtype, peers=True) for shape in shapes]
        yield f"{dtype}, one device, unknown image sizes", report.layer_table(rows)
    for policy in ("float32", "mixed_float16") if gpu else ("float32",):
        tasks = (models.Task("ResNet50", side, sizes, policy) for sizes in ("fixed", "changing"))
        rows = [models.compare(task, ("ours", "keras"), 20 if gpu else 2) for task in tasks]
        yield f"`fit`, 2 images of up to {side} × {side} a replica", report.models(rows)
