"""What one layer becomes. To make a plan can fail and changes nothing; to carry it out cannot."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_syncnorm import arguments
from tf_syncnorm._compat import derived, in_place, keras
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.backends import horovod
from tf_syncnorm.inputs import channel_axes
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.group_norm import GroupNormalization
from tf_syncnorm.model_tools import subclasses

Options = dict[str, Any]
StockBatchNorm, StockGroupNorm = keras.layers.BatchNormalization, keras.layers.GroupNormalization
OURS = (BatchNormalization, GroupNormalization)
# A subclass with no other methods than these behaves as the class that it derives from.
_ONLY_SETTINGS = {"__init__", "get_config", "from_config"}


@dataclass
class Plan:
    """The change of one layer.

    Attributes:
        layer: The layer to change.
        new: A layer of the new kind, which has checked its settings.
        settings: The names of the settings to take from `new`.
        subclass: The class that `layer` gets, if it is not that of `new`.
        fit_later: The options of a group norm whose channels are not known yet.
    """

    layer: Layer
    new: Layer
    settings: Sequence[str]
    subclass: type | None = None
    fit_later: Options | None = None

    def prepare(self) -> None:
        """Creates any new variables. It can fail, and leaves the layer alone."""
        in_place.prepare(self.layer, self.new)

    def carry_out(self) -> None:
        was = next(c for c in type(self.layer).__mro__ if c in _plain_classes())
        in_place.become(self.layer, self.new, self.settings, was=was, subclass=self.subclass)
        if self.fit_later is not None:
            _fit_groups_when_built(self.layer, self.fit_later)


def make(layer: Layer, to: str, options: Options) -> Plan:
    """Raises a ValueError that gives the reason if `layer` cannot become a `to`."""
    if to != "sync" and isinstance(layer, BatchNormalization) and in_place.is_given_a_list(layer):
        raise ValueError(
            "The layer is called on a list of maps, which only `SyncBatchNormalization` takes. "
            "Name the layer in `exclude`, or call it on one map at a time."
        )
    if to in ("sync", "batch"):
        return _to_batch_norm(layer, to, options)
    kind = StockGroupNorm if to == "keras_group" else GroupNormalization
    return _to_group_norm(layer, kind, options)


def _plain_classes() -> tuple[Any, ...]:
    return tuple(
        filter(None, (*OURS, *compat.STOCK_BATCH_NORMS, StockGroupNorm, horovod.own_layer()))
    )


def _common(layer: Layer) -> Options:
    axes = arguments.check_axis(layer.axis)
    axis = axes if len(axes) > 1 else axes[0]
    return {"name": layer.name, "dtype": layer.dtype_policy, "axis": axis, "epsilon": layer.epsilon}


def _to_batch_norm(layer: Layer, to: str, options: Options) -> Plan:
    subclass = _subclass_for(layer, to)
    kept = ["momentum", "virtual_batch_size", "adjustment"]
    if getattr(layer, "renorm", False):
        kept += ["renorm", "renorm_clipping", "renorm_momentum"]
    if to == "sync" and isinstance(layer, BatchNormalization):
        kept += subclasses.SETTINGS
    # Keras 2's own `synchronized=True` implies `fused=False`, which is then not the user's choice.
    if vars(layer).get("fused") is False and (
        isinstance(layer, BatchNormalization) or not layer.synchronized
    ):
        kept += ["fused"]
    given = _common(layer)
    given |= {name: vars(layer)[name] for name in kept if vars(layer).get(name) is not None}
    if to == "batch":
        arguments.check_momentum("momentum", options.get("momentum", 0))
        arguments.check_epsilon(options.get("epsilon", 1))
        return Plan(layer, StockBatchNorm(**given | options), ["synchronized", *options], subclass)
    # As when it is loaded, a layer may keep a backend that is not registered here.
    backend: str = given.pop("backend", "auto")
    new = BatchNormalization(**given | options)
    new.backend = options.get("backend") or backend
    if layer.built:
        channel_axes(new.axis, compat.built_shape(layer))
    return Plan(layer, new, ["synchronized", *options], subclass)


def _subclass_for(layer: Layer, to: str) -> type | None:
    original = derived.original_class(layer)
    if original in _plain_classes():
        return None
    if issubclass(original, BatchNormalization):
        if to == "batch":
            raise _would_lose_behaviour(layer, "SyncBatchNormalization")
        return original
    subclasses.check(layer)
    return original if to == "batch" else subclasses.synchronised(original)


def _would_lose_behaviour(layer: Layer, base: str) -> ValueError:
    return ValueError(
        f"{type(layer).__name__} is a subclass of {base}, and would lose its own behaviour. "
        "Name the layer in `exclude`."
    )


def _to_group_norm(layer: Layer, kind: type, options: Options) -> Plan:
    swap, given = isinstance(layer, StockGroupNorm), _common(layer)
    if type(layer) not in _plain_classes() and not _only_sets_arguments(layer):
        raise _would_lose_behaviour(layer, "GroupNormalization" if swap else "BatchNormalization")
    if isinstance(given["axis"], list) or getattr(layer, "virtual_batch_size", None):
        raise ValueError(
            "Group normalisation takes one axis, and no `virtual_batch_size`. Name the "
            f"layer in `exclude`. Received: axis={arguments.check_axis(layer.axis)}"
        )
    if swap:
        _check_swap(layer)
        given["groups"] = layer.groups
    new = kind(**given | options)
    settings = ["axis", "epsilon", "groups", "channels_per_group"]
    if swap or kind is StockGroupNorm:
        return Plan(layer, new, settings)
    if not layer.built:
        return Plan(layer, new, settings, fit_later=options)
    _fit_groups(new, compat.built_shape(layer), options)
    return Plan(layer, new, settings)


def _only_sets_arguments(layer: Layer) -> bool:
    kind = derived.original_class(layer)
    methods = {name for name in subclasses.own_names(layer) if callable(getattr(kind, name))}
    return issubclass(kind, _plain_classes()) and methods <= _ONLY_SETTINGS


def _check_swap(layer: Layer) -> None:
    if in_place.is_given_a_mask(layer) or getattr(layer, "_has_had_a_mask", False):
        raise ValueError(
            "The layer is given a mask, or `training` in the mask's position, which Keras's "
            "GroupNormalization and ours treat differently. Name the layer in `exclude`."
        )
    if isinstance(layer, GroupNormalization) and not layer.built:
        raise ValueError(
            "The layer is not built, and Keras's GroupNormalization needs its number of groups. "
            "Call the model on a batch first."
        )


def _fit_groups(layer: Layer, shape: tf.TensorShape, options: dict[str, Any]) -> None:
    """Lowers the number of groups, or their size, until it divides the channels."""
    (axis,) = channel_axes(layer.axis, shape)
    channels = shape[axis]
    # One value on its own normalises to zero, whatever the input was.
    flat = all(size == 1 for a, size in enumerate(shape) if a not in (0, axis))
    counts = [n for n in arguments.divisors(channels) if not (flat and n == channels)]
    if axis == 0 or not counts:
        raise ValueError(
            f"'{layer.name}' has no groups of channels to normalise. Name the layer in "
            f"`exclude`. Received: axis={layer.axis}, input shape {shape}"
        )
    if size := options.get("channels_per_group"):
        layer.groups = min((n for n in counts if channels // n <= size), default=counts[-1])
        layer.channels_per_group = channels // layer.groups
    else:
        most = options.get("groups") or (min(32, max(1, channels // 8)) if flat else 32)
        layer.groups = max(n for n in counts if n <= most or most == -1)


def _fit_groups_when_built(layer: Layer, options: dict[str, Any]) -> None:
    state = vars(layer)
    wrapped = state.get("build")

    def build(input_shape: Any) -> None:
        _fit_groups(layer, tf.TensorShape(input_shape), options)
        del state["build"]
        if wrapped:
            state["build"] = wrapped
        layer.build(input_shape)

    state["build"] = build
