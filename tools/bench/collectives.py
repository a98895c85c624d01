"""All-reduce time against message size, for one backend and one number of workers.

python -m tools.bench.collectives BACKEND WORKERS    # under horovodrun, for gloo and mpi
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

from tf_syncnorm import backends
from tf_syncnorm.backends.identity import Caller
from tools import fork
from tools.bench import timing

# From the forward message of a 256-channel layer to the gradients of ResNet-50.
SIZES = [6144, 65_536, 1_000_000, 10_000_000, 100_000_000]


def measure(strategy: tf.distribute.Strategy, all_sum: Callable[[tf.Tensor], tf.Tensor]) -> Any:
    """Short messages go ten in a row, so that the call's own cost is spread thin."""

    def chain(length: int, x: tf.Tensor) -> tf.Tensor:
        for _ in range(length):
            x = all_sum(x)
        return x

    jobs, lengths = {}, {str(size): 10 if size < 1e6 else 1 for size in SIZES}
    for size, length in lengths.items():
        zeros = strategy.run(tf.zeros, ([int(size) // 4],))
        jobs[size] = timing.on_replicas(strategy, partial(chain, length), zeros)
    times = timing.interleave(jobs, 5)
    return {size: {k: v / lengths[size] for k, v in times[size].items()} for size in jobs}


def strategy_sum(x: tf.Tensor) -> tf.Tensor:
    return tf.distribute.get_replica_context().all_reduce("sum", x)


def our_sum(x: tf.Tensor) -> tf.Tensor:
    return backends.resolve("auto", None, Caller("bench", "bench", x.dtype, 1)).all_sum_vector(x)


def worker(index: int) -> None:
    tf.config.set_visible_devices([], "GPU")
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
    sums = {"tf.distribute, across workers": strategy_sum, "ours, direct exchange": our_sum}
    times = {name: measure(strategy, all_sum) for name, all_sum in sums.items()}
    if index == 0:
        timing.emit(times)


def one_process(workers: int) -> None:
    devices = timing.devices(workers)
    strategy = tf.distribute.MirroredStrategy(devices)
    if "GPU" in devices[0]:
        sums = {"tf.distribute, NCCL": strategy_sum}
    else:
        sums = {"tf.distribute, one process": strategy_sum, "ours, one process": our_sum}
    timing.emit({name: measure(strategy, all_sum) for name, all_sum in sums.items()})


def horovod(transport: str) -> None:
    import horovod.tensorflow as hvd

    os.environ["HOROVOD_CYCLE_TIME"] = "0.1"
    tf.config.set_visible_devices([], "GPU")
    hvd.init()
    times = measure(tf.distribute.get_strategy(), our_sum)
    if hvd.rank() == 0:
        timing.emit({f"Horovod, {transport}": times})


if __name__ == "__main__":
    backend, count = sys.argv[1], int(sys.argv[2])
    if backend == "mirrored":
        one_process(count)
    elif backend == "workers":
        fork.workers(count, worker)
    else:
        horovod({"gloo": "Gloo", "mpi": "MPI"}[backend])
