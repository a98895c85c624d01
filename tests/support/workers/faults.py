"""Rank 1 of 2 is killed, stops or skips a layer in mid-training. A later job resumes."""

import functools
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import tensorflow as tf

from tests.support.helpers import keras
from tests.support.workers import checks
from tf_syncnorm.backends.direct import switch
from tools import fork

# What rank 0's error must say. A rank that idles is alive, so only a timeout can notice it.
# A job's name is its engine, with a suffix if the messages take the direct exchange.
FAULTS = {
    "horovod": dict.fromkeys(["killed", "frozen"], "Horovod has been shut down")
    | {"skips": "different layers"},
    "multi_worker": {
        "killed": "Collective",
        "idles": "timed out.*norm_0",
        "stalls": "timed out",
        "skips": "different layers",
    },
    "horovod_direct": {
        "killed": "'norm_0' cannot be answered, because replica 1 has ended",
        "frozen": "'norm_0' .* replica 1 has stood still .* HOROVOD_GLOO_TIMEOUT_SECONDS",
        "idles": "'norm_0' has waited .* HOROVOD_STALL_SHUTDOWN_TIME_SECONDS",
    },
    "multi_worker_direct": {
        "killed": "'norm_0' cannot be answered, because replica 1 has ended",
        "idles": "timed out.*norm_0",
    },
}
TIMEOUT = 10
STEPS, FAULTY_STEP = 6, 3
# Gloo times the silence of Horovod's own thread. A short stall timeout would also end a sound job,
# whenever a loaded machine let one rank trace or save for that much longer than the other.
HOROVOD_SETTINGS = {"HOROVOD_GLOO_TIMEOUT_SECONDS": TIMEOUT}


def start(engine, timeout):
    """Returns the strategy, and what sums the gradients where the optimizer does not."""
    os.environ[switch.SWITCH] = str(int(engine.endswith("direct")))
    if engine.startswith("multi_worker"):
        return fork.multi_worker_strategy(devices=1, timeout=timeout), lambda gradients: gradients
    import horovod.tensorflow as hvd

    hvd.init()
    return tf.distribute.get_strategy(), functools.partial(hvd.grouped_allreduce, op=hvd.Sum)


class Training:
    def __init__(self, rank, strategy, total):
        self.rank, self.strategy, self.total = rank, strategy, total
        with strategy.scope():
            self.model = checks.small_model()
            self.optimizer = keras.optimizers.SGD(0.01, momentum=0.9)
            self.optimizer.build(self.model.trainable_variables)
        self.checkpoint = tf.train.Checkpoint(model=self.model, optimizer=self.optimizer)

        def traced(skip):
            specs = [tf.TensorSpec([None, None, 4])] * 2
            return tf.function(
                lambda x, y: strategy.run(self.update, (x, y, skip)), specs, autograph=False
            )

        self.runs = {skip: traced(skip) for skip in (None, "norm_0", "optimizer")}

    def update(self, x, y, skip):
        with tf.GradientTape() as tape:
            for layer in self.model.layers[1:]:
                if layer.name != skip:
                    x = layer(x, training=True)
            loss = tf.reduce_sum((x - y) ** 2) / 4
        variables = self.model.trainable_variables
        gradients = [
            tf.zeros(v.shape) if g is None else g
            for g, v in zip(tape.gradient(loss, variables), variables, strict=True)
        ]
        if skip == "optimizer":
            tf.numpy_function(lambda *_: time.sleep(600), gradients, [])
            return
        self.optimizer.apply_gradients(zip(self.total(gradients), variables, strict=True))

    def step(self, skip=None):
        rng = np.random.default_rng([self.rank, int(self.optimizer.iterations.numpy())])
        self.runs[skip](*rng.normal(self.rank, 1, (2, 2, 3, 4)).astype("f4"))

    def weights(self):
        return [w.tolist() for w in self.model.get_weights()]


def broken(folder, engine, fault, rank):
    world, name = checks.World(folder, rank, 2), f"{engine}-{fault}"
    # On the direct route, a death needs no timeout.
    training = Training(rank, *start(engine, 0 if name.endswith("direct-killed") else TIMEOUT))
    if name == "horovod_direct-idles":  # Horovod has read its settings, and the link has not.
        for kind in ("CHECK", "SHUTDOWN"):
            os.environ[f"HOROVOD_STALL_{kind}_TIME_SECONDS"] = str(TIMEOUT)
    for _ in range(FAULTY_STEP):
        training.step()
        if rank == 0:
            training.checkpoint.save(folder / name / "step")
    world.report(f"{name}-began", time.time())
    # With "stalls", rank 0 is left in the optimizer's all-reduce, where no layer is waiting.
    skipped = {"skips": "norm_0", "stalls": "optimizer"}
    if rank == 1 and fault not in skipped:
        while not (folder / f"{name}-began.0.json").exists():
            time.sleep(0.1)
        if fault == "idles":
            signal.pause()
        # If a process group is orphaned while it holds a stopped process, the kernel wakes that
        # process and hangs up on them all.
        os.setsid()
        os.kill(os.getpid(), signal.SIGKILL if fault == "killed" else signal.SIGSTOP)
    try:
        training.step(skipped[fault] if rank == 1 else None)
    except tf.errors.OpError as error:
        world.report(f"{name}-error", error.message[-2000:])
        raise


def resumed(folder, engine, rank):
    world, started = checks.World(folder, rank, 2), start(engine, 120)
    training = Training(rank, *started)
    for _ in range(STEPS):
        training.step()
    world.report(f"{engine}-unbroken", training.weights())

    training = Training(rank, *started)
    training.checkpoint.restore(tf.train.latest_checkpoint(folder / f"{engine}-killed"))
    for _ in range(FAULTY_STEP, STEPS):
        training.step()
    world.report(f"{engine}-resumed", training.weights())


def watch(folder, name, ranks):
    ranks[0].join(150)
    checks.World(folder, 0, 2).report(f"{name}-ended", [time.time(), ranks[0].exitcode])
    if name.endswith("skips"):
        ranks[1].join(30)
    for process in ranks:
        process.kill()
        process.join()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    for engine, faults in FAULTS.items():
        launch, settings = (
            (fork.horovod, HOROVOD_SETTINGS) if "horovod" in engine else (fork.workers, {})
        )
        for fault in faults:
            wait = functools.partial(watch, folder, f"{engine}-{fault}")
            launch(2, functools.partial(broken, folder, engine, fault), wait, **settings)
        launch(2, functools.partial(resumed, folder, engine))
