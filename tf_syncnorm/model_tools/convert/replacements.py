"""Decides what one layer becomes, or refuses. Nothing changes until `Change.apply`."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.masks import attached_mask
from tf_syncnorm._compat.models import Layer
from tf_syncnorm._compat.stock import TOO_NARROW, ignores_masks
from tf_syncnorm.backends import horovod
from tf_syncnorm.layers import arguments
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.epilogue import activation_of
from tf_syncnorm.layers.group_norm import GroupNormalization
from tf_syncnorm.layers.inputs import channel_axes
from tf_syncnorm.model_tools.convert import (
    derived,
    private_in_place,
    private_saving,
    subclasses,
    tied_layers,
)
from tf_syncnorm.model_tools.shared import private_graphs, private_stock_norms
from tf_syncnorm.model_tools.shared.tree import OURS

Options = dict[str, Any]
StockBatchNorm, StockGroupNorm = keras.layers.BatchNormalization, keras.layers.GroupNormalization
STRIP = (
    " If the model is functional or Sequential, `sn.strip(model)` returns a copy of it that holds "
    "only Keras's own layers."
)


class Change(NamedTuple):
    """The plan for one layer.

    Attributes:
        layer: The layer to change.
        new: A new layer of the wanted kind. It serves as a template, and never joins the model.
        settings: The attributes that `layer` takes from `new`.
        subclass: The class that `layer` gets, if not that of `new`, as for a user's subclass.
    """

    layer: Layer
    new: Layer
    settings: Sequence[str]
    subclass: type | None = None

    def apply(self) -> None:
        """Changes the layer. It cannot fail, once `private_in_place.prepare` has run for it."""
        was = next(c for c in type(self.layer).__mro__ if c in _plain_classes())
        private_in_place.become(self.layer, self.new, self.settings, was, self.subclass)
        tied_layers.follow(self.layer, self.new, self.settings)


def make(layer: Layer, to: str, options: Options) -> Change:
    """The change that makes `layer` a `to`. If there is none, a ValueError gives the reason."""
    if isinstance(layer, StockGroupNorm):
        _check_swap(layer)
    elif isinstance(layer, BatchNormalization) and to != "sync":
        _check_leaving(layer, to)
    change = as_saved(layer, to, options)
    if to in ("sync", "batch"):
        _check_masks(layer, change.new)
    elif to == "group":
        _check_positions(layer)
    return change


def as_saved(layer: Layer, to: str, options: Options) -> Change:
    """As `make`, for repeating a conversion in a model that is being loaded or cloned.

    `make` allowed it before the model was saved, so its checks of the layer's calls are left out.
    But the model's code may have gained an activation since, which the change would lose.
    """
    if to in ("batch", "keras_group"):
        _check_unfused(layer)
    return (_to_batch_norm if to in ("sync", "batch") else _to_group_norm)(layer, to, options)


def _plain_classes() -> tuple[Any, ...]:
    """The norm classes that we know, and so can replace without losing a user's code."""
    known = (*OURS, *compat.STOCK_BATCH_NORMS, StockGroupNorm, horovod.own_layer())
    return tuple(filter(None, known))


def _common(layer: Layer) -> Options:
    """The arguments that every kind of norm takes over from `layer`."""
    axes = arguments.check_axis(layer.axis)
    axis = axes if len(axes) > 1 else axes[0]
    return {"name": layer.name, "dtype": layer.dtype_policy, "axis": axis, "epsilon": layer.epsilon}


def _to_batch_norm(layer: Layer, to: str, options: Options) -> Change:
    subclass, ours = _subclass_for(layer, to), isinstance(layer, BatchNormalization)
    kept = ["momentum", "virtual_batch_size", "adjustment"]
    if getattr(layer, "renorm", False):
        kept += ["renorm", "renorm_clipping", "renorm_momentum"]
    if to == "sync" and ours:
        kept += subclasses.SETTINGS
    # We keep `fused=False` if the user chose it. But Keras 2's constructor also sets it for
    # `synchronized=True` (tf_keras/src/layers/normalization/batch_normalization.py), and that says
    # nothing about what the user wants.
    if vars(layer).get("fused") is False and (ours or not layer.synchronized):
        kept += ["fused"]
    given: Options = _common(layer) | {"trainable": bool(layer.trainable)}
    given |= {name: vars(layer)[name] for name in kept if vars(layer).get(name) is not None}
    if to == "batch":
        # Keras's layer checks less than ours does, so the options are checked here.
        arguments.check_momentum("momentum", options.get("momentum", 0))
        arguments.check_epsilon(options.get("epsilon", 1))
        new = StockBatchNorm(**given | options)
    else:
        # A loaded layer may name a backend that is not registered in this process. The constructor
        # would refuse that, so a backend that the layer only keeps is set afterwards.
        backend = given.pop("backend", "auto")
        new = BatchNormalization(**given | options)
        new.backend = options.get("backend") or backend
        if layer.built:
            channel_axes(new.axis, compat.built_shape(layer))
    return Change(layer, new, ["synchronized", *options], subclass)


