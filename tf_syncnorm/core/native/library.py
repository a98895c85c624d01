"""The libraries in this process: the ops, and the kernels that they call on each kind of device."""

import ctypes
import functools
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_syncnorm.core.native import compiler, nvrtc
from tf_syncnorm.core.native.cache import Unavailable

# The length of `Library.waiting`. It must equal kWatchdogSlots in src/ops.cc.
SLOTS = 4096


class Library:
    """What the ops' library exports.

    Attributes:
        ops: A function for each op.
        functions: Its plain C functions.
        waiting: The flags that the ops set for the watchdog.
    """

    def __init__(self) -> None:
        self.files = compiler.libraries()
        try:
            self.ops: Any = tf.load_op_library(str(self.files["ops.so"]))
            self.functions = ctypes.CDLL(str(self.files["ops.so"]))
            self.functions.syncnorm_has_avx2.restype = ctypes.c_bool
            self.use(
                "CPU", self.files["avx2.so" if self.functions.syncnorm_has_avx2() else "cpu.so"]
            )
            self._gpu = self.use("GPU", self.files["gpu.so"])
        except (OSError, tf.errors.OpError) as error:
            raise Unavailable(
                f"They do not load: {error}. Delete {self.files['ops.so'].parent}, and build them "
                "on this machine. If it may not run programs from there, set XDG_CACHE_HOME."
            ) from error
        self.waiting = (ctypes.c_int * SLOTS).in_dll(self.functions, "syncnorm_waiting")

    def use(self, kind: str, file: Path) -> ctypes.CDLL:
        """Makes the ops call the kernels in `file` on each "CPU" or "GPU"."""
        kernels = ctypes.CDLL(str(file))
        table = (ctypes.c_void_p * 2).in_dll(self.functions, "syncnorm_kernels")
        table[kind == "GPU"] = ctypes.cast(kernels.syncnorm_run, ctypes.c_void_p)
        if kind == "GPU":
            exchange = ctypes.c_void_p.in_dll(self.functions, "syncnorm_open_gpu_message")
            exchange.value = ctypes.cast(kernels.syncnorm_open_message, ctypes.c_void_p).value
        return kernels

    @functools.cached_property
    def capabilities(self) -> set[int]:
        """The compute capabilities of the visible GPUs, such as 90.

        The first reading compiles the CUDA kernels for each, and hands them to the GPU's library.
        """
        gpus = tf.config.get_visible_devices("GPU")
        pairs = [
            tf.config.experimental.get_device_details(g).get("compute_capability") for g in gpus
        ]
        if None in pairs:
            raise Unavailable("Their kernels run on NVIDIA's GPUs only.")
        found = {10 * major + minor for major, minor in pairs}
        for capability in found:
            image = nvrtc.image(capability)
            self._gpu.syncnorm_add_image(capability, image, ctypes.c_longlong(len(image)))
        return found


_loaded: list[Library] = []


def load() -> Library:
    if not _loaded:
        _loaded.append(Library())
    return _loaded[0]


def if_loaded() -> Library | None:
    return _loaded[0] if _loaded else None
