"""Runs a case forward and backward on a cluster, in each way that a training step can run."""

import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm._commands.cases import Case, assert_close, cases, moving_statistics
from tf_syncnorm._commands.clusters import Cluster, per_replica
from tf_syncnorm._compat.weights import copies

# Every case in every mode would take long. So by default, the cases in COMPACT run in the first
# mode, which is how `fit` traces a step, and only those in CORE run in the others.
CORE = {"images", "uneven_images", "last_replica_empty", "mask_far_from_zero", "group_norm"}
COMPACT = CORE | {"nan", "channels_first", "float16", "bfloat16", "float64", "groups_of_1"}


def select(cluster: Cluster, only: str | None) -> dict[str, list[Case]]:
    """For each mode, the cases with `only` in their name, or the compact set if it is None."""
    known = [case for case in cases(cluster.size) if not (cluster.tpu and case.dtype == "float64")]
    if only is None:
        first, *rest = modes(cluster)
        names = {first: COMPACT} | dict.fromkeys(rest, CORE)
        return {mode: [case for case in known if case.name in names[mode]] for mode in names}
    if chosen := [case for case in known if only in case.name]:
        return dict.fromkeys(modes(cluster), chosen)
    listed = ", ".join(case.name for case in known)
    sys.exit(f"--only matches no case. There are: {listed}. Received: --only={only!r}")


def modes(cluster: Cluster) -> list[str]:
    """The ways in which a step can run on `cluster`. The "unknown" ones hide sizes from a trace."""
    if cluster.tpu:  # Its step is always compiled, and uneven shards are padded.
        return ["tf.function"]
    compiled = [] if cluster.compiling_obstacle else ["jit_compile"]
    return ["unknown batch", "unknown sizes", "tf.function", "eager", *compiled]


def train(layer: Any, x: tf.Tensor, dy: tf.Tensor, mask: Any = None) -> dict[str, tf.Tensor]:
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True, mask=mask)
    dx, dweights = tape.gradient(y, [x, layer.trainable_weights], dy)
    dgamma, dbeta = (tf.concat(parts, 0) for parts in dweights)
    return {"y": y, "dx": dx, "dgamma": dgamma, "dbeta": dbeta}


def hide_sizes(x: tf.Tensor, channel_axis: Any, axes: list[int] | None = None) -> tf.Tensor:
    """`x` as `fit` traces it: without the sizes of `axes`, or of any but the channels."""
    (channel,) = np.ravel(channel_axis) % x.shape.rank
    shape = [n if a == channel or (axes and a not in axes) else None for a, n in enumerate(x.shape)]
    return tf.compat.v1.placeholder_with_default(x, shape)


def faults(cluster: Cluster, case: Case, mode: str) -> Iterator[str]:
    """One line for each replica of this process that gives a wrong value."""
    strategy = cluster.strategy
    with strategy.scope():
        layer = case.layer()

    @tf.autograph.experimental.do_not_convert
    def step(*inputs: tf.Tensor) -> dict[str, tf.Tensor]:
        x, dy, *mask = map(tf.identity, inputs)
        if mode.startswith("unknown"):
            axes = [0] if mode == "unknown batch" else None
            x, dy = (hide_sizes(tensor, case.axis, axes) for tensor in (x, dy))
        return train(layer, x, dy, *mask)

    def run(inputs: Any) -> Any:
        replica = tf.function(step, jit_compile=True) if mode == "jit_compile" else step
        return strategy.run(replica, inputs)

    inputs = per_replica(strategy, [case.inputs(rank) for rank in cluster.ranks])
    results = (run if mode == "eager" else tf.function(run, autograph=False))(inputs)
    moving = moving_statistics(layer, lambda weight: np.array([c.numpy() for c in copies(weight)]))
    expected = case.expected()
    for index, result in enumerate(strategy.experimental_local_results(results)):
        result |= {name: moving[name][index] for name in moving}
        rank = cluster.ranks[index]
        try:
            assert_close(result, expected[rank], case.dtype, f"replica {rank}:")
        except AssertionError as fault:
            yield str(fault)
