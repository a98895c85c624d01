"""The synchronised batch normalisation layer: its arguments, weights and modes."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_syncnorm import backends
from tf_syncnorm._compat import KERAS_3, keras, stack
from tf_syncnorm._compat.masks import keeping_masks
from tf_syncnorm._compat.stock import (
    MOMENTUM_IS_A_WEIGHT,
    RENORM,
    SEVERAL_AXES,
    STATISTICS,
    TOO_NARROW,
    UNAGGREGATED,
    ignores_masks,
    limit_fusing,
)
from tf_syncnorm.backends.horovod import averaging
from tf_syncnorm.backends.identity import Identity
from tf_syncnorm.layers import (
    arguments,
    epilogue,
    lists,
    modes,
    private_checkpoints,
    private_tfmot,
    tied,
)
from tf_syncnorm.layers.inputs import admit, as_rows, channel_axes
from tf_syncnorm.layers.shards import LayerCall, uses_batch

_MOMENTA = ("momentum", "renorm_momentum")
# The arguments of Keras 2's layer that ours refuses, each with what to do instead.
_NOT_IMPLEMENTED = {
    "virtual_batch_size": (
        "For smaller batches, set `replicas_per_group`, or call the layer on each part of the "
        "batch, as in `tf.concat([layer(part, training=True) for part in tf.split(x, 2)], 0)`."
    ),
    "adjustment": "You can scale and shift the output in a layer of your own.",
}


# The package exports this class as `SyncBatchNormalization`. But a weights file keys each layer by
# the name of its class (keras/src/saving/saving_lib.py, `_save_container_state`), so only under the
# stock layer's name can the two load each other's files.
@keras.utils.register_keras_serializable(package="tf_syncnorm")
class BatchNormalization(tied.TiedSettings, keras.layers.BatchNormalization, epilogue.Epilogue):
    """Batch normalisation with the statistics of all replicas.

    N replicas give what one device gives on the whole batch: outputs, gradients and moving
    statistics. Every replica must call the layer at every training step, even with an empty
    batch. Inference is the stock layer's, and runs no collective.

    >>> layer = BatchNormalization(momentum=0.0)
    >>> y = layer(tf.constant([[1.0], [3.0]]), training=True)
    >>> float(layer.moving_mean[0]), float(layer.moving_variance[0])
    (2.0, 1.0)

    Given a list of maps, such as the levels of a feature pyramid, the layer treats them as one
    batch and sends one message for all:

    >>> ys = layer([tf.constant([[0.0], [0.0]]), tf.constant([[9.0]])], training=True)
    >>> len(ys), float(layer.moving_mean[0])
    (2, 3.0)

    Args:
        axis: The channel axis: -1 for channels last, 1 for channels first. Keras 2 also takes
            a list of axes.
        momentum: The old value's share in each update of the moving statistics. It may be a
            variable, for a schedule.
        epsilon: Added to the variance, so that nothing is divided by zero. It may be 0 only in a
            layer that is frozen or has frozen statistics.
        center: Whether to add the learnt offset `beta`.
        scale: Whether to multiply by the learnt factor `gamma`.
        beta_initializer: The initializer of `beta`.
        gamma_initializer: The initializer of `gamma`.
        moving_mean_initializer: The initializer of the moving mean.
        moving_variance_initializer: The initializer of the moving variance.
        beta_regularizer: An optional regularizer for `beta`.
        gamma_regularizer: An optional regularizer for `gamma`.
        beta_constraint: An optional constraint for `beta`.
        gamma_constraint: An optional constraint for `gamma`.
        *args: The further positional arguments of the installed Keras's layer.
        synchronized: False gives each replica its own statistics.
        backend: "auto", "strategy", "horovod" or a name given to `register_backend`. "auto"
            takes the `tf.distribute` strategy if it has several replicas, else Horovod if
            it is initialised, else this device alone.
        replicas_per_group: Each run of this many consecutive replicas is one batch. None
            makes one batch of them all.
        frozen_statistics: True makes training use the moving statistics and leave them as they
            are, with no collective. Gamma and beta still learn, and `trainable = True` does not
            undo it.
        activation: Applied to the result, after any `shortcut`: a name, a function or a layer
            without weights. ReLU, ReLU6, leaky ReLU and swish run inside the layer's kernels.
        **kwargs: Those of any Keras layer, such as `name` and `dtype`, and the stock layer's
            `renorm` options.

    Call arguments:
        inputs: A tensor of rank 2 or more, which may be ragged. Or a list of them, which may
            differ in all but their rank and channels; the output is then a list too.
        training: True normalises with the batch's statistics, and updates the moving ones.
            False normalises with the moving statistics.
        mask: True for the elements that count in the statistics. It has the shape of the input
            without its channel axis, or broadcasts to that. For a list of inputs, a list of
            masks, or one mask for all. None in that list keeps every element of its map.
        shortcut: A tensor like `inputs`, or a list of them, that is added before the activation.

    Returns:
        A tensor in the shape of `inputs`, or a list of them.
    """

    _may_jit = True
    # `convert` must know whether a layer is given masks, and cannot read that off the code of a
    # subclassed model. So the layer remembers it.
    _has_had_a_mask = False
    # Set by `convert` if this was a Keras 2 layer that could use the fused kernel, which ignores
    # masks. If a mask turned up later, we would silently compute other statistics than before.
    _ignored_masks = False

    def __init__(
        self,
        axis: arguments.Axis = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        moving_mean_initializer: Any = "zeros",
        moving_variance_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        *args: Any,
        synchronized: bool = True,
        backend: str = "auto",
        replicas_per_group: int | None = None,
        frozen_statistics: bool = False,
        activation: Any = None,
        **kwargs: Any,
    ) -> None:
        kwargs = dict(
            momentum=momentum,
            center=center,
            scale=scale,
            beta_initializer=beta_initializer,
            gamma_initializer=gamma_initializer,
            moving_mean_initializer=moving_mean_initializer,
            moving_variance_initializer=moving_variance_initializer,
            beta_regularizer=beta_regularizer,
            gamma_regularizer=gamma_regularizer,
            beta_constraint=beta_constraint,
            gamma_constraint=gamma_constraint,
            **arguments.by_name(super().__init__, 13, args),
            **kwargs,
        )
        frozen_statistics = arguments.check_flag("frozen_statistics", frozen_statistics)
        synchronized = arguments.check_flag(
            "synchronized", kwargs.pop("synchronized", synchronized)
        )
        _check_stock_arguments(kwargs)
        axes = arguments.check_axis(axis, SEVERAL_AXES)
        momenta = {n: arguments.check_momentum(n, kwargs.pop(n)) for n in _MOMENTA if n in kwargs}
        frozen = frozen_statistics or not kwargs.get("trainable", True)
        epsilon = arguments.check_epsilon(epsilon, frozen)
        backends.check_backend(backend)
        replicas_per_group = arguments.check_count("replicas_per_group", replicas_per_group)
        if replicas_per_group and not synchronized:
            raise ValueError(
                "`replicas_per_group` has no effect with `synchronized=False`: drop one of "
                f"them. Received: replicas_per_group={replicas_per_group}"
            )
        super().__init__(axes[0] if arguments.is_integer(axis) else axes, epsilon=epsilon, **kwargs)
        # A momentum may be a variable that a schedule changes. Keras 3's constructor would keep
        # only its present value (keras/src/layers/normalization/batch_normalization.py has
        # `float(momentum)`), so the momenta bypass it.
        for name, value in momenta.items():
            setattr(self, name, value)
        self._identity = Identity(self.name)
        _introduce()
        self.synchronized = synchronized
        self.backend = backend
        self.replicas_per_group = replicas_per_group
        self.frozen_statistics = frozen_statistics
        self._set_activation(activation)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Keras 2 unpickles a layer without its constructor."""
        _introduce()
        super().__setstate__(state)

    @property
    def supports_jit(self) -> bool:
        """False if the layer would send messages over a backend that XLA cannot compile.

        Keras 3's `compile` asks every layer, and leaves the step uncompiled if any says no
        (keras/src/trainers/trainer.py, `model_supports_jit`).
        """
        alone = backends.engine_for(self.backend, None) is backends.Engine.ALONE
        return self._may_jit and (alone or self.frozen_statistics or not self.synchronized)

    @supports_jit.setter
    def supports_jit(self, value: bool) -> None:
        self._may_jit = value

    def build(self, input_shape: Any) -> None:
        listed = lists.is_list_of_shapes(input_shape)
        if listed:
            lists.check_alike(self.axis, input_shape)
        shape = input_shape[0] if listed else input_shape
        limit_fusing(self, channel_axes(self.axis, shape), len(shape))
        super().build(shape)
        self._expect(len(input_shape) if listed else None)

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        # The stock `build` creates the weights through this method, so here we can change how the
        # statistics are stored. All replicas compute the same ones, which need no aggregation.
        if self.synchronized and kwargs.get("trainable") is False:
            kwargs |= UNAGGREGATED
        # In half precision, a variance overflows, or an update is too small to change the value.
        if kwargs.get("name") in STATISTICS and self.dtype in TOO_NARROW:
            kwargs["dtype"] = "float32"
            private_checkpoints.widen_statistics()
        return super().add_weight(*args, **kwargs)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        with keeping_masks(self, self._admit(inputs)) as admitted:
            return super().__call__(admitted, *args, **kwargs)

    def call(
        self, inputs: Any, training: Any = None, mask: Any = None, shortcut: Any = None
    ) -> Any:
        return self._dispatch(inputs, training, self._mask_beside(shortcut, inputs, mask), shortcut)

    def compute_output_shape(self, input_shape: Any) -> Any:
        if lists.is_list_of_shapes(input_shape):
            return list(input_shape)
        return super().compute_output_shape(input_shape)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        return lists.masks(inputs, mask) if lists.is_list(inputs) else mask

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        # A config cannot hold a variable, so it gets the momentum's present value. On Keras 2 the
        # variable is also one of the layer's weights, and the weights file fits only if
        # `from_config` creates such a variable again.
        variables = {n: v for n in _MOMENTA if isinstance(v := config.get(n), tf.Variable)}
        config |= {name: float(variable.numpy()) for name, variable in variables.items()}
        if variables and MOMENTUM_IS_A_WEIGHT:
            config["variables"] = {
                name: [v.dtype.name, v.trainable] for name, v in variables.items()
            }
        # The constructor allows `epsilon=0` only in a frozen layer. If the layer has been made
        # trainable since, this entry tells `from_config` to accept it all the same.
        if self.epsilon == 0 and uses_batch(self):
            config["thawed"] = True
        return {
            **config,
            "synchronized": self.synchronized,
            "backend": self.backend,
            "replicas_per_group": self.replicas_per_group,
            "frozen_statistics": self.frozen_statistics,
            **self._activation_config(),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BatchNormalization":
        config = dict(config)
        for name, (dtype, trainable) in config.pop("variables", {}).items():
            config[name] = tf.Variable(config[name], trainable, dtype=dtype)
        # The constructor refuses a backend that is not registered. But inference needs no backend,
        # so a saved model must open without it. We therefore set the backend after construction.
        backend = arguments.check_name("backend", config.get("backend", "auto"))
        # The same goes for `epsilon=0` in a layer that was created frozen and then made trainable.
        if zero := config.pop("thawed", False) and config.get("epsilon") == 0:
            del config["epsilon"]
        layer: BatchNormalization = super().from_config(config | {"backend": "auto"})
        layer.backend = backend
        if zero:
            layer.epsilon = 0.0
        return layer

    @tf.autograph.experimental.do_not_convert
    def _admit(self, inputs: Any) -> Any:
        """`inputs`, in a form that passes Keras's check against `input_spec`, which comes next."""
        spec, listed = tf.nest.flatten(self.input_spec)[0], lists.is_list(inputs)
        dense = lists.each(lambda x, _: admit(x, spec), inputs, None)
        self._expect(len(dense) if listed else None)
        return dense if listed else dense[0]

    def _expect(self, maps: int | None) -> None:
        """Gives `input_spec` an entry for each of `maps` inputs. None stands for a single tensor.

        Keras refuses a call whose number of inputs differs from the number of specs
        (keras/src/layers/input_spec.py, `assert_input_compatibility`). Our layer takes a list of
        any length, so it adjusts the specs before each call.
        """
        if (spec := tf.nest.flatten(self.input_spec)[0]) is not None:
            # A plain assignment would make Keras track the list, which would then appear in
            # checkpoints.
            object.__setattr__(self, "input_spec", spec if maps is None else [spec] * maps)

    @tf.autograph.experimental.do_not_convert
    def _dispatch(self, inputs: Any, training: Any, mask: Any, shortcut: Any) -> Any:
        """The body of `call`, kept from AutoGraph, which would only spend time on rewriting it."""

        def infer(x: Any, shortcut: Any) -> Any:
            x, _, restore = as_rows(x, None, self.axis)
            y = super(BatchNormalization, self).call(x, training=False)
            if shortcut is not None or self._activates:
                y = epilogue.finish(self, y, as_rows(shortcut, None, self.axis)[0])
            return restore(y)

        def infer_all() -> Any:
            modes.settle(self)
            added = epilogue.shortcuts(inputs, shortcut) or [None]
            ys = lists.each(infer, inputs, added[0] if len(added) == 1 else added)
            return ys if lists.is_list(inputs) else ys[0]

        def train() -> Any:
            return self._train([LayerCall(self, inputs, mask, shortcut)])[0]

        if not self._has_had_a_mask and lists.has_mask(mask):
            self._has_had_a_mask = True
        training = private_tfmot.training_flag(self, training)
        return modes.by_flag(training if uses_batch(self) else False, train, infer_all)

    def _train(self, calls: Sequence[LayerCall]) -> list[Any]:
        """The outputs of `calls`: this layer's, and in a `Parallel`, those that share its message.

        The model tools override this method to observe training calls (see
        `model_tools.shared.probing`), so every training call must come through here.
        """
        for call in calls:
            _check_training(call)
        return modes.train(calls)


def _introduce() -> None:
    """Patches the other libraries that must know of the layer before it is first called."""
    backends.ranks.watch_early()
    private_tfmot.introduce(BatchNormalization)


def _check_training(call: LayerCall) -> None:
    """Refuses the settings that are harmless in inference, but would make training go wrong."""
    layer = call.layer
    if layer.epsilon == 0:
        raise ValueError(
            f"'{layer.name}' cannot train with `epsilon=0`, which gives NaN on a constant batch. "
            "Freeze it, or call `sn.convert(model, epsilon=1e-5)`."
        )
    if layer._ignored_masks and ignores_masks(layer) and lists.has_mask(call.mask):
        raise ValueError(
            f"'{layer.name}' is given a mask, which it ignored until it was converted, because "
            "Keras 2's fused kernel takes none. Drop the mask, or create the layer with "
            "`fused=False` to make it count."
        )
    averaging.check(layer)
    if stack.reuses_trace():
        raise ValueError(
            f"'{layer.name}' is in a `tf.function` inside `tf.recompute_grad`, and would update "
            "its moving statistics twice. Swap the two: `tf.function(tf.recompute_grad(block))`."
        )


def _check_stock_arguments(kwargs: dict[str, Any]) -> None:
    """Checks the arguments that go on to the stock constructor, and tidies `kwargs` in place.

    Keras would take any value for a flag, so that `center="no"` would mean True.
    """
    for name in {"center", "scale", "trainable", "renorm"} & kwargs.keys():
        kwargs[name] = arguments.check_flag(name, kwargs[name])
    if kwargs.get("fused") is not None:
        kwargs["fused"] = arguments.check_flag("fused", kwargs["fused"])
    arguments.check_clipping(kwargs.get("renorm_clipping"))
    for name, cure in _NOT_IMPLEMENTED.items():
        if (value := kwargs.pop(name, None)) is not None:
            stock = "Keras 3's layer lacks it too" if KERAS_3 else "Keras's own layer has it"
            raise ValueError(
                f"`{name}` is not implemented in this layer, so leave it out. {cure} {stock}. "
                f"Received: {name}={value!r}"
            )
    if kwargs.get("renorm") and not RENORM:
        raise ValueError(
            "`renorm` needs Keras 2, or Keras 3.14 or newer: run `pip install -U keras` on "
            f"Python 3.11 or newer. Received: renorm=True, on Keras {keras.version()}"
        )
