"""Finds the replicas that this process belongs to, and connects to them."""

import json
import os
import platform
import sys
from importlib import metadata
from typing import Any

import numpy as np
import tensorflow as tf

import tf_syncnorm as sn
from tf_syncnorm._compat import KERAS_3, keras
from tf_syncnorm._compat.placement import short_name
from tf_syncnorm.backends import launchers
from tf_syncnorm.backends.direct import routes
from tf_syncnorm.backends.strategy.devices import xla_obstacle
from tf_syncnorm.core import choice

# The environment variables that a report shows. Users attach reports to public issues, and other
# variables with the same prefixes may hold secrets, so each is listed by its full name.
_SETTINGS = (
    "CUDA_VISIBLE_DEVICES",
    "HOROVOD_CYCLE_TIME",
    "TF_ENABLE_ONEDNN_OPTS",
    "TF_SYNCNORM_COMPILE",
    "TF_SYNCNORM_DIRECT",
    "TF_SYNCNORM_TIMEOUT",
    "TF_USE_LEGACY_KERAS",
    "TF_XLA_FLAGS",
    "XLA_FLAGS",
)


class Cluster:
    """The replicas of a strategy, which may be one device.

    Attributes:
        size: The number of replicas, in all processes.
        ranks: The replicas of this process.
        compiling_obstacle: Why the layer refuses a step with `jit_compile=True`, or None.
    """

    def __init__(self, strategy: tf.distribute.Strategy, name: str | None = None) -> None:
        self.strategy, self.size = strategy, strategy.num_replicas_in_sync
        self.name = name or (type(strategy).__name__ if self.size > 1 else "One device")
        self.tpu = isinstance(strategy, tf.distribute.TPUStrategy)
        self.ranks: list[int] = []
        strategy.experimental_distribute_values_from_function(
            lambda context: self.ranks.append(context.replica_id_in_sync_group)
        )
        self.devices, self.compiling_obstacle = ["GPU:0" if _gpus() else "CPU:0"], None
        if self.size > 1:
            self.devices = list(map(short_name, strategy.extended.worker_devices))
            self.compiling_obstacle = xla_obstacle(strategy)

    def gather(self, value: Any) -> list[Any]:
        """Every process's `value`, which must suit JSON.

        This uses the engine's own gather, so that it still works if the layers' route is at fault.
        """
        if len(self.ranks) == self.size:
            return [value]
        lines = [json.dumps(value), *[""] * (len(self.ranks) - 1)]
        # The bytes travel as floats, which every collective library can carry.
        codes = [tf.constant(list(f"{line}\n".encode()), tf.float32) for line in lines]
        text = self.strategy.gather(per_replica(self.strategy, codes), 0).numpy().astype(np.uint8)
        return [json.loads(line) for line in text.tobytes().splitlines() if line]

    def facts(self) -> dict[str, Any]:
        """What the report says of this process.

        All processes must call this together, because they find their route by sending messages.
        """
        details = map(tf.config.experimental.get_device_details, _gpus())
        return software() | {
            "replicas": self.ranks,
            "devices": self.devices,
            "gpus": [found.get("device_name", "unknown") for found in details],
            "cores": os.cpu_count(),
            "kernels": choice.describe(self.devices),
            "exchange": routes.find(self.strategy, "auto", None) if self.size > 1 else None,
        }


class _HorovodCluster(Cluster):
    def __init__(self, variable: str) -> None:
        try:
            import horovod.tensorflow as hvd
        except (ImportError, tf.errors.NotFoundError) as error:
            sys.exit(
                f"{variable} says that this process is a rank of a job, but Horovod does not "
                f"load: {error}. Run `python -m tf_syncnorm install-horovod`, or for "
                "MultiWorkerMirroredStrategy, give each process its TF_CONFIG."
            )
        hvd.init()
        if str(hvd.size()) != os.environ[variable]:
            sys.exit(
                f"{variable}={os.environ[variable]}, but Horovod connected {hvd.size()} of those "
                "ranks. Use `horovodrun --gloo`, or put this MPI's `mpicxx` on the PATH and run "
                "`python -m tf_syncnorm install-horovod --replace`."
            )
        if gpus := _gpus():
            tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")
            tf.config.experimental.set_memory_growth(_gpus()[0], True)
        super().__init__(tf.distribute.get_strategy())
        self.hvd, self.size, self.ranks = hvd, hvd.size(), [hvd.rank()]
        self.name = f"Horovod over {'MPI' if hvd.mpi_enabled() else 'Gloo'}"
        if gpus:
            self.name += f" {'with' if hvd.nccl_built() else 'without'} NCCL"
        self.compiling_obstacle = "Horovod cannot all-reduce inside XLA"

    def gather(self, value: Any) -> list[Any]:
        return list(self.hvd.allgather_object(value, name="syncnorm_check"))


