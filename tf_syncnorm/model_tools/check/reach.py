"""Counts the replicas that a batch norm reaches, over its own route, and says why they are few.

A layer's settings say only what it is meant to do. So we send a real message the way that the layer
would, with one value from each replica, and see how many the statistics cover.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import tensorflow as tf

from tf_syncnorm import backends
from tf_syncnorm._compat.models import Layer
from tf_syncnorm._compat.weights import owner_of, tf_variable
from tf_syncnorm.backends import launchers
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.core import passes
from tf_syncnorm.core.seam import Norm
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.shards import sync_settings
from tf_syncnorm.model_tools.check import cures
from tf_syncnorm.model_tools.convert import subclasses
from tf_syncnorm.model_tools.shared import private_stock_norms, tree
from tf_syncnorm.model_tools.shared.job import Job, strategy_name


class Reach(NamedTuple):
    """What a probe of one layer found.

    Attributes:
        replicas: The fewest replicas that any replica's statistics cover, or None if not known.
        backend: What carried the message, in the user's words, if it reached another replica.
        error: The error that the probe raised, which training would raise too.
    """

    replicas: int | None
    backend: str | None = None
    error: str | None = None


def asks_for_sync(layer: Layer) -> bool:
    """Whether `layer` is meant to be synchronised, by its setting or by being Horovod's own."""
    theirs = backends.horovod.own_layer()
    return bool(layer.synchronized or (theirs and isinstance(layer, theirs)))


def _has_own_moments(layer: Layer) -> bool:
    """Whether a subclass replaces the stock layer's statistics, as it may to share them."""
    replaced = subclasses.own_names(layer) & private_stock_norms.statistics_methods()
    return bool(replaced) and not isinstance(layer, BatchNormalization)


def opaque(layer: Layer) -> bool:
    """Whether a subclass's `call` may compute statistics in a way that cannot be probed."""
    if isinstance(layer, BatchNormalization) or _has_own_moments(layer):
        return False
    return "call" in subclasses.own_names(layer) and bool(cures.refusal(layer))


class Prober:
    """Finds the `Reach` of each layer that it is called on.

    A probe costs a trace and a collective. So it is made once for all layers that take the same
    route.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        # Whether the job has more than one replica, within reach or not.
        self.several = job.size > 1 or launchers.announced()[1] > 1
        self.known: dict[tuple[Any, ...], Reach] = {}

    def __call__(self, layer: Layer, masked: bool = False) -> Reach:
        if opaque(layer):
            return Reach(None if self.several else 1)
        # Keras 2's fused kernel computes the statistics itself, and never calls a subclass's
        # methods.
        own = _has_own_moments(layer) and not getattr(layer, "fused", False)
        if not (own or asks_for_sync(layer)):
            return Reach(1)
        if not layer.built:
            return Reach(None)
        key: tuple[Any, ...]
        if isinstance(layer, BatchNormalization):
            owner = owner_of(layer.moving_mean)
            key = layer.backend, layer.replicas_per_group, _dtype(layer), owner
        else:
            masked = masked or private_stock_norms.gets_mask(layer)
            key = type(layer) if asks_for_sync(layer) else layer, masked
        if key not in self.known:
            self.known[key] = self._measure(layer, masked)
        return self.known[key]

    def state(self, layer: Layer, reach: Reach) -> str:
        """The layer's state in the report. With one replica, it goes by the layer's setting."""
        alone = reach.replicas == 1 and self.several
        asked = asks_for_sync(layer) and not (alone or opaque(layer))
        return "synchronised" if asked or (reach.replicas or 0) > 1 else "local"

    def _measure(self, layer: Layer, masked: bool) -> Reach:
        """Runs `_count` on every replica, and takes the least of their answers."""
        strategy, ranks = self.job.strategy, iter(self.job.ranks)
        first = strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant(float(next(ranks) == 0))
        )
        replica = tf.autograph.experimental.do_not_convert(lambda x: _count(layer, x, masked))
        step = tf.function(lambda: strategy.run(replica, (first,)), autograph=False)
        try:
            traced = step.get_concrete_function()
        except (RuntimeError, ValueError, ImportError) as error:
            return Reach(None, error=str(error))
        own = [[float(n)] for n in strategy.experimental_local_results(traced())]
        fewest = self.job.gather(own, "reach").min() if self.job.heard.all() else min(own)[0]
        return Reach(round(fewest), _backend(layer, strategy) if fewest > 1 else None)


def _count(layer: Layer, first: tf.Tensor, masked: bool) -> tf.Tensor:
    """The number of replicas that this replica's statistics cover.

    Each replica has one value, `first`, which is 1 on replica 0 and 0 on the others. Our pass
    returns the count itself. Any other layer gives only a mean, which over n replicas is 1 / n.
    """
    value = tf.identity(first)
    if not isinstance(layer, BatchNormalization):
        mean = private_stock_norms.batch_mean(layer, value, masked)
        return tf.maximum(tf.math.reciprocal_no_nan(mean), 1.0)
    # The backends keep track of a layer's calls by its identity. A probe under that identity would
    # count as the layer's first use, and so disturb the training that follows.
    caller = Caller(layer.name, "check's count", _dtype(layer), 1)
    replicas = backends.resolve(*sync_settings(layer), caller)
    backends.strategy.check_variable(tf_variable(layer.moving_mean), layer.name)
    x = tf.reshape(tf.cast(value, caller.dtype), [1, 1])
    (found,) = passes.run([Norm([x], [None], (1,), epsilon=1.0)], replicas)
    return found.moments[0, 0]


def _dtype(layer: Layer) -> Any:
    return tf.float64 if layer.compute_dtype == "float64" else tf.float32


def _backend(layer: Layer, strategy: tf.distribute.Strategy) -> str:
    """What carries the layer's messages, in the words of the report."""
    if not asks_for_sync(layer):
        return "its own"
    named = getattr(layer, "backend", "strategy") if layer.synchronized else "horovod"
    engine = backends.engine_for(named, strategy if layer.synchronized else None)
    names = {backends.Engine.REGISTERED: named, backends.Engine.HOROVOD: "Horovod"}
    return names.get(engine, strategy_name(strategy))


