"""Traces one replica's training step, with messages that go nowhere."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm import backends
from tf_syncnorm._compat import keras
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.gradients import attach
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.core import ordinary, passes
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.shards import LayerCall, Shard, sync_settings
from tf_syncnorm.model_tools.profile import flops, sharing
from tf_syncnorm.model_tools.shared import private_calls, probing
from tf_syncnorm.model_tools.shared.private_inlining import inlined_functions

_NORMS = (compat.AnyBatchNorm, keras.layers.GroupNormalization, keras.layers.LayerNormalization)


class Trace:
    """Traces one replica's training step, and collects each layer's work and messages.

    Attributes:
        samples: The batch size of the trace. It is 1, unless the model fixes another.
        multiply_adds: For each layer, those of its own ops in the forward pass.
        messages: For each layer, the tensors that it would all-reduce, in both passes.
        independent: The sets of layers that could share a message.
    """

    def __init__(self, model: Layer, layers: list[Layer]) -> None:
        self.model, self.layers = model, layers
        self.strategy = compat.strategy_of(model)
        self.multiply_adds: defaultdict[Layer, float] = defaultdict(float)
        self.messages: defaultdict[Layer, list[tf.Tensor]] = defaultdict(list)
        self.context = _LoneReplica(self.strategy)
        self.senders: list[sharing.Sender] = []

        with contextlib.ExitStack() as stack:
            stack.enter_context(probing.already_built(model))
            specs = private_calls.input_specs(model)
            if specs is None:
                raise ValueError(
                    f"The input of '{model.name}' is not known. Profile `keras.Model(x, "
                    "model(x))` with `x = keras.Input(shape)`."
                )
            self.samples = next(iter(tf.nest.flatten(specs)[0].shape), None) or 1
            specs = tf.nest.map_structure(self._with_batch, specs)
            stack.callback(private_calls.clear_losses, model)
            for layer in layers:
                if isinstance(layer, compat.AnyBatchNorm):
                    probe = probing.instead_of_training(layer, self._normalize, self._together)
                    stack.enter_context(probe)
                stack.enter_context(probing.around(layer, self._labelled))
            stack.enter_context(inlined_functions())
            tf.function(self._step, autograph=False).get_concrete_function(specs)

    def _with_batch(self, spec: tf.TensorSpec) -> tf.TensorSpec:
        return tf.TensorSpec([self.samples, *spec.shape[1:]][: spec.shape.rank], spec.dtype)

    def _step(self, x: Any) -> None:
        with self.context:
            with tf.GradientTape() as tape:
                outputs = [self.model(x, training=True), self.model.losses]
            results = tf.nest.flatten(outputs, expand_composites=True)
            results = [y for y in results if tf.is_symbolic_tensor(y)]
            for name, count in flops.multiply_adds(results):
                # The innermost of the scopes from `_labelled` says which layer made the op.
                labels = re.findall(r"profiled_(\d+)", name) or [0]
                self.multiply_adds[self.layers[int(labels[-1])]] += count
            self.independent = sharing.independent(self.senders)
            # A layer sends a backward message only if a gradient reaches it. So we trace the
            # backward pass too, and do not simply double the count.
            results = [y for y in results if y.dtype.is_floating]
            if results and any(self.messages.values()):
                tape.gradient(results, self.model.trainable_weights)

    def _labelled(self, layer: Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs a layer's `call` in a name scope that holds its index, which labels its ops."""
        with tf.name_scope(f"profiled_{self.layers.index(layer)}"):
            y = call(*args, **kwargs)
        if isinstance(layer, _NORMS):
            self._count_normalized(layer, y)
        return y

    def _count_normalized(self, layer: Layer, y: Any) -> None:
        """Counts one multiply-add for each value that a norm puts out, whichever ops it uses."""
        self.multiply_adds[layer] += sum(flops.size(own.shape) for own in tf.nest.flatten(y))

    def _normalize(self, layer: Layer, inputs: Any, mask: Any, shortcut: Any = None) -> Any:
        """The layer's training pass, with messages that go nowhere."""
        shard = Shard(layer, inputs, mask, shortcut)
        if not layer.synchronized:
            return shard.output(passes.run([shard.norm()], passes.ReplicaSet(), ordinary)[0].ys)
        if isinstance(layer, BatchNormalization):
            return self._rehearse([shard])[0]
        # This is Keras's own synchronised layer, which calls `all_reduce` on the replica context.
        self.context.sent = self.messages[layer]
        y = compat.AnyBatchNorm.call(layer, shard.maps[0], training=True, mask=mask)
        self.context.sent = []
        return y

    def _together(self, calls: Sequence[LayerCall]) -> list[Any]:
        """The training pass of layers that share a message.

        Their `call` does not run, and so neither does `_labelled`. We count their work here
        instead.
        """
        ys = self._rehearse([Shard(*call) for call in calls])
        for call, y in zip(calls, ys, strict=True):
            self._count_normalized(call.layer, y)
        return ys

    def _rehearse(self, shards: Sequence[Shard]) -> list[Any]:
        """Our training pass, on a backend that only appends each message to `messages`."""
        layers = [shard.layer for shard in shards]
        sent = self.messages[layers[0]]
        caller = Caller.joint([shard.caller(shard.layer.name) for shard in shards])
        replicas = backends.rehearse(*sync_settings(layers[0]), caller, self.strategy, sent)
        results = passes.run([shard.norm() for shard in shards], replicas, ordinary)
        self.senders.append(sharing.Sender(layers, sent[-1]))
        return [shard.output(found.ys) for shard, found in zip(shards, results, strict=True)]


class _LoneReplica(tf.distribute.ReplicaContext):
    """A replica context whose `all_reduce` appends its argument to `sent`, and returns it.

    TensorFlow matches collectives between workers by a key that each takes from a counter as it
    traces (tensorflow/python/distribute/cross_device_utils.py, `get_instance_key`). One worker may
    call `profile` alone. If it traced a real all-reduce, its counter would run ahead, and its later
    collectives would never meet those of the others.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        super().__init__(strategy, 0)
        self.sent: list[tf.Tensor] = []

    def all_reduce(self, reduce_op: Any, value: Any, options: Any = None) -> Any:
        sent = self.sent

        def send(x: tf.Tensor) -> tf.Tensor:
            sent.append(x)
            # The gradient of an all-reduce is another all-reduce, which must be counted too.
            return attach(lambda: [x], [x], lambda _, dy: [send(dy[0])])[0]

        return tf.nest.map_structure(lambda x: send(tf.convert_to_tensor(x)), value)
