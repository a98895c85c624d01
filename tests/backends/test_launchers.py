"""A process that was launched as one of several, but reaches no other, is warned or refused."""

import json
import types
import warnings

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import built
from tf_syncnorm.backends import horovod, launchers


def cluster(task, **jobs):
    return json.dumps({"cluster": {k: ["x"] * n for k, n in jobs.items()}, "task": {"type": task}})


@pytest.mark.once
@pytest.mark.parametrize(
    ("name", "value", "told"),
    [
        ("TF_CONFIG", cluster("worker", worker=1, evaluator=1), 0),
        ("TF_CONFIG", cluster("evaluator", worker=2, evaluator=1), 0),
        ("TF_CONFIG", "{not json", 0),
        ("OMPI_COMM_WORLD_SIZE", "2", 1),
        ("PMI_SIZE", "2", 1),
        ("SLURM_STEP_NUM_TASKS", "2", 1),
        ("OMPI_COMM_WORLD_SIZE", "1", 0),
    ],
)
@pytest.mark.parametrize("replicas", [1, 2])
def test_one_of_several_processes_that_reaches_no_other_is_told_once(
    mirrored, monkeypatch, name, value, told, replicas
):
    strategy = mirrored(2) if replicas == 2 else tf.distribute.get_strategy()
    layers = built(strategy, synchronized=False), built(strategy, backend="strategy")
    monkeypatch.setenv(name, value)
    monkeypatch.setattr(launchers, "_told", [])
    counts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for layer in (*layers, layers[1]):
            strategy.run(layer, (tf.ones((2, 1)),), {"training": True})
            counts.append(
                sum(f"{name} says that this process is one of 2" in str(w.message) for w in caught)
            )
    assert counts == [0, told, told]


@pytest.mark.once
@pytest.mark.parametrize("job", [cluster("worker", worker=2), cluster("chief", chief=1, worker=1)])
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_worker_that_reaches_no_other_is_refused(mirrored, monkeypatch, job, replicas):
    strategy = mirrored(2) if replicas == 2 else tf.distribute.get_strategy()
    local, layer = built(strategy, synchronized=False), built(strategy)
    call = (tf.ones((2, 1)),), {"training": True}
    monkeypatch.setenv("TF_CONFIG", job)
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    strategy.run(local, *call)
    strategy.run(layer, call[0], {"training": False})
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"TF_CONFIG .* one of 2.*del os.environ"):
            strategy.run(layer, *call)
    assert layer.moving_mean.numpy() == 0
    monkeypatch.delenv("SLURM_STEP_NUM_TASKS")
    monkeypatch.delenv("TF_CONFIG")
    strategy.run(layer, *call)
    assert layer.moving_mean.numpy() > 0


@pytest.mark.once
def test_a_horovod_rank_is_alone_only_if_it_asks_for_its_strategy(mirrored, monkeypatch):
    class Alone(sn.Communicator):
        size, rank = 1, 0

        def all_sum(self, tensor, name):
            return tensor

    monkeypatch.setattr(sn.backends, "_factories", {"alone": Alone})
    monkeypatch.setattr(horovod, "running", lambda: types.SimpleNamespace(size=lambda: 2))
    monkeypatch.setattr(launchers, "_told", [])
    with pytest.raises(RuntimeError, match="Horovod .* one of 2.*synchronized=False"):
        sn.SyncBatchNormalization(backend="alone")(tf.ones((2, 1)), training=True)
    layer = built(mirrored(2), backend="strategy")
    with pytest.warns(UserWarning, match="Horovod .* one of 2"):
        mirrored(2).run(layer, (tf.ones((2, 1)),), {"training": True})


@pytest.mark.once
def test_one_worker_may_export_a_training_graph_alone(monkeypatch, tmp_path):
    holder = tf.Module()
    layer = holder.layer = built(tf.distribute.get_strategy())
    holder.run = tf.function(lambda x: layer(x, training=True), [tf.TensorSpec([2, 1])])
    monkeypatch.setenv("TF_CONFIG", cluster("worker", worker=2))
    tf.saved_model.save(holder, str(tmp_path))
    assert (tmp_path / "saved_model.pb").exists()
