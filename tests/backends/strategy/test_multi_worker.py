"""MultiWorkerMirroredStrategy, with real workers on loopback. See tests/support/workers/."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from examples import digits
from examples import multi_worker as example
from tests.support.helpers import keras
from tests.support.reports import Reports
from tests.support.workers import fit, multi_worker
from tests.support.workers.training import assert_trains_like_one_process
from tools import launch

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return Reports(tmp_path_factory, "multi_worker")


@pytest.mark.parametrize("check", multi_worker.CHECKS)
def test_two_workers_with_two_devices_each(reports, check):
    reports.assert_passed(check, ranks=2)


@pytest.mark.parametrize("check", fit.ONE_DEVICE_EACH)
def test_two_workers_with_one_device_each(reports, check):
    reports.assert_passed(check, ranks=2)


def test_a_parameter_server_is_refused(reports):
    reports.assert_passed("a_parameter_server_is_refused", ranks=1)


def test_workers_end_cleanly(reports):
    assert not reports.failure


@pytest.mark.once
@pytest.mark.slow
def test_the_example_trains_validates_and_saves_like_one_process(tmp_path):
    folder = tmp_path / "checkpoints"
    command = [launch.PYTHON, "examples/multi_worker.py", "--checkpoints", folder]
    assert_trains_like_one_process(command, 48, tmp_path)
    assert sorted(path.name for path in folder.iterdir() if path.is_file()) == [
        "epoch-1.keras",
        "log.csv",
    ]

    loaded, trained = keras.models.load_model(folder / "epoch-1.keras"), digits.network()
    trained.load_weights(str(tmp_path / "trained.weights.h5"))
    np.testing.assert_equal(loaded.get_weights(), trained.get_weights())
    assert type(loaded.layers[2]) is sn.SyncBatchNormalization
    assert int(loaded.optimizer.iterations.numpy()) == 3

    # The last of these batches holds 5 images, which the workers cannot share evenly.
    images, labels = digits.load()[1]
    logits = loaded(images).numpy().astype("f8")
    losses = np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels]
    log = np.genfromtxt(folder / "log.csv", delimiter=",", names=True)
    assert float(log["val_loss"]) == pytest.approx(losses.mean(), rel=1e-5)
    assert float(log["val_accuracy"]) == pytest.approx(np.mean(logits.argmax(1) == labels))


@pytest.mark.parametrize(("gpus", "wanted"), [([], "AUTO"), (["a GPU"], "NCCL")])
def test_the_example_asks_for_nccl_where_there_are_gpus(monkeypatch, gpus, wanted):
    monkeypatch.setattr(tf.config, "get_visible_devices", {"GPU": gpus}.get)
    monkeypatch.setattr(tf.distribute, "MultiWorkerMirroredStrategy", dict)
    options = example.connect()["communication_options"]
    assert options.implementation.name == wanted
    assert not options.timeout_seconds
