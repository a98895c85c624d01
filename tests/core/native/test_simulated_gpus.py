"""The GPU path through the real TensorFlow, on simulated GPUs. workers/gpus.py has the checks."""

import sys

import pytest

from tests.support.workers.gpus import CHECKS
from tools import cuda_simulator
from tools.launch import PYTHON, run

pytestmark = [
    pytest.mark.once,
    pytest.mark.newest,
    pytest.mark.processes,
    pytest.mark.skipif(sys.platform != "linux", reason="The simulator takes the place of libcuda."),
]


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """The start of a command that runs Python on the simulator."""
    settings = cuda_simulator.build(tmp_path_factory.mktemp("simulator"))
    return ["env", *(f"{name}={value}" for name, value in settings.items()), PYTHON]


@pytest.fixture(scope="module")
def outcomes(simulated, tmp_path_factory, request):
    folder = tmp_path_factory.mktemp("gpus")
    own = (item for item in request.session.items if "outcomes" in item.fixturenames)
    chosen = [item.callspec.params["name"] for item in own if item.module is request.module]
    run(*simulated, "-m", "tests.support.workers.gpus", folder, *chosen, deadline=1200)
    return folder


@pytest.mark.parametrize("name", CHECKS)
def test_that(outcomes, name):
    assert (outcomes / name / "passed").exists(), (outcomes / name / "outcome").read_text()[-8000:]


def test_the_command_for_a_real_gpu_runs_without_tensorflow(simulated, tmp_path):
    (tmp_path / "tensorflow.py").write_text("raise ImportError('TensorFlow is not installed.')")
    *start, python = simulated
    settings = "CUDA_SIMULATOR_GPUS=1", f"PYTHONPATH={tmp_path}"
    output = run(*start, *settings, python, "-m", "tools.gpu_check", "values", "times", "--quick")
    assert "40 of 40 layers meet the oracle." in output
    assert "| Group norm, channels first | (2, 64, 3, 3) |" in output
