"""Runs a model over data to learn what its batch norm layers see, and changes nothing."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm import backends
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat import stack
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.core import passes
from tf_syncnorm.layers import private_tfmot
from tf_syncnorm.layers.shards import Shard, uses_batch
from tf_syncnorm.model_tools.shared import (
    batches,
    private_calls,
    private_fitting,
    probing,
    tree,
    variables,
)
from tf_syncnorm.model_tools.shared.job import Job
from tf_syncnorm.model_tools.shared.private_inlining import inlined_functions
from tf_syncnorm.model_tools.shared.tally import Tally, pool

# The user's way to run a model on one batch.
Function = Callable[[Any], Any]
# For each call on each local replica: the layer's index, which of its calls, and the moments.
Measurements = list[tuple[int, int, np.ndarray]]


class Forward:
    """Measures the inputs of `layers`, any number of times, with one trace."""

    tool: str

    def __init__(
        self, model: Layer, found: tree.Found, layers: list[Layer], function: Function | None
    ) -> None:
        for layer in filter(uses_batch, layers):
            if getattr(layer, "virtual_batch_size", None):
                raise ValueError(
                    f"'{layer.name}' uses `virtual_batch_size`: freeze it, or drop that."
                )
        self.model, self.found, self.layers = model, found, layers
        self.function = None if function is None else private_calls.as_in_fit(function)
        self.strategy = compat.strategy_of(model)
        self.replica = threading.local()
        # A TPU runs nothing eagerly. Nor can it pad a batch whose size is known on only some
        # replicas, which is what `reduce_retracing` makes of a short one.
        self.tpu = isinstance(self.strategy, backends.tpu.TPU_STRATEGIES)
        self.traced = tf.function(self._step, autograph=False, reduce_retracing=not self.tpu)
        self.eager = bool(getattr(model, "run_eagerly", False))

    def measure(self, job: Job, source: batches.Source, verbose: int) -> list[Tally]:
        """Each layer's inputs, over the data of all processes."""
        tallies = [Tally(layer) for layer in self.layers]
        with contextlib.ExitStack() as exits:
            self.intercept(exits)
            for x, counted in source.read(self.model, job, verbose):
                calls = [
                    (index, call_number, np.asarray(moments))
                    for replica in self.run_step(x, counted)
                    for index, own in replica.items()
                    for call_number, moments in enumerate(own)
                ]
                for index, _, moments in calls:
                    tallies[index].add(moments)
                self.after_batch(job, calls)
        pool(tallies, job)
        return tallies

    def after_batch(self, job: Job, calls: Measurements) -> None:
        """For a subclass. All processes come here together, even one whose data has ended."""

    def intercept(self, exits: contextlib.ExitStack) -> None:
        """Makes the batch norms train and the rest infer, until `exits` undoes every change."""
        training = list(filter(uses_batch, self.layers))
        holders = {holder for layer in training for path in self.found[layer] for holder in path}
        # The toolkit's wrappers prune and quantise as in inference. Their norm still trains.
        holders -= set(filter(private_tfmot.is_wrapper, holders))
        exits.callback(variables.snapshot(variables.untrained(self.found)))
        if self.function:
            exits.enter_context(_not_training(self.model))
        exits.callback(private_calls.clear_losses, self.model)
        for layer in training:
            exits.enter_context(probing.instead_of_training(layer, self._normalize))
        for layer in self.found.keys() - holders:
            exits.enter_context(probing.around(layer, probing.as_in_inference))
            # A `Parallel` trains its layers without calling them.
            if getattr(layer, "frozen_statistics", None) is False:
                exits.callback(setattr, layer, "frozen_statistics", False)
                layer.frozen_statistics = True

    def run_step(self, x: Any, counted: bool) -> Any:
        """What `_step` returns, from a trace where there can be one."""
        if self.tpu:
            return self.traced(x, counted)
        if not self.eager:
            try:
                return self.traced(x, counted)
            except tf.errors.OpError:
                raise
            except Exception:
                # Nothing has run yet. Moments cannot leave a `tf.cond` or a `tf.while_loop`,
                # and any fault that is not one of tracing will come up again.
                self.eager = True
        return self._step(x, counted)

    def _step(self, x: Any, counted: bool) -> Any:
        """Each local replica's {layer's index: moments of each call}."""

        @tf.autograph.experimental.do_not_convert
        def replica(x: Any) -> dict[int, list[tf.Tensor]]:
            self.replica.counted, self.replica.moments = counted, {}
            self.replica.graph = tf.compat.v1.get_default_graph()
            with probing.already_built(self.model, not self.function), inlined_functions():
                if self.function:
                    self.function(x)
                else:
                    self.model(x, training=True)
            return self.replica.moments

        return self.strategy.experimental_local_results(self.strategy.run(replica, (x,)))

    def _normalize(self, layer: Layer, inputs: Any, mask: Any, shortcut: Any = None) -> Any:
        if obstacle := self.obstacle(layer):
            raise ValueError(obstacle)
        shard = self.shard(layer, inputs, mask, shortcut)
        name = f"{self.tool}'s layer {self.layers.index(layer)}"
        y, moments = shard.normalize(
            shard.replica_set(name) if layer.synchronized else passes.ReplicaSet()
        )
        # Every replica of a group reports the group's moments. All elements are then counted
        # equally often, which leaves their mean and variance as they are.
        self.record(shard, moments)
        return y

    def shard(self, layer: Layer, inputs: Any, mask: Any, shortcut: Any = None) -> Shard:
        shard = Shard(layer, inputs, mask, shortcut)
        if not self.replica.counted or private_calls.only_for_shapes():
            shard.mask_out()
        return shard

    def record(self, shard: Shard, moments: tf.Tensor) -> None:
        self.replica.moments.setdefault(self.layers.index(shard.layer), []).append(moments)

    def obstacle(self, layer: Layer) -> str | None:
        """Why the moments of the present call cannot leave the step."""
        cannot = f"`{self.tool}` cannot count what '{layer.name}' sees inside"
        if stack.vectorizing():
            return f"{cannot} `tf.vectorized_map`: use `tf.map_fn` there, or freeze the layer."
        if self.tpu and tf.compat.v1.get_default_graph() is not self.replica.graph:
            return (
                f"On a TPU, {cannot} `tf.cond` or `tf.while_loop`: use Python control flow "
                "(`unroll=True` on an RNN), or freeze the layer."
            )
        return None


def check_function(model: Layer, forward: Any) -> None:
    if forward is None and not private_calls.has_call(model):
        raise ValueError(
            f"'{model.name}' has no `call`. Pass `forward`, a function that runs its parts on one "
            "batch with `training=True`. Received: forward=None"
        )
    if not (forward is None or callable(forward)):
        raise TypeError(f"`forward` must be a function of one batch. Received: forward={forward!r}")


@contextlib.contextmanager
def _not_training(model: Layer) -> Iterator[None]:
    before, restore = (
        variables.checksum(model),
        variables.snapshot(private_fitting.variables(model)),
    )
    try:
        yield
        if variables.checksum(model) != before:
            raise ValueError(
                f"`forward` changed the trainable weights of '{model.name}', as `train_step` does. "
                "They have been put back. Pass a function that only calls the model's parts."
            )
    finally:
        restore()
