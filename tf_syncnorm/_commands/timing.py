"""Times the layer beside Keras's, and one collective."""

import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tf_syncnorm import backends
from tf_syncnorm._commands import steps
from tf_syncnorm._commands.clusters import Cluster, per_replica
from tf_syncnorm._compat import keras
from tf_syncnorm.backends.identity import Caller

Row = dict[str, Any]
Job = Callable[[], Any]

# A replica's share of the first, a middle and the last stage of ResNet-50.
SHAPES = [(8, 56, 56, 64), (8, 14, 14, 256), (2, 7, 7, 512)]
CHANNELS, ROUNDS, CHAIN = 256, 25, 10


def layers(cluster: Cluster, shape: tuple[int, ...]) -> dict[str, Row]:
    """One step of each layer, forward and backward, in float32."""
    kinds = {"ours": sn.SyncBatchNormalization, "keras": keras.layers.BatchNormalization}
    if cluster.strategy.num_replicas_in_sync > 1:  # Keras synchronises through a strategy only.
        kinds["keras_sync"] = partial(keras.layers.BatchNormalization, synchronized=True)
    functions = {}
    for name, kind in kinds.items():
        with cluster.strategy.scope():
            layer = kind(name=name)
            layer.build((None, *shape[1:]))
        functions[name] = partial(steps.train, layer)
    return _on_random_inputs(cluster, shape, functions)


def collective(cluster: Cluster) -> Row:
    """One exchange of statistics, over the route that the layer takes."""

    # To call a function costs about as much as one exchange. So it makes several in a row, and the
    # time is divided among them.
    def chain(x: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        x = tf.cast(tf.reshape(x, [3 * CHANNELS]), tf.float32 if cluster.tpu else tf.float64)
        for _ in range(CHAIN):
            batch = backends.resolve("auto", None, Caller("check", "check", x.dtype, 1))
            x = batch.all_sum_vector(x)
        return x

    times = _on_random_inputs(cluster, (3, CHANNELS), {"chain": chain})["chain"]
    return {name: round(value / CHAIN, 4) for name, value in times.items()}


def _on_random_inputs(
    cluster: Cluster, shape: tuple[int, ...], functions: Mapping[str, Callable[..., Any]]
) -> dict[str, Row]:
    inputs = Inputs(cluster.strategy, shape, "float32", shape if cluster.tpu else None)
    return interleave({name: inputs.job(f) for name, f in functions.items()}, ROUNDS)


class Inputs:
    """A random x and dy for each replica, of which a trace knows the shape `known`.

    By default that lacks the batch size, as in `fit`. They lie in variables. Those stay on their
    devices, so no copy is timed, and the graph optimiser cannot fold them as it would constants.
    """

    def __init__(self, strategy: Any, shape: tuple[int, ...], dtype: str, known: Any = None):
        self.strategy, self.known = strategy, known or (None, *shape[1:])
        self.variables = []
        several = strategy.num_replicas_in_sync > 1
        for device in strategy.extended.worker_devices if several else [None]:
            with tf.device(device):
                pair = (tf.cast(tf.random.normal(shape), dtype) for _ in range(2))
                self.variables.append([tf.Variable(t, False, shape=self.known) for t in pair])

    def job(self, function: Callable[[tf.Tensor, tf.Tensor], Any]) -> Job:
        def run() -> Any:
            values = per_replica(
                self.strategy, [(x.value(), dy.value()) for x, dy in self.variables]
            )
            replica = tf.autograph.experimental.do_not_convert(lambda x, dy: function(x, dy))
            return run_flat(self.strategy, replica, values)

        return finished(run)


def run_flat(strategy: tf.distribute.Strategy, function: Callable[..., Any], inputs: Any) -> Any:
    """`strategy.run` with a flat list of results, since Python would spend time on a nested one."""
    return tf.nest.flatten(strategy.experimental_local_results(strategy.run(function, inputs)))


def finished(function: Job) -> Job:
    """Traces `function`. The job runs it, and returns when the devices have finished."""
    concrete = tf.function(function, autograph=False).get_concrete_function()
    if all(device.device_type == "CPU" for device in tf.config.list_logical_devices()):
        return concrete
    return lambda: (concrete(), tf.test.experimental.sync_devices())


def seconds(job: Job) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def interleave(jobs: Mapping[str, Job], rounds: int) -> dict[str, Row]:
    """Runs every job once a round, in shuffled order, so that drift hits them all alike.

    A first round warms up, and does not count.
    """
    times: dict[str, list[float]] = {name: [] for name in jobs}
    rng = np.random.default_rng(0)  # Every process must draw the same order.
    for _ in range(1 + rounds):
        for name in rng.permutation(list(jobs)):
            times[name].append(seconds(jobs[name]))
    return {name: quartiles(values[1:]) for name, values in times.items()}


def quartiles(times: list[float]) -> Row:
    values = np.percentile(times, [25, 50, 75]) * 1e3
    return dict(zip(("q1", "ms", "q3"), values.round(4).tolist(), strict=True))
