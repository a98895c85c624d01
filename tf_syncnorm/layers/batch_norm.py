"""The synchronised batch normalisation layer: its arguments, weights and modes."""

import functools
from typing import Any

import tensorflow as tf

from tf_syncnorm import _compat, arguments, backends
from tf_syncnorm._compat import keras, tracing
from tf_syncnorm.backends.identity import Identity
from tf_syncnorm.core import context, passes
from tf_syncnorm.inputs import as_rows, channel_axes, with_dense_channels
from tf_syncnorm.layers import moving, renorm
from tf_syncnorm.layers.shards import Shard

_MOMENTA = ("momentum", "renorm_momentum")


# Keras derives the keys of a weights file from the class's name, so it must be the stock one.
@keras.utils.register_keras_serializable(package="tf_syncnorm")
class BatchNormalization(keras.layers.BatchNormalization):
    """Batch normalisation with the statistics of all replicas.

    N replicas give what one device gives on the whole batch: outputs, gradients and moving
    statistics. Every replica must call the layer at every training step, even with an empty
    batch. Inference is the stock layer's, and runs no collective.

    >>> layer = BatchNormalization(momentum=0.0)
    >>> y = layer(tf.constant([[1.0], [3.0]]), training=True)
    >>> float(layer.moving_mean[0]), float(layer.moving_variance[0])
    (2.0, 1.0)

    Args:
        synchronized: False gives each replica its own statistics.
        backend: "auto", "strategy", "horovod" or a name given to `register_backend`. "auto"
            takes the `tf.distribute` strategy if it has several replicas, else Horovod if
            it is initialised, else this device alone.
        replicas_per_group: Each run of this many consecutive replicas is one batch. None
            makes one batch of them all.

    The other arguments are those of `keras.layers.BatchNormalization`.
    """

    _may_jit = True

    def __init__(
        self,
        axis: arguments.Axis = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        *args: Any,
        synchronized: bool = True,
        backend: str = "auto",
        replicas_per_group: int | None = None,
        **kwargs: Any,
    ) -> None:
        kwargs = dict(momentum=momentum, **arguments.by_name(super().__init__, 3, args), **kwargs)
        synchronized = arguments.check_flag(
            "synchronized", kwargs.pop("synchronized", synchronized)
        )
        _check_stock_arguments(kwargs)
        axes = arguments.check_axis(axis, _compat.SEVERAL_AXES)
        momenta = {n: arguments.check_momentum(n, kwargs.pop(n)) for n in _MOMENTA if n in kwargs}
        epsilon = arguments.check_epsilon(epsilon)
        backends.check_backend(backend)
        replicas_per_group = arguments.check_count("replicas_per_group", replicas_per_group)
        if replicas_per_group and not synchronized:
            raise ValueError(
                "`replicas_per_group` has no effect with `synchronized=False`: drop one of "
                f"them. Received: replicas_per_group={replicas_per_group}"
            )
        super().__init__(axes[0] if arguments.is_integer(axis) else axes, epsilon=epsilon, **kwargs)
        # Keras 3 would turn a variable into its present value.
        for name, value in momenta.items():
            setattr(self, name, value)
        self._identity = Identity(self.name)
        self.synchronized = synchronized
        self.backend = backend
        self.replicas_per_group = replicas_per_group

    @property
    def supports_jit(self) -> bool:
        """Keras 3 asks this in `compile`, and falls back to an uncompiled step."""
        alone = backends.choose(self.backend, None) is backends.Route.ALONE
        return self._may_jit and (alone or not self.synchronized)

    @supports_jit.setter
    def supports_jit(self, value: bool) -> None:
        self._may_jit = value

    def build(self, input_shape: Any) -> None:
        channels = channel_axes(self.axis, input_shape)
        _compat.limit_fusing(self, channels, len(input_shape))
        super().build(input_shape)

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        if self.synchronized and kwargs.get("trainable") is False:
            kwargs |= _compat.UNAGGREGATED
        return super().add_weight(*args, **kwargs)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(with_dense_channels(inputs, self.input_spec), *args, **kwargs)

    def call(self, inputs: tf.Tensor, training: Any = None, mask: Any = None) -> tf.Tensor:
        return self._dispatch(inputs, training, mask)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        variables = {n: v for n in _MOMENTA if isinstance(v := config.get(n), tf.Variable)}
        config |= {name: float(variable.numpy()) for name, variable in variables.items()}
        if variables and _compat.MOMENTUM_IS_A_WEIGHT:
            config["variables"] = {
                name: [v.dtype.name, v.trainable] for name, v in variables.items()
            }
        return {
            **config,
            "synchronized": self.synchronized,
            "backend": self.backend,
            "replicas_per_group": self.replicas_per_group,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BatchNormalization":
        config = dict(config)
        for name, (dtype, trainable) in config.pop("variables", {}).items():
            config[name] = tf.Variable(config[name], trainable, dtype=dtype)
        # A saved model must open, and predict, where its backend is not registered.
        backend = arguments.check_name("backend", config.get("backend", "auto"))
        layer: BatchNormalization = super().from_config(config | {"backend": "auto"})
        layer.backend = backend
        return layer

    @tf.autograph.experimental.do_not_convert
    def _dispatch(self, inputs: tf.Tensor, training: Any, mask: Any) -> tf.Tensor:
        def infer() -> tf.Tensor:
            self._settle()
            x, _, restore = as_rows(inputs, None, self.axis)
            return restore(super(BatchNormalization, self).call(x, training=False))

        def train() -> tf.Tensor:
            return self._train(inputs, mask)

        if training is None or not self.trainable or _compat.building():
            return infer()
        known = tf.get_static_value(training)
        if known is None:
            return tf.cond(tf.cast(training, tf.bool), train, infer)
        return train() if known else infer()

    def _train(self, inputs: tf.Tensor, mask: Any) -> tf.Tensor:
        shard = Shard(self, inputs, mask)
        exporting, repeated = _compat.exporting(), tracing.recomputing()
        batch = passes.Batch()
        # A SavedModel must load without our backends, so its graphs hold no collective.
        if self.synchronized and not exporting:
            if "_identity" not in vars(self):  # As in a pickle from Keras 2 and release 0.1.0.
                self._identity = Identity(self.name)
            batch = shard.batch(self._identity)
            backends.strategy.check_variable(_compat.tf_variable(self.moving_mean), self.name)
        surroundings = context.current(portable=exporting)

        if getattr(self, "renorm", False):
            if repeated:
                raise ValueError(
                    f"'{self.name}' cannot use `renorm=True` under `tf.recompute_grad`: the second "
                    "pass would see updated statistics and give wrong gradients. Drop one of them."
                )
            self._settle()
            return renorm.train(shard, batch, surroundings)
        if repeated:
            return shard.normalize(batch, surroundings).y
        return moving.track(
            functools.partial(shard.normalize, batch, surroundings),
            batch,
            surroundings,
            (self.moving_mean, self.moving_variance),
            moving.follow_mean_and_variance,
            moving.rate(self, self.momentum),
        ).y

    def _settle(self) -> None:
        """Before the moving statistics are read: an earlier call may have put off their update."""
        if identity := vars(self).get("_identity"):
            backends.worker_groups.settle(only_for=identity)


def _check_stock_arguments(kwargs: dict[str, Any]) -> None:
    """Keras takes any value for these. The flags in `kwargs` become plain booleans."""
    for name in {"center", "scale", "trainable", "renorm"} & kwargs.keys():
        kwargs[name] = arguments.check_flag(name, kwargs[name])
    if kwargs.get("fused") is not None:
        kwargs["fused"] = arguments.check_flag("fused", kwargs["fused"])
    arguments.check_clipping(kwargs.get("renorm_clipping"))
    for name in ("virtual_batch_size", "adjustment"):
        if (value := kwargs.pop(name, None)) is not None:
            raise ValueError(
                f"`{name}` cannot work across replicas: leave it out, or use the stock layer. "
                f"For smaller batches, see `replicas_per_group`. Received: {name}={value!r}"
            )
    if kwargs.get("renorm") and not _compat.RENORM:
        raise ValueError(
            "`renorm` needs Keras 2, or Keras 3.14 or newer: run `pip install -U keras` on "
            f"Python 3.11 or newer. Received: renorm=True, on Keras {keras.version()}"
        )
