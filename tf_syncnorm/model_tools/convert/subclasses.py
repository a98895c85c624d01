"""Synchronises a user's subclass of BatchNormalization, by putting our layer beneath it.

The layer gets a derived class whose methods resolve in this order: `ConvertedSubclass`, the user's
class, `_Beneath`, our layer, Keras's layer. So the user's code still runs, and its `super().call`
now reaches our layer. That synchronises only the statistics which `super().call` computes, so
`check` refuses a subclass that computes any of its own.
"""

import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import keras
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers import private_tfmot
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.model_tools.convert import derived, private_in_place
from tf_syncnorm.model_tools.shared import private_copies, private_ops, private_stock_norms

_StockLayer = keras.layers.BatchNormalization
SETTINGS = ("synchronized", "backend", "replicas_per_group", "frozen_statistics")
# The batch size of the trial trace. It is a prime that no real dimension is likely to be a multiple
# of. So a tensor has a part for each sample just when its size is a multiple of this.
_SAMPLES = 1009
_checked: weakref.WeakSet[Layer] = weakref.WeakSet()


def settings(layer: Layer) -> dict[str, Any]:
    """The values that `convert` can set on a batch norm. A momentum in a variable is left out."""
    names = SETTINGS if isinstance(layer, BatchNormalization) else ("synchronized",)
    numbers = {name: getattr(layer, name) for name in ("momentum", "epsilon")}
    found = {name: float(value) for name, value in numbers.items() if not tf.is_tensor(value)}
    return found | {name: getattr(layer, name) for name in names}


# Saved configs hold this name.
@keras.utils.register_keras_serializable("tf_syncnorm")
class ConvertedSubclass(derived.Mixin):
    """The mixin that comes before the user's class. It saves the conversion, and repeats it."""

    trainable: bool

    @classmethod
    def _bases_around(cls, original: type) -> tuple[type, ...]:
        return cls, original, _Beneath

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        outputs = super().__call__(*args, **kwargs)  # type: ignore[misc]
        _check_once_built(self)
        return outputs

    def _record_conversion(self) -> dict[str, Any]:
        return settings(self) | {"trainable": bool(self.trainable)}

    @staticmethod
    def _repeat_conversion(layer: Layer, record: dict[str, Any] | None) -> None:
        saved = dict(record or {})
        if (trainable := saved.pop("trainable", layer.trainable)) != layer.trainable:
            layer.trainable = trainable
        new = BatchNormalization.from_config({"name": layer.name, **saved, "thawed": True})
        _check_names(layer)
        kind = derived.derive(ConvertedSubclass, derived.original_class(layer))
        private_in_place.become(
            layer, new, ["synchronized", *saved], was=_StockLayer, subclass=kind
        )


class _Beneath(BatchNormalization):
    """Our layer as the user's class sees it through `super()`, with the stock interface."""

    # This `call` takes no `shortcut`. A subclass that came to rely on one could never be converted
    # back to the stock layer.
    def call(  # type: ignore[override]
        self, inputs: tf.Tensor, training: Any = None, mask: Any = None
    ) -> tf.Tensor:
        # Many subclasses pass `tf.logical_and(training, self.trainable)`, which is a tensor even if
        # both are constants. A tensor flag makes a `tf.cond`, inside which a strategy cannot run
        # collectives. So we work out the value where it is known.
        if tf.is_symbolic_tensor(training):
            known = private_ops.constant_value(training)
            training = training if known is None else bool(known)
        return super().call(inputs, training=training, mask=mask)

    def get_config(self) -> dict[str, Any]:
        """The stock layer's config, because the user's constructor knows none of our settings."""
        return dict(super(BatchNormalization, self).get_config())


def own_names(layer: Layer) -> set[str]:
    """The names of the attributes that the user's classes define, among the bases of `layer`."""
    classes = derived.original_class(layer).__mro__
    theirs = (c for c in classes if c not in BatchNormalization.__mro__ and not compat.is_stock(c))
    return {name for kind in theirs for name in vars(kind)}


def check(layer: Layer) -> None:
    """Refuses a subclass that would be only partly synchronised, now or at its first call."""
    _check_names(layer)
    if layer.built:
        _check_call(layer)


