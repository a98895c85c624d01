"""The way from a batch norm layer into the training pass, for the layer and the model tools."""

from typing import Any

import tensorflow as tf

from tf_syncnorm import arguments, backends
from tf_syncnorm.core import passes
from tf_syncnorm.core.context import Context


class Shard:
    """One replica's checked input to a batch norm layer, which may be ours or a stock one."""

    def __init__(self, layer: Any, inputs: tf.Tensor, mask: Any) -> None:
        self.layer = layer
        self.x = arguments.floating(inputs, layer.compute_dtype)
        self.channels = arguments.channel_axes(layer.axis, self.x.shape)
        self.mask = arguments.align_mask(mask, self.x, self.channels)

    def batch(self) -> passes.Batch:
        """The replicas that the layer, if it is synchronised, shares its statistics with."""
        backend = getattr(self.layer, "backend", "strategy")
        per_group = getattr(self.layer, "replicas_per_group", None)
        return backends.resolve(backend, per_group, self.layer.name, self.x.dtype)

    def normalize(
        self, batch: passes.Batch, context: Context, moving: passes.Moving | None = None
    ) -> passes.Result:
        layer = self.layer
        weights = {"gamma": layer.gamma, "beta": layer.beta, "epsilon": layer.epsilon}
        found = passes.normalize(
            self.x, self.mask, self.channels, batch, context, moving=moving, **weights
        )
        return found._replace(y=tf.cast(found.y, layer.compute_dtype))
