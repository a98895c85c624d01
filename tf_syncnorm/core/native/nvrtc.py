"""Compiles the CUDA kernels with NVRTC, which needs neither a CUDA toolkit nor a GPU."""

import ctypes
import functools
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

from tf_syncnorm.core.native import cache
from tf_syncnorm.core.native.cache import SOURCES, Unavailable

# The second option makes every unmarked function `__device__`. The top of src/gpu.cu says why.
_OPTIONS = ["--std=c++17", "--device-as-default-execution-space"]
# The versions of CUDA. TensorFlow does not always say which is its own, and any serves. The oldest
# comes first, because its code loads on more drivers, and CUDA 13 has dropped the V100.
_VERSIONS = 12, 13
_CURE = "Run `pip install 'tensorflow[and-cuda]'`, which brings the NVRTC that suits TensorFlow."


def image(capability: int) -> bytes:
    """What the driver loads on a GPU of that compute capability, such as 90. It is cached."""
    major, minor = c_int(), c_int()
    _library().nvrtcVersion(byref(major), byref(minor))
    recipe = _OPTIONS, capability, major.value, minor.value
    what = f"its CUDA kernels for compute capability {capability / 10}"
    (file,) = cache.fetch(["gpu.bin"], recipe, what, lambda: [compile_kernels(capability)[0]])
    return file.read_bytes()


def compile_kernels(capability: int) -> tuple[bytes, str]:
    """Machine code, or PTX if the GPU is newer than NVRTC; and the compiler's warnings."""
    nvrtc, count, program = _library(), c_int(), c_void_p()
    nvrtc.nvrtcGetNumSupportedArchs(byref(count))
    nvrtc.nvrtcGetSupportedArchs(known := (c_int * count.value)())
    nearest = max((own for own in known if own <= capability), default=capability)
    target, kind = ("sm", "CUBIN") if nearest == capability else ("compute", "PTX")
    options = [*_OPTIONS, f"--gpu-architecture={target}_{nearest}"]

    def strings(values: list[bytes]) -> ctypes.Array[c_char_p]:
        return (c_char_p * len(values))(*values)

    def result(kind: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{kind}Size")(program, byref(size := c_size_t()))
        getattr(nvrtc, f"nvrtcGet{kind}")(program, found := ctypes.create_string_buffer(size.value))
        return found.raw

    files = sorted(SOURCES.glob("*.h"))
    texts, names = [f.read_bytes() for f in files], [f.name.encode() for f in files]
    source = (SOURCES / "gpu.cu").read_bytes()
    nvrtc.nvrtcCreateProgram(
        byref(program), source, b"gpu.cu", len(files), strings(texts), strings(names)
    )
    try:
        failed = nvrtc.nvrtcCompileProgram(
            program, len(options), strings([*map(str.encode, options)])
        )
        log = result("ProgramLog").decode(errors="replace").strip("\0 \n")
        if failed:
            raise Unavailable(f"NVRTC failed with code {failed}: {log[:400]}. {_CURE}")
        return result(kind), log
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


@functools.cache
def _library() -> ctypes.CDLL:
    errors = []
    for version in _VERSIONS:
        try:
            return _load(f"libnvrtc.so.{version}")
        except OSError as error:
            errors.append(str(error))
    raise Unavailable(f"NVRTC does not load: {'; '.join(errors)}. {_CURE}")


def _load(name: str) -> ctypes.CDLL:
    """From its pip package, or else the system's."""
    packaged = next((f for path in sys.path for f in Path(path).glob(f"nvidia/*/lib/{name}")), None)
    # NVRTC opens its builtins library by the bare name, and pip's folder is not on the loader's
    # path. If that library is loaded already, the name is found.
    for builtins in packaged.parent.glob("libnvrtc-builtins.so.*") if packaged else ():
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(packaged or name))