def _subclass_for(layer: Layer, to: str) -> type | None:
    """The class that keeps the user's own code, if `layer` is of a subclass, and else None."""
    original = derived.original_class(layer)
    if original in _plain_classes():
        return None
    if issubclass(original, BatchNormalization):
        if to == "batch":
            raise _would_lose_behaviour(layer, "SyncBatchNormalization")
        return original
    subclasses.check(layer)
    return original if to == "batch" else derived.derive(subclasses.ConvertedSubclass, original)


def _would_lose_behaviour(layer: Layer, base: str) -> ValueError:
    return ValueError(
        f"{type(layer).__name__} is a subclass of {base}, and would lose its own behaviour. "
        "Name the layer in `exclude`."
    )


def _to_group_norm(layer: Layer, to: str, options: Options) -> Change:
    swap, given = isinstance(layer, StockGroupNorm), _common(layer)
    if type(layer) not in _plain_classes() and not _only_sets_arguments(layer):
        raise _would_lose_behaviour(layer, "GroupNormalization" if swap else "BatchNormalization")
    if isinstance(given["axis"], list) or getattr(layer, "virtual_batch_size", None):
        raise ValueError(
            "Group normalisation takes one axis, and no `virtual_batch_size`. Name the "
            f"layer in `exclude`. Received: axis={arguments.check_axis(layer.axis)}"
        )
    if swap:
        given["groups"] = layer.groups
    new = (StockGroupNorm if to == "keras_group" else GroupNormalization)(**given | options)
    if to != "keras_group" and swap:
        new._stock_masks = True
    elif to != "keras_group":
        new._has_had_a_mask = _has_had_a_mask(layer)
        new._fit = "given" if options.get("groups") else "default"
        if layer.built:
            new._fit_groups(compat.built_shape(layer))
    return Change(layer, new, ["axis", "epsilon", "groups", "channels_per_group"])


def _only_sets_arguments(layer: Layer) -> bool:
    """Whether the layer's subclass only fixes some arguments, and so has no behaviour to lose."""
    kind = derived.original_class(layer)
    methods = {name for name in subclasses.own_names(layer) if callable(getattr(kind, name))}
    behaviour = methods - {"__init__", "get_config", "from_config"}
    return issubclass(kind, _plain_classes()) and not behaviour


def _has_had_a_mask(layer: Layer) -> bool:
    return bool(getattr(layer, "_has_had_a_mask", False))


def _check_unfused(layer: Layer) -> None:
    """Refuses to give Keras's class to a layer with an activation or a shortcut, which it lacks."""
    # A subclass of Keras's layer handles any `activation` or `shortcut` in its own code.
    if not issubclass(derived.original_class(layer), OURS):
        return
    # A call may pass `shortcut` by keyword, or as its fourth argument. Even None counts, because
    # Keras's layer would fail on an argument that it does not have.
    given = any(len(s.args) > 3 or "shortcut" in s.kwargs for s in private_graphs.calls(layer))
    adds = given or layer._has_had_a_shortcut
    if adds or activation_of(layer) is not None:
        what = "is called with `shortcut`" if adds else "has an `activation`"
        raise ValueError(
            f"The layer {what}, which Keras's layer does not take. Name it in `exclude`, or "
            "convert the model before `sn.fuse`, with its adds and activations as separate layers."
            + STRIP
        )


