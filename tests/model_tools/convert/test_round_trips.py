"""What `save` writes, `load_model` opens as the model that was saved. So does a clone."""

import itertools
import pickle
import random

import numpy as np
import pytest

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, keras
from tests.support.others import Block, Net, Stock, registered
from tf_syncnorm.model_tools.shared import tree
from tools.released import WRITER

pytestmark = pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
layers, Sync = keras.layers, sn.SyncBatchNormalization
X = (np.random.default_rng(0).normal(size=(4, 3, 12)) + np.arange(4)[:, None, None]).astype("f4")


@registered
class Step(Block):
    def compute_output_shape(self, shape):
        return shape


@registered
class Pair(layers.Layer):
    """Its blocks create their norms only during its first call."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.blocks, self.last = [Block(True), Block(False)], Stock()

    def call(self, x, training=None):
        for block in (*self.blocks, self.last):
            x = block(x, training=training) ** 2
        return x


@registered
class Backbone(keras.Model):
    """A functional model with a constructor and a config of its own, as in KerasHub."""

    def __init__(self, name=None):
        x = keras.Input(X.shape[1:])
        super().__init__(x, Stock()(layers.Dense(12)(x)), name=name)

    def get_config(self):
        return {"name": self.name}

    @classmethod
    def from_config(cls, config):
        return cls(**config)


@registered
class Terse(Stock):
    """Its config holds none of its settings."""

    def __init__(self, name=None):
        super().__init__(name=name)

    def call(self, inputs, training=None):
        return 2 * super().call(inputs, training=training)

    def get_config(self):
        return {"name": self.name}


def stacked(*parts):
    x = y = keras.Input(X.shape[1:])
    for part in parts:
        y = part(y)
    return keras.Model(x, y)


MODELS = {
    "plain": lambda: keras.Sequential([keras.Input(X.shape[1:]), layers.Dense(12), Stock()]),
    "wrapped": lambda: stacked(layers.TimeDistributed(Stock())),
    "parallel": lambda: stacked(lambda x: sn.Parallel([Stock(), Stock()])([x, x]), layers.Add()),
    "block": lambda: stacked(Block(True)),
    "wrapped block": lambda: stacked(layers.TimeDistributed(Step(True))),
    "late blocks": lambda: stacked(Pair()),
    "backbone": Backbone,
    "inner backbone": lambda: stacked(Backbone()),
    "subclassed": lambda: Net(12),
    "subclassed norm": lambda: stacked(Terse()),
}
CONVERSIONS = {
    "sync": [{"momentum": 0.5, "replicas_per_group": 1}],
    "fixed": [{"frozen_statistics": True}],
    "frozen": [{"to": "frozen"}],
    "sync, frozen": [{}, {"to": "frozen"}],
    "batch": [{}, {"to": "batch", "epsilon": 0.5}],
    "group": [{"to": "group", "groups": 5}],
    "keras_group": [{"to": "group", "channels_per_group": 6}, {"to": "keras_group"}],
    "swapped": [{"to": "group"}, {"to": "keras_group"}, {"to": "syncnorm_group"}],
}
FORMATS = ["keras", "h5", "clone", "config", "pickle", *([] if KERAS_3 else ["saved_model"])]
SETTINGS = ["trainable", "epsilon", "momentum", "groups", "replicas_per_group", "frozen_statistics"]
SETTINGS += ["_stock_masks"]


def possible(kind, conversion, form):
    if kind == "subclassed norm" and CONVERSIONS[conversion][0].get("to") == "group":
        return False  # It would lose its behaviour.
    return kind != "subclassed" or form not in ("h5", "clone")  # Keras itself does neither.


def sweep():
    """A seeded choice, another for each Keras, with each kind of model in two formats."""
    rng = random.Random(WRITER)
    for kind in MODELS:
        cases = [(kind, *case) for case in itertools.product(CONVERSIONS, FORMATS)]
        rng.shuffle(cases)
        by_format = {case[2]: case for case in cases if possible(*case)}
        yield from list(by_format.values())[:2]


def described(model):
    kinds = (Sync, sn.GroupNormalization, Stock, layers.GroupNormalization)
    return [
        (next(k for k in kinds if isinstance(x, k)), [getattr(x, name, None) for name in SETTINGS])
        for x in tree.layer_paths(model)
        if isinstance(x, kinds)
    ]


def copied(model, form, path):
    if form == "pickle":
        return pickle.loads(pickle.dumps(model))
    if form not in ("clone", "config"):
        model.save(path)
        return keras.models.load_model(path)
    clone = form == "clone"
    twin = keras.models.clone_model(model) if clone else type(model).from_config(model.get_config())
    twin(keras.Input(X.shape[1:]) if isinstance(twin, keras.Sequential) else X)
    twin.set_weights(model.get_weights())
    return twin


def round_trip(kind, conversion, form, folder):
    model, rng = MODELS[kind](), np.random.default_rng(0)
    model(X)
    for options in CONVERSIONS[conversion]:
        own_call = (kind, options.get("to")) == ("subclassed", "group")
        sn.convert(model, **options, exclude="second" if own_call else None)
    model.set_weights([rng.uniform(0.5, 1.5, w.shape) for w in model.get_weights()])
    path = folder / f"model.{form}"
    thaws = "wrapped" in kind and "frozen" in conversion and form == "saved_model"
    if thaws or (kind, form) == ("backbone", "h5"):
        path.write_text("last night's")
        with pytest.raises(ValueError, match="would (come back unconverted|thaw).* `.keras` file"):
            keras.models.save_model(model, str(path))
        assert path.read_text() == "last night's"
        return
    twin = copied(model, form, str(path))
    assert described(twin) == described(model)
    for training in (False, True, False):
        expected = model(X, training=training)
        np.testing.assert_allclose(twin(X, training=training), expected, rtol=1e-5, atol=1e-5)


# Each of these has code of its own behind it, so it never depends on the draw.
ALWAYS = [("backbone", "sync", "h5"), ("wrapped", "group", "keras"), ("block", "swapped", "clone")]
if not KERAS_3:
    ALWAYS += [(kind, "frozen", "saved_model") for kind in ("wrapped", "parallel", "backbone")]


@pytest.mark.parametrize(("kind", "conversion", "form"), sorted({*ALWAYS, *sweep()}))
def test_a_converted_model_comes_back_as_it_was(kind, conversion, form, tmp_path):
    round_trip(kind, conversion, form, tmp_path)
