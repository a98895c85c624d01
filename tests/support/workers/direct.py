"""The direct exchange, between Horovod ranks and between workers.

Each process has one thread for ops. The jobs have 2 processes, and then 4 on two machines, which
are namespaces with their own processes and shared memory. faults.py has the ranks that die.
"""

import contextlib
import functools
import os
import resource
import sys
import time
import zlib
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support.cases import assert_close, find, moving_statistics, step
from tests.support.helpers import copies
from tests.support.workers import checks, messages
from tests.support.workers.messages import MODES
from tf_syncnorm.backends.direct import links, ranks, workers
from tf_syncnorm.backends.identity import Caller
from tf_syncnorm.backends.local_groups import WorkerGroup
from tf_syncnorm.backends.strategy import private_collectives
from tools import fork

traced = MODES["function"]
LONG = (
    2723,
    2724,
    9000,
)  # The message of so many channels fills a row, overflows it, and takes four.


def start_afresh():
    """The next messages must agree on their route again, as those of a new job do."""
    ranks._links.clear()
    workers._links.clear()


@contextlib.contextmanager
def counting_all_reduces():
    """Counts, as they run, those of the messages that are traced or sent in this context."""
    complete, count = links.Link.complete, []

    def counted(link, value, added, all_reduce):
        def counting(message):
            tf.numpy_function(lambda: count.append(1), [], [])
            return all_reduce(message)

        return complete(link, value, added, counting)

    with mock.patch.object(links.Link, "complete", counted):
        yield count


def on_rank(world, function, wrap=traced):
    """`function` as a step that can be run many times."""
    unconverted = tf.autograph.experimental.do_not_convert(function)
    return wrap(lambda *own: world.strategy.run(unconverted, own))


def trains_rightly(world, name, wrap, steps=3):
    case = find(name, world.size)
    with world.strategy.scope():
        layer = case.layer()
    run = on_rank(world, lambda: step(layer, *case.inputs(world.rank)), wrap)
    found = []
    for _ in range(steps):
        layer.set_weights(case.weights)
        found.append(run() | moving_statistics(layer, lambda weight: copies(weight)[0]))
    for result in found:
        case.check(world.rank, result)


def report_of(world, **options):
    with world.strategy.scope():
        layer = sn.SyncBatchNormalization(**options)
        layer.build((None, 3))
    report = sn.check(layer)
    assert report.ok, report
    return report.exchange, " ".join(str(report).split())


def wait_for(file):
    deadline = time.monotonic() + 60
    while not file.exists():
        assert time.monotonic() < deadline, f"Nobody made {file.name}."
        time.sleep(0.02)


def a_rank_traces_exports_and_profiles_alone_before_any_message(world):
    with world.strategy.scope():
        model = checks.small_model()
    if world.rank == 0:
        on_rank(world, lambda: model(tf.ones((2, 3, 4)), training=True)).get_concrete_function()
        assert sn.profile(model).collectives == 4
        holder = tf.Module()
        holder.model = model
        holder.run = tf.function(lambda x: model(x, training=True), [tf.TensorSpec([2, 3, 4])])
        tf.saved_model.save(holder, str(world.folder / "alone"))
        assert b"SyncNorm" not in (world.folder / "alone/saved_model.pb").read_bytes()
        (world.folder / "done_alone").touch()
    wait_for(world.folder / "done_alone")
    trains_rightly(world, "even", traced)


def only_the_first_two_messages_take_the_all_reduce(world, wrap):
    start_afresh()
    with counting_all_reduces() as count:
        for name in ("uneven_batches", "float64"):  # The second takes the ordinary ops.
            trains_rightly(world, name, wrap)
    assert len(count) == 2


def check_names_the_route(world):
    start_afresh()
    route, text = report_of(world)
    assert route == "direct" and "Exchange: direct. The processes add" in text


def all_take_the_all_reduce_if_one_declines(world, wrap, variable="TF_SYNCNORM_DIRECT", rank=1):
    start_afresh()
    with mock.patch.dict(os.environ, {variable: "0"} if world.rank == rank else {}):
        trains_rightly(world, "uneven_batches", wrap)
        route, text = report_of(world)
    start_afresh()
    own = f"{variable}=0 turns" if "DIRECT" in variable else "needs the native ops"
    assert route == "all-reduce" and (own if world.rank == rank else "Another process") in text


def all_take_the_all_reduce_if_the_first_has_no_native_ops(world):
    all_take_the_all_reduce_if_one_declines(world, traced, "TF_SYNCNORM_COMPILE", rank=0)


