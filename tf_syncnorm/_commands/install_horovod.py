"""Builds Horovod for the TensorFlow in this environment, keeps the wheel, and installs it.

It needs a C++17 compiler and CMake. Gloo is always built, MPI when `mpicxx` is on the PATH,
and NCCL where there are GPUs. Horovod's own HOROVOD_* build variables are passed on.
"""

# This file also runs as a script, so it imports only the standard library.

import argparse
import hashlib
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
PATCHES = Path(__file__).with_name("horovod_patches")
# Horovod uses these headers without including them (as in horovod/common/response_cache.cc), which
# fails from GCC 13 on. Its hundreds of warnings would bury any error.
FLAGS = "-include cstdint -include stdexcept -include string -w"
PASSED_ON = tuple(f"HOROVOD_{name}" for name in ("WITH", "GPU", "NCCL", "CUDA", "BUILD"))
CAPABILITIES = "HOROVOD_BUILD_CUDA_CC_LIST"
SYSTEM_PREFIXES = ("/usr/local/cuda", "/usr/local", "/usr")


class NoGpuBuild(Exception):
    """Its message says what a build for GPUs lacks, and how to get it."""


def pip(*arguments: object, env: dict[str, str] | None = None) -> None:
    command = [sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]
    if subprocess.run(command, env=env).returncode:
        sys.exit(f"`pip {arguments[0]}` failed, for the reason above.")


def output(*command: str) -> str:
    """What `command` prints, or nothing if it is missing or fails."""
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    except (OSError, subprocess.CalledProcessError):
        return ""


def tensorflow_build() -> str:
    names = metadata.packages_distributions().get("tensorflow")
    if not names:
        sys.exit("Horovod is built against TensorFlow: `pip install tensorflow` first.")
    return f"{names[0]}-{metadata.version(names[0])}"


def find_nvcc() -> str:
    home = os.environ.get("HOROVOD_CUDA_HOME")
    places = [f"{home}/bin/nvcc"] if home else ["nvcc", f"{SYSTEM_PREFIXES[0]}/bin/nvcc"]
    return next(filter(shutil.which, places), places[0])


def find_cuda(tensorflow: str) -> dict[str, str]:
    if re.match("tensorflow[-_](cpu|tpu)", tensorflow):
        raise NoGpuBuild(f"{tensorflow} cannot use GPUs. Install `tensorflow[and-cuda]` instead.")
    nvcc = find_nvcc()
    toolkit = re.search(r"release (\d+)", output(nvcc, "--version"))
    if not toolkit:
        raise NoGpuBuild(
            "`nvcc` is missing. Install the CUDA toolkit, and put `nvcc` on the PATH or set "
            "HOROVOD_CUDA_HOME."
        )
    driver = re.search(r"CUDA Version: (\d+)", output("nvidia-smi"))
    if driver and int(driver[1]) < int(toolkit[1]):
        raise NoGpuBuild(
            f"`nvcc` is from CUDA {toolkit[1]}, but the driver runs only CUDA {driver[1]}. Set "
            f"HOROVOD_CUDA_HOME to a CUDA {driver[1]} toolkit."
        )
    check_capabilities(nvcc)
    # CMake looks for the toolkit around `nvcc` (`check_language(CUDA)` in Horovod's
    # CMakeLists.txt), and the one on the PATH may be only a wrapper.
    real = re.search(r"_HERE_=(.*)/bin$", output(nvcc, "--dryrun", "-E", "any.cu"), flags=re.M)
    return {"HOROVOD_CUDA_HOME": real[1]} if real else {}


def check_capabilities(nvcc: str) -> None:
    """Refuses a build that has no code for a GPU of this machine.

    Horovod checks none of its launches, so there its kernels would do nothing, and gradients would
    be wrong without a word. Its cmake/build_utils.py asks for machine code for each capability in
    the list, or else for all that `nvcc` knows, and for PTX for the highest.
    """
    listed = os.environ.get(CAPABILITIES)
    if listed is not None and not re.fullmatch(r"\s*\d+\s*(,\s*\d+\s*)*", listed):
        sys.exit(f"{CAPABILITIES} must be a list such as 80,90. Received: {listed!r}")
    known = set(map(int, re.findall(r"sm_(\d+)", output(nvcc, "--list-gpu-code"))))
    built = set(map(int, listed.split(","))) if listed else known
    asked = output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    for major, minor in re.findall(r"^(\d+)\.(\d)\s*$", asked, flags=re.M) if built else ():
        own = int(major + minor)
        # Machine code runs on later GPUs of its own major version, and PTX on all later ones.
        if max(built) <= own or any(own - int(minor) <= code <= own for code in built):
            continue
        cure = f"Add {own} to {CAPABILITIES}={listed}, or unset it"
        if known and own < min(known):
            cure = "This `nvcc` has dropped that GPU: set HOROVOD_CUDA_HOME to an older toolkit"
        sys.exit(
            f"Horovod would have no code for this machine's GPU of compute capability {major}."
            f"{minor}, and would give wrong gradients there. {cure}. Or pass --cpu."
        )


