"""Measures the moving statistics of a model's batch norm layers afresh."""

import contextlib
import inspect
import threading
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm import arguments, backends
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat import tracing
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.core import context, passes
from tf_syncnorm.layers.shards import Shard, uses_batch
from tf_syncnorm.model_tools import lockstep, probing, tree


def recalibrate(model: Layer, data: Any, steps: int | None = None) -> None:
    """Sets the moving statistics to the mean and variance of each layer's inputs over `data`.

    The model runs once over the data. Its batch norm layers normalise each batch as they do
    in training, and dropout is off. Every element counts once, on whichever replica or rank
    it is, so every worker or rank must make this call. Frozen layers and all other weights
    stay as they are, and a call that raises has changed nothing.

    >>> model = tf.keras.Sequential([tf.keras.Input([1]), tf.keras.layers.BatchNormalization()])
    >>> print("progress:"); recalibrate(model, np.array([[1.0], [3.0]]))  # doctest: +ELLIPSIS
    progress:...
    >>> [weight.item() for weight in model.get_weights()[2:]]
    [2.0, 1.0]

    Args:
        model: A built model, with stock or synchronised batch norm layers.
        data: What `fit` takes: a dataset, a `PyDataset`, a generator, or arrays, which are
            read in order in batches of 32. Targets and sample weights are not used.
        steps: The most batches to read. None reads them all.
    """
    steps = arguments.check_count("steps", steps)
    found = tree.routes(model)
    layers = [x for x in found if isinstance(x, compat.AnyBatchNorm) and uses_batch(x)]
    if not layers:
        message = f"'{model.name}' has no batch normalisation layer that is not frozen"
        warnings.warn(f"{message}, so there is nothing to recalibrate.", stacklevel=2)
        return
    for layer in layers:
        if getattr(layer, "virtual_batch_size", None):
            raise ValueError(f"'{layer.name}' uses `virtual_batch_size`: freeze it, or drop that.")
    with probing.already_built(model):
        layers = [layer for layer in layers if layer.built] or layers

    backends.horovod.warn_of_own_layer(layers, "recalibrate")
    forward = _Forward(model, layers)
    holders = {holder for layer in layers for route in found[layer] for holder in route}
    restore = _snapshot([model, *layers])
    with contextlib.ExitStack() as stack:
        stack.callback(restore)
        stack.callback(compat.clear_losses, model)
        for layer in layers:
            stack.enter_context(probing.instead_of_training(layer, forward.normalize))
        for layer in found.keys() - holders:
            stack.enter_context(probing.around(layer, _as_in_inference))
        tallies = _measure(forward, data, steps)

    seen = {layer: tally for layer, tally in zip(layers, tallies, strict=True) if tally.count.any()}
    if not seen:
        raise ValueError(
            "No element of `data` reached a batch normalisation layer: it is empty or wholly "
            "masked, or the model calls every such layer with `training=False`."
        )
    if spoilt := [x.name for x, tally in seen.items() if not np.isfinite(tally.squares).all()]:
        raise ValueError(
            f"NaN or Inf reached {tree.some(spoilt)}, so nothing was changed. Check `data` and "
            "the model's weights."
        )
    if missed := [layer.name for layer in layers if layer not in seen]:
        message = f"These layers saw no data in training mode: {tree.some(missed)}."
        warnings.warn(f"{message} They keep their statistics.", stacklevel=2)
    with contextlib.ExitStack() as stack:
        stack.callback(restore)
        for layer, tally in seen.items():
            _write(layer, tally.mean, tally.squares / tally.count)
        stack.pop_all()


class _Tally:
    """The count, mean and summed squared deviations of each channel, in float64."""

    def __init__(self, channels: int) -> None:
        self.count, self.mean, self.squares = np.zeros((3, channels))

    def add(self, moments: tf.Tensor) -> None:
        count, mean, residual, variance = np.asarray(moments, "float64").reshape(4, -1)
        with np.errstate(invalid="ignore"):
            offset = (mean - self.mean) + residual
            share = count / np.maximum(self.count + count, 1)
            self.squares += count * variance + self.count * share * offset**2
            self.mean += share * offset
        self.count += count