def all_take_the_all_reduce_if_there_is_no_room_for_the_table(world):
    start_afresh()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**16, limits[1]))
    try:
        route, text = report_of(world)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    trains_rightly(world, "even", traced)
    start_afresh()
    assert route == "all-reduce" and ("Another process" if world.rank else "too large") in text


def the_memory_has_no_name_and_is_the_users_alone(world):
    before = set(os.listdir("/dev/shm"))
    start_afresh()
    trains_rightly(world, "even", checks.eager)
    files = [f for f in Path("/proc/self/fd").iterdir() if "tf_syncnorm-" in os.path.realpath(f)]
    assert files and all((f.stat().st_nlink, f.stat().st_mode & 0o777) == (0, 0o600) for f in files)
    assert not [name for name in set(os.listdir("/dev/shm")) - before if "syncnorm" in name]


def long_messages_give_every_rank_the_same_bits(world):
    rng = np.random.default_rng(0)
    for width in LONG:
        x = rng.normal(size=(world.size, 2, width)) * 10.0 ** rng.integers(
            -3, 4, (world.size, 1, 1)
        )
        x = x.astype("f4")
        found = np.array(on_rank(world, sn.ops.moments, checks.eager)(tf.constant(x[world.rank])))
        x = x.astype("f8")
        assert_close({0: found}, {0: np.array([x.mean((0, 1)), x.var((0, 1))])})
        world.report(f"bits_{width}", zlib.crc32(found))


def ranks_at_layers_of_different_widths_fail_with_the_name(world, wrap):
    trains_rightly(world, "even", checks.eager, steps=1)
    for width in (4, 9000):
        with world.strategy.scope():
            heads = [sn.SyncBatchNormalization(name=f"head_{rank}") for rank in range(2)]
            for head, channels in zip(heads, (5, width), strict=True):
                head.build((None, channels))
        head, x = heads[world.rank], tf.ones((2, width if world.rank else 5))
        run = on_rank(world, functools.partial(head, x, training=True), wrap)
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"different.*head_{world.rank}"):
            run()
    trains_rightly(world, "even", wrap)


def moments_beside(world, side_effect):
    """A step that sends one message, and calls `side_effect(x)` once that is likely to wait."""

    def replica(x):
        # Each of these stateless ops goes to the back of the thread's queue.
        later = x
        for _ in range(20):
            later = tf.numpy_function(lambda x: time.sleep(0.01) or x, [later], x.dtype, False)
        return sn.ops.moments(x)[0], tf.numpy_function(side_effect, [later], tf.bool, False)

    run = on_rank(world, replica)
    return lambda value: float(run(tf.constant([[float(value)]]))[0][0])


def a_waiting_rank_holds_neither_a_thread_nor_a_core(world):
    """Rank 1 sends only after rank 0's one thread has run other ops of the waiting step."""
    signal = world.folder / "thread_is_free"
    run = moments_beside(world, lambda x: bool(x == 2 and signal.touch()))
    for _ in range(3):
        run(0)
    if world.rank:
        wait_for(signal)
        time.sleep(2)
    began = time.process_time()
    assert run(4 if world.rank else 2) == 3
    assert time.process_time() - began < 1


def an_error_cancels_the_wait_and_no_later_step_meets_the_message(world):
    def fail_on_100(x):
        assert x != 100, "The step failed elsewhere."
        return True

    run = moments_beside(world, fail_on_100)
    for _ in range(3):
        run(0)
    if world.rank == 0:  # It fails while the other has not even begun the step.
        with pytest.raises(tf.errors.OpError, match="failed elsewhere"):
            run(100)
        (world.folder / "cancelled").touch()
    else:
        wait_for(world.folder / "cancelled")
        with pytest.raises(tf.errors.AbortedError, match="another replica has given up"):
            run(50)
    assert [run(2 * n + 2 * world.rank) for n in range(3)] == [1, 3, 5]


def ranks_join_in_any_order_and_come_back(world, wrap):
    hvd = sys.modules["horovod.tensorflow"]
    mean, join = wrap(lambda x: sn.ops.moments(x)[0]), wrap(lambda: hvd.join())
    start_afresh()
    # In the first round, a rank joins before the route is agreed.
    for counts in ([3, 0], [4, 4], [2, 5], [5, 2], [0, 1], [2, 2]):
        own = tf.constant([[2.0 * world.rank]])
        found = [float(mean(own)[0]) for _ in range(counts[world.rank])]
        join()
        assert found == [1.0 if n < min(counts) else 2 * world.rank for n in range(len(found))]
    assert report_of(world)[0] == "direct"


