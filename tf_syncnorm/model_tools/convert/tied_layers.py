"""Converts the layers that `fuse` has tied to a converted one."""

from collections.abc import Sequence

from tf_syncnorm._compat.models import Layer
from tf_syncnorm._compat.stock import STATISTICS
from tf_syncnorm.layers.tied import TiedSettings, of
from tf_syncnorm.model_tools.convert import private_in_place


def follow(layer: Layer, new: Layer, settings: Sequence[str]) -> None:
    """Repeats for the twins of `layer` what `in_place.become` has done to it."""
    for other in of(layer):
        other._trainable = layer.trainable
        if isinstance(layer, TiedSettings) or not isinstance(other, TiedSettings):
            private_in_place.become(other, new, settings, was=type(other))
            continue
        # Keras's layer could not apply the twin's activation. So the twin keeps its class, and
        # with it its sync.
        for name in {"momentum", "epsilon"}.intersection(settings):
            setattr(other, name, getattr(layer, name))
        held = {name: w for name in STATISTICS if (w := vars(layer).get(name)) is not None}
        private_in_place._replace(
            other, {n: w for n, w in held.items() if w is not getattr(other, n)}
        )
