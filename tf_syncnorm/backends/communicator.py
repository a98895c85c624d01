"""What a collective library must offer."""

import abc

import tensorflow as tf


class Communicator(abc.ABC):
    """Adds a tensor across replicas. Subclass it and pass it to `register_backend`.

    Attributes:
        size: The number of replicas.
        rank: This replica's index, from 0 to `size - 1`.

    Either may be a scalar int32 tensor, if it can change after a step is traced.

    Example, for a job of one process:

    >>> import tf_syncnorm as sn
    >>> class Alone(sn.Communicator):
    ...     size, rank = 1, 0
    ...
    ...     def all_sum(self, tensor):
    ...         return tensor
    >>> sn.register_backend("alone", Alone)
    >>> layer = sn.SyncBatchNormalization(backend="alone")
    """

    size: int | tf.Tensor
    rank: int | tf.Tensor

    @abc.abstractmethod
    def all_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the element-wise sum of `tensor` (float32 or float64) over all replicas.

        It is called eagerly or while a `tf.function` is traced, and needs no gradient.
        Use a stateful op, such as `tf.numpy_function`: a `tf.function` runs those in
        program order, which is what pairs one replica's call with another's.
        """