def a_part_of_horovod_that_has_moved_is_named(world):
    hooks = ranks.private_horovod.watch.__wrapped__
    with (
        mock.patch.object(sys.modules["horovod.tensorflow.mpi_ops"], "_basics", None),
        pytest.raises(ImportError, match="has moved.*TF_SYNCNORM_DIRECT=0"),
    ):
        hooks(print, print)


def a_rank_that_shuts_horovod_down_fails_the_other(world):
    trains_rightly(world, "even", checks.eager, steps=1)
    sys.modules["horovod.tensorflow"].allreduce(tf.zeros(1))
    if world.rank:
        time.sleep(1)
        sys.modules["horovod.tensorflow"].shutdown()
        wait_for(world.folder / "noticed")
    else:
        with pytest.raises(tf.errors.UnavailableError, match="replica 1 has ended"):
            sn.ops.moments([[1.0]])
        (world.folder / "noticed").touch()


def machines_that_share_no_memory_take_the_all_reduce(world):
    """The workers' addresses all name one host, so there only the proof can tell."""
    trains_rightly(world, "uneven_batches", traced)
    route, text = report_of(world)
    cause = "cannot share memory" if world.rank > 1 else "Another process"
    on_horovod = world.strategy.num_replicas_in_sync == 1
    assert route == "all-reduce" and ("names of their hosts" if on_horovod else cause) in text


def groups_on_one_machine_exchange_directly(world, wrap):
    start_afresh()
    with counting_all_reduces() as count, mock.patch.object(workers, "_on_one_host", truthfully):
        for name in ("groups_of_2", "groups_of_2_nan", "groups_of_1"):
            trains_rightly(world, name, wrap, steps=2)
    assert len(count) == 2
    assert report_of(world, replicas_per_group=2)[0] == "direct"


def truthfully(strategy, place):
    return place.size <= 2


def no_output_waits_for_the_other_machine(world):
    """The second machine starts its step only when the first has its outputs and gradients."""
    case, signal = find("groups_of_2", 4), world.folder / "first_machine_is_through"
    with world.strategy.scope():
        layers = [case.layer() for _ in range(3)]

    def replica(tell):
        results = [step(layer, *case.inputs(world.rank)) for layer in layers]
        needed = [result[key] for result in results for key in ("y", "dx")]

        def note(tell, *_):
            return bool(tell and signal.touch())

        return results[-1] | {"told": tf.numpy_function(note, [tell, *needed], tf.bool, False)}

    if world.rank == 0:  # So the ranks first use their layers in different orders.
        alone = functools.partial(layers[-1], case.inputs(0)[0], training=True)
        on_rank(world, alone).get_concrete_function()
    run = on_rank(world, replica)
    run(tf.constant(False))
    for layer in layers:
        layer.set_weights(case.weights)
    if world.rank > 1:
        wait_for(signal)
    result = run(tf.constant(True))
    for layer in layers:
        moving = moving_statistics(layer, lambda weight: copies(weight)[0])
        case.check(world.rank, result | moving)
    world.report("moving", moving["moving_variance"].numpy().tobytes().hex())


def all_groups_take_the_all_reduce_if_one_rank_declines(world, wrap):
    start_afresh()
    with checks.exchange_off() if world.rank == 3 else contextlib.nullcontext():
        trains_rightly(world, "groups_of_2_nan", wrap)
        route, _ = report_of(world, replicas_per_group=2)
    start_afresh()
    assert route == "all-reduce"


def a_rank_joins_while_its_group_goes_on(world):
    def mean():
        return float(sn.ops.moments([[2.0 * world.rank]], replicas_per_group=2)[0][0])

    found = [mean() for _ in range(3 if world.rank == 1 else 5)]
    sys.modules["horovod.tensorflow"].join()
    assert [*found, mean()] == [[1, 1, 1, 0, 0, 1], [1] * 4, [5] * 6, [5] * 6][world.rank]


def a_session_keeps_the_general_route_for_groups(world):
    with tf.Graph().as_default():
        batch = sn.backends.resolve("auto", 2, Caller("a", "a", tf.float32, 1))
    # That kind of batch would set the update aside, where a session never runs it.
    assert not isinstance(batch, WorkerGroup)


