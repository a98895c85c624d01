"""Under `mpirun -np 2`: the example's mpi4py backend, and then Horovod over MPI."""

import contextlib
import io
import runpy
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from tests.support.cases import find, step
from tests.support.helpers import KERAS_3
from tests.support.workers import checks, messages


def the_example_prints_the_joint_statistics(world):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path("examples/mpi4py_backend.py", run_name="__main__")
    assert printed.getvalue() == f"Rank {world.rank}: mean 4, variance 5\n"


def a_compiled_step_is_an_error(world):
    case = find("even", world.size)
    layer = case.layer(backend=world.backend)
    if KERAS_3:
        assert not layer.supports_jit
    with pytest.raises(tf.errors.InvalidArgumentError, match="PyFunc"):
        tf.function(lambda *own: step(layer, *own), jit_compile=True)(*case.inputs(world.rank))


ORACLE = checks.oracle_checks(2, ["even"])
CUSTOM = (
    checks.named(the_example_prints_the_joint_statistics, a_compiled_step_is_an_error)
    | ORACLE
    | checks.SHARED
    | messages.RIGHT
    | messages.WITHOUT_A_STRATEGY
    | messages.REFUSED
    | checks.named(checks.a_layer_in_a_while_loop, checks.jacobians_and_forward_mode)
)
HOROVOD = {
    f"horovod-{name}": check
    for name, check in (ORACLE | checks.named(checks.a_tape_around_a_function)).items()
}
HOROVOD |= checks.with_the_exchange_off(HOROVOD)

if __name__ == "__main__":
    import horovod.tensorflow as hvd
    from mpi4py import MPI

    place = Path(sys.argv[1]), MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
    checks.World(*place, backend="mpi", collective="PyFunc").run(CUSTOM)
    hvd.init()
    assert hvd.mpi_enabled()
    checks.World(*place).run(HOROVOD)
    hvd.join()
    hvd.shutdown()
