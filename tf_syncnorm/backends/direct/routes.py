"""Tells a user which route the messages take, and why."""

from typing import Any

import tensorflow as tf

from tf_syncnorm import backends
from tf_syncnorm.backends.direct import gpus
from tf_syncnorm.backends.direct.links import Route
from tf_syncnorm.backends.direct.routers import Router
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.strategy import devices, in_process
from tf_syncnorm.backends.transport import Registered
from tf_syncnorm.core.passes import ReplicaSet

DIRECT, ALL_REDUCE = "direct", "all-reduce"
Verdict = tuple[str, str]


def find(distribution: tf.distribute.Strategy, backend: str, per_group: int | None) -> Verdict:
    """`DIRECT` or `ALL_REDUCE` for a traced step, and a sentence. Every process must call this."""
    if backends.engine_for(backend, distribution) is backends.Engine.TPU:
        return ALL_REDUCE, "A TPU adds the messages over its own links."
    found: list[ReplicaSet] = []

    def replica() -> list[tf.Tensor]:
        replicas = backends.resolve(backend, per_group, Caller("check", "route", tf.float32, 1))
        found.append(replicas)
        # Processes take two messages to agree on their route.
        return [replicas.all_sum_vector(tf.ones(1)) for _ in range(2)]

    unconverted = tf.autograph.experimental.do_not_convert(replica)
    tf.function(lambda: distribution.run(unconverted), autograph=False)()
    return describe(found[0])


def describe(replicas: Any) -> Verdict:
    """For the `ReplicaSet` of a call that has run."""
    transport = replicas.transport
    if isinstance(transport, Registered):
        return ALL_REDUCE, "The backend's own `all_sum` adds the messages."
    if isinstance(transport, in_process.InProcess):
        return _in_process(transport)
    if transport.router is None:
        return ALL_REDUCE, "The strategy's `cross_device_ops` add the messages."
    return _between_processes(transport.router)


def _in_process(transport: in_process.InProcess) -> Verdict:
    distribution = transport.context.strategy
    if (obstacle := gpus.obstacle(transport.devices)) is None:
        return (
            DIRECT,
            "The GPUs add their messages on their own streams, and no host waits for one.",
        )
    if transport.size < distribution.num_replicas_in_sync or devices.shares_memory(distribution):
        return DIRECT, "The replicas lie in one process, which adds their messages itself."
    return ALL_REDUCE, f"The strategy's all-reduce adds the messages of its GPUs. {obstacle}"


def _between_processes(router: Router) -> Verdict:
    if isinstance(router.link, str):
        return ALL_REDUCE, router.link
    if router.link.route is not Route.DIRECT:
        return ALL_REDUCE, router.link.refusal
    who = (
        "The processes" if router.place.size == router.place.replicas else "Each group's processes"
    )
    return DIRECT, f"{who} add their messages in shared memory."
