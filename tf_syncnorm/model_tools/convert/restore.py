"""Gives saved states to the norm layers of a model that its own code is creating again.

Loading a subclassed model runs its code, which creates unconverted layers. The config holds a list
of their states, in the model's order (see `states`). Each layer must get its state before it is
used, or has weights loaded into it. But the code may create layers in its constructor, in a
`build`, or as late as its first call. So `Restorer` wraps `build` and `call` until all have turned
up.
"""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from tf_syncnorm._compat.models import Layer, is_stock
from tf_syncnorm._compat.tracing import building
from tf_syncnorm.layers.parallel import Parallel
from tf_syncnorm.model_tools.convert import states
from tf_syncnorm.model_tools.convert.states import NORMS, State
from tf_syncnorm.model_tools.shared import tree


def may_yet_create(layer: Layer) -> bool:
    """Whether `layer` has yet to run a `build` of the user's, which might create norm layers.

    A `build` that only calls `super().build` or sets `self.built` cannot, as its names show.
    """
    if layer.built or isinstance(layer, (*NORMS, Parallel)):
        return False
    builds = (vars(kind).get("build") for kind in type(layer).__mro__)
    codes = (getattr(build, "__code__", None) for build in builds if build and not is_stock(build))
    return any(code is None or set(code.co_names) - {"super", "build", "built"} for code in codes)


def pending(model: Layer) -> "Restorer | None":
    """The restorer of `model`, if some of its norm layers are still waiting for their states."""
    return vars(model).get("_restorer")


def record(model: Layer) -> list[State]:
    """The states to save for `model`.

    If it was loaded and has yet to create some of its layers, these are the states that it came
    with.
    """
    restorer, now = pending(model), [states.of(layer) for layer in states.norms(model)]
    return restorer.saved if restorer and len(now) != len(restorer.saved) else now


class Restorer:
    """Hands out the `saved` states of one model. `notify` gets the paths of changed layers."""

    def __init__(
        self, model: Layer, saved: list[State], notify: Callable[[list[tree.LayerPath]], None]
    ) -> None:
        self.model, self.saved, self.notify = model, saved, notify
        # The restorer is an attribute of the model, and `tree.layer_paths` searches attributes for
        # layers. These two collections are weak, so that it does not find layers through them.
        self.given = weakref.WeakKeyDictionary[Layer, int]()  # The index of each layer's state.
        # The layers whose `build` has run. Keras 2 sets `layer.built` only after our wrapper
        # returns.
        self.built = weakref.WeakSet[Layer]()
        # A model's `build` may call the model only to learn its shapes. That is not its first call.
        self.running_builds = 0
        self.computing = False  # Whether a call is running whose result counts.
        self.too_late = False  # Whether that call may have used a layer before it had its state.

    def start(self) -> None:
        """Gives out the states that have their layers already, and watches for the other layers."""
        vars(self.model)["_restorer"] = self
        if self._advance() and (self.model.built or isinstance(self.model, NORMS)):
            self.finish()
        else:
            self._watch(self.model, "build")
            self._watch(self.model, "call")

    def finish(self) -> None:
        """Gives out the last states, and stops watching. It raises if the layers do not fit."""
        if not self._advance():
            raise ValueError(
                f"{type(self.model).__name__} was saved with {len(self.saved)} normalisation "
                f"layers and now has {len(states.norms(self.model))}, or has them in another "
                "order, so its conversion cannot be restored. Use the code that saved it; or "
                "create the model, convert it, and call `load_weights`."
            )
        vars(self.model).pop("_restorer", None)
        for layer, name in itertools.product(tree.layer_paths(self.model), ("build", "call")):
            if getattr(watched := vars(layer).get(name), "restorer", None) is self:
                del vars(layer)[name]
                vars(layer).update({name: watched.replaced} if watched.replaced else {})

    def _advance(self, just_built: Layer | None = None) -> bool:
        """Gives its state to each layer whose index is certain. Returns whether all have theirs.

        States go by position. While some layers are missing, an unbuilt part may yet insert any
        number of them, so only the layers ahead of the first such part have a certain index.
        """
        found = tree.layer_paths(self.model)
        late = {layer for layer in found if may_yet_create(layer) and layer not in self.built}
        for layer in late:
            self._watch(layer, "build")
        norms = [layer for layer in found if isinstance(layer, NORMS)]
        if not (complete := len(norms) == len(self.saved)):
            before = itertools.takewhile(lambda layer: layer not in late, found)
            norms = [layer for layer in before if isinstance(layer, NORMS)] if late else []
        changed = []
        for index, (layer, state) in enumerate(zip(norms, self.saved, strict=False)):
            if layer not in self.given and states.of(layer) != state:
                path = found[layer][0]
                # A layer that a real call has built may have run already, as an unconverted one.
                # That cannot be so if the `build` that has just ended is on the path to it.
                self.too_late |= self.computing and layer.built and just_built not in path
                states.apply(layer, state)
                changed.append(path)
            complete &= self.given.setdefault(layer, index) == index
        self.notify(changed)
        return complete

    def _watch(self, layer: Layer, name: str) -> None:
        """Wraps the method `name` of this one layer, so that `_advance` runs when it is called."""
        method = getattr(layer, name)
        if getattr(method, "restorer", None) is self:
            return

        @functools.wraps(method)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self._building(layer) if name == "build" else self._calling():
                return method(*args, **kwargs)

        vars(watched).update(restorer=self, replaced=vars(layer).get(name))
        vars(layer)[name] = watched

    @contextlib.contextmanager
    def _building(self, layer: Layer) -> Iterator[None]:
        """Runs around a watched `build`, after which there may be new layers."""
        self.running_builds += 1
        try:
            yield
        finally:
            self.running_builds -= 1
        if pending(self.model):
            self.built.add(layer)
            self._advance(layer)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        """Runs around the model's `call`. After a call that computes, all layers must exist."""
        if self.running_builds or not pending(self.model):
            yield
            return
        self.computing = False
        self._advance()
        self.computing = not building()
        yield
        if self._advance() or self.computing:
            self.finish()
        if self.too_late:
            raise RuntimeError(
                f"{type(self.model).__name__} used a norm layer in its first call before that "
                "could be converted again. Call the copy on a `keras.Input` first, which only "
                "builds it."
            )
