"""Keeps a conversion in the `.keras` file of a model whose own code creates its layers.

Keras saves only the arguments of such a model or block, a *maker*, and loading runs its code
again. So a maker gets a class that adds the state of its norm layers to the file, and the loader
converts them again before the optimizer and the weights are restored.
"""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

from tf_syncnorm._compat import derived, keras
from tf_syncnorm._compat import models as compat
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.model_tools import plans, subclasses, tree
from tf_syncnorm.model_tools.tree import Found

State = dict[str, Any]
_NORMS = (compat.AnyBatchNorm, plans.StockGroupNorm)
# The makers that are being loaded. Until their weights are, they may create layers anew.
_waiting: weakref.WeakKeyDictionary[Layer, list[State]] = weakref.WeakKeyDictionary()


def find(chosen: Found, around: dict[Layer, set[Layer]]) -> list[Layer]:
    """The makers of the `chosen` layers, on the routes to them and among the holders `around`."""
    holders = {holder: set(held) for holder, held in around.items()}
    for layer, routes in chosen.items():
        for holder in routes[0][:-1]:
            holders.setdefault(holder, set()).add(layer)
    return [
        holder
        for holder, held in holders.items()
        if not (compat.is_stock(type(holder)) or isinstance(holder, _NORMS) or _saves(holder, held))
    ]


def _saves(holder: Layer, layers: set[Layer]) -> bool:
    """Whether the config of `holder` holds those of `layers`, and not just their arguments."""
    config, asked = "", set()

    def watched(layer: Layer, method: Callable[[], State]) -> Callable[[], State]:
        @functools.wraps(method)
        def get_config() -> State:
            asked.add(layer)
            return method()

        return get_config

    # A model need not be able to write a config, least of all while its constructor runs.
    with warnings.catch_warnings(), contextlib.suppress(Exception), contextlib.ExitStack() as undo:
        warnings.simplefilter("ignore")
        for layer in layers:
            vars(layer)["get_config"] = watched(layer, layer.get_config)
            undo.callback(vars(layer).pop, "get_config")
        config = repr({**holder.get_config(), "name": None})
    return asked == layers and all(f"'name': {layer.name!r}" in config for layer in layers)


def norms(maker: Layer) -> list[Layer]:
    """In an order that the maker's code repeats. Their names may differ from run to run."""
    return [layer for layer in tree.routes(maker) if isinstance(layer, _NORMS)]


def can_remember(maker: Layer) -> bool:
    """A class may refuse to be derived from, as in an `__init_subclass__` that registers it."""
    with contextlib.suppress(Exception):
        remembering(derived.original_class(maker))
        return True
    return False


def remember(maker: Layer) -> None:
    derived.set_class(maker, remembering(derived.original_class(maker)))


def forget(maker: Layer) -> None:
    derived.set_class(maker, derived.original_class(maker))


@functools.cache
def remembering(original: type) -> type:
    """The class that a maker of the class `original` gets."""
    return derived.derive(original, (_Remembering, original), remembering, ConvertedModel)


class _Remembering(derived.Derived):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # Other formats, such as KerasHub's presets, accept no class but the user's.
        return type(self) if derived.in_keras_file() else self._original

    def _record(self) -> list[State] | None:
        if derived.in_keras_file():
            return [_state(layer) for layer in norms(self)]
        if not derived.looking_for_weights():
            warnings.warn(
                f"The code of {type(self).__name__} creates its own layers, so a model made from "
                "this config, such as a clone, an `.h5` file or a preset, comes back unconverted. "
                "Call `sn.convert` on that model too, or save a `.keras` file.",
                stacklevel=3,
            )
        return None

    def build_from_config(self, config: dict[str, Any]) -> None:
        super().build_from_config(config)  # type: ignore[misc]
        _restore(self)

    def load_own_variables(self, store: Any) -> None:
        _restore(self)
        saved = _waiting.pop(self, None)
        if saved is not None and len(saved) != len(norms(self)):
            warnings.warn(
                f"{type(self).__name__} was saved with {len(saved)} normalisation layers and now "
                f"has {len(norms(self))}, so it comes back unconverted. Use "
                "`sn.convert(load_model(path))`, which keeps the optimizer's state.",
                stacklevel=2,
            )
        super().load_own_variables(store)  # type: ignore[misc]


@keras.utils.register_keras_serializable("tf_syncnorm")
class ConvertedModel(keras.layers.Layer):
    """What a `.keras` file names in place of a maker."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Layer:
        maker, saved = derived.revive(config)
        _waiting[maker] = saved
        remember(maker)
        _restore(maker)
        return maker


def _state(layer: Layer) -> State:
    ours = isinstance(layer, plans.OURS)
    if isinstance(layer, compat.AnyBatchNorm):
        to, settings = "sync" if ours else "batch", subclasses.settings(layer)
    else:
        to, settings = "group" if ours else "keras_group", {"epsilon": float(layer.epsilon)}
        by_size = ours and layer.channels_per_group and not layer.built
        name = "channels_per_group" if by_size else "groups"
        settings[name] = int(getattr(layer, name))
    return {"to": to, "trainable": bool(layer.trainable), "settings": settings}


def _restore(maker: Layer) -> None:
    """Converts the layers of a maker that is being loaded, if all of them exist by now."""
    if maker not in _waiting or len(layers := norms(maker)) != len(_waiting[maker]):
        return
    for layer, saved in zip(layers, _waiting[maker], strict=True):
        to, settings, now = saved["to"], saved["settings"], _state(layer)
        if to != now["to"] or (to == "sync" and settings != now["settings"]):
            # A saved model must open where its backend is not registered.
            plan = plans.make(layer, to, {k: v for k, v in settings.items() if k != "backend"})
            plan.prepare()
            plan.carry_out()
        for name, value in settings.items():
            setattr(layer, name, value)
        if layer.trainable != saved["trainable"]:
            layer.trainable = saved["trainable"]
