"""Gives saved states to the norm layers of a model that its own code is creating again.

The code may create them as late as its first call, so `build` and `call` are watched until then.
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
    """Whether `layer` has still to run a `build` of the user's that does anything."""
    if layer.built or isinstance(layer, (*NORMS, Parallel)):
        return False
    builds = (vars(kind).get("build") for kind in type(layer).__mro__)
    codes = (getattr(build, "__code__", None) for build in builds if build and not is_stock(build))
    return any(code is None or set(code.co_names) - {"super", "build", "built"} for code in codes)


def pending(model: Layer) -> "Restorer | None":
    return vars(model).get("_restorer")


def record(model: Layer) -> list[State]:
    """The states of the model's norm layers, with those that it has yet to create."""
    restorer, now = pending(model), [states.of(layer) for layer in states.norms(model)]
    return restorer.saved if restorer and len(now) != len(restorer.saved) else now


class Restorer:
    """The work on one model. `notify` is given the paths to the layers that have changed."""

    def __init__(
        self, model: Layer, saved: list[State], notify: Callable[[list[tree.LayerPath]], None]
    ) -> None:
        self.model, self.saved, self.notify = model, saved, notify
        # These two are weak, or `tree.layer_paths` would find their layers inside a watched one.
        self.given = weakref.WeakKeyDictionary[Layer, int]()  # The index of each layer's state.
        self.built = weakref.WeakSet[Layer]()  # Keras 2 notes only later that `build` has run.
        self.running_builds = 0  # A model's `build` may call it, only for its shapes.
        self.computing = False  # Whether a call is running whose result counts.
        self.too_late = False  # Whether that call may have used a layer before it had its state.

    def start(self) -> None:
        vars(self.model)["_restorer"] = self
        if self._advance() and (self.model.built or isinstance(self.model, NORMS)):
            self.finish()
        else:
            self._watch(self.model, "build")
            self._watch(self.model, "call")

    def finish(self) -> None:
        """Call this when all layers must exist."""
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
        """Gives each layer whose place is certain its state. Returns whether all have theirs."""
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
                self.too_late |= self.computing and layer.built and just_built not in path
                states.apply(layer, state)
                changed.append(path)
            complete &= self.given.setdefault(layer, index) == index
        self.notify(changed)
        return complete

    def _watch(self, layer: Layer, name: str) -> None:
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
