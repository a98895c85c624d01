import numpy as np
import pytest

import tf_syncnorm as sn
from tests.support.helpers import keras


@pytest.mark.parametrize(
    ("words", "kind"),
    [
        (("sync", "SyncBN"), sn.SyncBatchNormalization),
        (("batch", "BN"), keras.layers.BatchNormalization),
        (("group", "GN"), sn.GroupNormalization),
        (("instance", "IN"), sn.GroupNormalization),
        (("frozen", "FrozenBN"), sn.SyncBatchNormalization),
    ],
)
def test_a_word_gives_its_layer_with_the_options(words, kind):
    for word in words:
        layer = sn.create(word, epsilon=0.25, name="norm")
        assert (type(layer), layer.epsilon, layer.name) == (kind, 0.25, "norm")
        assert layer.trainable == ("frozen" not in words)


def test_instance_norm_takes_the_statistics_of_each_channel_of_each_sample():
    x = np.random.default_rng(0).normal(size=(2, 6, 3, 5)).astype("f4")
    wanted = (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 1e-3)
    np.testing.assert_allclose(sn.create("IN", axis=1)(x), wanted, atol=1e-5)
    for name in ("groups", "channels_per_group"):
        with pytest.raises(ValueError, match=f"create a 'GN'. Received: {name}=2"):
            sn.create("IN", **{name: 2})


def test_the_statistics_of_a_frozen_layer_never_thaw():
    layer, x = sn.create("frozen", epsilon=3.0), np.array([[2.0], [6.0]], "f4")
    layer.trainable = True
    np.testing.assert_allclose(layer(x, training=True), x / 2)
    assert [weight.item() for weight in layer.get_weights()[2:]] == [0, 1]
    assert sn.create("frozen", trainable=True).trainable


@pytest.mark.parametrize("kind", ["syncbn", None, ["sync"]])
def test_an_unknown_word_is_named_with_the_known_ones(kind):
    with pytest.raises(ValueError, match="`kind` must be one of .*'SyncBN'.*Received: kind="):
        sn.create(kind)
