"""How the CUDA kernels fill a GPU, as far as that shows without one."""

import itertools

import pytest

from tools.gpu_check import launches
from tools.gpu_check.harness import Layer
from tools.gpu_check.launches import APPLY, STATISTICS

pytestmark = [pytest.mark.once, pytest.mark.newest, pytest.mark.processes]


@pytest.mark.parametrize("groups", [0, 32])
@pytest.mark.parametrize("axis", [-1, 1])
def test_resnet_50_keeps_three_quarters_of_the_threads_at_work(axis, groups):
    layers = launches.resnet_50(axis, groups)
    for layer, step, multiprocessors in itertools.product(layers, (STATISTICS, APPLY), (40, 132)):
        assert launches.measure(layer, step, multiprocessors)[0] >= 0.75, layer


@pytest.mark.parametrize("multiprocessors", [40, 80, 132])
def test_a_large_map_gets_a_few_blocks_for_each_multiprocessor(multiprocessors):
    for step, each in (STATISTICS, 4), (APPLY, 8):
        _, blocks = launches.measure(Layer((32, 56, 56, 256)), step, multiprocessors)
        assert blocks == pytest.approx(each * multiprocessors, rel=0.1)
