"""Runs a model over data to learn what its batch norm layers see, and changes nothing.

`recalibrate` and `check` both build on this. The batch norms normalise with each batch's
statistics, so that later layers get the inputs that they get in training. All other layers run as
in inference, so dropout is off. Each norm hands out its moments, and the host adds them up.
"""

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
# An entry for each call of a layer on a local replica: the layer's index, the number of that call
# among the layer's calls in the step, and the moments of its input.
Measurements = list[tuple[int, int, np.ndarray]]


class Forward:
    """Measures the inputs of `layers`, any number of times, with one trace.

    Attributes:
        tool: The name of the tool, for errors. Each subclass sets it.
        function: The user's `forward`, which runs in place of the model's `call`, or None.
        replica: The state of the step that a replica is running. Each replica has its own thread.
        eager: Whether steps run eagerly, by the model's wish or because tracing has failed.
    """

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
        # A TPU runs nothing eagerly, so it has no fallback if tracing fails. It also needs exact
        # shapes. After a short last batch, `reduce_retracing` would leave the batch size known on
        # some replicas and unknown on others, and a TPU cannot pad such a batch.
        self.tpu = isinstance(self.strategy, backends.tpu.TPU_STRATEGIES)
        self.traced = tf.function(self._step, autograph=False, reduce_retracing=not self.tpu)
        self.eager = bool(getattr(model, "run_eagerly", False))

    def measure(self, job: Job, source: batches.Source, verbose: int) -> list[Tally]:
        """The moments of each layer's inputs, over the data of all processes."""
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
        # The model is called with `training=True`. The layers on the way to a norm must pass that
        # on, and all others are made to infer.
        holders = {holder for layer in training for path in self.found[layer] for holder in path}
        # The Model Optimization Toolkit's wrappers would update their pruning masks and ranges in
        # training, so they infer too. The norm inside one still trains: see
        # `private_tfmot.training_flag`.
        holders -= set(filter(private_tfmot.is_wrapper, holders))
        exits.callback(variables.snapshot(variables.untrained(self.found)))
        if self.function:
            exits.enter_context(_not_training(self.model))
        exits.callback(private_calls.clear_losses, self.model)
        for layer in training:
            exits.enter_context(probing.instead_of_training(layer, self._normalize))
        for layer in self.found.keys() - holders:
            exits.enter_context(probing.around(layer, probing.as_in_inference))
            # A `Parallel` trains its layers without going through their `call`, where the wrapper
            # above would stop them. So a norm that must not train is frozen as well.
            if getattr(layer, "frozen_statistics", None) is False:
                exits.callback(setattr, layer, "frozen_statistics", False)
                layer.frozen_statistics = True

    def run_step(self, x: Any, counted: bool) -> Any:
        """Runs `_step` on one batch, traced if possible. `counted` is as `Source.read` gives it."""
        if self.tpu:
            return self.traced(x, counted)
        if not self.eager:
            try:
                return self.traced(x, counted)
            except tf.errors.OpError:
                raise
            except Exception:
                # The moments are outputs of the step, and a tensor that is made inside a `tf.cond`
                # or a `tf.while_loop` cannot be one. Eager execution has no such limit. It is safe
                # to try again, since a failed trace has run nothing, and any other fault will be
                # raised again.
                self.eager = True
        return self._step(x, counted)

    def _step(self, x: Any, counted: bool) -> Any:
        """For each local replica, a dict from a layer's index to the moments of its calls."""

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
        """Takes the place of a layer's training pass. It records the moments, and moves nothing."""
        if obstacle := self.obstacle(layer):
            raise ValueError(obstacle)
        shard = self.shard(layer, inputs, mask, shortcut)
        name = f"{self.tool}'s layer {self.layers.index(layer)}"
        y, moments = shard.normalize(
            shard.replica_set(name) if layer.synchronized else passes.ReplicaSet()
        )
        # A synchronised layer's moments are those of all replicas that share them, and each of
        # those replicas reports them. So every element is counted several times, but equally often,
        # which leaves the mean and the variance as they are.
        self.record(shard, moments)
        return y

    def shard(self, layer: Layer, inputs: Any, mask: Any, shortcut: Any = None) -> Shard:
        """The layer's input, wholly masked for a filler batch or an RNN's call for shapes."""
        shard = Shard(layer, inputs, mask, shortcut)
        if not self.replica.counted or private_calls.only_for_shapes():
            shard.mask_out()
        return shard

    def record(self, shard: Shard, moments: tf.Tensor) -> None:
        """Adds the moments of one call to the results of this replica's step."""
        self.replica.moments.setdefault(self.layers.index(shard.layer), []).append(moments)

    def obstacle(self, layer: Layer) -> str | None:
        """Why the moments of the present call could not be returned from the step, or None."""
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
    """Checks the argument `forward`, which a model with no `call` of its own must have."""
    if forward is None and not private_calls.has_call(model):
        raise ValueError(
            f"'{model.name}' has no `call`. Pass `forward`, a function that runs its parts on one "
            "batch with `training=True`. Received: forward=None"
        )
    if not (forward is None or callable(forward)):
        raise TypeError(f"`forward` must be a function of one batch. Received: forward={forward!r}")


@contextlib.contextmanager
def _not_training(model: Layer) -> Iterator[None]:
    """Undoes and refuses any training by the user's `forward`.

    It is an easy mistake to pass the model's `train_step`, which would also update the weights.
    """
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