def findings(job: Job, found: tree.Found, reached: dict[Layer, Reach]) -> Iterator[str]:
    """One for each reason why layers reach fewer replicas than they should."""
    refused, short = defaultdict(list), defaultdict(list)
    for layer, reach in reached.items():
        wanted = getattr(layer, "replicas_per_group", None) or job.size
        if reach.error:
            refused[reach.error].append(layer)
        elif job.size > 1 and reach.replicas != max(wanted, 2) and (reach.replicas or layer.built):
            short[reach.replicas, _cause(job, found, layer)].append(layer)
    for error, layers in refused.items():
        why = cures.narrowed(error, found, layers)
        yield f"Training would fail in {tree.named(found, layers)}. {why}"
    for (n, cause), layers in short.items():
        what = {None: "may be local", 1: "are local"}.get(n, f"are limited to {n} replicas")
        names = tree.named(found, layers)
        cure = cause.replace("{call}", cures.sync_call(found, layers, job.backend))
        yield f"The job has {job.size} replicas, but these layers {what}: {names}. {cure}"


def _cause(job: Job, found: tree.Found, layer: Layer) -> str:
    """Why `layer` reaches too few replicas, and the cure. The caller fills in any "{call}"."""
    if refusal := cures.obstacle(job, found, layer):
        return f"`convert` cannot synchronise them. {refusal}"
    ours = isinstance(layer, BatchNormalization)
    backend = getattr(layer, "backend", "auto")
    if ours and layer.synchronized and layer.replicas_per_group != 1:
        if backend not in backends.BUILT_IN and backend == job.backend:
            return f"The `all_sum` of backend {backend!r} must add the tensors of all its replicas."
        if job.name == "Horovod" and len(job.ranks) > 1:
            return (
                "Start one Horovod rank for each device, with no strategy, and use backend='auto'."
            )
        cause = f"Their backend, {backend!r}, does not span the job."
    elif ours:
        setting = "replicas_per_group=1" if layer.synchronized else "synchronized=False"
        cause = f"They have `{setting}`. If you chose that, ignore this."
    elif asks_for_sync(layer):
        cause = (
            "Keras's own `synchronized=True` works only under a `tf.distribute` strategy, and on "
            "Keras 3 only without a mask."
        )
    else:
        cause = "Keras's own layer uses the statistics of one replica."
    return f"{cause} To synchronise them, call {{call}}."