def find_nccl() -> dict[str, str]:
    if "HOROVOD_NCCL_HOME" in os.environ or "HOROVOD_NCCL_INCLUDE" in os.environ:
        return {}
    # A process can hold only one NCCL, and TensorFlow loads that of NVIDIA's wheel. So Horovod is
    # built against that one if it is there.
    homes = [Path(folder, "nvidia/nccl") for folder in sys.path]
    homes += map(Path, [os.environ.get("HOROVOD_CUDA_HOME", sys.prefix), *SYSTEM_PREFIXES])
    for home in homes:
        if (home / "include/nccl.h").exists():
            return {"HOROVOD_NCCL_HOME": str(home.resolve()), "HOROVOD_NCCL_LINK": "SHARED"}
    raise NoGpuBuild(
        "NCCL is missing. Run `pip install nvidia-nccl-cu12`, or set HOROVOD_NCCL_HOME."
    )


def gpu_settings(tensorflow: str, cpu: bool) -> dict[str, str]:
    asked = {name: value for name, value in os.environ.items() if name.startswith("HOROVOD_GPU")}
    if asked and cpu:
        sys.exit(f"--cpu contradicts {', '.join(asked)}. Drop one of them.")
    if asked and ("NCCL" not in asked.values() or "ROCM" in asked.values()):
        if "ROCM" not in asked.values():
            check_capabilities(find_nvcc())
        return {}  # Horovod's own build checks the rest.
    if not asked and (cpu or "GPU" not in output("nvidia-smi", "-L")):
        return {}
    try:
        return find_cuda(tensorflow) | find_nccl() | (asked or {"HOROVOD_GPU_OPERATIONS": "NCCL"})
    except NoGpuBuild as reason:
        if asked:
            sys.exit(f"Cannot build Horovod with NCCL: {reason}")
        print(
            f"This machine has GPUs, but Horovod cannot be built for them: {reason}\n"
            "Without that, every tensor travels through the host's memory, which is slower.",
            file=sys.stderr,
        )
        return {}


def build_settings(tensorflow: str, cpu: bool) -> dict[str, str]:
    settings = {
        "CXXFLAGS": f"{FLAGS} {os.environ.get('CXXFLAGS', '')}",
        "HOROVOD_WITH_TENSORFLOW": "1",
        "HOROVOD_WITH_GLOO": "1",
        "HOROVOD_WITH_MPI" if shutil.which("mpicxx") else "HOROVOD_WITHOUT_MPI": "1",
        "HOROVOD_WITHOUT_PYTORCH": "1",
        "HOROVOD_WITHOUT_MXNET": "1",
    }
    given = {name: value for name, value in os.environ.items() if name.startswith(PASSED_ON)}
    return settings | gpu_settings(tensorflow, cpu) | given


def wheel_key(tensorflow: str, settings: dict[str, str]) -> str:
    """A digest of all that goes into a wheel, which names its folder and is part of its version.

    A wheel fits only one build of TensorFlow, one choice of transports and one set of patches.
    """
    files = sorted([*PATCHES.glob("*.patch"), PATCHES / "keras3.py"])
    parts = [tensorflow, sorted(settings.items()), [file.read_bytes() for file in files]]
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]


def apply_patch(patch: Path, source: Path) -> None:
    """Applies a unified diff. Each hunk's old lines must be in the file exactly once."""
    _reason, *files = re.split(r"^--- a/.*\n\+\+\+ b/", patch.read_text("utf-8"), flags=re.M)
    if not files:
        sys.exit(f"{patch.name} changes no file. Write it as a unified diff, with a/ and b/.")
    for file in files:
        name, *hunks = re.split(r"^@@.*\n", file, flags=re.M)
        path = source / name.strip()
        text = "\n" + (path.read_text("utf-8") if path.exists() else "")
        for hunk in hunks or [""]:
            old, new = (
                "\n" + "".join(f"{line[1:]}\n" for line in hunk.splitlines() if line[:1] != other)
                for other in "+-"
            )
            if old == new or not 0 <= text.find(old) == text.rfind(old):
                sys.exit(
                    f"{patch.name} does not apply to {name.strip()}. Update the patch: it must "
                    f"change these lines, and find them exactly once:{old}"
                )
            text = text.replace(old, new)
        path.write_text(text[1:], "utf-8")


