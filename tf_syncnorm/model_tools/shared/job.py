"""The replicas of the whole job, and a way to reach them all that does not depend on the model.

The tools exchange small NumPy arrays between the processes: flags, checksums and totals. Every
backend can sum, so each exchange is built from a sum.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from tf_syncnorm import backends
from tf_syncnorm.backends.identity import Caller


class Job:
    """All replicas, in all processes. Every process must make the same exchanges, in one order.

    Attributes:
        backend: The `backend` setting by which a layer would reach these replicas.
        tool: The name of the tool, under which errors report its exchanges.
        name: What carries the messages, in the user's words, such as "Horovod".
        size: The number of replicas.
        processes: The number of processes.
        ranks: The indices of this process's replicas.
        heard: For each replica, False if `call_roll` missed its message.
    """

    def __init__(self, strategy: tf.distribute.Strategy, backend: str, tool: str) -> None:
        self.strategy, self.backend, self.tool = strategy, backend, tool
        ids = strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(context.replica_id_in_sync_group)
        )
        self.size, self.ranks = strategy.num_replicas_in_sync, self._integers(ids)
        self.name = strategy_name(strategy) if self.size > 1 else "none"
        local, hvd = len(self.ranks), backends.horovod.running()
        if backend not in backends.BUILT_IN:
            sizes, ranks = map(self._integers, strategy.run(self._size_and_rank))
            self.name, self.size, self.ranks = backend, sizes[0], ranks
        elif local == self.size and hvd and hvd.size() > 1:
            self.name, self.size = "Horovod", hvd.size() * local
            self.ranks = [hvd.rank() * local + rank for rank in self.ranks]
        self.processes = self.size // local
        self.heard = np.ones(self.size, bool)

    def total(self, values: np.ndarray, name: str) -> np.ndarray:
        """The sum of `values` over the processes. `name` tells this exchange from others."""
        strategy, local = self.strategy, len(self.ranks)

        def all_sum(tensor: tf.Tensor) -> tf.Tensor:
            caller = Caller(self.tool, f"{self.tool}'s {name}", tensor.dtype, values.size)
            replicas = backends.resolve(self.backend, None, caller)
            return tf.reshape(replicas.all_sum_vector(tf.reshape(tensor, [-1])), values.shape)

        # Each of this process's replicas takes part in the sum, so each gives an equal share.
        def shares() -> Any:
            share = tf.constant(values / local)
            return strategy.experimental_distribute_values_from_function(lambda _: share)

        if self.backend not in backends.BUILT_IN:
            totals = strategy.run(all_sum, (shares(),))
            return strategy.experimental_local_results(totals)[0].numpy()
        if local < strategy.num_replicas_in_sync:
            return strategy.reduce("SUM", shares(), axis=None).numpy()
        over_horovod = backends.engine_for(self.backend, None) is backends.Engine.HOROVOD
        return all_sum(tf.constant(values)).numpy() if over_horovod else values

    def gather(self, values: Any, name: str) -> np.ndarray:
        """An all-gather: a table with a row for each replica that is `heard`.

        `values` is one row for all of this process's replicas, or a row for each. Every process
        fills in its own rows of a table of zeros, and the tables are summed.
        """
        table = np.zeros((self.size, np.shape(values)[-1]))
        table[self.ranks] = values
        return self.total(table, name)[self.heard]

    def agrees(self, number: int, name: str) -> bool:
        """Whether every process has the same `number`."""
        return len(np.unique(np.rint(self.gather([number], name)))) == 1

    def call_roll(self) -> None:
        """Finds out whose messages arrive. A user's backend may lose some, or repeat them."""
        self.heard = np.isclose(self.gather([1], "roll call")[:, 0], 1)

    def _integers(self, per_replica: Any) -> list[int]:
        return [int(own) for own in self.strategy.experimental_local_results(per_replica)]

    @tf.autograph.experimental.do_not_convert
    def _size_and_rank(self) -> tuple[Any, Any]:
        caller = Caller(self.tool, self.tool, tf.float32, 1)
        replicas: Any = backends.resolve(self.backend, None, caller)
        return replicas.transport.size, replicas.transport.rank


def strategy_name(strategy: tf.distribute.Strategy) -> str:
    """The name by which users know the class of `strategy`.

    `MultiWorkerMirroredStrategy` is only the exported name of a class that calls itself
    `CollectiveAllReduceStrategy` (tensorflow/python/distribute/collective_all_reduce_strategy.py).
    """
    workers = isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy)
    return "MultiWorkerMirroredStrategy" if workers else type(strategy).__name__