def connect(tpu_name: str | None, replicas: int | None) -> Cluster:
    """The TPU, else the job that launched this process, else this machine's devices."""
    if tpu_name is not None:
        return tpu(tpu_name)
    launcher = "TF_CONFIG" if _tasks() else next(filter(_starts_ranks, launchers.SIZES), None)
    if launcher is None:
        return local(replicas or len(_gpus()) or 2)
    if replicas:
        sys.exit(
            f"--replicas is for a process on its own, and {launcher} makes this one part of a "
            f"job: drop one of them. Received: --replicas={replicas}"
        )
    print(f"Found {launcher}. Waiting for every process to run this command.", file=sys.stderr)
    return _workers() if launcher == "TF_CONFIG" else _HorovodCluster(launcher)


def local(replicas: int) -> Cluster:
    names = devices(replicas)
    alone = tf.distribute.get_strategy()
    return Cluster(tf.distribute.MirroredStrategy(names) if replicas > 1 else alone)


def tpu(name: str) -> Cluster:
    try:
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver(name)
        tf.config.experimental_connect_to_cluster(resolver)
        tf.tpu.experimental.initialize_tpu_system(resolver)
    except Exception as error:
        raise RuntimeError(
            f"The TPU {name!r} did not start, for the reason above. On a TPU VM, install "
            "`tensorflow-tpu` in place of `tensorflow`."
        ) from error
    return Cluster(tf.distribute.TPUStrategy(resolver))


def devices(count: int, megabytes: int = 512) -> list[str]:
    """`count` GPUs, which may be parts of one with `megabytes` each; or else logical CPUs."""
    tf.get_logger().setLevel("ERROR")
    gpus = tf.config.list_physical_devices("GPU")
    if len(gpus) >= count:
        for gpu in gpus:  # Other processes may need room too.
            tf.config.experimental.set_memory_growth(gpu, True)
    else:
        whole, *_ = gpus or tf.config.list_physical_devices("CPU")
        part = tf.config.LogicalDeviceConfiguration(megabytes if gpus else None)
        tf.config.set_logical_device_configuration(whole, [part] * count)
    return [f"{'GPU' if gpus else 'CPU'}:{i}" for i in range(count)]


def per_replica(strategy: tf.distribute.Strategy, values: list[Any]) -> Any:
    """`values` as a distributed value, which gives one to each replica of this process."""
    rest = iter(values)
    return strategy.experimental_distribute_values_from_function(lambda _: next(rest))


def software() -> dict[str, Any]:
    """The versions, and the environment variables that change what the layers do."""
    build = tf.sysconfig.get_build_info()
    versions = {
        "tf_syncnorm": sn.__version__,
        "TensorFlow": tf.__version__,
        "Keras": keras.version() if KERAS_3 else "2",
        "Horovod": next((d.version for d in metadata.distributions(name="horovod")), None),
        "CUDA": _gpus() and build.get("cuda_version"),
        "cuDNN": _gpus() and build.get("cudnn_version"),
        "Python": platform.python_version(),
        platform.system(): platform.machine(),
    }
    return {
        "versions": {name: version for name, version in versions.items() if version},
        "environment": {name: os.environ[name] for name in _SETTINGS if name in os.environ},
    }


def _gpus() -> list[tf.config.PhysicalDevice]:
    return list(tf.config.get_visible_devices("GPU"))


def _starts_ranks(variable: str) -> bool:
    """Slurm may set MPI's variable to 1 for a lone process, which needs no Horovod."""
    size = os.environ.get(variable)
    return bool(size) and (size != "1" or variable == "HOROVOD_SIZE")


def _tasks() -> list[str]:
    """The kinds of task in TF_CONFIG's cluster."""
    config = os.environ.get("TF_CONFIG") or "{}"
    try:
        return list(json.loads(config).get("cluster", ()))
    except (ValueError, AttributeError, TypeError):
        sys.exit(f"TF_CONFIG must be a JSON object, or unset. Received: TF_CONFIG={config!r}")


def _workers() -> Cluster:
    own = tf.distribute.cluster_resolver.TFConfigClusterResolver().task_type
    if "ps" in _tasks() or own not in ("chief", "worker"):
        sys.exit(
            "Run the check on the chief and the workers, in a cluster with no parameter server. "
            f"Received: TF_CONFIG with the task type {own!r}, in a cluster of {_tasks()}"
        )
    kinds = tf.distribute.experimental.CommunicationImplementation
    options = tf.distribute.experimental.CommunicationOptions(
        implementation=kinds.NCCL if _gpus() else kinds.AUTO
    )
    strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
    return Cluster(strategy, "MultiWorkerMirroredStrategy")
