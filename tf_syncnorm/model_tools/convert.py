"""Changes the batch norm layers of a model into another kind, in place."""

import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tf_syncnorm import arguments
from tf_syncnorm._compat import in_place, keras, tf_variable
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.backends import horovod
from tf_syncnorm.inputs import channel_axes
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.group_norm import GroupNormalization
from tf_syncnorm.model_tools import tree
from tf_syncnorm.model_tools.tree import Found

Model = TypeVar("Model", bound=Layer)
Patterns = str | Sequence[str] | None

OPTIONS = {
    "sync": ("backend", "replicas_per_group", "synchronized", "momentum", "epsilon"),
    "batch": ("momentum", "epsilon"),
    "group": ("groups", "channels_per_group", "epsilon"),
    "frozen": (),
}


def convert(
    model: Model,
    to: str = "sync",
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    **options: Any,
) -> Model:
    """Changes the batch norm layers of `model`, in place, and returns `model`.

    No copy is made: any other model that shares those layers changes too. A compiled model
    stays compiled, keeps its optimizer's state, and uses the new layers from its next step.
    A call that raises has changed nothing.

    >>> model = keras.Sequential([keras.Input([4]), keras.layers.BatchNormalization()])
    >>> model = convert(model, "sync", momentum=0.9)
    >>> model.layers[0].synchronized, model.layers[0].momentum
    (True, 0.9)

    Args:
        model: A model or a layer, built or not.
        to: "sync" for `SyncBatchNormalization`; "batch" for the stock layer; "group" for
            `GroupNormalization`, which keeps gamma and beta but needs fine-tuning; or
            "frozen", which sets `trainable = False`.
        include: Converts only the layers that match. A pattern such as "conv5_*", or a list
            of them, is compared with the name and the path of the layer and of each layer
            or model around it.
        exclude: Leaves the layers that match as they are.
        **options: For the new layers. "sync" takes `backend`, `replicas_per_group`,
            `synchronized`, `momentum` and `epsilon`; "batch" takes the last two; "group"
            takes `epsilon`, and `groups` or `channels_per_group`, each lowered to a divisor
            of the layer's channels. A layer keeps the settings that are not given.
    """
    if not isinstance(to, str) or to not in OPTIONS:
        raise ValueError(f"`to` must be one of {list(OPTIONS)}. Received: to={to!r}")
    if unknown := {name: value for name, value in options.items() if name not in OPTIONS[to]}:
        raise ValueError(
            f"to={to!r} takes the options {[*OPTIONS[to], 'include', 'exclude']}. "
            f"Received: {', '.join(f'{name}={value!r}' for name, value in unknown.items())}"
        )
    found = tree.routes(model)
    chosen = _choose(model, found, include, exclude)
    _check_scope(chosen)
    plans = {} if to == "frozen" else _plan_all(chosen, to, options)
    models = in_place.compiled_models(list(chosen))
    beyond_xla = {
        layer for layer, (new, _) in plans.items() if not getattr(new, "supports_jit", True)
    }
    slowed = [m for m, held in models.items() if in_place.compiles_whole(m) and held & beyond_xla]
    doubts = _doubts(found, chosen, to, options)
    if slowed:
        doubts.append("The new layers' backend cannot run in XLA, so `jit_compile` is turned off.")
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)

    # A warning of Keras's may be an error to the caller, and would now leave the work half done.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        in_place.forget_traces(list(chosen))
        for layer in chosen:
            if to == "frozen":
                layer.trainable = False
            else:
                in_place.become(layer, *plans[layer])
            in_place.level_statistics(layer)
            if to == "group" and not layer.built:
                _fit_groups_when_built(layer, options)
        for holder, held in models.items():
            in_place.note_trainable(holder, held)
        for holder in slowed:
            holder.jit_compile = False
    return model


def _choose(model: Layer, found: Found, include: Patterns, exclude: Patterns) -> Found:
    norms = {layer: at for layer, at in found.items() if isinstance(layer, compat.AnyBatchNorm)}
    if not norms:
        raise ValueError(
            f"'{model.name}' has no batch normalisation layer to convert. If it creates its "
            "layers when it is built, call it on a batch first."
        )
    kept = set(norms) if include is None else tree.matching(norms, "include", include)
    if exclude is not None:
        kept -= tree.matching(norms, "exclude", exclude)
    if not kept:
        raise ValueError(
            "No batch normalisation layer is left to convert: widen `include` or narrow "
            f"`exclude`. Received: include={include!r}, exclude={exclude!r}"
        )
    return {layer: at for layer, at in norms.items() if layer in kept}


def _check_scope(chosen: Found) -> None:
    strategy = tf.distribute.get_strategy()
    inside = strategy.extended.variable_created_in_scope
    if strategy.num_replicas_in_sync > 1 and (
        outside := {
            layer: routes
            for layer, routes in chosen.items()
            if not all(inside(tf_variable(weight)) for weight in layer.weights)
        }
    ):
        raise ValueError(
            f"These layers were built outside the strategy's scope: {tree.listed(outside)}. Create "
            "or load the model inside `with strategy.scope():`, then convert it."
        )


