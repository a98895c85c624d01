"""Group normalisation: batch norm's two passes, with groups of channels for replicas."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from tf_syncnorm import _compat, arguments
from tf_syncnorm._compat import keras, tracing
from tf_syncnorm.core import context, passes, statistics
from tf_syncnorm.core.context import Context
from tf_syncnorm.core.statistics import Axes, Codec, Moments
from tf_syncnorm.inputs import align_mask, as_samples, channel_axes, floating, with_dense_channels


@keras.utils.register_keras_serializable(package="tf_syncnorm")
class GroupNormalization(keras.layers.GroupNormalization):
    """Normalises each sample on its own, over groups of channels. It runs no collective.

    >>> layer = GroupNormalization(channels_per_group=2)
    >>> layer(tf.constant([[0.0, 0.0, 10.0, 10.0]])).numpy().tolist()
    [[0.0, 0.0, 0.0, 0.0]]

    Args:
        groups: The number of groups, or -1 for one channel in each. 32 if neither this nor
            `channels_per_group` is given.
        channels_per_group: The size of each group, in place of their number.

    The other arguments are those of `keras.layers.GroupNormalization`.
    """

    def __init__(
        self,
        groups: int | None = None,
        axis: int = -1,
        epsilon: float = 1e-3,
        *args: Any,
        channels_per_group: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs = dict(**arguments.by_name(super().__init__, 3, args), **kwargs)
        for name in {"center", "scale", "trainable"} & kwargs.keys():
            kwargs[name] = arguments.check_flag(name, kwargs[name])
        channels_per_group = arguments.check_count("channels_per_group", channels_per_group)
        if groups is None:
            groups = 32
        elif channels_per_group:
            raise ValueError(
                "Give `groups` or `channels_per_group`, not both. "
                f"Received: groups={groups}, channels_per_group={channels_per_group}"
            )
        if not arguments.is_integer(groups) or (groups < 1 and groups != -1):
            raise ValueError(
                "`groups` must be a positive integer, or -1 for one channel in each group. "
                f"Received: groups={groups!r}"
            )
        (axis,) = arguments.check_axis(axis, several=False)
        super().__init__(int(groups), axis, arguments.check_epsilon(epsilon), **kwargs)
        self.channels_per_group = channels_per_group

    def build(self, input_shape: Any) -> None:
        (axis,) = channel_axes(self.axis, input_shape)
        if axis == 0:
            raise ValueError(
                "`axis` must be the channel axis, not the batch axis: -1 for channels last, "
                f"1 for channels first. Received: axis={self.axis}"
            )
        channels = input_shape[axis]
        name = "channels_per_group" if self.channels_per_group else "groups"
        if channels % (value := getattr(self, name)):
            raise ValueError(
                f"`{name}` must divide the {channels} channels: use one of "
                f"{arguments.divisors(channels)}. Received: {name}={value}"
            )
        if self.channels_per_group:
            self.groups = channels // self.channels_per_group
        super().build(input_shape)

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        return super().add_weight(*args, **kwargs | _compat.NO_AUTOCAST)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(with_dense_channels(inputs, self.input_spec), *args, **kwargs)

    def call(self, inputs: tf.Tensor, mask: Any = None, training: Any = None) -> tf.Tensor:
        if isinstance(mask, bool) or getattr(mask, "shape", None) == ():
            # Keras 2 code calls a batch norm as `norm(x, training)`, and it may be converted.
            mask, training = None, mask
        return self._normalize(inputs, mask, training)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "channels_per_group": self.channels_per_group}
        return config | {"groups": None} if self.channels_per_group else config

    @tf.autograph.experimental.do_not_convert
    def _normalize(self, inputs: tf.Tensor, mask: Any, training: Any) -> tf.Tensor:
        leading = _compat.propagated(inputs, mask)
        x, mask, restore = as_samples(inputs, mask, self.axis)
        # Keras 2's layer also takes a mask with a channel axis.
        leading |= x is not inputs or (
            mask is not None and tf.convert_to_tensor(mask).shape.rank == x.shape.rank
        )
        x, channels = floating(x, self.compute_dtype), channel_axes(self.axis, x.shape)
        mask = align_mask(mask, x, channels, leading=leading, weights=_compat.WEIGHTED_MASKS)
        # A graph that is not for training may be on its way to an exporter.
        learning = (training is True or tracing.recording()) and not _compat.exporting()
        surroundings, batch = context.current(portable=not learning), _Samples(self.groups)
        weights = {"gamma": self.gamma, "beta": self.beta, "epsilon": self.epsilon}
        y = passes.normalize(x, mask, channels, batch, surroundings, **weights).y
        return restore(tf.cast(y, self.compute_dtype))


class _Samples(passes.Batch):
    """Each channel of each sample is a shard, and a run of channels is a batch."""

    def __init__(self, groups: int) -> None:
        self.codec = _ChannelGroups(groups)

    def axes(self, x: tf.Tensor, channels: Axes) -> Axes:
        return super().axes(x, (0, *channels))


@dataclass(frozen=True)
class _ChannelGroups(Codec):
    """The shards all lie on this device, so to encode them is to merge them."""

    groups: int

    def encode(self, moments: Moments, seat: tf.Tensor | None, context: Context) -> tf.Tensor:
        return tf.stack(statistics.pool(moments, self._add, context))

    def encode_gradients(self, stack: tf.Tensor, seat: tf.Tensor | None) -> tf.Tensor:
        return self._add(stack)

    def _add(self, stack: tf.Tensor) -> tf.Tensor:
        """Gives each channel of a stack of statistics the total of its group."""
        height, _, channels = stack.shape
        size = channels // self.groups
        total = tf.reduce_sum(tf.reshape(stack, [height, -1, self.groups, size]), -1, keepdims=True)
        total = tf.reshape(tf.tile(total, [1, 1, 1, size]), [height, -1, channels])
        total.set_shape(stack.shape)
        return total
