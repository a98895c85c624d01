"""Forks ranks from a process that has imported TensorFlow but not started its runtime.

The import costs more than most jobs, and this way it is paid once.
"""

import contextlib
import ctypes
import json
import multiprocessing
import os
import socket
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tensorflow as tf

Job = Callable[[int], object]
Wait = Callable[[list[Any]], None]
Cluster = dict[str, list[str]]


def split_cpu(count: int) -> None:
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * count
    )


def _start(environments: list[dict[str, Any]], job: Job, machines: int = 1) -> list[Any]:
    """A process for each environment; or with several `machines`, one for each run of those."""

    def main(rank: int) -> None:
        os.environ.update({key: str(value) for key, value in environments[rank].items()})
        job(rank)

    def machine(index: int) -> None:
        each = len(environments) // machines
        _as_a_machine(lambda: join(_fork(main, range(index * each, (index + 1) * each))))

    return (
        _fork(main, range(len(environments))) if machines == 1 else _fork(machine, range(machines))
    )


def _fork(job: Job, numbers: range) -> list[Any]:
    processes = [
        multiprocessing.get_context("fork").Process(target=job, args=(n,)) for n in numbers
    ]
    for process in processes:
        process.start()
    return processes


def _as_a_machine(run: Callable[[], None]) -> None:
    """Runs `run` with its own processes, /proc and /dev/shm, as in a container on our loopback."""
    new_mounts, new_users, new_processes = 0x20000, 0x10000000, 0x20000000
    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None, use_errno=True).unshare(new_mounts | new_users | new_processes):
        raise OSError(ctypes.get_errno(), "This user may not make namespaces.")
    for file, text in {
        "setgroups": "deny",
        "uid_map": f"0 {user} 1",
        "gid_map": f"0 {group} 1",
    }.items():
        Path("/proc/self", file).write_text(text)

    def first_process(_: int) -> None:
        subprocess.run(["mount", "-t", "proc", "proc", "/proc"], check=True)
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"], check=True)
        run()

    join(_fork(first_process, range(1)))


def join(ranks: list[Any]) -> None:
    for process in ranks:
        process.join()
    assert not any(process.exitcode for process in ranks), ranks


def join_the_first(ranks: list[Any]) -> None:
    """For jobs whose other ranks would never end."""
    ranks[0].join()
    for process in ranks[1:]:
        process.kill()
        process.join()


def horovod(size: int, job: Job, wait: Wait = join, machines: int = 1, **settings: object) -> None:
    """Runs `job(rank)` on Gloo ranks, in the environment that `horovodrun` would give them."""
    import horovod.tensorflow  # noqa: F401 (for the ranks to inherit)
    from horovod.runner.common.util.hosts import get_host_assignments, parse_hosts
    from horovod.runner.gloo_run import create_run_env_vars, create_slot_env_vars
    from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

    hosts = ",".join(f"127.0.0.{1 + index}:{size // machines}" for index in range(machines))
    slots = get_host_assignments(parse_hosts(hosts), size)
    with RendezvousHTTPServer(("127.0.0.1", 0), RendezvousHandler, False) as server:
        server.init(slots)
        shared = create_run_env_vars("127.0.0.1", ["lo"], server.server_port) | settings
        ranks = _start([shared | create_slot_env_vars(slot) for slot in slots], job, machines)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        wait(ranks)
        server.shutdown()


def addresses(count: int) -> list[str]:
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{s.getsockname()[1]}" for s in sockets]


def cluster(jobs: Cluster, job: Job, wait: Wait = join, machines: int = 1) -> None:
    """Runs `job(index)` in one process for each task, with its TF_CONFIG."""
    tasks = [{"type": kind, "index": i} for kind in jobs for i in range(len(jobs[kind]))]
    configs = [{"TF_CONFIG": json.dumps({"cluster": jobs, "task": task})} for task in tasks]
    wait(_start(configs, job, machines))


def with_views(clusters: list[Cluster], job: Job, wait: Wait = join) -> None:
    """Runs `job(index)` on workers that each have addresses of their own for the cluster."""
    configs = [
        {"cluster": c, "task": {"type": "worker", "index": i}} for i, c in enumerate(clusters)
    ]
    wait(_start([{"TF_CONFIG": json.dumps(config)} for config in configs], job))


def workers(size: int, job: Job, wait: Wait = join, machines: int = 1) -> None:
    cluster({"worker": addresses(size)}, job, wait, machines)


def multi_worker_strategy(devices: int, timeout: float) -> tf.distribute.Strategy:
    """TensorFlow gives a worker all its GPUs but only one CPU, so name the CPUs for it."""
    from tensorflow.python.distribute.collective_all_reduce_strategy import (
        CollectiveAllReduceExtended,
    )

    if devices > 1:
        split_cpu(devices)
        CollectiveAllReduceExtended._initialize_local_devices = lambda _, resolver, worker: (
            tuple(f"{worker}/device:CPU:{i}" for i in range(devices)),
            "CPU",
        )
    os.environ["TF_SYNCNORM_TIMEOUT"] = str(timeout)
    return tf.distribute.MultiWorkerMirroredStrategy()
