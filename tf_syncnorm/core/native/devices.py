"""Makes a device ready for the native ops, and compares them there with the ordinary ones.

The ops are built on the user's machine, by a compiler and for a GPU that we may never have tested.
So each device must pass a short trial before it trains with them. If anything fails, it takes the
ordinary ops, with one warning.
"""

import contextlib
import functools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from tf_syncnorm.core import headers, messages, ordinary
from tf_syncnorm.core.native import crashes, library, ops
from tf_syncnorm.core.native.cache import Unavailable
from tf_syncnorm.core.seam import Activation, Kernels, Moving, Norm, Plan, Reply, Upstream
from tf_syncnorm.core.statistics import Moments

_TOLERANCES = {tf.float32: 1e-4, tf.float16: 4e-3, tf.bfloat16: 3e-2}
REPORT = "Please report that, with the output of `python -m tf_syncnorm check`."

_lock = threading.Lock()


def obstacle(device: str) -> str | None:
    """Why `device` cannot run the native ops, or None. Each cause is given in one warning."""
    # A traced function that names no device may later be called on the CPU, so a GPU needs the
    # CPU's kernels to work too.
    with _lock:
        if cause := _cause("CPU:0") or (None if device.startswith("CPU") else _cause(device)):
            _warn(cause)
    return cause


@functools.cache
def _warn(cause: str) -> None:
    warnings.warn(
        f"tf_syncnorm trains without its native ops, which is right but slower. {cause} "
        "TF_SYNCNORM_COMPILE=0 does without them, and without this warning.",
        stacklevel=2,
    )


@functools.cache
def _cause(device: str) -> str | None:
    kind = device.partition(":")[0]
    try:
        if kind not in ("CPU", "GPU"):
            raise Unavailable(f"They have no kernels for a {kind}.")
        loaded = library.load()
        if kind == "GPU":
            # Reading this compiles the CUDA kernels, or raises the reason why it cannot.
            _ = loaded.capabilities
        # The caller may be inside a trace, a tape or a strategy, and the trial must run eagerly and
        # leave no mark on those. They all belong to a thread, so a new thread is outside them.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_compare, device, kind).result()
    except Unavailable as error:
        return str(error)
    except Exception as error:
        return f"They failed on this {kind}: {' '.join(str(error).split())[:400]}. {REPORT}"
    return None


def _compare(device: str, kind: str) -> None:
    # This runs on the CPU, before the guard, which should cover only what can fault on a GPU.
    expected = {dtype: _reference(dtype) for dtype in _TOLERANCES}
    guard = crashes.guarded("the native ops", [device])
    with guard if kind == "GPU" else contextlib.nullcontext(), tf.device(device):
        for dtype, tolerance in _TOLERANCES.items():
            found = _trial(ops, dtype)
            for name, value in expected[dtype].items():
                if not np.abs(found[name] - value).max() <= tolerance * np.abs(value).max():
                    raise Unavailable(
                        f"On this {kind}, their {name} in {dtype.name} differs from that of the "
                        f"ordinary ops. {REPORT}"
                    )


@functools.cache
def _reference(dtype: tf.DType) -> dict[str, np.ndarray]:
    """The results of the ordinary ops.

    They run on the CPU. On a GPU, TensorFlow would first compile some of them, which needs CUDA's
    libdevice, and a machine may lack that although our kernels work there.
    """
    with tf.device("CPU:0"):
        return _trial(ordinary, dtype)


def _trial(kernels: Kernels, dtype: tf.DType) -> dict[str, np.ndarray]:
    """Runs the four steps on three maps, one for each `Packing` of `src/gpu.h`.

    Each dtype also tries other features. float32 is batch norm between replicas, float16 is group
    norm with a rectifier, and bfloat16 has a shortcut and swish. With this seed, no value lies so
    near a kink of the rectifier that rounding could cross it, and change its gradient.
    """
    rng, shapes = np.random.default_rng(0), [(2, 700, 16, 1), (2, 3, 16, 40), (2, 1, 16, 37)]

    def maps(mean: float = 0) -> list[tf.Tensor]:
        return [tf.constant(rng.normal(mean, 1, s).astype(dtype.as_numpy_dtype)) for s in shapes]

    masks = [*(tf.constant(rng.random((2, n, 1, m)) < 0.7) for _, n, _, m in shapes[:2]), None]
    masks = [None] * 3 if dtype == tf.bfloat16 else masks
    gamma, beta = map(tf.constant, rng.uniform(0.5, 1.5, (2, 16)).astype("f4"))
    moving = [tf.Variable(gamma, False), tf.Variable(beta, False)]

    def update(batch: Moments) -> None:
        for variable, value in zip(
            moving, (batch.mean + batch.residual, batch.variance), strict=True
        ):
            variable.assign((variable + value) / 2)

    norm, codec, header = Norm(maps(3), masks, (2,), 1e-3, gamma, beta), messages.Codec(), None
    if dtype == tf.float32:
        norm = norm._replace(moving=Moving(update, moving, tf.constant(0.5)))
        codec = messages.Sums(tf.constant([2, 1]))
        header = headers.Header(headers.values(range(5), 1), True, None, None)
    elif dtype == tf.float16:
        norm = norm._replace(groups=4, activation=Activation(leak=0.1, cap=2.0))
    else:
        norm = norm._replace(shortcuts=maps(), activation=Activation(swish=True))
    plan = Plan(codec, 0, 16, xla=False)

    sent = kernels.statistics(norm, plan, header)
    ys, moments, _ = kernels.apply(norm, plan, Reply(sent, sent, header))
    header = header and header._replace(forward=False, forward_total=sent)
    upstream = Upstream(moments, maps(), None)
    sent, *dweights = kernels.backward_sums(norm, plan, upstream, header)
    dxs, _, dshortcuts, _ = kernels.backward_apply(norm, plan, upstream, Reply(sent, sent, header))
    results = {"output": ys, "moving statistic": moving, "input gradient": [*dxs, *dshortcuts]}
    results |= {"backward header": [sent], "weight gradient": dweights}
    return {
        name: np.concatenate([tensor.numpy().astype("f8").ravel() for tensor in tensors])
        for name, tensors in results.items()
    }
