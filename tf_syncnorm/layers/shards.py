"""The way from a batch norm layer into the training pass, for the layer and the model tools.

A shard is one replica's part of the batch, as it arrives at one layer.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_syncnorm import backends
from tf_syncnorm._compat.masks import propagated
from tf_syncnorm.backends.identity import Caller, Identity
from tf_syncnorm.core import passes
from tf_syncnorm.core.seam import Norm
from tf_syncnorm.layers import epilogue, lists
from tf_syncnorm.layers.arguments import check_count
from tf_syncnorm.layers.inputs import align_mask, as_rows, channel_axes, floating, refuse_weights


class LayerCall(NamedTuple):
    """What a batch norm layer was given: one map, its mask and its shortcut, or a list of each."""

    layer: Any
    inputs: Any
    mask: Any
    shortcut: Any = None


class Normalized(NamedTuple):
    """The layer's output, and the stack of `Moments` that it used."""

    y: Any
    moments: tf.Tensor


def uses_batch(layer: Any) -> bool:
    """Whether a batch norm layer trains with the batch's statistics, and not the moving ones."""
    return bool(layer.trainable and not getattr(layer, "frozen_statistics", False))


class Shard:
    """One replica's checked input to a batch norm layer, which may be ours or a stock one.

    It hides whether the layer was given a list, or ragged tensors. The pass sees only dense maps,
    and `output` or `finish` puts the results back into the form of the input.

    Attributes:
        maps: The dense floating-point inputs. There is one, unless the layer was given a list.
        masks: For each map, its mask as `align_mask` returns it, or None.
        shortcuts: A shortcut for each map, or an empty list.
        channels: The channel axes of the maps.
    """

    def __init__(self, layer: Any, inputs: Any, mask: Any, shortcut: Any = None) -> None:
        self.layer, self._listed = layer, lists.is_list(inputs)
        self.maps, self.masks, self._restores = zip(
            *lists.each(self._read, inputs, mask), strict=True
        )
        self.channels = channel_axes(layer.axis, self.maps[0].shape)
        self.shortcuts = [
            tf.cast(as_rows(own, None, layer.axis)[0], self.maps[0].dtype)
            for own in epilogue.shortcuts(inputs, shortcut)
        ]
        if self._listed:
            lists.check_alike(
                layer.axis, [x.shape for x in self.maps], [x.dtype for x in self.maps]
            )

    def _read(self, inputs: Any, mask: Any) -> tuple[tf.Tensor, tf.Tensor | None, Any]:
        """One input as a dense map, with its mask, and the function that restores its form."""
        layer, leading = self.layer, propagated(inputs, mask)
        x, mask, restore = as_rows(inputs, mask, layer.axis)
        mask = refuse_weights(mask, layer.name)
        channels, leading = channel_axes(layer.axis, x.shape), leading or x is not inputs
        return (
            floating(x, layer.compute_dtype),
            align_mask(mask, x, channels, leading=leading),
            restore,
        )

    def mask_out(self) -> None:
        """Masks every element, so that this replica joins the collectives but adds nothing."""
        self.masks = tuple(align_mask(False, x, self.channels) for x in self.maps)

    def caller(self, identity: Identity | str) -> Caller:
        """Describes this call to the backends, which match the replicas' messages by `identity`."""
        x = self.maps[0]
        return Caller(
            self.layer.name, identity, x.dtype, math.prod(x.shape[a] for a in self.channels)
        )

    def replica_set(self, identity: Identity | str) -> passes.ReplicaSet:
        """The replicas that the layer, if it is synchronised, shares its statistics with."""
        if not (hasattr(self.layer, "backend") or tf.distribute.has_strategy()):
            return passes.ReplicaSet()  # A stock layer knows no other backend.
        return backends.resolve(*sync_settings(self.layer), self.caller(identity))

    def norm(self) -> Norm:
        """The pass's description of this call, without the moving statistics."""
        layer, activation = self.layer, epilogue.in_kernels(epilogue.activation_of(self.layer))
        norm = Norm(self.maps, self.masks, self.channels, layer.epsilon, layer.gamma, layer.beta)
        return norm._replace(shortcuts=self.shortcuts, activation=activation)

    def normalize(self, replicas: passes.ReplicaSet) -> Normalized:
        """Runs the pass among `replicas`, and leaves the moving statistics as they are."""
        (found,) = passes.run([self.norm()], replicas)
        return Normalized(self.output(found.ys), found.moments)

    def output(self, ys: Sequence[tf.Tensor]) -> Any:
        """The layer's output, given the maps `ys` that the pass has returned for `norm()`."""
        return self._restored([epilogue.after_kernels(self.layer, y) for y in ys])

    def finish(self, ys: Sequence[tf.Tensor]) -> Any:
        """The layer's output, given normalised maps that still lack the shortcut and activation."""
        pairs = itertools.zip_longest(ys, self.shortcuts)
        return self._restored([epilogue.finish(self.layer, *pair) for pair in pairs])

    def _restored(self, ys: Sequence[tf.Tensor]) -> Any:
        """In the input's form: a list or not, ragged or not."""
        outputs = [restore(y) for restore, y in zip(self._restores, ys, strict=True)]
        return outputs if self._listed else outputs[0]


def sync_settings(layer: Any) -> tuple[str, int | None]:
    """The `backend` and `replicas_per_group` of a synchronised layer, ours or a stock one."""
    per_group = check_count("replicas_per_group", getattr(layer, "replicas_per_group", None))
    return getattr(layer, "backend", "strategy"), per_group
