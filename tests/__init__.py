"""Sets up each process of the suite: pytest's, and the ranks that the tests start."""

import gc
import importlib
import os
import sys

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
if not os.environ.get("TEST_ON_GPU"):
    os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
os.environ["JAX_PLATFORMS"] = "cpu"
# ONNX Runtime uploads telemetry by default (its Privacy.md), and no test may leave this machine.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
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

# TensorFlow and Keras import these if they are installed, which adds 60% to their own import.
# Here they are as after a plain `pip install tensorflow`. A script that a test starts sees them.
_OPTIONAL = {"jax", "matplotlib", "pandas", "scipy", "sklearn"} - sys.modules.keys()

gc.disable()
sys.modules.update(dict.fromkeys(_OPTIONAL))
importlib.import_module("tensorflow")
for _name in _OPTIONAL:
    del sys.modules[_name]
# Tracing makes millions of objects, which the collector would walk again and again.
gc.set_threshold(50_000, 20, 100)
# The import has left its objects in the youngest generation. Thawing puts them into the oldest
# without a walk. None stays frozen, so that `convert` searches them as in a user's program.
gc.freeze()
gc.unfreeze()
gc.enable()


def with_room(call, *arguments):
    """Runs `call` below a frame so large that the block which holds it has room for a whole trace.

    CPython keeps frames in blocks of 16 kB, and maps and unmaps one each time a call crosses over.
    """
    return call(*arguments)


with_room.__code__ = with_room.__code__.replace(co_stacksize=2**16)
