"""Builds the ops and the kernels' libraries with the machine's C++ compiler."""

import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tensorflow as tf

from tf_syncnorm.core.native import cache
from tf_syncnorm.core.native.cache import SOURCES, Unavailable

SHARED = ["-std=c++17", "-shared", "-fPIC", "-fvisibility=hidden", "-DNDEBUG"]
# The last two flags let the compiler vectorise loops with square roots and selections. Unlike
# -ffast-math, they change no result, and keep NaN.
_VECTORS = ["-O3", "-fopenmp-simd", "-fno-math-errno", "-fno-trapping-math"]
_CURE = "Install g++ 9 or newer (`apt-get install g++`), or name a C++17 compiler in CXX."


def recipes() -> dict[str, list[str]]:
    """The compiler's arguments for each library.

    Machines with different processors may share a cache, so nothing is built with `-march=native`.
    The CPU kernels are built with and without AVX2 instead, and `library.py` chooses as it loads.
    """
    flags = [flag for flag in tf.sysconfig.get_compile_flags() if not flag.startswith("-I")]
    tensorflow = ["-isystem", tf.sysconfig.get_include(), *flags, *tf.sysconfig.get_link_flags()]
    found = {
        "ops.so": ["ops.cc", "-O1", *tensorflow],
        "gpu.so": ["gpu.cc", "gpu_exchange.cc", "driver.cc", "-O2", "-ldl"],
        "cpu.so": ["cpu.cc", *_VECTORS],
    }
    if platform.machine() == "x86_64":
        found["avx2.so"] = [*found["cpu.so"], "-mavx2", "-mfma", "-mf16c"]
    return found


def libraries() -> dict[str, Path]:
    """The file of each library in `recipes`. They are built first if the cache lacks them."""
    if os.name != "posix":
        raise Unavailable("TensorFlow for Windows cannot link to other ops. Use WSL 2.")
    wanted = recipes()
    # The recipe leaves out where TensorFlow is installed, so that environments with the same build
    # of it share the result.
    home = tf.sysconfig.get_lib()
    recipe = (
        [[part.replace(home, "") for part in (*SHARED, *own)] for own in wanted.values()],
        (tf.__version__, tf.version.GIT_VERSION, sorted(tf.sysconfig.get_build_info().items())),
        sorted((file.name, file.stat().st_size) for file in Path(home).glob("libtensorflow_fr*")),
        (platform.system(), platform.machine(), platform.libc_ver()),
    )

    def make() -> list[bytes]:
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(compile_library, wanted.values()))

    what = f"its native ops for TensorFlow {tf.__version__}"
    return dict(zip(wanted, cache.fetch(list(wanted), recipe, what, make), strict=True))


def compile_library(arguments: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder, "library.so")
        command = [*_compiler(), *SHARED, *arguments, "-o", str(library)]
        try:
            done = subprocess.run(command, cwd=SOURCES, capture_output=True, errors="replace")
        except OSError as error:
            raise _not_executable(command[0], error.strerror) from error
        if done.returncode or not library.exists():
            lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
            cause = next((line for line in lines if "error" in line), lines[-1])
            raise Unavailable(f"{command[0]} failed on {arguments[0]}: {cause[:400]}. {_CURE}")
        return library.read_bytes()


def _compiler() -> list[str]:
    """CXX is a path, which may hold spaces, or a command such as `ccache g++`."""
    named = os.environ.get("CXX", "").strip() or "c++"
    whole = shutil.which(named, os.F_OK) or os.path.isdir(named)
    program, *arguments = [named] if whole else shlex.split(named)
    if found := shutil.which(program):
        return [os.path.abspath(found), *arguments]
    if shutil.which(program, os.F_OK) or os.path.isdir(program):
        raise _not_executable(program, "It is no file that this user may run")
    # An image whose ops were built ahead of time has no compiler. If it gets here, the likely fault
    # is that the job looks in another cache than the build did, so the error says that first.
    raise Unavailable(
        f"{cache.homes()[0]} holds no build for this TensorFlow that may be loaded, and there is "
        f"no C++ compiler named {named!r} to make one. If they were built under another HOME or by "
        "another user, as in a Docker image, set XDG_CACHE_HOME to the same readable folder for "
        f"the build and for the job. Otherwise: {_CURE}"
    )


def _not_executable(program: str, cause: str | None) -> Unavailable:
    return Unavailable(
        f"The compiler {program} cannot be executed: {cause}. Name a C++17 compiler that runs on "
        "this machine in CXX, or unset CXX to use `c++`."
    )
