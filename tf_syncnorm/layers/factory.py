"""Builds the norm layer that a word in a config names."""

import functools
from typing import Any

from tf_syncnorm._compat import keras
from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers.batch_norm import BatchNormalization
from tf_syncnorm.layers.group_norm import GroupNormalization


def _instance_norm(**options: Any) -> Layer:
    for name in sorted({"groups", "channels_per_group"} & options.keys()):
        raise ValueError(
            f"Instance norm has one channel in each group, so it takes no `{name}`: leave it out, "
            f"or create a 'GN'. Received: {name}={options[name]!r}"
        )
    return GroupNormalization(groups=-1, **options)


_KINDS = {
    "sync": BatchNormalization,
    "batch": keras.layers.BatchNormalization,
    "group": GroupNormalization,
    "frozen": functools.partial(BatchNormalization, frozen_statistics=True, trainable=False),
    "instance": _instance_norm,
}
# The same five kinds, in the same order, under the short names that detection configs use.
_KINDS |= zip(("SyncBN", "BN", "GN", "FrozenBN", "IN"), list(_KINDS.values()), strict=True)


def create(kind: str, **options: Any) -> Layer:
    """Returns a new normalisation layer of the kind that a word names.

    Model code that calls this can take its kind of normalisation from a config.

    >>> layer = create("GN", groups=4, name="stem_norm")
    >>> type(layer).__name__, layer.groups
    ('GroupNormalization', 4)

    Args:
        kind: "sync" or "SyncBN" for `SyncBatchNormalization`; "batch" or "BN" for Keras's
            `BatchNormalization`; "group" or "GN" for our `GroupNormalization`; "frozen" or
            "FrozenBN" for a `SyncBatchNormalization` with `frozen_statistics=True` and
            `trainable=False`, in which nothing learns; "instance" or "IN" for instance norm,
            which is our `GroupNormalization` with one channel in each group.
        **options: The arguments of the layer's constructor.

    Returns:
        The layer, not yet built.
    """
    if not isinstance(kind, str) or kind not in _KINDS:
        raise ValueError(f"`kind` must be one of {list(_KINDS)}. Received: kind={kind!r}")
    return _KINDS[kind](**options)