class _Forward:
    """Runs the model on a batch. Returns each replica's {layer's index: moments of each call}."""

    def __init__(self, model: Layer, layers: list[Layer]) -> None:
        self.model, self.layers = model, layers
        self.strategy = compat.strategy_of(model)
        self.replica = threading.local()
        # A TPU runs nothing eagerly. Nor can it pad a batch whose size is known on only some
        # replicas, which is what `reduce_retracing` makes of a short one.
        self.tpu = isinstance(self.strategy, backends.tpu.TPU_STRATEGIES)
        self.traced = tf.function(self._run, autograph=False, reduce_retracing=not self.tpu)
        self.eager = bool(getattr(model, "run_eagerly", False))

    def __call__(self, x: Any, counts: bool) -> Any:
        if self.tpu:
            return self.traced(x, counts)
        if not self.eager:
            try:
                return self.traced(x, counts)
            except tf.errors.OpError:
                raise
            except Exception:
                # Nothing has run yet. Moments cannot leave a `tf.cond` or a `tf.while_loop`,
                # and any fault that is not one of tracing will come up again.
                self.eager = True
        return self._run(x, counts)

    def _run(self, x: Any, counts: bool) -> Any:
        @tf.autograph.experimental.do_not_convert
        def step(x: Any) -> dict[int, list[tf.Tensor]]:
            self.replica.counts, self.replica.moments = counts, {}
            self.replica.graph = tf.compat.v1.get_default_graph()
            with probing.already_built(self.model):
                self.model(x, training=True)
            return self.replica.moments

        with probing.inlined_functions():
            return self.strategy.experimental_local_results(self.strategy.run(step, (x,)))

    def normalize(self, layer: Layer, inputs: Any, mask: Any) -> Any:
        if tracing.vectorizing():
            raise ValueError(
                f"`recalibrate` cannot count what '{layer.name}' sees inside `tf.vectorized_map`: "
                "use `tf.map_fn` there, or freeze the layer."
            )
        if self.tpu and tf.compat.v1.get_default_graph() is not self.replica.graph:
            raise ValueError(
                f"On a TPU, `recalibrate` cannot count what '{layer.name}' sees inside `tf.cond` "
                "or `tf.while_loop`: use Python control flow (`unroll=True` on an RNN), or freeze "
                "the layer."
            )
        shard, index = Shard(layer, inputs, mask), self.layers.index(layer)
        if not self.replica.counts or compat.only_for_shapes():
            shard.hide()
        batch = (
            shard.batch(f"recalibrate's layer {index}") if layer.synchronized else passes.Batch()
        )
        found = shard.normalize(batch, context.current())
        # Every replica of a group reports the group's moments. All elements are then counted
        # equally often, which leaves their mean and variance as they are.
        self.replica.moments.setdefault(index, []).append(found.moments)
        return found.y


def _as_in_inference(layer: Layer, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    names = list(inspect.signature(layer.call).parameters)
    if "training" in names[: len(args)]:
        at = names.index("training")
        args = (*args[:at], False, *args[at + 1 :])
    elif "training" in names or "training" in kwargs:
        kwargs["training"] = False
    with compat.own_training_flag(layer):
        return call(*args, **kwargs)


def _measure(forward: _Forward, data: Any, steps: int | None) -> list[_Tally]:
    """Each layer's tally, over all processes."""
    total = lockstep.adder(forward.strategy, forward.layers)
    tallies = [_Tally(int(np.prod(layer.moving_mean.shape))) for layer in forward.layers]
    for x, counts in lockstep.read(forward.model, data, steps, forward.strategy, total):
        for replica in forward(x, counts):
            for index, calls in replica.items():
                for moments in calls:
                    tallies[index].add(moments)

    count, mean, squares = np.concatenate([(t.count, t.mean, t.squares) for t in tallies], 1)
    with np.errstate(invalid="ignore"):
        all_count, weighted = total(np.stack([count, count * mean]), "means")
        all_mean = weighted / np.maximum(all_count, 1)
        all_squares = total(squares + count * (mean - all_mean) ** 2, "squares")
    ends = np.cumsum([tally.count.size for tally in tallies])[:-1]
    parts = np.split(np.stack([all_count, all_mean, all_squares]), ends, 1)
    for tally, part in zip(tallies, parts, strict=True):
        tally.count, tally.mean, tally.squares = part
    return tallies


def _snapshot(layers: list[Layer]) -> Callable[[], None]:
    """A function that puts back the state that a forward pass could change."""
    weights = (weight for layer in layers for weight in layer.non_trainable_variables)
    saved = [(copy, copy.numpy()) for weight in weights for copy in compat.copies(weight)]

    def restore() -> None:
        for copy, value in saved:
            copy.assign(value)

    return restore


def _write(layer: Layer, mean: np.ndarray, variance: np.ndarray) -> None:
    values = {"moving_mean": mean, "moving_variance": variance}
    if getattr(layer, "renorm", False):
        stddev = np.sqrt(variance + layer.epsilon)
        values |= {"moving_stddev": stddev, "renorm_mean": mean, "renorm_stddev": stddev}
    for name, value in values.items():
        for copy in compat.copies(getattr(layer, name)):
            copy.assign(value.reshape(copy.shape).astype(copy.dtype.as_numpy_dtype))
