"""What a layer is measured against beside Keras: PyTorch's, and the cost of memory alone."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from tools.bench.timing import Job


def pytorch(shape: tuple[int, ...], axis: int, dtype: str, replicas: int, gpu: bool) -> Job:
    """One unsynchronised layer on all replicas' data, which is the same amount of work."""
    import torch

    joined, device = (replicas * shape[0], *shape[1:]), "cuda" if gpu else "cpu"
    x, dy = (torch.randn(joined).to(device, getattr(torch, dtype)).movedim(axis, 1) for _ in "xy")
    layer = torch.nn.BatchNorm2d(shape[axis], device=device)
    x.requires_grad_()

    def step() -> None:
        torch.autograd.grad(layer(x), [x, *layer.parameters()], dy)
        if gpu:
            torch.cuda.synchronize()

    return step


def in_numpy(shape: tuple[int, ...], dtype: str, replicas: int, pool: ThreadPoolExecutor) -> Job:
    """The eight passes that any two-pass batch norm makes, over buffers that already exist."""

    def stream(buffers: np.ndarray) -> None:
        x, y, dy, dx = buffers
        x.max()
        np.invert(x, out=y)
        x.max(), dy.max()
        np.bitwise_xor(x, dy, out=dx)

    shards = np.ones((replicas, 4, math.prod(shape) * tf.as_dtype(dtype).size), np.uint8)
    return lambda: list(pool.map(stream, shards))


def as_ops(x: tf.Tensor, dy: tf.Tensor) -> list[tf.Tensor]:
    """The same passes as TensorFlow ops, which must also allocate their two outputs."""
    return [tf.reduce_max(x), -x, tf.reduce_min(x), tf.reduce_max(dy), x + dy]
