"""An elastic run: 2 ranks, then 3, then 2 again once the newcomer is killed."""

import os
import signal
import sys
import time
from pathlib import Path

import tensorflow as tf

from tests.support.cases import find, step


def main(folder):
    import horovod.tensorflow as hvd

    hvd.init()
    layer = find("even", 2).layer()
    traced = tf.function(lambda *own: step(layer, *own))

    def checked_step(state):
        case = find("even", hvd.size())
        layer.set_weights(case.weights)
        case.check(hvd.rank(), traced(*case.inputs(hvd.rank())))
        state.sizes = [*state.sizes, hvd.size()]
        state.commit()

    @hvd.elastic.run
    def train(state):
        if not state.sizes:
            checked_step(state)
            (folder / "grow").touch()
        while state.sizes == [2] and hvd.size() == 2:
            time.sleep(0.5)
            state.commit()
        if hvd.size() == 3:
            checked_step(state)
            hvd.allreduce(tf.zeros([]))
            if hvd.rank() == 2:
                time.sleep(2)  # so that the others are inside the layer's collective
                os.kill(os.getpid(), signal.SIGKILL)
        checked_step(state)

    state = hvd.elastic.ObjectState(hvd.broadcast_object, hvd.rank, sizes=[])
    train(state)
    traces = traced.experimental_get_tracing_count()
    print(f"Rank {hvd.rank()}: sizes {state.sizes}, traces {traces}", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
