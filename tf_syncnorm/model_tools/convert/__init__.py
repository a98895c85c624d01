"""Changes the norm layers of a model into another kind, in place.

Each layer stays the same object and gets another class, so whatever holds it sees the change. That
works for subclassed models too, which could not be rebuilt from a graph.

`convert` first plans every change, which may fail, and only then applies them, which cannot.
`replacements` plans the change of one layer, and `subclasses` deals with a user's own batch norm
class. `configs`, `states` and `restore` make the conversion survive saving and cloning.
"""

import contextlib
import signal
import threading
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

import tensorflow as tf

from tf_syncnorm._compat import names
from tf_syncnorm._compat.models import AnyBatchNorm, Layer
from tf_syncnorm._compat.weights import tf_variable
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.group_norm import GroupNormalization
from tf_syncnorm.layers.parallel import Parallel
from tf_syncnorm.layers.recompute import Recompute
from tf_syncnorm.model_tools.convert import (
    configs,
    private_holders,
    private_in_place,
    private_optimizers,
    replacements,
    restore,
    states,
    subclasses,
)
from tf_syncnorm.model_tools.convert.replacements import Change, Options
from tf_syncnorm.model_tools.shared import tree

Model = TypeVar("Model", bound=Layer)
Patterns = str | Sequence[str] | None
Chosen = dict[Layer, tree.LayerPath]  # The layers to convert, and the first path to each.

OPTIONS = {
    "sync": (*subclasses.SETTINGS, "momentum", "epsilon"),
    "batch": ("momentum", "epsilon"),
    "group": ("groups", "channels_per_group", "epsilon"),
    "frozen": (),
    "syncnorm_group": (),
    "keras_group": (),
}
# These values of `to` act on the model's group norms. All others act on its batch norms.
_SWAPS = ("syncnorm_group", "keras_group")
_WRAPPERS = (Parallel, Recompute)


