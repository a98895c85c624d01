"""The synchronised batch normalisation layer: arguments, weights, moving statistics."""

from typing import Any

import tensorflow as tf

from tf_syncnorm import _compat, arguments, backends
from tf_syncnorm._compat import keras
from tf_syncnorm.core import kernels, passes
from tf_syncnorm.core.islands import portable
from tf_syncnorm.core.kernels import Axes, Moments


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
        arguments.check_axis(axis, _compat.SEVERAL_AXES)
        arguments.check_momentum("momentum", momentum)
        arguments.check_momentum("renorm_momentum", kwargs.get("renorm_momentum", 0.99))
        epsilon = arguments.check_epsilon(epsilon)
        backends.check_backend(backend)
        replicas_per_group = arguments.check_count("replicas_per_group", replicas_per_group)
        if replicas_per_group and not synchronized:
            raise ValueError(
                "`replicas_per_group` has no effect with `synchronized=False`: drop one of "
                f"them. Received: replicas_per_group={replicas_per_group}"
            )
        super().__init__(axis, momentum, epsilon, *args, **_compat.BATCH_NORM_DEFAULTS | kwargs)
        self.synchronized = synchronized
        self.backend = backend
        self.replicas_per_group = replicas_per_group

    @property
    def supports_jit(self) -> bool:
        """Keras 3 asks this in `compile`, and falls back to an uncompiled step."""
        return self._may_jit and (not self.synchronized or backends.may_compile(self.backend))

    @supports_jit.setter
    def supports_jit(self, value: bool) -> None:
        self._may_jit = value

    def build(self, input_shape: Any) -> None:
        arguments.channel_axes(self.axis, input_shape)
        super().build(input_shape)

    def add_weight(self, *args: Any, **kwargs: Any) -> Any:
        if self.synchronized and kwargs.get("trainable") is False:
            kwargs |= _compat.UNAGGREGATED
        return super().add_weight(*args, **kwargs)

    def call(self, inputs: tf.Tensor, training: Any = None, mask: Any = None) -> tf.Tensor:
        return self._dispatch(inputs, training, mask)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "synchronized": self.synchronized,
            "backend": self.backend,
            "replicas_per_group": self.replicas_per_group,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "BatchNormalization":
        # A saved model must open, and predict, where its backend is not registered.
        layer: BatchNormalization = super().from_config({**config, "backend": "auto"})
        layer.backend = config.get("backend", "auto")
        return layer

    @tf.autograph.experimental.do_not_convert
    def _dispatch(self, inputs: tf.Tensor, training: Any, mask: Any) -> tf.Tensor:
        def infer() -> tf.Tensor:
            return super(BatchNormalization, self).call(inputs, training=False)

        def train() -> tf.Tensor:
            with portable(_compat.exporting()):
                return self._train(inputs, mask)

        if training is None or not self.trainable or _compat.building():
            return infer()
        known = tf.get_static_value(training)
        if known is None:
            return tf.cond(tf.cast(training, tf.bool), train, infer)
        return train() if known else infer()

    def _train(self, inputs: tf.Tensor, mask: Any) -> tf.Tensor:
        x = arguments.floating(inputs, self.compute_dtype)
        channels = arguments.channel_axes(self.axis, x.shape)
        mask = arguments.align_mask(mask, x, channels)
        repeated = _compat.recomputing()
        batch = passes.Batch()
        # A SavedModel must load without our backends, so its graphs hold no collective.
        if self.synchronized and not _compat.exporting():
            batch = backends.resolve(self.backend, self.replicas_per_group, self.name)
            backends.strategy.check_variable(_compat.tf_variable(self.moving_mean), self.name)

        if not getattr(self, "renorm", False):
            y, _, overall = passes.normalize(
                x, self.gamma, self.beta, mask, channels, self.epsilon, batch
            )
        elif repeated:
            raise ValueError(
                f"'{self.name}' cannot use `renorm=True` under `tf.recompute_grad`: the second "
                "pass would see updated statistics and give wrong gradients. Drop one of them."
            )
        else:
            x = tf.cast(x, kernels.statistics_dtype(x))
            y, used, overall = passes.normalize(x, None, None, mask, channels, self.epsilon, batch)
            y = self._renormalize(y, used, channels)
        if not repeated:
            self._track(overall)
        return tf.cast(y, self.compute_dtype)

    def _renormalize(self, normal: tf.Tensor, used: Moments, channels: Axes) -> tf.Tensor:
        """Batch renormalisation (Ioffe, 2017): ((x̂ · r) + d) · gamma + beta."""
        gamma = passes.per_channel(self.gamma, normal, channels, 1)
        beta, mean, stddev = (
            passes.per_channel(weight, normal, channels)
            for weight in (self.beta, self.renorm_mean, self.renorm_stddev)
        )
        stddev = tf.maximum(stddev, self.epsilon**0.5)
        r = tf.sqrt(used.variance + self.epsilon) / stddev
        d = ((used.mean - mean) + used.residual) / stddev
        rmin, rmax, dmax = map(self.renorm_clipping.get, ("rmin", "rmax", "dmax"))
        if rmin is not None:
            r = tf.maximum(r, rmin)
        if rmax is not None:
            r = tf.minimum(r, rmax)
        if dmax is not None:
            d = tf.clip_by_value(d, -dmax, dmax)
        return normal * (tf.stop_gradient(r) * gamma) + (tf.stop_gradient(d) * gamma + beta)

    def _track(self, moments: Moments) -> None:
        """Updates the moving statistics, unless the batch is empty or not finite."""
        shape, dtype = self.moving_mean.shape, moments.mean.dtype
        mean = tf.reshape(moments.mean + moments.residual, shape)
        variance = tf.reshape(moments.variance, shape)
        usable = tf.reduce_all(tf.math.is_finite(moments.variance) & (moments.count > 0))

        def move(weight: Any, value: tf.Tensor, momentum: float) -> tf.Tensor:
            old = tf.convert_to_tensor(weight)
            new = tf.cast(old, dtype) * momentum + value * (1 - momentum)
            weight.assign(tf.where(usable, tf.cast(new, old.dtype), old))
            return new

        move(self.moving_mean, mean, self.momentum)
        if getattr(self, "renorm", False):
            stddev = tf.sqrt(variance + self.epsilon)
            move(self.renorm_mean, mean, self.renorm_momentum)
            move(self.renorm_stddev, stddev, self.renorm_momentum)
            stddev = move(self.moving_stddev, stddev, self.momentum)
            move(self.moving_variance, tf.nn.relu(stddev * stddev - self.epsilon), 0.0)
        else:
            move(self.moving_variance, variance, self.momentum)
