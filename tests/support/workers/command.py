"""`python -m tf_syncnorm check` on 2 workers and on 2 Horovod ranks, with and without faults."""

import contextlib
import functools
import json
import sys
from pathlib import Path

import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tf_syncnorm.__main__ import main
from tf_syncnorm._commands import steps, timing
from tools import fork

QUICK = ("--only", "rank_2", "--no-benchmark")
LAYER = sn.SyncBatchNormalization


class DropsARank(sn.Communicator):
    """The last of two ranks takes part in each sum, but adds nothing."""

    size = 2

    def __init__(self):
        self.context, self.hvd = tf.distribute.get_replica_context(), None
        self.rank = self.context.replica_id_in_sync_group
        if self.context.num_replicas_in_sync == 1:
            self.hvd = sys.modules["horovod.tensorflow"]
            self.rank = self.hvd.rank()

    def all_sum(self, tensor):
        tensor *= tf.cast(self.rank == 0, tensor.dtype)
        if self.hvd:
            return self.hvd.allreduce(tensor, op=self.hvd.Sum)
        return self.context.all_reduce("sum", tensor)


def drop_a_rank(patch, *_):
    sn.register_backend("drops_a_rank", DropsARank)
    patch.setattr(sn, "SyncBatchNormalization", functools.partial(LAYER, backend="drops_a_rank"))


def shorten(patch, *modes):
    patch.setattr(steps, "modes", lambda _: modes)
    patch.setattr(timing, "SHAPES", [(2, 3, 3, 4)])
    patch.setattr(timing, "ROUNDS", 3)
    patch.setattr(timing, "CHAIN", 2)


def spoil_the_second(patch, rank):
    """Only that process can see that its results are wrong."""
    train = steps.train
    patch.setattr(steps, "train", lambda *a: (found := train(*a)) | {"y": found["y"] + rank})


def crash_the_second(patch, rank):
    if rank:
        patch.setattr(steps, "train", lambda *_: 1 / 0)


def first_of_two_workers(_, job, wait):
    addresses = {"worker": fork.addresses(2)}
    fork.with_views([addresses], job, wait)


JOBS = {
    "workers": (fork.workers, None, ["--only", "rank_2"]),
    "workers_one_wrong": (fork.workers, spoil_the_second, QUICK),
    "workers_one_absent": (first_of_two_workers, None, ["--timeout", 2]),
    "horovod": (fork.horovod, None, ["--only", "rank_2"]),
    "horovod_drops_a_rank": (fork.horovod, drop_a_rank, QUICK),
    "horovod_one_crashes": (fork.horovod, crash_the_second, QUICK),
}


def run_job(folder, start, fault, arguments):
    def process(rank):
        patch = pytest.MonkeyPatch()
        shorten(patch, "eager")
        if fault:
            fault(patch, rank)
        with open(folder / f"{rank}.txt", "w") as log, contextlib.redirect_stdout(log):
            main(list(map(str, ["check", "--json", folder / "report.json", *arguments])))

    def wait(processes):
        codes = [process.join() or process.exitcode for process in processes]
        (folder / "codes.json").write_text(json.dumps(codes))

    folder.mkdir()
    start(2, process, wait)


if __name__ == "__main__":
    for name, parts in JOBS.items():
        run_job(Path(sys.argv[1], name), *parts)
