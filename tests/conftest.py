import functools
import os
from pathlib import Path

import hypothesis
import pytest
import tensorflow as tf

from tests import with_room
from tf_syncnorm.core import choice, ordinary
from tf_syncnorm.core.native import devices
from tf_syncnorm.core.native import ops as native
from tools.fork import split_cpu

# Otherwise an `assert` that fails in a shared check would not show its values.
pytest.register_assert_rewrite("tests.support")

split_cpu(8)
KIND = "GPU" if os.environ.get("TEST_ON_GPU") else "CPU"
if KIND == "GPU":
    assert tf.config.list_physical_devices("GPU"), "TensorFlow finds no GPU."
    # The replicas share one card. The first has room for the largest test.
    parts = map(tf.config.LogicalDeviceConfiguration, (int(os.environ["TEST_ON_GPU"]), *[256] * 3))
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("GPU")[0], [*parts])
tf.get_logger().setLevel("ERROR")

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

# xdist hands out whole files. The slowest go first, so that no core idles at the end, and those
# with several ranks lie apart.
SLOWEST = (
    "backends/horovod/test_horovod.py",
    "core/native/test_sources.py",
    "backends/direct/test_direct.py",
    "layers/test_oracle_cases.py",
    "backends/test_tpu.py",
    "backends/test_messages.py",
    "core/native/test_build.py",
    "core/test_kernels.py",
    "backends/strategy/test_multi_worker.py",
    "model_tools/test_fuse.py",
    "project/test_install.py",
    "project/test_segmentation.py",
    "model_tools/convert/test_convert.py",
    "layers/test_tfmot.py",
    "layers/test_export.py",
    "layers/recompute/test_recompute.py",
    "project/test_released.py",
    "model_tools/recalibrate/test_recalibrate.py",
)


def pytest_collection_modifyitems(items):
    places = {Path(__file__).parent / name: place for place, name in enumerate(SLOWEST)}
    items.sort(key=lambda item: places.get(item.path, len(places)))
    for item in items:
        item.runtest = functools.partial(with_room, item.runtest)


@functools.cache
def _mirrored(replicas):
    # Two default strategies in one process collide on their collective keys.
    reduction = None if replicas == 4 else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([f"{KIND}:{i}" for i in range(replicas)], reduction)


@pytest.fixture(scope="session")
def mirrored():
    """`mirrored(n)` is this process's MirroredStrategy on n logical devices."""
    return _mirrored


@pytest.fixture
def as_on_gpus(monkeypatch):
    """In a graph, logical CPUs then all-reduce, on four of them with a real collective op."""
    monkeypatch.setattr("tf_syncnorm.backends.strategy.devices.shares_memory", lambda _: False)


@pytest.fixture(params=["native", "ordinary"])
def kernels(request, monkeypatch):
    """Runs the test on each set of kernels, and fails it if the other one computes a step."""
    for index in range(4):
        assert devices.obstacle(f"{KIND}:{index}") is None
    monkeypatch.setenv(choice.SWITCH, str(int(request.param == "native")))
    other = ordinary if request.param == "native" else native
    apply = other.apply

    def only_in_float64(norm, *arguments):
        assert norm.maps[0].dtype == tf.float64, f"The {request.param} ops went unused."
        return apply(norm, *arguments)

    monkeypatch.setattr(other, "apply", only_in_float64)
    return request.param
