"""An `.h5` file keeps our layers ours, however its models are nested."""

import numpy as np
import pytest

import tf_syncnorm as sn
from tests.support.helpers import keras


def sequential(layers):
    return keras.Sequential([keras.Input((4,)), *layers])


def functional(layers):
    x = y = keras.Input((4,))
    for layer in layers:
        y = layer(y)
    return keras.Model(x, y)


@pytest.mark.parametrize("outer", [sequential, functional])
@pytest.mark.parametrize("inner", [sequential, functional])
def test_norms_in_a_nested_model_load_as_they_were_saved(tmp_path, outer, inner):
    norms = [
        sn.SyncBatchNormalization(momentum=0.5),
        sn.GroupNormalization(2),
        keras.layers.BatchNormalization(),
    ]
    model, rng = outer([inner(norms)]), np.random.default_rng(0)
    model.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in model.weights])
    model.save(path := str(tmp_path / "model.h5"))
    loaded = keras.models.load_model(path)
    assert list(map(type, loaded.layers[-1].layers[-3:])) == list(map(type, norms))
    x = rng.normal(size=(5, 4)).astype("float32")
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-6)
