"""Keeps a norm layer and its twins in step.

A twin is the layer that `fuse` puts in a norm's place. It has the norm's very weights, and an
activation of its own. If only one of the two were frozen or converted, the other would go on
moving the statistics that they share. So a change to either is made to both, as if both models
held one layer.
"""

import weakref
from typing import Any

from tf_syncnorm._compat.models import Layer

_SETTINGS = {
    *("_trainable", "momentum", "renorm_momentum", "epsilon"),
    *("synchronized", "backend", "replicas_per_group", "frozen_statistics"),
}
# Outside the layers, so that neither keeps the other alive, and a pickle holds only one.
_families: "weakref.WeakKeyDictionary[Layer, weakref.WeakSet[Layer]]" = weakref.WeakKeyDictionary()


def tie(layer: Layer, new: Layer) -> None:
    _families[new] = _families.setdefault(layer, weakref.WeakSet([layer]))
    _families[new].add(new)


def of(layer: Layer) -> list[Layer]:
    return [other for other in _families.get(layer, ()) if other is not layer]


class TiedSettings:
    """The first base of our norm layers. It hands each new setting on to the layer's twins."""

    _trainable: bool

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for other in of(self) if name in _SETTINGS else ():
            if name in vars(other) and vars(other)[name] is not vars(self)[name]:
                setattr(other, name, vars(self)[name])

    @property
    def trainable(self) -> bool:
        # A twin that has been converted to Keras's own class hands nothing on, so it is asked.
        return next(
            (other for other in of(self) if not isinstance(other, TiedSettings)), self
        )._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        super(TiedSettings, type(self)).trainable.fset(self, value)  # type: ignore[misc]
