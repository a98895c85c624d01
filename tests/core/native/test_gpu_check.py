"""How the CUDA kernels fill a GPU, as far as that shows without one."""

import itertools

import pytest

from tf_syncnorm.core.native import nvrtc
from tools.gpu_check import launches, sass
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


def test_every_vectorised_kernel_has_its_whole_batch_of_rows_in_flight():
    """A row is x for the statistics; with a shortcut for apply; and with dy for the other two."""
    wanted = {"statistics": (4, 4), "apply": (4 * 2, 0), "backward": (2 * 3, 2)}
    found = sass.loads_in_flight(nvrtc.image(90))
    names = [name for name in found if name.endswith(("_kVectorNHWC", "_kVectorNCHW"))]
    assert len(names) == 4 * 3 * 2
    for name in names:
        assert found[name] == wanted[name.partition("_")[0]], name
