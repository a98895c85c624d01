"""`recalibrate` and `profile` in real processes. The ranks run this file as their program."""

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.test_recalibrate import Stock, Sync, X, assert_holds, dataset, deep, hidden, state
from tools import fork, launch


@pytest.mark.processes
def test_horovod_ranks_and_strategy_workers():
    output = launch.run(launch.PYTHON, "-m", "tests.test_recalibrate_ranks", deadline=300)
    for name in ("rank 0", "rank 1", "worker 0", "worker 1"):
        assert f"{name} passed" in output


def horovod_rank(rank):
    import horovod.tensorflow as hvd

    hvd.init()
    own = [[X[:4], X[4:10], X[10:20]], [X[20:]]]
    together = [np.concatenate([X[:4], X[20:]]), X[4:10], X[10:20]]
    for kind, batches in (Sync, together), (Stock, own[0] + own[1]):
        model = deep(kind)
        if rank == 0:
            assert sn.profile(model).collectives == (4 if kind is Sync else 0)
        sn.recalibrate(model, iter(own[rank]))
        assert_holds(model.layers[0], X)
        assert_holds(model.layers[-1], hidden(batches))

    model = deep()
    sn.recalibrate(model, X[:0] if rank else X[:9])
    assert_holds(model.layers[-1], hidden([X[:9]]))
    before = state(model)
    with pytest.raises(RuntimeError if rank else ZeroDivisionError):
        sn.recalibrate(model, (X * (1 // (i + rank)) for i in (1, 0)))
    with pytest.raises(ValueError, match="empty"):
        sn.recalibrate(model, X[:0])
    np.testing.assert_equal(state(model), before)
    hvd.shutdown()
    print(f"rank {rank} passed", flush=True)


def strategy_worker(rank):
    strategy = fork.multi_worker_strategy(devices=1, timeout=120)
    with strategy.scope():
        model = deep(Stock, synchronized=True)
        model.layers[-1].synchronized = False
    if rank == 0:
        assert sn.profile(model).collectives > 0
    sn.convert(model, include=model.layers[0].name)
    if rank == 0:
        assert sn.profile(model).collectives == 2
    for data in dataset(X[:33]), X[8:]:
        sn.recalibrate(model, data)
        seen = X[:33] if isinstance(data, tf.data.Dataset) else data
        assert_holds(model.layers[0], seen)
        assert_holds(model.layers[-1], hidden([seen[:32], seen[32:]]))
    print(f"worker {rank} passed", flush=True)


if __name__ == "__main__":
    fork.horovod(2, horovod_rank)
    fork.workers(2, strategy_worker)
