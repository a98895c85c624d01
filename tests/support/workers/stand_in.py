"""Runs the native ops on another library of kernels, against the oracle."""

import functools
import sys
from pathlib import Path

import tensorflow as tf

from tests.support.cases import cases, run_on_strategy
from tests.support.kernel_cases import every_kernel, random_trial
from tf_syncnorm.core.native import devices, library
from tools.fork import split_cpu

if __name__ == "__main__":
    split_cpu(2)
    library.load().use("CPU", Path(sys.argv[1]))
    assert devices.obstacle("CPU:0") is None
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    for case in cases(2):
        for rank, result in run_on_strategy(strategy, case).items():
            case.check(rank, result)
    small = map(functools.partial(random_trial, elements=6000), range(40))
    for trial in (*every_kernel(), *small):
        trial.check()
    print("All values are right.")
