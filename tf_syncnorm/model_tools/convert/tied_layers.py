"""Converts the layers that `fuse` has tied to a converted one. See `layers.tied`."""

from collections.abc import Sequence

from tf_syncnorm._compat.models import Layer, set_own_trainable
from tf_syncnorm._compat.stock import STATISTICS
from tf_syncnorm.layers.tied import TiedSettings, of
from tf_syncnorm.model_tools.convert import private_in_place


def follow(layer: Layer, new: Layer, settings: Sequence[str]) -> None:
    """Repeats for the layers tied to `layer` what `private_in_place.become` has done to it."""
    for other in of(layer):
        set_own_trainable(other, layer.trainable)
        if isinstance(layer, TiedSettings) or not isinstance(other, TiedSettings):
            private_in_place.become(other, new, settings, was=type(other))
            continue
        # `layer` has become Keras's own. The tied layer cannot, because it would lose its
        # activation and shortcut. So it keeps our class, and stays synchronised. It takes only the
        # settings that both classes have, and any statistics that `layer` now keeps in new
        # variables.
        for name in {"momentum", "epsilon"}.intersection(settings):
            setattr(other, name, getattr(layer, name))
        held = {name: w for name in STATISTICS if (w := vars(layer).get(name)) is not None}
        private_in_place.replace_weights(
            other, {n: w for n, w in held.items() if w is not getattr(other, n)}
        )
