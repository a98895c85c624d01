"""The C++ and CUDA sources, as far as a machine with no GPU can check them.

test_build.py builds the libraries themselves, with warnings as errors.
"""

import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tf_syncnorm.core.native import compiler, nvrtc
from tools.launch import PYTHON, ROOT, run

pytestmark = [pytest.mark.once, pytest.mark.newest, pytest.mark.processes]

STRICT = ["-Wall", "-Wextra", "-Werror"]


@pytest.mark.parametrize(
    "capabilities", [(90,), pytest.param((70, 75, 80, 86, 89), marks=pytest.mark.slow)]
)
def test_nvrtc_compiles_every_kernel_without_a_warning(capabilities):
    with ThreadPoolExecutor(2) as pool:
        for image, warnings in pool.map(nvrtc.compile_kernels, capabilities):
            # NVRTC remarks that it will drop 7.0, which is no fault of the source.
            assert not re.sub("nvrtc: warning: Architectures prior to .*", "", warnings)
            assert image.startswith(b"\x7fELF")
            assert len(set(re.findall(rb"\.text\.(\w+)\0", image))) == 4 * 3 * 3 + 2 + 2


def test_a_gpu_that_is_newer_than_nvrtc_gets_ptx():
    assert b".visible .entry apply_Float16_kVectorNHWC" in nvrtc.compile_kernels(990)[0]


SANITIZED = {
    "cuda_under_a_stand_in": [
        *(
            str(ROOT / name)
            for name in ("tests/support/stand_in.cc", "tools/cuda_simulator/kernels.cc")
        ),
        *("gpu.cc", "-I.", f"-I{ROOT / 'tools/cuda_simulator'}", "-ldl"),
    ],
    "cpu_without_avx2": ["cpu.cc", "-fopenmp-simd"],
}


@pytest.mark.skipif(sys.platform != "linux", reason="It preloads AddressSanitizer.")
@pytest.mark.parametrize("name", SANITIZED)
def test_the_kernels_meet_the_oracle_under_sanitizers(tmp_path, name):
    sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    kernels = tmp_path / "kernels.so"
    kernels.write_bytes(compiler.compile_library([*SANITIZED[name], *sanitizers, *STRICT]))
    runtimes = (
        subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    )
    settings = [
        f"LD_PRELOAD={' '.join(runtimes)}",
        "ASAN_OPTIONS=detect_leaks=0:alloc_dealloc_mismatch=0:malloc_context_size=0",
        "TF_ENABLE_ONEDNN_OPTS=0",  # oneDNN's allocator would hide where a large tensor ends.
    ]
    output = run("env", *settings, PYTHON, "-m", "tests.support.workers.stand_in", kernels)
    assert "All values are right." in output
