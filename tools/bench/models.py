"""A step of `fit` on 2 replicas, with 2 images each.

Each variant has a process of its own, for a true first step and peak memory. The parent
starts them one at a time, then interleaves their steps.
"""

import itertools
import queue
import subprocess
import sys
import threading
from functools import partial
from typing import Any, NamedTuple

from tools.bench import timing
from tools.bench.timing import Row

VARIANTS = ("ours", "keras", "keras_sync")
# With changing sizes, the images' sides take turns at these shares of the largest.
SHARES = [(1, 1), (0.8, 0.95), (0.9, 0.7), (0.75, 0.85)]


class Task(NamedTuple):
    model: str
    side: int = 224
    sizes: str = "fixed"
    policy: str = "float32"


def train_job(task: Task, variant: str) -> timing.Job:
    """The job lets `fit`, which waits in a thread, take one step."""
    import tensorflow as tf

    keras, strategy = tf.keras, tf.distribute.MirroredStrategy(timing.devices(2))
    import tf_syncnorm as sn

    keras.mixed_precision.set_global_policy(task.policy)
    side = task.side if task.sizes == "fixed" else None
    with strategy.scope():
        # The applications' own heads insist on a fixed size.
        options = {"input_shape": (side, side, 3), "include_top": False, "pooling": "avg"}
        body = getattr(keras.applications, task.model)(weights=None, **options)
        head = keras.layers.Dense(1000, "softmax", dtype="float32")
        model = keras.Model(body.input, head(body.output))
        if variant == "ours":
            model = sn.convert(model, to="sync")
        for layer in model.layers:
            if variant == "keras_sync" and isinstance(layer, keras.layers.BatchNormalization):
                layer.synchronized = True
        model.compile(keras.optimizers.SGD(1e-4), "sparse_categorical_crossentropy")
    shapes = [
        (4, int(task.side * h), int(task.side * w), 3) for h, w in SHARES[: 1 if side else None]
    ]
    batches = [(tf.random.uniform(shape), tf.range(4)) for shape in shapes]
    specs = tf.TensorSpec((None, side, side, 3)), tf.TensorSpec((None,), tf.int32)
    data = tf.data.Dataset.from_generator(lambda: itertools.cycle(batches), output_signature=specs)

    asked, done = threading.Semaphore(0), queue.SimpleQueue[Any]()

    def pause(batch: int, logs: Row) -> None:
        done.put(float(logs["loss"]))
        asked.acquire()

    class Pause(tf.keras.callbacks.Callback):
        on_train_batch_end = staticmethod(pause)

    def fit() -> None:
        asked.acquire()
        try:
            model.fit(data, steps_per_epoch=10**6, verbose=0, shuffle=False, callbacks=[Pause()])
        finally:
            done.put(None)

    def step() -> None:
        asked.release()
        if (loss := done.get()) is None or not loss < float("inf"):
            sys.exit(f"`fit` failed, or its loss is not finite: {loss}")

    threading.Thread(target=fit, daemon=True).start()
    return step


def serve(task: Task, variant: str) -> None:
    job = train_job(task, variant)
    timing.emit({"first_step_s": round(timing.seconds(job), 1)})
    for request in sys.stdin:
        if request.strip() == "memory":
            process = round(timing.resident_mb("VmHWM"))
            timing.emit({"process_mb": process, "step_mb": timing.step_memory_mb(job)})
        else:
            job()
            timing.emit(None)


def ask(child: Any, request: str | None) -> Any:
    if request:
        print(request, file=child.stdin, flush=True)
    for line in child.stdout:
        if line.startswith("RESULT"):
            return timing.parse(line)
    sys.exit(f"{' '.join(child.args)} failed")


def compare(task: Task, variants: tuple[str, ...] = VARIANTS, rounds: int = 5) -> Row:
    children, facts = {}, {}
    try:
        for variant in variants:
            command, pipe = timing.module("models", variant, *task), subprocess.PIPE
            children[variant] = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)
            facts[variant] = ask(children[variant], None)
            # Each size is met once before the timing, so that ours has compiled for it.
            for _ in SHARES[1:] if task.sizes != "fixed" else ():
                ask(children[variant], "step")
        times = timing.interleave({v: partial(ask, c, "step") for v, c in children.items()}, rounds)
        for variant, child in children.items():
            times[variant] |= facts[variant] | ask(child, "memory")
    finally:
        for child in children.values():
            child.kill()
            child.wait()
    return task._asdict() | {"times": times}


if __name__ == "__main__":
    if sys.argv[1:]:
        variant, model, side, *rest = sys.argv[1:]
        serve(Task(model, int(side), *rest), variant)
    else:
        changing = compare(Task("ResNet50", sizes="changing"), VARIANTS[:2], rounds=4)
        timing.emit([compare(Task("ResNet50")), changing, compare(Task("MobileNetV3Large"))])
