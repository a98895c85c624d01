import functools
import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
os.environ["JAX_PLATFORMS"] = "cpu"
# XLA's own passes all run, but it generates cheaper machine code: on tensors this small, that
# takes longer than running it. The examples run without these flags.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 "
    "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters=true",
)
# Closing a tf.data iterator stalls for up to a minute if its tuning thread, woken to be
# cancelled, preempts the thread that cancels it. Batch scheduling never preempts on waking.
if hasattr(os, "SCHED_BATCH"):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

import hypothesis
import pytest
import tensorflow as tf

from tf_syncnorm.core import frames
from tools.fork import split_cpu

# Traces hold millions of objects, which the collector would walk again and again.
gc.set_threshold(50_000, 20, 100)
split_cpu(8)
tf.get_logger().setLevel("ERROR")

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


@functools.cache
def _mirrored(replicas):
    # Two default strategies in one process collide on their collective keys.
    reduction = None if replicas == 4 else tf.distribute.ReductionToOneDevice()
    return tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(replicas)], reduction)


@pytest.fixture(scope="session")
def mirrored():
    """`mirrored(n)` is this process's MirroredStrategy on n logical CPUs."""
    return _mirrored


@pytest.fixture
def as_on_gpus(monkeypatch):
    """Logical CPUs then use `all_reduce`, which on four of them is a real collective op."""
    monkeypatch.setattr("tf_syncnorm.backends.strategy.shares_memory", lambda _: False)


@pytest.fixture(autouse=True, scope="module")
def fresh_shapes():
    """Or the shapes of earlier tests would use up the budget, and later ones be padded."""
    frames._exact.clear()
