"""The group normalisation layer.

It trains with batch norm's pass. There the sums are pooled over the replicas, and here over the
channels of each group, separately for each sample.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm._compat import KERAS_3, keras, tracing
from tf_syncnorm._compat.masks import as_stock_group_norm_reads, keeping_masks, propagated
from tf_syncnorm._compat.stock import NO_AUTOCAST, WEIGHTED_MASKS
from tf_syncnorm.core import passes, stock_form
from tf_syncnorm.core.seam import Norm
from tf_syncnorm.core.statistics import divisors
from tf_syncnorm.layers import arguments, epilogue, private_tfmot, tied
from tf_syncnorm.layers.inputs import admit, align_mask, as_samples, channel_axes, floating

# The attributes that only `convert` sets. They are saved in the config, but are no arguments of the
# constructor.
_CONVERTED = ("_stock_masks", "_fit")


@keras.utils.register_keras_serializable(package="tf_syncnorm")
class GroupNormalization(tied.TiedSettings, keras.layers.GroupNormalization, epilogue.Epilogue):
    """Normalises each sample on its own, over groups of channels.

    The result depends on neither the batch size nor the number of replicas, so the layer runs
    no collective. It has the weights of `keras.layers.GroupNormalization`.

    Args:
        groups: The number of groups, which must divide the channels, or -1 for one channel in
            each. 32 if neither this nor `channels_per_group` is given.
        axis: The channel axis: -1 for channels last, 1 for channels first.
        epsilon: A small positive number that is added to the variance.
        center: Whether to add the learned offset `beta`.
        scale: Whether to multiply by the learned factor `gamma`.
        beta_initializer: The initializer of `beta`.
        gamma_initializer: The initializer of `gamma`.
        beta_regularizer: An optional regularizer of `beta`.
        gamma_regularizer: An optional regularizer of `gamma`.
        beta_constraint: An optional constraint on `beta`.
        gamma_constraint: An optional constraint on `gamma`.
        *args: Any further positional arguments of the installed Keras's layer.
        channels_per_group: The size of each group, in place of their number.
        activation: As for `SyncBatchNormalization`.
        **kwargs: The arguments of every Keras layer, such as `name` and `dtype`.

    Call arguments:
        inputs: A dense or ragged tensor of rank 2 or more.
        mask: Booleans that are false for the elements to leave out of the statistics, with
            or without the channel axis. On Keras 2, a mask of numbers holds weights.
        training: Has no effect on the result.
        shortcut: A tensor like `inputs` that is added before the activation.

    Returns:
        A tensor in the shape of `inputs`.

    Example:

    >>> layer = GroupNormalization(channels_per_group=2)
    >>> layer(tf.constant([[0.0, 0.0, 10.0, 10.0]])).numpy().tolist()
    [[0.0, 0.0, 0.0, 0.0]]
    """

    # Whether any call has had a mask, or None until the first call. `convert` needs to know, and
    # cannot read it off the code of a subclassed model.
    _has_had_a_mask: bool | None = None
    # True if `convert` made this layer from Keras's group norm. It then goes on reading masks as
    # that layer does, so that the model's outputs stay the same.
    _stock_masks = False
    # A batch norm that is converted before it is built has no known number of channels. This then
    # tells `build` to lower the groups until they divide the channels, and says whether their
    # number was "given" by the user or is the "default".
    _fit: str | None = None

    def __init__(
        self,
        groups: int | None = None,
        axis: int = -1,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        *args: Any,
        channels_per_group: int | None = None,
        activation: Any = None,
        **kwargs: Any,
    ) -> None:
        if "trainable" in kwargs:
            kwargs["trainable"] = arguments.check_flag("trainable", kwargs["trainable"])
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
        super().__init__(
            groups=int(groups),
            axis=axis,
            epsilon=arguments.check_epsilon(epsilon),
            center=arguments.check_flag("center", center),
            scale=arguments.check_flag("scale", scale),
            beta_initializer=beta_initializer,
            gamma_initializer=gamma_initializer,
            beta_regularizer=beta_regularizer,
            gamma_regularizer=gamma_regularizer,
            beta_constraint=beta_constraint,
            gamma_constraint=gamma_constraint,
            **arguments.by_name(super().__init__, 11, args),
            **kwargs,
        )
        self.channels_per_group = channels_per_group
        self._set_activation(activation)
        private_tfmot.introduce(GroupNormalization)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Keras 2 unpickles a layer without its constructor."""
        private_tfmot.introduce(GroupNormalization)
        super().__setstate__(state)

    def build(self, input_shape: Any) -> None:
        (axis,) = channel_axes(self.axis, input_shape)
        if axis == 0:
            raise ValueError(
                "`axis` must be the channel axis, not the batch axis: -1 for channels last, "
                f"1 for channels first. Received: axis={self.axis}"
            )
        channels = input_shape[axis]
        if self._fit:
            self._fit_groups(input_shape)
        name = "channels_per_group" if self.channels_per_group else "groups"
        if channels % (value := getattr(self, name)):
            raise ValueError(
                f"`{name}` must divide the {channels} channels: use one of "
                f"{divisors(channels)}. Received: {name}={value}"
            )
        if self.channels_per_group:
            self.groups = channels // self.channels_per_group
        super().build(input_shape)

    def _fit_groups(self, shape: Any) -> None:
        """Lowers the number of groups, or their size, until it divides the channels."""
        (axis,) = channel_axes(self.axis, shape)
        channels = shape[axis]
        # A flat input has one value for each channel. A group of one channel would then hold a
        # single value, which normalises to zero whatever it was, so that choice is ruled out.
        flat = all(size == 1 for a, size in enumerate(shape) if a not in (0, axis))
        counts = [n for n in divisors(channels) if not (flat and n == channels)]
        if axis == 0 or not counts:
            raise ValueError(
                f"'{self.name}' has no groups of channels to normalise. Name the layer in "
                f"`exclude`. Received: axis={self.axis}, input shape {shape}"
            )
        if size := self.channels_per_group:
            self.groups = min((n for n in counts if channels // n <= size), default=counts[-1])
            self.channels_per_group = channels // self.groups
        else:
            # Unless the user chose their number, the groups of a flat input get 8 values or more.
            few = flat and self._fit == "default"
            most = min(32, max(1, channels // 8)) if few else self.groups
            self.groups = max(n for n in counts if n <= most or most == -1)
        self._fit = None

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        return super().add_weight(*args, **kwargs | NO_AUTOCAST)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with keeping_masks(self, admit(inputs, self.input_spec)) as admitted:
            if _in_batch_norms_order(args, kwargs) and not self._stock_masks:
                # The second argument of Keras 2's group norm is the mask. If this layer were
                # converted to that class, `training` would be taken for one. This flag makes
                # `convert` refuse.
                self._has_had_a_mask = True
                named = zip(("training", "mask", "shortcut"), args, strict=False)
                return super().__call__(admitted, **dict(named), **kwargs)
            return super().__call__(admitted, *args, **kwargs)

    def call(
        self, inputs: tf.Tensor, mask: Any = None, training: Any = None, shortcut: Any = None
    ) -> tf.Tensor:
        mask = self._mask_beside(shortcut, inputs, mask)
        if self._has_had_a_mask is None or mask is not None:
            self._has_had_a_mask = mask is not None
        # Keras 2 saves a positional argument under its name in `call` (tf_keras/src/engine/node.py,
        # `Node.serialize`). So if a batch norm was called as `norm(x, training)` and then
        # converted, the loaded model passes that flag as `mask`.
        if _is_flag(mask):
            mask = None
        if mask is not None and self._stock_masks:
            mask = as_stock_group_norm_reads(inputs, mask)
        return self._normalize(inputs, mask, shortcut)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "channels_per_group": self.channels_per_group}
        config |= {name: value for name in _CONVERTED if (value := getattr(self, name))}
        config |= self._activation_config()
        return config | {"groups": None} if self.channels_per_group else config

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "GroupNormalization":
        own = {name: value for name, value in config.items() if name not in _CONVERTED}
        layer: GroupNormalization = super().from_config(own)
        for name in config.keys() - own.keys():
            setattr(layer, name, config[name])
        return layer

    @tf.autograph.experimental.do_not_convert
    def _normalize(self, inputs: tf.Tensor, mask: Any, shortcut: Any) -> tf.Tensor:
        leading = propagated(inputs, mask)
        x, mask, restore = as_samples(inputs, mask, self.axis)
        # Keras 2's layer also takes a mask with a channel axis.
        leading |= x is not inputs or (
            mask is not None and tf.convert_to_tensor(mask).shape.rank == x.shape.rank
        )
        x, channels = floating(x, self.compute_dtype), channel_axes(self.axis, x.shape)
        mask = align_mask(mask, x, channels, leading=leading, weights=WEIGHTED_MASKS)
        weights = {"gamma": self.gamma, "beta": self.beta, "epsilon": self.epsilon}
        shortcuts = [
            tf.cast(as_samples(own, None, self.axis)[0], x.dtype)
            for own in epilogue.shortcuts(inputs, shortcut)
        ]
        # With no gradient to take, the graph may be on its way to a file or a converter, so it gets
        # ordinary ops that every exporter knows.
        if not tracing.under_tape() or tracing.saving():
            # An exported graph should quantise as the stock layer's does. Keras 2's layer computes
            # `x * scale + shift`, which is the folded form. Keras 3's subtracts the mean first,
            # which is more exact, and is what we do everywhere else.
            folded = not KERAS_3 and tracing.saving()
            y = stock_form.normalize_groups(
                x, mask, channels[0], self.groups, **weights, folded=folded
            )
            return restore(epilogue.finish(self, y, shortcuts[0] if shortcuts else None))
        activation = epilogue.in_kernels(epilogue.activation_of(self))
        norm = Norm([x], [mask], channels, groups=self.groups, **weights)
        norm = norm._replace(shortcuts=shortcuts, activation=activation)
        (found,) = passes.run([norm], passes.ReplicaSet())
        return restore(epilogue.after_kernels(self, found.ys[0]))


def _is_flag(value: Any) -> bool:
    """Whether `value` is a scalar, as `training` is and a mask is not."""
    return isinstance(value, int) or getattr(value, "shape", None) == ()


def _in_batch_norms_order(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether the call is `norm(x, training, mask)`, where Keras's group norm has the mask first.

    Code that was written for a batch norm goes on calling it so after `convert`. A mask is never
    a scalar, and `training` always is.
    """
    if not args or "training" in kwargs:
        return False
    return _is_flag(args[0]) or (args[0] is None and not any(map(_is_flag, args[1:2])))
