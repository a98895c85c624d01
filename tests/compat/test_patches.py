"""What the package changes in the whole process, and when."""

import json
import pickle
import re

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import KERAS_3, keras
from tf_syncnorm._compat import patches, private, saving
from tf_syncnorm.layers import private_tfmot
from tools.launch import PYTHON, ROOT, run

CHANGES_OF_THE_IMPORT = """
import atexit, gc, json, sys, threading, warnings
import tensorflow as tf

tf.keras.Model
import wrapt

def members():
    modules = [m for name, m in list(sys.modules.items()) if name.split(".")[0] in UPSTREAM]
    classes = [c for m in modules for c in vars(m).values() if type(c).__name__.endswith(KINDS)]
    found = {(own, k): v for own in modules + classes for k, v in vars(own).items()}
    return {key: v for key, v in found.items() if callable(v) or hasattr(type(v), "__get__")}

def state():
    hooks = sys.meta_path[:], sys.excepthook, warnings.filters[:], atexit._ncallbacks()
    return hooks, threading.active_count(), gc.isenabled(), gc.get_threshold(), gc.callbacks[:]

UPSTREAM, KINDS = ("tensorflow", "keras", "tf_keras"), ("type", "Meta", "Metaclass")
before, old = members(), state()
import tf_syncnorm
assert state() == old, (state(), old)
now = members()
print(json.dumps(sorted(k for (own, k), v in before.items() if now.get((own, k)) is not v)))
"""
FOR_STORED_FILES = (
    [] if KERAS_3 else ["class_and_config_for_serialized_keras_object", "deserialize"]
)


def test_importing_patches_only_what_stored_files_need():
    printed = run(PYTHON, "-c", CHANGES_OF_THE_IMPORT)
    assert json.loads(re.findall(r"^\[.*\]$", printed, re.MULTILINE)[-1]) == FOR_STORED_FILES


def test_the_manual_lists_each_module_that_patches():
    manual = (ROOT / "docs/development.md").read_text()
    changing = r"patches\.wrap\(|before_older_formats\(|atexit\.register|post_import_hook"
    package = ROOT / "tf_syncnorm"
    found = [p for p in package.rglob("*.py") if re.search(changing, p.read_text())]
    assert found and [p for p in found if f"`{p.relative_to(package)}`" not in manual] == []


@pytest.fixture
def all_moved(monkeypatch):
    """As in a new process, in which no function that we would wrap is where it was."""

    def fail(module, name, wrapper):
        raise AttributeError(name)

    monkeypatch.setattr(patches.wrapt, "wrap_function_wrapper", fail)
    monkeypatch.setattr(patches, "wrap", patches.wrap.__wrapped__)
    monkeypatch.setattr(saving, "before_older_formats", saving.before_older_formats.__wrapped__)


def traced_step():
    layer = sn.SyncBatchNormalization()
    layer.build((None, 1))

    def step(x):
        with tf.GradientTape():
            return layer(x, training=True)

    tf.function(step, autograph=False)(tf.ones((2, 1)))


@pytest.mark.parametrize(
    "feature",
    [
        lambda: sn.Recompute(keras.layers.Dense(1)),
        lambda: sn.Parallel([sn.SyncBatchNormalization()]),
        lambda: sn.convert(keras.layers.BatchNormalization()),
        traced_step,
    ],
    ids=["Recompute", "Parallel", "convert", "native_ops"],
)
def test_a_patch_that_cannot_be_made_fails_its_feature_each_time(all_moved, feature):
    for _ in range(2):
        with pytest.raises(private.Moved, match="has moved. Upgrade tf_syncnorm"):
            feature()


WITHOUT_THE_OPTIONAL_PATCHES = """
import sys, pytest, tensorflow as tf, wrapt

def fail(module, name, wrapper):
    raise AttributeError(name)

wrapt.wrap_function_wrapper = fail
import tf_syncnorm as sn

keras, folder = tf.keras, sys.argv[1]
if hasattr(keras, "ops"):
    kinds = keras.layers.BatchNormalization, sn.SyncBatchNormalization
    layers = [kind(dtype="float16") for kind in kinds]
    for layer in layers:
        layer.build((None, 2))
    path = tf.train.Checkpoint(layer=layers[0]).write(f"{folder}/narrow")
    with pytest.raises(tf.errors.InvalidArgumentError, match="dtype"):
        tf.train.Checkpoint(layer=layers[1]).read(path)
else:
    for layer in sn.SyncBatchNormalization(), sn.GroupNormalization(1):
        model = keras.Sequential([keras.Input((3, 2)), keras.layers.TimeDistributed(layer)])
        model.save(path := f"{folder}/nested.h5")
        with pytest.raises(TypeError, match="backend|channels_per_group"):
            keras.models.load_model(path)
"""


def test_a_file_that_needs_a_patch_which_could_not_be_made_fails_to_load(tmp_path):
    """These two patches are made before we can know that a program needs them."""
    run(PYTHON, "-c", WITHOUT_THE_OPTIONAL_PATCHES, tmp_path)


def test_a_function_is_wrapped_once_however_often_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(json, "sample", lambda: 0, raising=False)

    def add_one(function, _, args, kwargs):
        return function() + 1

    for _ in range(3):
        patches.wrap("json", "sample", add_one)
    assert json.sample() == 1


@pytest.mark.skipif(KERAS_3, reason="Keras 3 unpickles a layer through its constructor.")
@pytest.mark.parametrize(
    ("make", "module", "patching"),
    [
        (sn.SyncBatchNormalization, private_tfmot, "introduce"),
        (sn.GroupNormalization, private_tfmot, "introduce"),
        (lambda: sn.Parallel([keras.layers.ReLU()]), saving, "before_older_formats"),
        (lambda: sn.Recompute(keras.layers.ReLU()), saving, "before_older_formats"),
    ],
)
def test_a_layer_that_is_unpickled_makes_its_patches(make, module, patching, monkeypatch):
    pickled, calls = pickle.dumps(make()), []
    monkeypatch.setattr(module, patching, calls.append)
    pickle.loads(pickled)
    assert calls
