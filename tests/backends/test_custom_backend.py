"""`register_backend`, with the mpi4py example under `mpirun`. See tests/support/workers/mpi.py."""

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.helpers import Counting
from tests.support.reports import Reports
from tests.support.workers import mpi
from tools import launch

pytestmark = pytest.mark.once


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    return Reports(tmp_path_factory, "mpi", [*launch.MPIRUN, "-np", 2])


@pytest.mark.processes
@pytest.mark.parametrize("check", mpi.CUSTOM)
def test_two_mpi4py_ranks(reports, check):
    reports.assert_passed(check, ranks=2)


@pytest.mark.processes
def test_mpi_ranks_end_cleanly(reports):
    assert not reports.failure


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(sn.backends, "_factories", {})


@pytest.mark.parametrize("name", ["auto", "strategy", "horovod", "", None])
def test_a_built_in_or_empty_name_is_refused(registry, name):
    with pytest.raises(ValueError, match="`name`"):
        sn.register_backend(name, sn.Communicator)


def test_a_stored_training_graph_needs_nothing_from_its_process(tmp_path):
    Counting()
    module = tf.Module()
    module.run = tf.function(
        lambda x: sn.ops.moments(x, backend="counting"), [tf.TensorSpec((2, 1))]
    )
    tf.saved_model.save(module, str(tmp_path))
    assert tf.saved_model.load(str(tmp_path)).run([[1.0], [3.0]])[0] == 2
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        assert session.run(sn.ops.moments([[1.0], [3.0]], backend="counting"))[0] == 2


def test_a_factory_must_make_a_communicator(registry):
    with pytest.raises(TypeError, match="`factory`"):
        sn.register_backend("own", None)
    sn.register_backend("own", object)
    with pytest.raises(TypeError, match="must return a `tf_syncnorm.Communicator`"):
        sn.ops.moments(tf.ones((2, 3)), backend="own")


@pytest.mark.parametrize("spoil", [lambda t: tf.cast(t, tf.float32), lambda t: t[None]])
def test_a_sum_that_changes_dtype_or_shape_is_refused(registry, spoil):
    class Careless(sn.Communicator):
        size, rank = 1, 0

        def all_sum(self, tensor):
            return spoil(tensor)

    sn.register_backend("own", Careless)
    with pytest.raises(ValueError, match="Careless.all_sum must keep"):
        sn.ops.moments(tf.ones((2, 3)), backend="own")