def _check_names(layer: Layer) -> None:
    """Refuses a subclass that overrides the stock statistics, or uses one of our layer's names."""
    kind, own = derived.original_class(layer), own_names(layer)
    if not issubclass(kind, compat.STOCK_BATCH_NORMS):
        raise _refusal(layer, "is TensorFlow 1's layer, which freezes in another way")
    if replaced := own & private_stock_norms.statistics_methods():
        raise _refusal(layer, f"does its own statistics in `{min(replaced)}`")
    if not isinstance(layer, BatchNormalization):
        ours = {*dir(BatchNormalization), *SETTINGS, "_identity"} - {*dir(_StockLayer)}
        # These names cannot clash. The toolkit's methods are meant to be overridden, and our layer
        # applies an `activation` only if its own constructor was given it.
        ours -= {*private_tfmot.METHODS, "activation"}
        if taken := (own | vars(layer).keys()) & ours - {"synchronized", "supports_jit"}:
            raise _refusal(layer, f"has its own `{min(taken)}`, a name that our layer needs")


@tf.autograph.experimental.do_not_convert
def _check_once_built(layer: Layer) -> None:
    """The part of `check` that must wait for the first call, if the layer was converted unbuilt."""
    try:
        _check_call(layer)
    except ValueError as error:
        raise ValueError(f"`convert` could not synchronise '{layer.name}': {error}") from error


def _check_call(layer: Layer) -> None:
    """Refuses a subclass whose `call` computes statistics of its own, which would stay local.

    We trace the call with the stock layer's part left out. If any op that remains combines the
    samples of the batch, it is the subclass's own statistic.
    """
    if layer in _checked or own_names(layer).isdisjoint({"call", "__call__"}):
        return
    try:
        # We may be inside a `tf.function`, a strategy's replica or another layer's call, none of
        # which the trial must touch. All of those are thread-local, so a new thread is outside
        # them.
        with ThreadPoolExecutor(1) as thread:
            graph, reached = thread.submit(_trace, layer).result()
    except Exception as error:
        reason = f"could not be traced on one tensor ({type(error).__name__})"
        raise _refusal(layer, f"{reason}, so it may do its own statistics") from error
    if not reached:
        raise _refusal(layer, "does its own statistics, and does not train through `super().call`")
    if op := next(filter(_pools_samples, _operations(graph)), None):
        raise _refusal(layer, f"does its own statistics, with a {op.type} over the batch")
    _checked.add(layer)


def _trace(layer: Layer) -> tuple[tf.Graph, bool]:
    """Traces a training call of a copy of `layer`, in which the stock `call` does nothing.

    Returns the graph, and whether the subclass called the stock `call` at all.
    """
    calls = []

    class Hollow(_StockLayer):  # type: ignore[valid-type, misc]
        @tf.autograph.experimental.do_not_convert
        def call(self, inputs: tf.Tensor, training: Any = None, mask: Any = None) -> tf.Tensor:
            calls.append(training)
            return inputs

    copy = private_copies.trainable_copy(
        layer, type("Probe", (derived.original_class(layer), Hollow), {})
    )
    shape = [_SAMPLES, *(size or 8 for size in compat.built_shape(layer)[1:])]
    function = tf.function(lambda x: copy(x, training=True))
    graph = function.get_concrete_function(tf.TensorSpec(shape, layer.compute_dtype)).graph
    return graph, bool(calls)


def _operations(graph: tf.Graph) -> Iterator[tf.Operation]:
    """The ops of `graph`, and those in the functions, loops and branches inside it."""
    for op in graph.get_operations():
        for attribute in ("f", "body", "then_branch", "else_branch"):
            if attribute in op.node_def.attr:
                yield from _operations(private_ops.subgraph(op, attribute))
        yield op


def _pools_samples(op: tf.Operation) -> bool:
    """Whether `op` reduces over the batch: an input has a part for each sample, but no output."""
    if op.type.startswith("FusedBatchNorm"):
        return bool(op.get_attr("is_training")) and op.inputs[0].shape[0] != 1
    taken, given = (
        [(t.shape.num_elements() or 0) % _SAMPLES == 0 for t in tensors if t.dtype.is_floating]
        for tensors in (op.inputs, op.outputs)
    )
    return any(taken) and bool(given) and not any(given)


def _refusal(layer: Layer, reason: str) -> ValueError:
    return ValueError(
        f"{type(layer).__name__} is a subclass of BatchNormalization that {reason}. Name the "
        "layer in `exclude`, or derive its class from `SyncBatchNormalization`."
    )