def build(wheels: Path, settings: dict[str, str]) -> None:
    for tool in ("cmake", "c++"):
        if not shutil.which(tool):
            sys.exit(f"`{tool}` is missing. On Debian: apt-get install cmake g++ make")
    if "NCCL" in settings.values():
        print("This build uses NCCL. For one without it, pass --cpu.")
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
        for patch in sorted(PATCHES.glob("*.patch")):
            apply_patch(patch, source)
        shutil.copy(PATCHES / "keras3.py", source / "horovod/_keras")
        env = {
            "MAKEFLAGS": f"-j{os.cpu_count()}",
            # CMake 4 refuses the version that third_party/gloo/CMakeLists.txt asks for.
            "CMAKE_POLICY_VERSION_MINIMUM": "3.5",
        }
        inherited = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
        pip("wheel", *only_source, source, "-w", wheels, env=inherited | env | settings)


def import_error(module: str, folder: str | None = None) -> str | None:
    """Why `module` does not load, with `folder` first on the path. None if it does."""
    first = f"import sys; sys.path.insert(0, {folder!r}); " if folder else ""
    command = [sys.executable, "-c", f"{first}import {module}"]
    result = subprocess.run(command, capture_output=True, text=True)
    return result.stderr if result.returncode else None


def working_version() -> str | None:
    """The version of the installed Horovod, if it loads with any framework."""
    try:
        version = metadata.version("horovod")
    except metadata.PackageNotFoundError:
        return None
    if any(import_error(f"horovod.{name}") is None for name in ("tensorflow", "torch", "mxnet")):
        return version
    print(f"The installed Horovod {version} does not load, and will be replaced.")
    return None


def install(wheel: Path) -> None:
    """Tries the wheel first, so that a bad one replaces nothing."""
    pip("install", "cloudpickle", "packaging", "psutil", "pyyaml")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        # If Horovod does not load, `horovodrun` hides the reason, and says that Gloo was not built
        # (`_check_extension_lambda` in horovod/common/util.py). So the import is tried here, where
        # its error can be shown.
        if (error := import_error("horovod.tensorflow.keras", folder)) is not None:
            sys.exit(
                f"{error}\nHorovod is built but does not load, for the reason above. "
                f"To build it again, as with another compiler, delete {wheel.parent} first."
            )
    pip("install", "--force-reinstall", "--no-deps", wheel)
    print(f"Installed {wheel}")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    cache = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
    parser.add_argument(
        "--wheels",
        type=Path,
        default=cache / "tf_syncnorm/horovod",
        help="where wheels are kept (default: %(default)s)",
    )
    parser.add_argument("--replace", action="store_true", help="replace a Horovod that works")
    parser.add_argument("--cpu", action="store_true", help="build without NCCL, even beside GPUs")


def run(arguments: argparse.Namespace) -> None:
    tensorflow = tensorflow_build()
    settings = build_settings(tensorflow, arguments.cpu)
    key = wheel_key(tensorflow, settings)
    settings["HOROVOD_LOCAL_VERSION"] = f"syncnorm{key}"
    if not arguments.replace and (version := working_version()):
        if version == f"{VERSION}+syncnorm{key}":
            print(f"Horovod {version} is installed and up to date.")
        else:
            nccl = " with NCCL" if "NCCL" in settings.values() else ""
            print(
                f"Horovod {version} is installed and loads, so it stays. It is not the build that "
                f"this command makes, and may lack its patches. To get it{nccl}, pass --replace."
            )
        return
    wheels = arguments.wheels / f"{tensorflow}-{sysconfig.get_config_var('SOABI')}-{key}"
    if not any(wheels.glob("horovod-*.whl")):
        build(wheels, settings)
    install(next(wheels.glob("horovod-*.whl")))


if __name__ == "__main__":
    script = argparse.ArgumentParser(description=__doc__)
    add_arguments(script)
    run(script.parse_args())