def a_group_first_does_not_stop_the_job_from_reusing_its_keys(world):
    keys, seen, new, all_sum = [], set(), [], private_collectives.all_sum

    def noting(context, tensor, key):
        tf.numpy_function(lambda key: keys.append(int(key)), [key], [])
        return all_sum(context, tensor, key)

    def replica():
        return [sn.ops.moments([[1.0]], replicas_per_group=k) for k in (2, None, None, None)]

    with mock.patch.object(private_collectives, "all_sum", noting):
        run = on_rank(world, replica).get_concrete_function()
    for _ in range(4):
        run()
        new.append(len(set(keys) - seen))
        seen.update(keys)
    assert new == [3, 1, 1, 1]


def the_workers_need_their_config_no_longer(world):
    with mock.patch.dict(os.environ, TF_CONFIG="{}"):
        trains_rightly(world, "even", traced, steps=1)


def a_join_may_be_traced_before_the_first_message(world):
    sn.SyncBatchNormalization()
    join = traced(lambda: sys.modules["horovod.tensorflow"].join()).get_concrete_function()
    found = [float(sn.ops.moments([[2.0 * world.rank]])[0][0]) for _ in range(3 + world.rank)]
    join()
    start_afresh()
    assert found == [1, 1, 1, 2][: len(found)]


def on_one_machine(engine):
    found = checks.named(
        *[a_join_may_be_traced_before_the_first_message] * (engine == "horovod"),
        a_rank_traces_exports_and_profiles_alone_before_any_message,
    )
    found |= messages.in_both_modes(
        only_the_first_two_messages_take_the_all_reduce,
        all_take_the_all_reduce_if_one_declines,
        ranks_at_layers_of_different_widths_fail_with_the_name,
    )
    found |= checks.named(
        all_take_the_all_reduce_if_the_first_has_no_native_ops,
        all_take_the_all_reduce_if_there_is_no_room_for_the_table,
        check_names_the_route,
        the_memory_has_no_name_and_is_the_users_alone,
        long_messages_give_every_rank_the_same_bits,
        a_waiting_rank_holds_neither_a_thread_nor_a_core,
        an_error_cancels_the_wait_and_no_later_step_meets_the_message,
        messages.random_models_match_one_device,
        messages.heads_in_graphs_of_their_own_send_in_one_order,
        messages.a_persistent_tape_around_inner_functions,
    )
    found |= messages.RIGHT
    if engine == "horovod":
        found |= messages.WITHOUT_A_STRATEGY | messages.REFUSED
        found |= messages.in_both_modes(ranks_join_in_any_order_and_come_back)
        return found | checks.named(
            a_part_of_horovod_that_has_moved_is_named,
            a_rank_that_shuts_horovod_down_fails_the_other,
        )
    found |= checks.named(
        the_workers_need_their_config_no_longer,
        messages.inner_graphs_go_on_after_a_step_that_failed,
        messages.second_derivatives_reach_into_inner_graphs,
    )
    # This goes last: the workers then have drawn unequally many keys for TensorFlow's collectives.
    last = "one_loss_leaves_out_the_last_head-function"
    return found | dict(sorted(messages.REFUSED.items(), key=lambda item: item[0] == last))


def on_two_machines(engine):
    found = checks.named(machines_that_share_no_memory_take_the_all_reduce)
    found |= messages.in_both_modes(
        all_groups_take_the_all_reduce_if_one_rank_declines, groups_on_one_machine_exchange_directly
    )
    found |= checks.named(no_output_waits_for_the_other_machine)
    if engine == "multi_worker":
        return found | checks.named(a_group_first_does_not_stop_the_job_from_reusing_its_keys)
    return found | checks.named(
        a_rank_joins_while_its_group_goes_on, a_session_keeps_the_general_route_for_groups
    )


JOBS = {
    f"{engine}_{size}": (engine, size, found(engine))
    for engine in ("horovod", "multi_worker")
    for size, found in {2: on_one_machine, 4: on_two_machines}.items()
}


def run(folder, name, rank):
    engine, size, found = JOBS[name]
    tf.config.threading.set_inter_op_parallelism_threads(1)
    world = checks.World(folder / name, rank, size)
    world.folder.mkdir(exist_ok=True)
    if engine == "horovod":
        sys.modules["horovod.tensorflow"].init()
    else:
        world.strategy = fork.multi_worker_strategy(devices=1, timeout=120)
    world.run(found)


if __name__ == "__main__":
    for name in os.environ.get("JOBS", " ".join(JOBS)).split():
        engine, size, _ = JOBS[name]
        launch = fork.horovod if engine == "horovod" else fork.workers
        launch(size, functools.partial(run, Path(sys.argv[1]), name), machines=size // 2)
