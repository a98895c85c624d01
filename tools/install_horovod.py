"""Build Horovod for the TensorFlow in this environment, keep the wheel, install it.

    python tools/install_horovod.py

Needs a C++17 compiler and CMake. Gloo is always built, and MPI when `mpicxx` is on
the PATH. Horovod's own HOROVOD_* build variables are passed on.
"""

import argparse
import hashlib
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
SPAN = "third_party/flatbuffers/include/flatbuffers/stl_emulation.h"
EDITS = [
    # Debug symbols and the unused copies of Gloo take most of the build time.
    ("setup.py", "'RelWithDebInfo'", "'Release'"),
    ("setup.py", "['--config', config]", "['--config', config, '--target', 'tensorflow']"),
    # With this list left empty, the stall check misses no rank, and its timeout never fires.
    ("horovod/common/gloo/gloo_controller.cc", "global_ranks_.reserve(", "global_ranks_.resize("),
    # The bundled FlatBuffers assigns to these constants, which GCC 14 refuses.
    (SPAN, "pointer const data_;", "pointer data_;"),
    (SPAN, "const size_type count_;", "size_type count_;"),
]
# Horovod uses these headers without including them, which fails from GCC 13 on. Its
# hundreds of warnings would bury any error.
FLAGS = "-include cstdint -include stdexcept -include string -w"


def pip(*arguments: object, env: dict[str, str] | None = None) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]
    if subprocess.run(command, env=env).returncode:
        sys.exit(f"`pip {arguments[0]}` failed, for the reason above.")


def tensorflow_build() -> str:
    names = metadata.packages_distributions().get("tensorflow")
    if not names:
        sys.exit("Horovod is built against TensorFlow: `pip install tensorflow` first.")
    return f"{names[0]}-{metadata.version(names[0])}"


def build_settings() -> dict[str, str]:
    settings = {
        "CXXFLAGS": f"{FLAGS} {os.environ.get('CXXFLAGS', '')}",
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if shutil.which("mpicxx") else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
    }
    for name, value in os.environ.items():
        if name.startswith(("HOROVOD_WITH", "HOROVOD_GPU", "HOROVOD_NCCL", "HOROVOD_CUDA")):
            settings[name] = value
    return settings


def patch(source: Path) -> None:
    # Horovod's XLA ops are GPU-only and include headers that TensorFlow has dropped.
    (source / "horovod/tensorflow/xla_mpi_ops.cc").write_text("")
    for name, old, new in EDITS:
        path = source / name
        path.write_text(path.read_text().replace(old, new))


def build(wheels: Path, settings: dict[str, str]) -> None:
    for tool in ("cmake", "c++"):
        if not shutil.which(tool):
            sys.exit(f"`{tool}` is missing. On Debian: apt-get install cmake g++ make")
    print(f"Building Horovod {VERSION}; this takes a few minutes, once.", flush=True)
    pip("install", "setuptools", "wheel", "packaging")
    only_source = ("--no-deps", "--no-build-isolation")
    with tempfile.TemporaryDirectory() as work:
        pip("download", *only_source, "--no-binary=horovod", f"horovod=={VERSION}", "-d", work)
        archive = Path(work, f"horovod-{VERSION}.tar.gz")
        if hashlib.sha256(archive.read_bytes()).hexdigest() != SHA256:
            sys.exit(f"{archive.name} is not the published file: check your package index.")
        with tarfile.open(archive) as tar:
            tar.extractall(work)
        source = Path(work, f"horovod-{VERSION}")
        patch(source)
        env = {
            "MAKEFLAGS": f"-j{os.cpu_count()}",
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses the bundled Gloo without it
        }
        inherited = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
        pip("wheel", *only_source, source, "-w", wheels, env=inherited | env | settings)


def check_loads(wheel: Path) -> None:
    # `horovodrun` would hide the reason, and say that Gloo was not built.
    command = [sys.executable, "-c", "import horovod.tensorflow"]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(
            f"{result.stderr}\nHorovod is built but does not load, for the reason above. "
            f"To build it again, as with another compiler, delete {wheel.parent} first."
        )


def main() -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--wheels",
        type=Path,
        default=cache / "tf_syncnorm/horovod",
        help="where wheels are kept (default: %(default)s)",
    )
    arguments = parser.parse_args()

    # A wheel fits one TensorFlow build, one Python, one choice of transports and our edits.
    settings = build_settings()
    options = hashlib.sha256(repr([sorted(settings.items()), EDITS]).encode()).hexdigest()[:8]
    wheels = (
        arguments.wheels / f"{tensorflow_build()}-{sysconfig.get_config_var('SOABI')}-{options}"
    )
    if not any(wheels.glob("horovod-*.whl")):
        build(wheels, settings)
    wheel = next(wheels.glob("horovod-*.whl"))
    pip("install", "--force-reinstall", "--no-deps", wheel)
    pip("install", wheel)
    check_loads(wheel)
    print(f"Installed {wheel}")


if __name__ == "__main__":
    main()
