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
    """`train()` or `infer()`, by a `training` flag that may be a tensor.

    Keras sometimes calls a layer only to learn its output's shape. Such a call always infers,
    because the other replicas would not be there to answer a collective.
    """
    known = False if training is None else tf.get_static_value(training)
    if (known is not None and not known) or building():
        return infer()
    return tf.cond(tf.cast(training, tf.bool), train, infer) if known is None else train()


def train(calls: Sequence[LayerCall]) -> list[Any]:
    """The training outputs of one layer, or of several that share a message and use no `renorm`."""
    tracing.require_answers()
    shards, first = [Shard(*call) for call in calls], calls[0].layer
    replicas, repeated = _replicas(shards), stack.recomputing()
    if getattr(first, "renorm", False):
        if repeated:
            raise ValueError(
                f"'{first.name}' cannot use `renorm=True` under `tf.recompute_grad`: the second "
                "pass would see updated statistics and give wrong gradients. Use `sn.Recompute`."
            )
        # Renorm reads its running averages in training too, so they must be up to date.
        settle(first)
    # A call on one device, in a graph that may be exported, gets the ops of `stock_training`. A
    # TensorFlow 1 graph is the exception. No output depends on the updates of that form, and a
    # session runs only the ops that its outputs need, so the statistics would never move.
    in_function = tf.compat.v1.executing_eagerly_outside_functions() or tracing.saving()
    if type(replicas) is passes.ReplicaSet and choice.exportable() and in_function and not repeated:
        return [stock_training.train(shard, for_file=tracing.saving()) for shard in shards]
    return _run(shards, replicas, repeated)


def _replicas(shards: Sequence[Shard]) -> passes.ReplicaSet:
    """The replicas that share their statistics in this call."""
    first = shards[0].layer
    if not first.synchronized:
        return passes.ReplicaSet()
    # A graph that takes no gradients and has no other replicas may be meant for serving.
    serving = not (tf.executing_eagerly() or tracing.under_tape() or _among_replicas())
    if serving and tracing.saving():
        # A saved model must load and run where our backends are not installed.
        return passes.ReplicaSet()
    try:
        caller = Caller.joint([shard.caller(shard.layer._identity) for shard in shards])
        replicas = backends.resolve(*sync_settings(first), caller)
        for layer in (shard.layer for shard in shards):
            backends.strategy.check_variable(tf_variable(layer.moving_mean), layer.name)
        return replicas
    except (ImportError, RuntimeError, ValueError) as error:
        if not (serving and tf.inside_function()) or tracing.in_xla():
            raise
        # The backend cannot be used here, which does not matter if this graph never runs. Before
        # Keras exports a model, it traces it once, outside `tf.saved_model.save`, only to find its
        # variables (keras/src/export/saved_model_export_archive.py, `_filter_and_track_resources`).
        # To raise now would make that export fail. So the error goes into the graph, and is raised
        # only if the graph runs. XLA would drop the assertion, which is why we raise at once there.
        # `Assert` prints its data with a backslash before each quote, so we use backticks.
        failure = tf.raw_ops.Assert(condition=False, data=[str(error).replace("'", "`")])
        with tf.control_dependencies([failure]):
            for shard in shards:
                shard.maps = tuple(map(tf.identity, shard.maps))
        return passes.ReplicaSet()


def _among_replicas() -> bool:
    replica = tf.distribute.get_replica_context()
    return replica is not None and replica.num_replicas_in_sync > 1


def _run(shards: Sequence[Shard], replicas: passes.ReplicaSet, repeated: bool) -> list[Any]:
    """Runs the training pass among `replicas`.

    `repeated` says that `tf.recompute_grad` is running this call for the second time. The first run
    has moved the statistics, so this one must not.
    """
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
    """Makes any update of the layer's moving statistics that an earlier call has put off.

    Replica groups put that update off until the end of the step (see `backends.local_groups`). Code
    that reads the statistics within the step would see stale ones, and so must call this first.
    """
    backends.local_groups.settle(only_for=layer._identity)