def _plan_all(chosen: Found, to: str, options: dict[str, Any]) -> dict[Layer, Any]:
    plans = {}
    refused: dict[str, Found] = {}
    for layer, routes in chosen.items():
        try:
            plans[layer] = _plan(layer, to, options)
        except ValueError as error:
            refused.setdefault(str(error), {})[layer] = routes
    if refused:
        reasons = (f"\n  {tree.listed(layers)}: {why}" for why, layers in refused.items())
        raise ValueError(f"Cannot convert to {to!r}, and nothing was changed.{''.join(reasons)}")
    for layer, (new, _) in plans.items():
        in_place.prepare(layer, new)
    return plans


def _plan(layer: Layer, to: str, options: dict[str, Any]) -> tuple[Layer, list[str]]:
    """A layer of the new kind, which has checked its settings, and the names of those."""
    if type(layer) not in (*compat.STOCK_BATCH_NORMS, BatchNormalization, horovod.own_layer()):
        raise ValueError(
            f"{type(layer).__name__} is a subclass of BatchNormalization, and would lose its own "
            "behaviour. Name the layer in `exclude`, and to synchronise it, derive its class "
            "from `SyncBatchNormalization`."
        )
    axes = arguments.check_axis(layer.axis)
    common = {"name": layer.name, "dtype": layer.dtype_policy}
    common |= {"axis": axes if len(axes) > 1 else axes[0], "epsilon": layer.epsilon}
    if to == "group":
        if len(axes) > 1 or getattr(layer, "virtual_batch_size", None):
            raise ValueError(
                "Group normalisation takes one axis, and no `virtual_batch_size`. Name the "
                f"layer in `exclude`. Received: axis={axes}"
            )
        new = GroupNormalization(**common | options)
        if layer.built:
            _fit_groups(new, compat.built_shape(layer), options)
        return new, ["axis", "epsilon", "groups", "channels_per_group"]

    kept = ["momentum", "virtual_batch_size", "adjustment"]
    if getattr(layer, "renorm", False):
        kept += ["renorm", "renorm_clipping", "renorm_momentum"]
    if to == "sync":
        kept += ["backend", "replicas_per_group"]
        kept += ["synchronized"] if isinstance(layer, BatchNormalization) else []
    # Keras 2's own `synchronized=True` implies `fused=False`, which is then not the user's choice.
    if vars(layer).get("fused") is False and (
        isinstance(layer, BatchNormalization) or not layer.synchronized
    ):
        kept += ["fused"]
    common |= {name: value for name in kept if (value := vars(layer).get(name)) is not None}
    if to == "batch":
        arguments.check_momentum("momentum", options.get("momentum", 0))
        arguments.check_epsilon(options.get("epsilon", 1))
        return keras.layers.BatchNormalization(**common | options), ["synchronized", *options]
    # As when it is loaded, a layer may keep a backend that is not registered here.
    backend = common.pop("backend", "auto")
    new = BatchNormalization(**common | options)
    new.backend = options.get("backend", backend)
    if layer.built:
        channel_axes(axes, compat.built_shape(layer))
    return new, ["synchronized", *options]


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


def _doubts(found: Found, chosen: Found, to: str, options: dict[str, Any]) -> list[str]:
    """What the caller may well expect of this conversion, and will not get."""
    doubts = []
    if to in ("sync", "group") and not any(layer.trainable for layer in chosen):
        doubts.append(
            "Every converted layer is frozen, and stays so. Set `trainable = True` to train them."
        )
    ours = {x: at for x, at in chosen.items() if isinstance(x, BatchNormalization)}
    if to == "sync" and not options and (off := {x: ours[x] for x in ours if not x.synchronized}):
        doubts.append(
            f"These layers have `synchronized=False`, and keep it: {tree.listed(off)}. Pass "
            "`synchronized=True` to turn them on."
        )
    if unbuilt := {
        layer: routes
        for layer, routes in found.items()
        if not (layer.built or isinstance(layer, compat.AnyBatchNorm | GroupNormalization))
        and not compat.is_stock(type(layer).build)
    }:
        doubts.append(
            f"Not built yet: {tree.listed(unbuilt)}. A batch norm that `build` creates later "
            "is not converted: call the model on a batch, then convert it."
        )
    makers = {
        type(holder).__name__
        for layer, routes in chosen.items()
        for holder in routes[0][:-1]
        if not compat.is_stock(type(holder)) and not _saves(holder, layer)
    }
    if makers:
        doubts.append(
            f"The code of {tree.some(sorted(makers))} creates its own layers, so a `.keras` file "
            "or a clone comes back unconverted. Create the model, convert it, then `load_weights`."
        )
    return doubts


def _saves(holder: Layer, layer: Layer) -> bool:
    """Whether the config of `holder` holds that of `layer`."""
    try:
        return f"'name': {layer.name!r}" in repr(holder.get_config())
    except NotImplementedError:
        return False
