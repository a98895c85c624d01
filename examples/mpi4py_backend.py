"""Plugs plain MPI in as a backend.

pip install mpi4py
mpirun -np 2 python examples/mpi4py_backend.py
"""

import numpy as np
import tensorflow as tf
from mpi4py import MPI

import tf_syncnorm as sn


class MPICommunicator(sn.Communicator):
    size = MPI.COMM_WORLD.size
    rank = MPI.COMM_WORLD.rank

    def all_sum(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.numpy_function(mpi_sum, [tensor], tensor.dtype)


def mpi_sum(array: np.ndarray) -> np.ndarray:
    total = np.empty_like(array)
    MPI.COMM_WORLD.Allreduce(array, total)
    return total


sn.register_backend("mpi", MPICommunicator)

if __name__ == "__main__":
    layer = sn.SyncBatchNormalization(backend="mpi", momentum=0.0)
    shard = tf.constant([[1.0], [3.0]]) + 4 * MPICommunicator.rank
    layer(shard, training=True)
    mean, variance = float(layer.moving_mean[0]), float(layer.moving_variance[0])
    print(f"Rank {MPICommunicator.rank}: mean {mean:g}, variance {variance:g}")
