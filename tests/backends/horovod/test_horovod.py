"""Horovod, with real ranks on loopback. The checks themselves are in tests/support/workers/."""

import sys

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import assert_same_weights, keras
from tests.support.reports import Reports
from tests.support.workers import gloo, mpi
from tests.support.workers.training import assert_trains_like_one_process
from tools import launch

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def over_gloo(tmp_path_factory):
    return Reports(tmp_path_factory, "gloo")


@pytest.fixture(scope="module")
def over_mpi(tmp_path_factory):
    return Reports(tmp_path_factory, "mpi", [*launch.MPIRUN, "-np", 2])


@pytest.mark.parametrize("check", [*gloo.BEFORE_INIT, *gloo.TWO])
def test_two_ranks_over_gloo(over_gloo, check):
    over_gloo.assert_passed(check, ranks=2)


@pytest.mark.once
@pytest.mark.parametrize("check", gloo.FOUR)
def test_four_ranks_over_gloo(over_gloo, check):
    over_gloo.assert_passed(check, ranks=4)


def test_gloo_ranks_end_cleanly(over_gloo):
    assert not over_gloo.failure


@pytest.mark.once
@pytest.mark.parametrize("check", mpi.HOROVOD)
@pytest.mark.slow
def test_two_ranks_over_mpi(over_mpi, check):
    over_mpi.assert_passed(check, ranks=2)


@pytest.mark.slow
@pytest.mark.once
def test_the_fit_example_trains_like_one_process(tmp_path):
    command = [*launch.HOROVODRUN, "--gloo", "-np", 2, launch.PYTHON, "examples/horovod_fit.py"]
    checkpoint = str(tmp_path / "checkpoint.keras")
    reference = assert_trains_like_one_process([*command, "--checkpoint", checkpoint], 48, tmp_path)
    assert_same_weights(keras.models.load_model(checkpoint), reference, 2e-5)


@pytest.mark.once
def test_the_loop_example_trains_like_one_process_when_a_rank_runs_out_of_data(tmp_path):
    launcher = [*launch.MPIRUN, "-np", 2]
    # Rank 0 has one image for the third step, and rank 1 has none.
    # Some CPUs have oneDNN on by default, and its convolutions fail on the empty batch.
    command = ["TF_ENABLE_ONEDNN_OPTS=1", *launcher, launch.PYTHON, "examples/horovod_loop.py"]
    assert_trains_like_one_process(command, 33, tmp_path)


@pytest.mark.slow
@pytest.mark.once
def test_one_trace_serves_an_elastic_run_that_grows_and_loses_a_rank(tmp_path):
    output = launch.run(launch.PYTHON, "tests/support/workers/elastic_driver.py", tmp_path)
    for rank in range(2):
        assert f"Rank {rank}: sizes [2, 3, 2], traces 1" in output, output[-8000:]


@pytest.mark.once
def test_without_horovod_the_error_says_what_to_run(monkeypatch):
    monkeypatch.setitem(sys.modules, "horovod.tensorflow", None)
    with pytest.raises(ImportError, match="python -m tf_syncnorm install-horovod"):
        sn.ops.moments(tf.ones((2, 3)), backend="horovod")
