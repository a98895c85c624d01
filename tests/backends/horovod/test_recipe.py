"""The patched Horovod runs the usual Keras recipe. The checks are in support/workers/recipe.py."""

import pytest

from tests.support.reports import Reports
from tests.support.workers import recipe

pytestmark = pytest.mark.processes


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return Reports(tmp_path_factory, "recipe")


@pytest.mark.parametrize("check", recipe.CHECKS)
def test_two_ranks(reports, check):
    reports.assert_passed(check, ranks=2)


def test_the_ranks_end_cleanly(reports):
    assert not reports.failure