def convert(
    model: Model,
    to: str = "sync",
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    **options: Any,
) -> Model:
    """Changes the normalisation layers of `model`, in place, and returns `model`.

    No copy is made: any other model that shares those layers changes too. A compiled model
    stays compiled, keeps its optimizer's state, and uses the new layers from its next step.
    A subclass of `BatchNormalization` keeps its own behaviour, and is refused if it does its
    own statistics. A call that raises an error has changed nothing, and Ctrl-C leaves the model
    wholly converted or as it was.

    >>> model = tf.keras.Sequential([tf.keras.Input([4]), tf.keras.layers.BatchNormalization()])
    >>> model = convert(model, "sync", momentum=0.9)
    >>> model.layers[0].synchronized, model.layers[0].momentum
    (True, 0.9)

    Args:
        model: A model or a layer. A block with a `build` of its own must be built.
        to: What the batch norm layers become: "sync" for `SyncBatchNormalization`; "batch"
            for the stock layer; "group" for `GroupNormalization`, which keeps gamma and beta
            but needs fine-tuning; or "frozen", which sets `trainable = False`. Two more values
            convert the group norm layers instead: "syncnorm_group" swaps Keras's class for
            ours, and "keras_group" swaps ours for Keras's.
        include: Converts only the layers that match. A pattern such as "conv5_*", or a list
            of them, is compared with the name and the path of the layer and of each layer
            or model around it.
        exclude: Leaves the layers that match as they are.
        **options: For the new layers. "sync" takes `backend`, `replicas_per_group`,
            `synchronized`, `frozen_statistics`, `momentum` and `epsilon`; "batch" takes the
            last two; "group" takes `epsilon`, and `groups` or `channels_per_group`, each
            lowered to a divisor of the layer's channels. A layer keeps the settings that are
            not given.

    Returns:
        `model`, the same object.
    """
    if not isinstance(to, str) or to not in OPTIONS:
        raise ValueError(f"`to` must be one of {list(OPTIONS)}. Received: to={to!r}")
    if unknown := {name: value for name, value in options.items() if name not in OPTIONS[to]}:
        raise ValueError(
            f"to={to!r} takes the options {[*OPTIONS[to], 'include', 'exclude']}. "
            f"Received: {', '.join(f'{name}={value!r}' for name, value in unknown.items())}"
        )
    names.require_all(__name__)
    configs.guard_older_formats()
    chosen = _choose(model, to, include, exclude)
    _check_scope(chosen)
    changes = {} if to == "frozen" else _plan(chosen, to, options)
    # Other models may hold these layers too, and their traces, optimizers and configs must follow.
    alive = private_holders.alive()
    models = private_holders.held(chosen, alive)
    blocks = configs.blocks(chosen.values(), models)
    for block in blocks:
        configs.check(block)
    frozen = models if to == "frozen" else {}
    for holder, held in frozen.items():
        private_optimizers.check(holder, held)
    # Keras 3's `compile` may have turned XLA on because every layer supported it at the time.
    beyond_xla = {x for x in changes if not getattr(changes[x].new, "supports_jit", True)}
    slowed = [
        m for m, held in models.items() if private_holders.compiles_whole(m) and held & beyond_xla
    ]
    for doubt in _doubts(model, chosen, to, options, bool(slowed)):
        warnings.warn(doubt, stacklevel=2)

    # Nothing has changed up to here, and nothing from here on may fail.
    with _uninterrupted():
        private_holders.forget_traces(chosen, alive)
        for holder, held in frozen.items():
            private_holders.mark_frozen(holder, held)
            private_optimizers.forget(holder, held)
        for layer in chosen:
            states.remember_as_created(layer, thawed=to == "frozen")
            if to == "frozen":
                layer.trainable = False
            elif layer in changes:
                changes[layer].apply()
            private_in_place.level_statistics(layer)
        for block in blocks:
            configs.update(block)
        for holder in slowed:
            holder.jit_compile = False
    return model


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Keeps anything from stopping the changes halfway, which would leave a half-converted model.

    Ctrl-C is held back, and delivered at the end. Warnings are dropped, since the caller may have
    turned them into errors.
    """
    arrived: list[int] = []
    with contextlib.ExitStack() as undo:
        undo.callback(lambda: signal.raise_signal(signal.SIGINT) if arrived else None)
        main = threading.current_thread() is threading.main_thread()
        if main and callable(signal.getsignal(signal.SIGINT)):
            handler = signal.signal(signal.SIGINT, lambda number, _: arrived.append(number))
            undo.callback(signal.signal, signal.SIGINT, handler)
        undo.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        yield


def _choose(model: Layer, to: str, include: Patterns, exclude: Patterns) -> Chosen:
    """The layers that `include` and `exclude` select, of the kind that `to` converts."""
    word, kind = ("group", replacements.StockGroupNorm) if to in _SWAPS else ("batch", AnyBatchNorm)
    found = tree.layer_paths(model)
    norms = {layer: at for layer, at in found.items() if isinstance(layer, kind)}
    late = {layer: at for layer, at in found.items() if restore.may_yet_create(layer)}
    left_out = set() if exclude is None else tree.matching(norms | late, "exclude", exclude)
    if late := {layer: at for layer, at in late.items() if layer not in left_out}:
        raise ValueError(
            f"Not built yet: {tree.listed(late)}. A norm layer that `build` creates later would "
            "stay unconverted. Call the model on a batch first, or name those layers in `exclude`."
        )
    if not norms:
        raise ValueError(
            f"'{model.name}' has no {word} normalisation layer to convert. If it creates its "
            "layers when it is built, call it on a batch first."
        )
    kept = (set(norms) if include is None else tree.matching(norms, "include", include)) - left_out
    if not kept:
        raise ValueError(
            f"No {word} normalisation layer is left to convert: widen `include` or narrow "
            f"`exclude`. Received: include={include!r}, exclude={exclude!r}"
        )
    return {layer: at[0] for layer, at in norms.items() if layer in kept}


def _check_scope(chosen: Chosen) -> None:
    """Refuses layers whose weights the current strategy does not mirror. They could not train."""
    strategy = tf.distribute.get_strategy()
    if strategy.num_replicas_in_sync == 1:
        return
    inside = strategy.extended.variable_created_in_scope
    if outside := [x for x in chosen if not all(inside(tf_variable(w)) for w in x.weights)]:
        raise ValueError(
            f"These layers were built outside the strategy's scope: {_listed(chosen, outside)}. "
            "Create or load the model inside `with strategy.scope():`, then convert it."
        )


def _plan(chosen: Chosen, to: str, options: Options) -> dict[Layer, Change]:
    """The change for each layer that needs one. One error lists all that cannot be converted."""
    changes, refused = {}, defaultdict(list)
    for layer in chosen:
        if to in _SWAPS and isinstance(layer, GroupNormalization) == (to == "syncnorm_group"):
            continue
        try:
            changes[layer] = replacements.make(layer, to, options)
        except ValueError as error:
            refused[str(error)].append(layer)
    if refused:
        reasons = (f"\n  {_listed(chosen, layers)}: {why}" for why, layers in refused.items())
        raise ValueError(f"Cannot convert to {to!r}, and nothing was changed.{''.join(reasons)}")
    for layer, change in changes.items():
        private_in_place.prepare(layer, change.new)
    return changes


def _doubts(model: Layer, chosen: Chosen, to: str, options: Options, slowed: bool) -> Iterator[str]:
    """Warnings about what the caller may well expect of this conversion, and will not get.

    `slowed` says that some model is about to lose its `jit_compile`.
    """
    if to in ("sync", "group") and not any(layer.trainable for layer in chosen):
        yield "Every converted layer is frozen, and stays so. Set `trainable = True` to train them."
    off = [x for x in chosen if isinstance(x, BatchNormalization) and not x.synchronized]
    if off and to == "sync" and not options:
        yield (
            f"These layers have `synchronized=False`, and keep it: {_listed(chosen, off)}. Pass "
            "`synchronized=True` to turn them on."
        )
    if to in ("batch", "keras_group") and (
        left := tree.of_kind(tree.layer_paths(model), _WRAPPERS)
    ):
        yield (
            f"These layers are still this package's, so a saved file needs it: {tree.listed(left)}."
            + replacements.STRIP
        )
    if slowed:
        yield "The new layers' backend cannot run in XLA, so `jit_compile` is turned off."


def _listed(chosen: Chosen, layers: Iterable[Layer]) -> str:
    return tree.listed({layer: [chosen[layer]] for layer in layers})
