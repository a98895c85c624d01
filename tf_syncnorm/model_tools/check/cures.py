"""Writes the calls that `check` advises.

A user will copy them, so each must run on the model exactly as it is printed, and change only the
layers in question. Where no call would work, `obstacle` says why.
"""

import ast
import functools
import glob
import re
from collections.abc import Collection, Iterator
from typing import Any, Generic

from tf_syncnorm import backends
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.models import Layer
from tf_syncnorm._compat.weights import tf_variable
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.shards import uses_batch
from tf_syncnorm.model_tools import recalibrate
from tf_syncnorm.model_tools.convert import replacements, restore
from tf_syncnorm.model_tools.shared import batches, private_calls, tree
from tf_syncnorm.model_tools.shared.job import Job

# Classes whose `__init_subclass__` is known to do nothing that matters here.
_HARMLESS = (object, Generic)


def refusal(layer: Layer) -> str | None:
    """Why `convert` cannot synchronise `layer`, and the cure."""
    try:
        replacements.make(layer, "sync", {})
    except ValueError as error:
        # `convert` suggests excluding the layer, which lets the rest be converted. Here the aim is
        # to synchronise this very layer, so that is no cure.
        cure = "Leave the statistics to `super().call`, and derive"
        return str(error).replace("Name the layer in `exclude`, or derive", cure)
    return None


def obstacle(job: Job, found: tree.Found, layer: Layer) -> str | None:
    """As `refusal`, with the reasons that lie in the model around `layer`."""
    inside = job.strategy.extended.variable_created_in_scope
    holders = [holder for path in found[layer] for holder in path]
    if job.strategy.num_replicas_in_sync > 1 and not all(
        inside(tf_variable(weight)) for weight in layer.weights
    ):
        return "They were built outside the strategy's scope: create or load them inside it."
    if late := next(filter(restore.may_yet_create, holders), None):
        return f"'{late.name}' is not built: call it on a batch, and call `check` again."
    # `convert` may have to derive a class from that of a holder, which runs its
    # `__init_subclass__`. That hook may refuse, or register the new class in the old one's place.
    # `check` must change nothing, so it cannot try, and takes any such hook for an obstacle.
    for kind in (kind for holder in holders for kind in type(holder).__mro__):
        if "__init_subclass__" in vars(kind) and not (compat.is_stock(kind) or kind in _HARMLESS):
            return (
                f"{kind.__name__} has an `__init_subclass__`. Create the layers in its code as "
                "`sn.SyncBatchNormalization`."
            )
    return refusal(layer)


def sync_call(found: tree.Found, layers: list[Layer], backend: str) -> str:
    """The call that makes `layers` reach all replicas of `backend`."""
    ours = [layer for layer in layers if isinstance(layer, BatchNormalization)]
    options: dict[str, Any] = {}
    if any(not layer.synchronized for layer in ours):
        options["synchronized"] = True
    if any(layer.replicas_per_group == 1 for layer in ours):
        options["replicas_per_group"] = None
    if any(getattr(layer, "backend", "auto") != backend for layer in layers):
        options["backend"] = backend
    return convert_call(found, layers, **options)


def unsync_call(found: tree.Found, layers: list[Layer]) -> str:
    """The call that makes `layers` local. It clears any groups, which need `synchronized=True`."""
    grouped = any(getattr(layer, "replicas_per_group", None) for layer in layers)
    options = {"replicas_per_group": None} if grouped else {}
    return convert_call(found, layers, synchronized=False, **options)


def convert_call(found: tree.Found, chosen: Collection[Layer], **options: Any) -> str:
    """The call that converts just `chosen`, such as "`sn.convert(model, include='conv5_*')`"."""
    include, exclude = _selection(found, set(chosen))
    # `convert` refuses a model with an unbuilt layer that may yet create norms, unless that layer
    # is excluded.
    exclude += [glob.escape(tree.name(found, x)) for x in found if restore.may_yet_create(x)]
    return _call("convert", "model", **options, **_patterns(include, exclude))


def narrowed(error: str, found: tree.Found, layers: list[Layer]) -> str:
    """The text `error`, with any call of `convert` in it limited to `layers`.

    A layer's error suggests a call on the whole model, since the layer knows nothing of its place
    in it.
    """

    def call(match: re.Match[str]) -> str:
        value = None if match[2] == "..." else ast.literal_eval(match[2])
        return convert_call(found, layers, **{match[1]: value})

    return re.sub(r"`sn\.convert\(model, (\w+)=([^`]+)\)`", call, error)


def can_recalibrate(layer: Layer) -> bool:
    """Whether `recalibrate` would measure `layer`, and neither skip nor refuse it."""
    theirs = isinstance(layer, backends.horovod.own_layer() or ())
    return uses_batch(layer) and not (theirs or getattr(layer, "virtual_batch_size", None))


def recalibrate_call(found: tree.Found, data: Any, forward: Any) -> str:
    """Such as "`sn.recalibrate(model, data)`", for the `data` and `forward` that `check` got."""
    model, arguments = next(iter(found)), ["model", "data"]
    if data is not None and not batches.is_known_to_end(data):
        arguments.append(f"steps={batches.SURVEYED}")
    if forward or not private_calls.has_call(model):
        arguments.append("forward=forward")
    trained = recalibrate.chosen(found, None, None)
    able = list(filter(can_recalibrate, trained))
    # `recalibrate` refuses layers with different backends, so each backend gets a call of its own.
    named = sorted({x.backend for x in able if isinstance(x, BatchNormalization)}) or ["auto"]
    calls = []
    for backend in named:
        layers = {x for x in able if getattr(x, "backend", named[0]) == backend}
        patterns = _patterns(*_selection(found, layers)) if len(layers) < len(trained) else {}
        calls.append(_call("recalibrate", *arguments, **patterns))
    return " and ".join(calls) + (" on a new generator" if isinstance(data, Iterator) else "")


def _call(tool: str, *names: str, **values: Any) -> str:
    return f"`sn.{tool}({', '.join([*names, *(f'{k}={v!r}' for k, v in values.items())])})`"


def _patterns(include: list[str], exclude: list[str]) -> dict[str, Any]:
    lists = {"include": include, "exclude": exclude}
    return {name: value[0] if len(value) == 1 else value for name, value in lists.items() if value}


def _selection(found: tree.Found, chosen: set[Layer]) -> tuple[list[str], list[str]]:
    """The `include` and `exclude` that select the batch norms `chosen`, and no others.

    To keep the call short, it uses a pattern such as "conv5_*" wherever that matches several chosen
    layers and no other.
    """
    norms = tree.of_kind(found, compat.AnyBatchNorm)
    if chosen == norms.keys():
        return [], []
    names = {layer: tree.name(norms, layer) for layer in norms}
    hits = functools.cache(lambda pattern: tree.matching(norms, "include", pattern))
    include: list[str] = []
    covered: set[Layer] = set()
    for layer, name in names.items():
        if layer in chosen and layer not in covered:
            starts = (glob.escape(name[: cut.end()]) + "*" for cut in re.finditer("[_/]", name))
            wide = (p for p in starts if hits(p) <= chosen and len(hits(p)) > 1)
            include.append(next(wide, glob.escape(name)))
            covered |= hits(include[-1])
    # The path of a layer at the top of the model is a bare name, which also matches any deeper
    # layer of that name. Those must be excluded again.
    exclude = [glob.escape(name) for layer, name in names.items() if layer in covered - chosen]
    return include, exclude