def _check_leaving(layer: Layer, to: str) -> None:
    """Refuses to turn our batch norm into another layer, if it does what only ours can do."""
    # Three things can show that the layer takes a list: the shape that it was built for, its
    # `input_spec`, which follows its latest call, and its calls in functional models.
    shape = (layer.get_build_config() or {}).get("input_shape") or [None]
    inputs = [
        shape[0],
        layer.input_spec,
        *(s.args[0] for s in private_graphs.calls(layer) if s.args),
    ]
    if any(isinstance(x, list | tuple | tf.TensorShape) for x in inputs):
        raise ValueError(
            "The layer is called on a list of maps, which only `SyncBatchNormalization` takes. "
            "Name the layer in `exclude`, or call it on one map at a time."
            + (STRIP if to == "batch" else "")
        )
    if layer.frozen_statistics and (layer.trainable or to != "batch"):
        raise ValueError(
            "The layer has `frozen_statistics=True`, which the new one cannot keep. Name it in "
            "`exclude`, or first convert it with `frozen_statistics=False`"
            + (f", or to 'frozen'.{STRIP}" if to == "batch" else ".")
        )
    if to == "batch" and layer.built and layer.dtype == "float16" in TOO_NARROW:
        largest = max(np.abs(weight).max() for weight in layer.get_weights())
        if largest > np.finfo("float16").max:
            raise ValueError(
                "The layer's statistics overflow float16, in which Keras's layer would keep them. "
                f"Name the layer in `exclude`. Received: a value of {largest}"
            )


def _check_masks(layer: Layer, new: Layer) -> None:
    """Refuses a change between Keras's batch norm and ours that would change what a mask does.

    Keras 2's fused kernel ignores a mask (tf_keras/src/layers/normalization/batch_normalization.py,
    `_fused_batch_norm`), and our layer does not. If no mask is known yet, `new` is marked, so that
    it raises an error should one come later.
    """
    ours = isinstance(layer, BatchNormalization)
    if ours == isinstance(new, BatchNormalization) or (ours and layer._ignored_masks):
        return
    takes_mask = "mask" in inspect.signature(layer.call).parameters
    masked = _has_had_a_mask(layer) or (takes_mask and private_stock_norms.gets_mask(layer))
    if masked and ignores_masks(layer):
        raise ValueError(
            "The layer is given a mask, which Keras 2's fused kernel ignores and our layer does "
            "not. Create the layer with `fused=False`, drop the mask, or name it in `exclude`."
        )
    if not ours and vars(layer).get("fused", False) is not False:
        new._ignored_masks = True


def _check_positions(layer: Layer) -> None:
    """Refuses to make a group norm of a masked layer whose `training` is passed by position.

    Keras 2 saves a positional argument under its name in `call` (tf_keras/src/engine/node.py,
    `Node.serialize`). A batch norm's second argument is `training`, but a group norm's is `mask`.
    So the saved model would pass the flag as the mask, and the real mask would be lost.
    """
    by_position = any(len(node.args) > 1 for node in private_graphs.calls(layer))
    if by_position and not KERAS_3 and private_stock_norms.gets_mask(layer):
        raise ValueError(
            "The layer has a mask, and a functional model passes it `training` by position. A "
            "saved or cloned group norm would take that for the mask. Pass `training` and `mask` "
            "as keywords, or name the layer in `exclude`."
        )


def _check_swap(layer: Layer) -> None:
    """Refuses to swap Keras's group norm and ours, unless we know that the outputs stay the same.

    The two read masks differently, so the layer must have none, or be one of ours that already
    reads them in Keras's way.
    """
    ours = isinstance(layer, GroupNormalization)
    masks = [
        mask
        for node in private_graphs.calls(layer)
        for mask in (node.kwargs.get("mask"), *node.args[1:], *map(attached_mask, node.inputs))
    ]
    masked = _has_had_a_mask(layer) or any(mask is not None for mask in masks)
    if masked and not (ours and layer._stock_masks):
        raise ValueError(
            "The layer is given a mask, or `training` in the mask's position, which Keras's "
            "GroupNormalization and ours treat differently. Name the layer in `exclude`."
        )
    if ours and not layer.built:
        raise ValueError(
            "The layer is not built, and Keras's GroupNormalization needs its number of groups. "
            "Call the model on a batch first."
        )
    seen = private_saving.in_a_graph(layer) or getattr(layer, "_has_had_a_mask", None) is not None
    if ours and not (seen or layer._stock_masks):
        raise ValueError(
            "The layer has not been called, so it may yet be given a mask, which Keras's "
            "GroupNormalization treats differently. Call the model on a batch first."
        )
