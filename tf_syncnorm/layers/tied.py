"""Keeps tied norm layers in step.

`fuse` puts a new layer in a norm's place. The new layer has the very weights of the old one, and an
activation of its own. We call such layers tied. If only one of them were frozen or converted, the
other would go on moving the statistics that they share. So a change to either is made to both, as
if both models held one layer.
"""

import weakref
from typing import Any

from tf_syncnorm._compat import names
from tf_syncnorm._compat.models import Layer

# The attributes that tied layers keep equal.
_SETTINGS = {
    *("_trainable", "momentum", "renorm_momentum", "epsilon"),
    *("synchronized", "backend", "replicas_per_group", "frozen_statistics"),
}
# For each layer, the set of those tied together with it. If a layer held this set as an attribute,
# it would keep the others alive, and its pickle would contain them all.
_families: "weakref.WeakKeyDictionary[Layer, weakref.WeakSet[Layer]]" = weakref.WeakKeyDictionary()


@names.in_keras_3("layers.layer", "_trainable")
@names.in_keras_2("engine.base_layer", "_trainable")
def tie(layer: Layer, new: Layer) -> None:
    """Ties `new` to `layer`, and to all that are tied to `layer` already."""
    _families[new] = _families.setdefault(layer, weakref.WeakSet([layer]))
    _families[new].add(new)


def of(layer: Layer) -> list[Layer]:
    """The other layers that are tied to `layer`."""
    return [other for other in _families.get(layer, ()) if other is not layer]


class TiedSettings:
    """The first base of our norm layers. It hands each new setting on to the tied layers."""

    _trainable: bool

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        for other in of(self) if name in _SETTINGS else ():
            # `other` hands the value back in turn. The comparison ends that recursion.
            if name in vars(other) and vars(other)[name] is not vars(self)[name]:
                setattr(other, name, vars(self)[name])

    @property
    def trainable(self) -> bool:
        # `convert` can give a tied layer Keras's own class, which does not tell us when it is
        # frozen. If there is such a layer, its flag is the one that counts.
        return next(
            (other for other in of(self) if not isinstance(other, TiedSettings)), self
        )._trainable

    @trainable.setter
    def trainable(self, value: bool) -> None:
        super(TiedSettings, type(self)).trainable.fset(self, value)  # type: ignore[misc]
