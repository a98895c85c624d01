"""A stand-in for the CUDA driver, under which the real TensorFlow sees 1 to 8 GPUs.

TensorFlow's own placement, graph passes, allocator, copies and NCCL route all run. The package's
kernels run on the CPU from their real source, and TensorFlow's own kernels do nothing. `machine.h`
says when work runs. It needs Linux, a C++ compiler, NVRTC, and a TensorFlow that is built for CUDA.

    python -m tools.cuda_simulator --gpus 4 python program.py
"""

import contextlib
import ctypes
import os
import subprocess
from collections import Counter
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

HERE = Path(__file__).parent
SOURCES = HERE.parents[1] / "tf_syncnorm/core/native/src"
# TensorFlow uses no GPU unless it can open all of these.
LIBRARIES = (
    *("cuda.so.1", "cudart.so.12", "nccl.so.2", "nvidia-ml.so.1", "cudnn.so.9", "cublas.so.12"),
    *("cublasLt.so.12", "cufft.so.11", "curand.so.10", "cusolver.so.11", "cusparse.so.12"),
)


def build(folder: Path, gpus: int = 2) -> dict[str, str]:
    """Builds the libraries in `folder`, and gives the environment in which a process finds them."""
    spec = find_spec("tensorflow")
    assert spec and spec.origin, "The simulator takes CUDA's headers from TensorFlow."
    headers = Path(spec.origin).parent / "include/third_party/gpus"
    flags = "-std=c++17 -O1 -shared -fPIC -fvisibility=hidden -Wl,-Bsymbolic -Wall -Wextra -Werror"
    paths = [f"-I{SOURCES}", *(f"-isystem{headers / name}/include" for name in ("cuda", "cudnn"))]
    command = ["c++", *flags.split(), *paths, *HERE.glob("*.cc")]
    subprocess.run([*map(str, command), "-ldl", "-pthread", "-o", folder / "all.so"], check=True)
    for name in LIBRARIES:
        (folder / f"lib{name}").symlink_to("all.so")
    searched = filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])
    return {
        "LD_LIBRARY_PATH": os.pathsep.join(searched),
        "CUDA_SIMULATOR_GPUS": str(gpus),
        "TF_CUDNN_USE_AUTOTUNE": "0",  # The convolutions do nothing, so there is nothing to time.
    }


# The rest is for a process that runs on the simulator.


def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def seed(number: int) -> None:
    """Chooses the order in which the streams take their turns."""
    driver().simulator_seed(number)


def take_counts() -> Counter[str]:
    """What was queued since the last call: each kernel of ours by its name, each kind of copy,
    "TensorFlow's kernel", "convolution", "ncclAllReduce"; and each "wait" of a host for a GPU."""
    take = driver().simulator_take_counts
    take.restype = ctypes.c_char_p
    lines = (line.split(" ", 1) for line in take().decode().splitlines())
    return Counter({name: int(number) for number, name in lines})


@contextlib.contextmanager
def held() -> Iterator[None]:
    """The GPUs do nothing, so whatever the host queues meanwhile needed no result of theirs."""
    driver().simulator_hold(True)
    try:
        yield
    finally:
        driver().simulator_hold(False)


@contextlib.contextmanager
def kernels(mode: str) -> Iterator[None]:
    """The kernels that are queued meanwhile "skip" their work, or "fault"."""
    driver().simulator_set_kernels(["run", "skip", "fault"].index(mode))
    try:
        yield
    finally:
        driver().simulator_set_kernels(0)
