"""The GPUs and the kernels, through ctypes."""

import contextlib
import ctypes
import functools
import math
import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from ctypes import byref, c_int, c_longlong, c_size_t, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tf_syncnorm.core.native import nvrtc
from tf_syncnorm.core.native.cache import SOURCES

DTYPES = "float32", "float16", "bfloat16"
_SIZES = "type activation segments outer channels inner group delay_ms"
_POINTERS = "context stream x shortcut dy mask gamma beta y dx dshortcut dgamma dbeta fresh"


class Shard(ctypes.Structure):
    _fields_ = [
        *((name, c_longlong) for name in _SIZES.split()),
        *((name, c_void_p) for name in _POINTERS.split()),
    ]


@dataclass(frozen=True)
class Layer:
    """A batch norm, or with `groups` a group norm. `fused` adds a shortcut and a ReLU."""

    shape: tuple[int, ...]
    axis: int = -1
    dtype: str = "float16"
    groups: int = 0
    masked: bool = False
    fused: bool = False

    def shard(self, **others: Any) -> Shard:
        axis, first = self.axis % len(self.shape), int(self.groups > 0)
        return Shard(
            type=DTYPES.index(self.dtype),
            activation=self.fused,
            segments=math.prod(self.shape[:first]),
            outer=math.prod(self.shape[first:axis]),
            channels=self.shape[axis],
            inner=math.prod(self.shape[axis + 1 :]),
            group=self.shape[axis] // self.groups if self.groups else 1,
            **others,
        )

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype == "float32" else 2)


@functools.cache
def library() -> ctypes.CDLL:
    sources = Path(__file__).with_name("harness.cc"), "driver.cc", "gpu_exchange.cc"
    command = [
        *shlex.split(os.environ.get("CXX") or "c++"),
        "-std=c++17",
        "-O2",
        "-shared",
        "-fPIC",
    ]
    with tempfile.TemporaryDirectory() as folder:
        command += ["-I.", *map(str, sources), "-ldl", "-o", f"{folder}/harness.so"]
        subprocess.run(command, cwd=SOURCES, check=True)
        loaded = ctypes.CDLL(command[-1])
    loaded.run_layer.restype, loaded.share_at_work.restype = ctypes.c_char_p, ctypes.c_double
    return loaded


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError(f"This machine has no CUDA driver: {error}") from None


def call(name: str, *arguments: Any) -> None:
    if code := getattr(_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {code}.")


def _ask(name: str, kind: Any, *arguments: Any) -> Any:
    call(name, byref(found := kind()), *arguments)
    return found


class Stream:
    """A stream on one GPU, which has the kernels loaded."""

    def __init__(self, index: int) -> None:
        device = _ask("cuDeviceGet", c_int, index)
        # From CUdevice_attribute in cuda.h.
        major, minor = (_ask("cuDeviceGetAttribute", c_int, n, device).value for n in (75, 76))
        image = nvrtc.image(10 * major + minor)
        library().syncnorm_add_image(10 * major + minor, image, c_longlong(len(image)))
        call("cuDeviceGetName", name := ctypes.create_string_buffer(99), len(name), device)
        self.name = f"GPU {index} ({name.value.decode()})"
        self.context = _ask("cuDevicePrimaryCtxRetain", c_void_p, device)
        call("cuCtxSetCurrent", self.context)
        self.handle = _ask("cuStreamCreate", c_void_p, 0)
        self._held: list[c_void_p] = []

    def allocate(self, size: int) -> c_void_p:
        call("cuCtxSetCurrent", self.context)
        self._held.append(_ask("cuMemAlloc_v2", c_void_p, c_size_t(max(size, 1))))
        return self._held[-1]

    def put(self, array: np.ndarray) -> c_void_p:
        address, content = self.allocate(array.nbytes), array.tobytes()
        call("cuMemcpyHtoDAsync_v2", address, content, c_size_t(len(content)), self.handle)
        self.finish()
        return address

    def get(self, address: int, shape: Sequence[int], dtype: Any) -> np.ndarray:
        self.finish()
        array = np.empty(shape, dtype)
        call(
            "cuMemcpyDtoH_v2",
            c_void_p(array.ctypes.data),
            c_void_p(address),
            c_size_t(array.nbytes),
        )
        return array

    def finish(self) -> None:
        call("cuCtxSetCurrent", self.context)
        call("cuStreamSynchronize", self.handle)

    def free(self) -> None:
        self.finish()
        while self._held:
            call("cuMemFree_v2", self._held.pop())


@functools.cache
def streams() -> list[Stream]:
    """One on each GPU. A single GPU gets two, as logical GPUs would."""
    call("cuInit", 0)
    count = _ask("cuDeviceGetCount", c_int).value
    return list(map(Stream, range(count) if count > 1 else (0, 0)))


@contextlib.contextmanager
def allocations() -> Iterator[None]:
    """Frees all that the streams allocate meanwhile."""
    yield
    for stream in streams():
        stream.free()


def encode(values: np.ndarray, dtype: str) -> np.ndarray:
    """NumPy has no bfloat16, so that is the upper half of a float32."""
    if dtype != "bfloat16":
        return values.astype(dtype)
    return (values.astype("f4").view("u4") >> 16).astype("u2")


def decode(array: np.ndarray) -> np.ndarray:
    return ((array.astype("u4") << 16).view("f4") if array.dtype == "u2" else array).astype("f8")


def place(layer: Layer, stream: Stream, inputs: dict[str, np.ndarray], delay_ms: int = 0) -> Shard:
    """A shard with those inputs, and room for its outputs."""
    sizes = dict.fromkeys(("y", "dx", "dshortcut")[: 2 + layer.fused], layer.bytes)
    sizes |= dict.fromkeys(("dgamma", "dbeta"), 4 * layer.shape[layer.axis])
    pointers = {name: stream.allocate(size) for name, size in sizes.items()}
    pointers |= {name: stream.put(a) for name, a in (inputs | {"fresh": np.ones(1, bool)}).items()}
    return layer.shard(context=stream.context, stream=stream.handle, delay_ms=delay_ms, **pointers)


def runner(shards: Sequence[Shard], shared: bool) -> Callable[[int], None]:
    """A function that queues the layer so many times, with or without the exchange."""
    array = (Shard * len(shards))(*shards)
    group = str([shard.stream for shard in shards]).encode() if shared else None

    def run(repeats: int) -> None:
        if error := library().run_layer(array, len(shards), group, repeats):
            raise RuntimeError(error.decode())

    return run
