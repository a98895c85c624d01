"""The way from a batch norm layer into the training pass, for the layer and the model tools."""

import math
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm import _compat, backends
from tf_syncnorm.backends.identity import Caller, Identity
from tf_syncnorm.core import passes
from tf_syncnorm.core.context import Context
from tf_syncnorm.inputs import align_mask, as_rows, channel_axes, floating


class Shard:
    """One replica's checked input to a batch norm layer, which may be ours or a stock one."""

    def __init__(self, layer: Any, inputs: Any, mask: Any) -> None:
        self.layer, leading = layer, _compat.propagated(inputs, mask)
        x, mask, self._restore = as_rows(inputs, mask, layer.axis)
        self.x = floating(x, layer.compute_dtype)
        self.channels = channel_axes(layer.axis, x.shape)
        self.mask = align_mask(mask, x, self.channels, leading=leading or x is not inputs)
        if _compat.WEIGHTED_MASKS and mask is not None and _may_hold_weights(mask):
            warnings.warn(
                f"'{layer.name}' reads every value of `mask` but 0 as true, where Keras 2's own "
                "layer reads weights. Pass a boolean mask to say that you mean that.",
                stacklevel=2,
            )

    def caller(self, identity: Identity | str) -> Caller:
        width = math.prod(self.x.shape[a] for a in self.channels)
        return Caller(self.layer.name, identity, self.x.dtype, width)

    def batch(self, identity: Identity | str) -> passes.Batch:
        """The replicas that the layer, if it is synchronised, shares its statistics with."""
        backend = getattr(self.layer, "backend", "strategy")
        per_group = getattr(self.layer, "replicas_per_group", None)
        return backends.resolve(backend, per_group, self.caller(identity))

    def normalize(
        self, batch: passes.Batch, context: Context, moving: passes.Moving | None = None
    ) -> passes.Result:
        layer = self.layer
        weights = {"gamma": layer.gamma, "beta": layer.beta, "epsilon": layer.epsilon}
        found = passes.normalize(
            self.x, self.mask, self.channels, batch, context, moving=moving, **weights
        )
        return found._replace(y=self.output(found.y))

    def output(self, y: tf.Tensor) -> Any:
        """`y` in the layer's dtype, and ragged if the input was."""
        return self._restore(tf.cast(y, self.layer.compute_dtype))


def _may_hold_weights(mask: Any) -> bool:
    mask = tf.convert_to_tensor(mask)
    if mask.dtype == tf.bool:
        return False
    known = tf.get_static_value(mask)
    return known is None or not np.isin(known, (0, 1)).all()
