"""Classes that `convert` derives from a user's class while the program runs.

No other process has such a class. So a saved config names its mixin, which Keras knows, and a
pickle names the function that derives it.
"""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

from tf_syncnorm._compat import keras

# The entry of a config that only the mixin understands.
KEY = "tf_syncnorm"
# If a program hands such a config to the user's own class, that class rejects our entry, and
# Keras's error quotes the config. So the entry carries the cure as text.
_NOTE = "This layer was converted: use `type(layer).from_config`, and not its original class."
_loading = contextvars.ContextVar("loading", default=False)


class Mixin:
    """The first base of such a class. It adds a record of the conversion to the config."""

    _original: Any = None

    @classmethod
    def _bases_around(cls, original: type) -> tuple[type, ...]:
        return cls, original

    @staticmethod
    def _before_use() -> None:
        """Makes the patches that such a class needs. It runs before any layer has the class."""

    def _record_conversion(self) -> Any:
        raise NotImplementedError

    @staticmethod
    def _repeat_conversion(layer: Any, record: Any) -> None:
        """Converts a new `layer` of the user's class. `record` is None if the config has none."""
        raise NotImplementedError

    def get_config(self) -> dict[str, Any]:
        kind = self._original
        config = kind.get_config(self)
        # A list, because Keras would take a dict with "module" and "class_name" for an object to
        # load.
        names = [kind.__module__, kind.__name__, keras.utils.get_registered_name(kind)]
        return {**config, KEY: {"class": names, "record": self._record_conversion(), "note": _NOTE}}

    @classmethod
    def from_config(cls, config: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        config = dict(config)
        entry = config.pop(KEY, {})
        context = contextvars.copy_context()
        context.run(_loading.set, True)
        if kind := cls._original or keras.utils.get_registered_object(entry["class"][2]):
            layer = context.run(kind.from_config, config, *args, **kwargs)
        else:  # Keras imports some classes by their module, and says how to register the others.
            names = zip(("module", "class_name", "registered_name"), entry["class"], strict=True)
            layer = context.run(keras.utils.deserialize_keras_object, dict(names, config=config))
        cls._repeat_conversion(layer, entry.get("record"))
        return layer

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced: Any = super().__reduce_ex__(2)
        make, args, *state = reduced
        if state:  # Keras 2 pickles a layer attribute by attribute.
            mixin = type(self).__bases__[0]
            return _blank, (functools.partial(derive, mixin), self._original), *state
        return getattr(self._original, make.__name__) if inspect.ismethod(make) else make, args


def _blank(deriver: Callable[[type], type], original: type) -> Any:
    """A pickle calls this to make an object of a derived class, and then sets its attributes."""
    return object.__new__(adopt(deriver(original)))


@functools.cache
def derive(mixin: Any, original: Any) -> type:
    """The class that adds `mixin` to the user's class `original`.

    It has the name of `original`, from which Keras derives the keys of a weights file.
    """

    mixin._before_use()

    # For a class with no `get_config` of its own, Keras writes a config from the constructor's
    # arguments. It recognises that case by a mark on the method, which `wraps` copies.
    @functools.wraps(original.get_config)
    def get_config(self: Mixin) -> dict[str, Any]:
        return Mixin.get_config(self)

    # If the class named the user's module, Keras 2 would fall back on the user's own class where
    # our package is not imported, and so load it unconverted.
    members = {"get_config": get_config, "_original": original, "__module__": "tf_syncnorm"}
    derived = type(original.__name__, mixin._bases_around(original), members)
    # Keras maps classes to names and names to classes, and a later entry replaces an earlier one.
    # After both, the derived class is saved under the mixin's name, and that name loads the mixin.
    for kind in (derived, mixin):
        keras.utils.register_keras_serializable("tf_syncnorm", mixin.__name__)(kind)
    return derived


def adopt(kind: type) -> type:
    """Call this as a layer gets the class `kind`. Until then, the user's class stays as it is."""
    if issubclass(kind, Mixin):
        _guard(kind._original)
    return kind


@functools.cache
def _guard(original: Any) -> None:
    """Makes the user's class refuse a converted config, whose record it might only ignore."""
    own = vars(original).get("from_config")

    def from_config(cls: Any, /, config: Any, *args: Any, **kwargs: Any) -> Any:
        _check_unconverted(config)
        load = own.__get__(None, cls) if own else super(original, cls).from_config
        return load(config, *args, **kwargs)

    # Keras 2 reads the signature of `from_config`, to decide whether to pass `custom_objects`.
    signature = inspect.signature(getattr(original.from_config, "__func__", from_config))
    vars(from_config)["__signature__"] = signature
    original.from_config = classmethod(from_config)


def _check_unconverted(config: Any) -> None:
    # A converted model that is being loaded has a record of its parts too.
    if KEY in config and not _loading.get():
        raise ValueError(_NOTE)


def original_class(layer: Any) -> Any:
    return layer._original if isinstance(layer, Mixin) else type(layer)
