"""Keeps a conversion in the config of a block: a layer or model whose code creates its layers.

Keras saves only the arguments of a block, and loading or cloning runs its code again. So the block
gets a class that adds the states of its norm layers to its config, and converts them in the copy.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from tf_syncnorm._compat import keras, saving
from tf_syncnorm._compat.models import Layer, is_stock
from tf_syncnorm.model_tools.convert import (
    derived,
    private_in_place,
    private_saving,
    replacements,
    restore,
    states,
)
from tf_syncnorm.model_tools.convert.states import NORMS, State
from tf_syncnorm.model_tools.shared.tree import OURS, LayerPath


# Saved configs hold this name.
@keras.utils.register_keras_serializable("tf_syncnorm")
class ConvertedModel(derived.Mixin, saving.KeepsFrozenLayers):
    """The mixin that a block has while its norm layers differ from those that its code creates."""

    def _record_conversion(self) -> list[State]:
        # A KerasHub preset would name our mixin as its class. `from_preset` accepts only a subclass
        # of the model's own class (keras_hub/src/models/backbone.py), so it could not load that.
        if hasattr(self, "save_to_preset") and private_saving.writing_preset():
            raise _refusal(self, "a preset")
        return restore.record(self)

    @staticmethod
    def _repeat_conversion(layer: Layer, record: list[State] | None) -> None:
        if record is not None:
            restore.Restorer(layer, record, _update_parts).start()
            private_in_place.set_class(layer, _converted_class(layer))

    @staticmethod
    def _before_use() -> None:
        guard_older_formats()

    def load_own_variables(self, store: Any) -> None:
        """Finishes the conversion first, since the file has the weights of the new layers."""
        if restorer := restore.pending(self):
            restorer.finish()
        super().load_own_variables(store)  # type: ignore[misc]


def blocks(paths: Iterable[Sequence[Layer]], around: Mapping[Layer, set[Layer]]) -> list[Layer]:
    """The holders whose configs would lose the conversion of the norm layers inside them.

    The candidates lie on `paths`, which lead to those norms, or are keys of `around`, which gives
    the norms inside other live models. Keras's own classes save their layers' configs, and need no
    help.
    """
    holders = {holder: set(held) for holder, held in around.items()}
    for path in paths:
        for holder in path:
            holders.setdefault(holder, set()).add(path[-1])
    return [x for x, held in holders.items() if not (is_stock(type(x)) or _saves(x, held))]


def _saves(holder: Layer, layers: set[Layer]) -> bool:
    """Whether the config of `holder` contains the configs of `layers`, and so their conversion.

    A user's class may save its layers, or only the arguments from which it creates them. To find
    out, we ask it for its config, and watch whether it asks each of `layers` for theirs.
    """
    asked = set()

    def spy(layer: Layer, method: Callable[[], State]) -> Callable[[], State]:
        @functools.wraps(method)
        def get_config() -> State:
            asked.add(layer)
            return method()

        return get_config

    # `get_config` may raise: a model need not have one, and its constructor may still be running.
    # We then go on to the last line.
    with warnings.catch_warnings(), contextlib.suppress(Exception), contextlib.ExitStack() as undo:
        warnings.simplefilter("ignore")
        # The holder is itself a user's norm. Its config may leave out a setting that its
        # constructor fixes, and a change to that setting would then be lost.
        if isinstance(holder, NORMS):
            saved = derived.original_class(holder).get_config(holder).keys()
            return bool({"trainable", *states.of(holder)["settings"]} - {"synchronized"} <= saved)
        for layer in layers:
            vars(layer)["get_config"] = spy(layer, layer.get_config)
            undo.callback(vars(layer).pop, "get_config")
        config = repr({**holder.get_config(), "name": None})
        return asked == layers and all(f"'name': {layer.name!r}" in config for layer in layers)
    return isinstance(holder, NORMS)


def check(block: Layer) -> None:
    """Refuses a block from whose class we cannot derive ours.

    Its `__init_subclass__` may raise, for example because it registers each class under a unique
    name.
    """
    try:
        _converted_class(block)
    except Exception as error:
        raise ValueError(
            f"{type(block).__name__} creates its own layers and cannot be subclassed, so a "
            f"saved file or a clone would come back unconverted. Name '{block.name}' in "
            "`exclude`, or create its norm layers with `sn.create`."
        ) from error


def update(block: Layer) -> None:
    """Gives `block` the mixin if it holds converted layers, and else its original class again.

    So a block whose conversion has been undone saves files that open without this package.
    """
    original = derived.original_class(block)
    synchronised = isinstance(block, derived.Mixin) and not isinstance(block, ConvertedModel)
    if synchronised or original in (*OURS, replacements.StockGroupNorm):
        return
    changed = any(isinstance(x, OURS) or states.changed(x) for x in states.norms(block))
    private_in_place.set_class(block, _converted_class(block) if changed else original)


def _update_parts(paths: list[LayerPath]) -> None:
    """Gives the mixin to the inner blocks of a loaded one, since they may be saved on their own."""
    for part in blocks((path[1:] for path in paths), {}):
        update(part)


def _converted_class(block: Layer) -> type:
    return derived.derive(ConvertedModel, derived.original_class(block))


def guard_older_formats() -> None:
    """From now on, Keras refuses to write a file from which a conversion would not come back."""
    saving.before_older_formats(_check_format)


def _check_format(model: Layer, h5: bool) -> None:
    """Refuses to write an `.h5` file or a Keras 2 SavedModel that would lose a conversion."""
    # An `.h5` file names the outermost model by its bare class name
    # (keras/src/legacy/saving/saving_utils.py, `model_metadata`). That finds the user's class, and
    # not our mixin, so nothing would repeat the conversion.
    if h5 and isinstance(model, ConvertedModel):
        raise _refusal(model, "an `.h5` file")
    # Keras 2 sets `trainable = True` on each trainable layer that it loads from a SavedModel
    # (tf_keras/src/saving/legacy/saved_model/load.py), which thaws the layers inside it. Our own
    # classes guard against that, but Keras's `TimeDistributed` does not.
    for layer in () if h5 else saving.layers(model):
        wraps = isinstance(layer, keras.layers.TimeDistributed) and layer.trainable
        if wraps and any(states.changed(x) and not x.trainable for x in states.norms(layer)):
            raise ValueError(
                f"A SavedModel would thaw the frozen layers inside '{layer.name}'. Save a `.keras` "
                "file, set the wrapper's `trainable = False`, or use `model.export`."
            )


def _refusal(block: Layer, form: str) -> ValueError:
    return ValueError(
        f"{type(block).__name__} creates its own layers, so {form} would come back unconverted. "
        "Save a `.keras` file. Or undo the conversion first, as `sn.convert(model, 'batch')` "
        "undoes `sn.convert(model)`, or copy the weights into an unconverted model."
    )
