"""`recalibrate` and `profile` on 2 Horovod ranks, and on 2 workers with a device each."""

import contextlib
import io

import numpy as np
import pytest

import tf_syncnorm as sn
from tests.support.recalibration import (
    assert_holds,
    assert_the_callback_measures,
    averaged_model,
    batches_read,
)
from tests.support.small_models import Stock, Sync, X, dataset, deep, hidden, state


def assert_only_the_first_shows_progress(rank, model):
    for tool in sn.recalibrate, sn.check:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            tool(model, X)
        assert bool(output.getvalue()) == (rank == 0)


def the_tools_pool_the_data_of_horovod_ranks(world):
    import horovod.tensorflow.keras as hvd_keras

    rank = world.rank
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
    assert_only_the_first_shows_progress(rank, model)

    model = averaged_model(hvd_keras.DistributedOptimizer)
    assert_the_callback_measures(model, dataset(X[20 * rank :][:20], 4), X[:40], saves=rank == 0)

    def failing():
        yield X
        yield X * (1 // rank)

    with pytest.warns(UserWarning, match="Another rank failed" if rank else "ZeroDivisionError"):
        history = model.fit(X, X, epochs=2, callbacks=[sn.Recalibrate(failing(), 1)], verbose=0)
    assert history.epoch == [0, 1]


def the_tools_pool_the_data_of_workers(world):
    rank, strategy = world.rank, world.strategy
    with strategy.scope():
        model = deep(Stock, synchronized=True)
        model.layers[-1].synchronized = False
    if rank == 0:
        assert sn.profile(model).collectives > 0
    sn.convert(model, include=model.layers[0].name)
    if rank == 0:
        assert sn.profile(model).collectives == 2
    shuffled = [batch.numpy() for batch in batches_read(X[8:])]
    for data, batches in (dataset(X[:33]), [X[:32], X[32:33]]), (X[8:], shuffled):
        sn.recalibrate(model, data)
        assert_holds(model.layers[0], np.concatenate(batches))
        assert_holds(model.layers[-1], hidden(batches))
    assert_only_the_first_shows_progress(rank, model)
    with strategy.scope():
        model = sn.prepare(averaged_model())
    assert_the_callback_measures(model, dataset(X[:40], 8), X[:40])
