"""Chooses between training and inference, and runs one training call of batch norm layers."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm import backends
from tf_syncnorm._compat import stack, tracing
from tf_syncnorm._compat.tracing import building
from tf_syncnorm._compat.weights import tf_variable
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.core import choice, passes
from tf_syncnorm.layers import moving, renorm, stock_training
from tf_syncnorm.layers.shards import LayerCall, Shard, sync_settings


def by_flag(training: Any, train: Callable[[], Any], infer: Callable[[], Any]) -> Any:
    """`train()` or `infer()`, by a flag that may be a tensor."""
    if training is None or building():
        return infer()
    known = tf.get_static_value(training)
    if known is None:
        return tf.cond(tf.cast(training, tf.bool), train, infer)
    return train() if known else infer()


def train(calls: Sequence[LayerCall]) -> list[Any]:
    """The outputs of one layer, or of several that have one route and use no `renorm`."""
    shards, first = [Shard(*call) for call in calls], calls[0].layer
    replicas, repeated = _replicas(shards), stack.recomputing()
    if getattr(first, "renorm", False):
        if repeated:
            raise ValueError(
                f"'{first.name}' cannot use `renorm=True` under `tf.recompute_grad`: the second "
                "pass would see updated statistics and give wrong gradients. Use `sn.Recompute`."
            )
        settle(first)
    # A session would not run the updates of that form, which no output needs.
    in_function = tf.compat.v1.executing_eagerly_outside_functions() or tracing.saving()
    if type(replicas) is passes.ReplicaSet and choice.exportable() and in_function and not repeated:
        return [stock_training.train(shard, for_file=tracing.saving()) for shard in shards]
    return _run(shards, replicas, repeated)


def _replicas(shards: Sequence[Shard]) -> passes.ReplicaSet:
    """The replicas that share their statistics in this call."""
    first = shards[0].layer
    if not first.synchronized:
        return passes.ReplicaSet()
    # Outside `strategy.run`, a graph that takes no gradients may be a model for a file.
    serving = not (tf.executing_eagerly() or tracing.under_tape() or _among_replicas())
    if serving and tracing.saving():
        return passes.ReplicaSet()  # The file must load without our backends.
    try:
        caller = Caller.joint([shard.caller(shard.layer._identity) for shard in shards])
        replicas = backends.resolve(*sync_settings(first), caller)
        for layer in (shard.layer for shard in shards):
            backends.strategy.check_variable(tf_variable(layer.moving_mean), layer.name)
        return replicas
    except (ImportError, RuntimeError, ValueError) as error:
        if not (serving and tf.inside_function()) or tracing.in_xla():
            raise
        # Before Keras exports a model, it traces it once only to find its variables.
        # So this fails only if it runs. The op would escape quotes.
        failure = tf.raw_ops.Assert(condition=False, data=[str(error).replace("'", "`")])
        with tf.control_dependencies([failure]):
            for shard in shards:
                shard.maps = tuple(map(tf.identity, shard.maps))
        return passes.ReplicaSet()


def _among_replicas() -> bool:
    replica = tf.distribute.get_replica_context()
    return replica is not None and replica.num_replicas_in_sync > 1


def _run(shards: Sequence[Shard], replicas: passes.ReplicaSet, repeated: bool) -> list[Any]:
    if getattr(shards[0].layer, "renorm", False):
        return [renorm.train(shards[0], replicas)]
    norms = [shard.norm() for shard in shards]
    if repeated:
        results = passes.run(norms, replicas)
    else:
        trackers = [moving.mean_and_variance(shard.layer) for shard in shards]
        results = moving.track(norms, trackers, replicas)
    return [shard.output(found.ys) for shard, found in zip(shards, results, strict=True)]


def settle(layer: Any) -> None:
    """Before the moving statistics are read: an earlier call may have put off their update."""
    backends.local_groups.settle(only_for=layer._identity)
