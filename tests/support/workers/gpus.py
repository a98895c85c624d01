"""The real TensorFlow on the GPUs of tools/cuda_simulator. Each check runs in a process of its own.

TensorFlow's own kernels do nothing there, so values are checked only where ours compute them all.

    python -m tools.cuda_simulator python -m tests.support.workers.gpus FOLDER [CHECK ...]
"""

import contextlib
import ctypes
import functools
import multiprocessing
import os
import shutil
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import tf_syncnorm as sn
from tests.support import oracle
from tests.support.cases import cases, find, run_on_strategy, step
from tests.support.gpu_graph import executed
from tests.support.helpers import keras
from tests.support.kernel_cases import Trial, every_kernel
from tf_syncnorm.backends.direct import gpus, ranks, routes, switch
from tf_syncnorm.core.native import cache, compiler, devices, library, nvrtc
from tools import cuda_simulator as simulator
from tools import fork

CHECKS = {}


def on(count, **variants):
    """Registers a check on `count` GPUs: once, or with each of the `variants` as its argument."""

    def register(check):
        for name, value in variants.items():
            CHECKS[f"{check.__name__}-{name}"] = count, functools.partial(check, value)
        if not variants:
            CHECKS[check.__name__] = count, check

    return register


def traced(function):
    return tf.function(function, autograph=False)


def counts_of(job):
    """What a second run of `job` queues. The first may load kernels and allocate."""
    job()
    tf.test.experimental.sync_devices()
    simulator.take_counts()
    job()
    return simulator.take_counts()


def check_case(strategy, case):
    for rank, result in run_on_strategy(strategy, case, traced).items():
        case.check(rank, result)


class Chain:
    """Layers in a row, forward and backward, with different data and sizes on each replica."""

    def __init__(self, strategy, depth, seed=0, **options):
        self.strategy, rng = strategy, np.random.default_rng(seed)
        shapes = [(2 + rank % 2, 3, 8) for rank in range(strategy.num_replicas_in_sync)]
        self.xs = [rng.normal(rank, 1 + rank, s).astype("f4") for rank, s in enumerate(shapes)]
        self.weights = rng.uniform(0.5, 1.5, (depth, 4, 8)).astype("f4")
        with strategy.scope():
            self.layers = [sn.SyncBatchNormalization(**options) for _ in range(depth)]
            for layer, weights in zip(self.layers, self.weights, strict=True):
                layer.build((None, 3, 8))
                layer.set_weights(list(weights))
        self.dys = [rng.normal(size=shape).astype("f4") for shape in shapes]
        self.inputs = strategy.experimental_distribute_values_from_function(self._placed)
        self.step = traced(self.run)

    def _placed(self, context):
        rank = context.replica_id_in_sync_group
        with tf.device(f"GPU:{rank}"):
            return tf.identity(self.xs[rank]), tf.identity(self.dys[rank])

    def replica(self, x, dy):
        with tf.GradientTape() as tape:
            tape.watch(y := x)
            for layer in self.layers:
                y = layer(y, training=True)
        return y, tape.gradient(y, x, dy)

    def run(self):
        return self.strategy.experimental_local_results(
            self.strategy.run(self.replica, self.inputs)
        )

    def check(self, results):
        masks, inputs, dys = [None] * len(self.xs), [self.xs], self.dys
        for gamma, beta, *_ in self.weights:
            found, _ = oracle.batch_norm(inputs[-1], dys, masks, gamma, beta)
            inputs.append([own["y"] for own in found])
        for xs, (gamma, beta, *_) in zip(inputs[-2::-1], self.weights[::-1], strict=True):
            dys = [own["dx"] for own in oracle.batch_norm(xs, dys, masks, gamma, beta)[0]]
        for found, *expected in zip(results, inputs[-1], dys, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4)


def added_by_a_layer(make):
    """`make(depth)` gives a job. This is what one more layer makes it queue."""
    few, many = (counts_of(make(depth)) for depth in (2, 3))
    return many - few


# Values


def in_our_kernels(case):
    """The others need TensorFlow's kernels: to slice, to broadcast a mask, or for float64."""
    return not case.form and case.dtype != "float64" and case.name != "mask_broadcast"


@on(2, exchange="1", nccl="0")
def the_cases_meet_the_oracle(direct):
    os.environ[switch.SWITCH] = direct
    strategy, chosen = tf.distribute.MirroredStrategy(), list(filter(in_our_kernels, cases(2)))
    gpus.obstacle(strategy.extended.worker_devices)
    simulator.take_counts()
    for number, case in enumerate(chosen):
        simulator.seed(number)
        check_case(strategy, case)
    counts, used = simulator.take_counts(), "add_rows" if direct == "1" else "ncclAllReduce"
    assert counts[used] == counts["add_rows"] + counts["ncclAllReduce"] == 4 * len(chosen) > 80
    with pytest.raises(AssertionError, match="replica 0: y is off"):
        find("even").check(
            0, run_on_strategy(strategy, find("even"), traced, synchronized=False)[0]
        )


@on(8)
def eight_gpus_and_their_groups_meet_the_oracle():
    strategy = tf.distribute.MirroredStrategy()
    for name in ("uneven_images", "groups_of_2", "groups_of_4_empty"):
        check_case(strategy, find(name, 8))
    assert "ncclAllReduce" not in simulator.take_counts()


@on(1)
def logical_gpus_take_the_exchange():
    (gpu,) = tf.config.list_physical_devices("GPU")
    tf.config.set_logical_device_configuration(gpu, [tf.config.LogicalDeviceConfiguration(256)] * 3)
    chain = Chain(tf.distribute.MirroredStrategy(), 3)
    chain.check(chain.step())
    assert counts_of(chain.step)["add_rows"] == 3 * 3 * 2


@on(1)
def one_gpu_runs_every_kernel_and_the_first_use_none_of_tensorflows():
    assert devices.obstacle("GPU:0") is None
    counts = simulator.take_counts()
    assert (counts["TensorFlow's kernel"], counts["module"]) == (0, 1)
    fused = Trial([(3, 24, 7, 7)], 1, "float16", groups=4, activation="relu", shortcut=True)
    for trial in (*every_kernel(), fused):
        trial.check(traced)


@on(3)
def every_order_of_the_streams_gives_the_same_bits():
    chain = Chain(tf.distribute.MirroredStrategy(), 4)
    chain.check(first := chain.step())
    simulator.take_counts()
    for seed in range(20):
        simulator.seed(seed)
        for found, expected in zip(chain.step(), first, strict=True):
            np.testing.assert_array_equal(found, expected)
    assert "pinned allocation" not in simulator.take_counts()  # Two tables take turns.


@on(2)
def loops_threads_and_any_length_pair_the_right_messages():
    strategy = tf.distribute.MirroredStrategy()
    one, other = Chain(strategy, 2), Chain(strategy, 3, seed=1)

    def body(index, _):
        return index + 1, one.step()

    first = one.step()
    looped = traced(lambda: tf.while_loop(lambda index, _: index < 3, body, (0, first))[1])
    one.check(looped())
    for results in traced(lambda: [one.step(), one.step()])():
        one.check(results)
    other.step()
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(lambda chain: chain.check(chain.step()), [one, one, other] * 4))

    names = strategy.extended.worker_devices
    for length in (0, 1, 200_001):  # The last is longer than a table is at first.
        rows = np.random.default_rng(0).normal(size=(2, length)).astype("f4")

        def replica(rows=rows):
            rank = int(tf.distribute.get_replica_context().replica_id_in_sync_group)
            return gpus._exchange(names, rank, tf.constant(rows[rank]), "long")

        for total in traced(lambda replica=replica: strategy.run(replica))().values:
            np.testing.assert_array_equal(total, rows[0] + rows[1])


@on(2)
def a_recomputed_block_sends_no_message_twice():
    strategy = tf.distribute.MirroredStrategy()
    chain = Chain(strategy, 2)
    with strategy.scope():
        chain.layers = list(map(sn.Recompute, chain.layers))
    chain.check(chain.step())
    assert counts_of(chain.step)["add_rows"] == 2 * 2 * 2


# What the host does


@on(2)
def the_host_queues_a_whole_step_while_the_gpus_stand_still():
    chain, queued = Chain(tf.distribute.MirroredStrategy(), 5), Counter()
    chain.check(chain.step())
    simulator.take_counts()
    with ThreadPoolExecutor(1) as thread:
        with simulator.held():
            results, end = thread.submit(chain.step), time.monotonic() + 60
            while queued["backward_apply_float_kVectorNHWC"] < 2 * 5:
                assert time.monotonic() < end, queued
                time.sleep(0.01)
                queued += simulator.take_counts()
        chain.check(results.result())


@on(2)
def a_layer_makes_the_host_wait_only_under_nccl():
    strategy = tf.distribute.MirroredStrategy()
    added = added_by_a_layer(lambda depth: Chain(strategy, depth).step)
    assert not added["wait"] and not added["TensorFlow's kernel"] and not added["copy between GPUs"]
    assert added["copy to the host"] == added["copy to a GPU"] == added["add_rows"] == 2 * 2
    os.environ[switch.SWITCH] = "0"
    assert added_by_a_layer(lambda depth: Chain(strategy, depth).step)["wait"] >= 2 * 2


@on(2)
def in_fit_a_layer_takes_the_exchange_and_adds_no_wait():
    strategy, x, steps = tf.distribute.MirroredStrategy(), np.ones((4, 3, 8), "f4"), 2
    with tf.device("CPU:0"):
        batches = tf.data.Dataset.from_tensors((x, x)).repeat()
    # Batches that are fetched ahead are waits too, and how many there are depends on timing.
    no_prefetch = tf.distribute.InputOptions(experimental_fetch_to_device=False)
    batches = strategy.experimental_distribute_dataset(batches, no_prefetch)

    def counts(depth):
        with strategy.scope():
            layers = [sn.SyncBatchNormalization() for _ in range(depth)]
            model = keras.Sequential([keras.Input((3, 8)), *layers])
            model.compile("sgd", "mse")
        return counts_of(
            lambda: model.fit(batches, steps_per_epoch=steps, verbose=0, shuffle=False)
        )

    few, many = counts(2), counts(4)
    for kernel in ("stamp_row", "add_rows"):  # On each GPU, a layer has two messages in a step.
        assert (few[kernel], many[kernel]) == (2 * 2 * 2 * steps, 4 * 2 * 2 * steps)
    assert many["wait"] == few["wait"], (few, many)


@on(2, maps=(None, None, 8), volumes=(4, 4, 4, 8))
def a_deeper_float32_model_has_no_more_transposes_or_waits(shape):
    strategy = tf.distribute.MirroredStrategy()
    convolution = keras.layers.Conv2D if len(shape) == 3 else keras.layers.Conv3D
    x = tf.constant(np.ones((2, *[4] * (len(shape) - 1), 8), "f4"))

    def counts(depth):
        with strategy.scope():
            y = inputs = keras.Input(shape)
            for _ in range(depth):
                z = convolution(8, 3, padding="same", use_bias=False, kernel_initializer="zeros")(y)
                y = keras.layers.ReLU()(sn.SyncBatchNormalization()(z))
            model = keras.Model(inputs, y)

        def replica(x):
            with tf.GradientTape() as tape:
                y = model(x, training=True)
            # A result would be copied to the first GPU, and that copy is a wait.
            with tf.control_dependencies(tape.gradient(y, model.trainable_weights, x)):
                return tf.identity(x)

        function = traced(lambda x: strategy.run(replica, (x,)))
        concrete = function.get_concrete_function(tf.TensorSpec((None, *shape)))
        return executed(concrete, x)[1] + counts_of(lambda: concrete(x))

    few, many = counts(2), counts(4)
    assert many["convolution"] > few["convolution"] and many["apply_float_kVectorNCHW"] == 2 * 4
    assert (many["Transpose"], many["wait"], many["BiasAdd"]) == (few["Transpose"], few["wait"], 0)


@on(1)
def horovod_copies_only_the_message_to_the_gpu():
    import horovod.tensorflow as hvd

    hvd.init()
    alone = tf.distribute.get_strategy()
    added = added_by_a_layer(lambda depth: Chain(alone, depth, backend="horovod").step)
    assert (added["copy to a GPU"], added["TensorFlow's kernel"]) == (2, 0), added
    case = find("far_from_zero", 1)
    case.check(0, traced(step)(case.layer(backend="horovod"), *case.inputs(0)))


@on(1)
def between_processes_a_message_is_copied_once_each_way():
    """Only for Horovod: the first message between workers needs TensorFlow's kernels."""

    def job(rank):
        sys.modules["horovod.tensorflow"].init()
        alone, case = tf.distribute.get_strategy(), find("far_from_zero")
        added = added_by_a_layer(lambda depth: Chain(alone, depth).step)
        # For each of the two messages, the host also reads whether the headers matched.
        assert (added["copy to the host"], added["TensorFlow's kernel"]) == (2 + 2, 0), added
        assert added["copy to a GPU"] == 2, added
        case.check(rank, traced(step)(case.layer(), *case.inputs(rank)))
        assert [link.route.name for link in ranks._links.values()] == ["DIRECT"]

    fork.horovod(2, job)


@on(2)
def check_names_the_route_and_why():
    strategy = tf.distribute.MirroredStrategy()
    route, why = routes.find(strategy, "auto", None)
    assert route == "direct" and "their own streams" in why
    os.environ[switch.SWITCH] = "0"
    route, why = routes.find(strategy, "auto", None)
    assert route == "all-reduce" and f"{switch.SWITCH}=0" in why


# Faults


@on(3)
def an_error_elsewhere_cancels_the_wait_and_the_next_step_is_right():
    chain = Chain(tf.distribute.MirroredStrategy(), 3)

    def replica(x, dy, fine):
        x, _ = chain.replica(x, dy)
        if int(tf.distribute.get_replica_context().replica_id_in_sync_group) == 1:
            with tf.control_dependencies([x]):
                failure = tf.raw_ops.Assert(condition=fine, data=["the user's own error"])
            with tf.control_dependencies([failure]):
                x = tf.identity(x)
        return chain.replica(x, dy)

    failing = traced(lambda fine: chain.strategy.run(replica, (*chain.inputs, fine)))
    for seed in range(10):
        simulator.seed(seed)
        with pytest.raises(tf.errors.InvalidArgumentError, match="own error"):
            failing(tf.constant(False))
        chain.check(chain.step())


@on(2)
def a_rank_that_sends_twice_fails_the_step():
    chain = Chain(tf.distribute.MirroredStrategy(), 1)
    names = chain.strategy.extended.worker_devices
    assert gpus.obstacle(names) is None
    flags = [gpus._Freshness(names[0]).flag for _ in range(2)]  # Ops with one flag run in turns.
    twice = traced(lambda x: [gpus._exchange(names, 0, x, "twice", fresh=flag) for flag in flags])
    with pytest.raises(tf.errors.InternalError, match="sent one message twice"):
        twice(tf.constant([1.0, 2.0]))
    chain.check(chain.step())


@contextlib.contextmanager
def one_warning(*parts):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    (said,) = (str(w.message) for w in caught if "tf_syncnorm" in str(w.message))
    assert all(part in said for part in parts), said


def keeps_the_all_reduce(strategy, *parts):
    with one_warning(*parts):
        for chain in Chain(strategy, 2), Chain(strategy, 1):
            chain.check(chain.step())
    counts = counts_of(chain.step)
    assert (counts["ncclAllReduce"], counts["add_rows"]) == (4, 0)


def use_a_broken_exchange(right, wrong):
    sources = shutil.copytree(cache.SOURCES, FOLDER / "src")
    text = (sources / "gpu_exchange.cc").read_text()
    assert text.count(right) == 1
    (sources / "gpu_exchange.cc").write_text(text.replace(right, wrong))
    recipe = [str(sources / a) if a.endswith(".cc") else a for a in compiler.recipes()["gpu.so"]]
    (FOLDER / "gpu.so").write_bytes(compiler.compile_library([*recipe, "-O0"]))
    loaded = library.load()
    loaded._gpu = loaded.use("GPU", FOLDER / "gpu.so")
    del loaded.capabilities
    assert loaded.capabilities


@on(
    2,
    missing_wait=("if (peer != rank) DRIVER(", "if (false) DRIVER("),
    table_used_too_early=("busy.splice(pool_->busy.end()", "free.splice(pool_->free.begin()"),
)
def a_broken_exchange_fails_its_step_and_its_trial(change):
    strategy = tf.distribute.MirroredStrategy()
    chain = Chain(strategy, 8)
    chain.check(chain.step())
    names = strategy.extended.worker_devices
    bystanders = [gpus._Freshness(name).flag for name in names]
    use_a_broken_exchange(*change)
    with pytest.raises(tf.errors.InvalidArgumentError, match="belong to another message"):
        for seed in range(10):
            simulator.seed(seed)
            chain.check(chain.step())  # No step is wrong in silence.
    for seed in range(3):
        simulator.seed(seed)
        gpus._tried.cache_clear()
        assert "wrong sum" in gpus._tried(names)
    for name, flag in zip(names, bystanders, strict=True):
        with tf.device(name):
            assert tf.constant(True).numpy() and tf.Variable(True).numpy() and flag.numpy()
    keeps_the_all_reduce(strategy, "gave a wrong sum", switch.SWITCH)


@on(2)
def a_call_that_fails_in_the_trial_keeps_the_all_reduce():
    strategy = tf.distribute.MirroredStrategy()
    assert devices.obstacle("GPU:0") is devices.obstacle("GPU:1") is None
    simulator.driver().simulator_fail_next_pinning()
    keeps_the_all_reduce(strategy, "cuMemHostAlloc gave CUDA_ERROR_OUT_OF_MEMORY")


def in_a_new_process(job):
    child = multiprocessing.get_context("fork").Process(target=job)
    child.start()
    child.join(120)
    child.kill()
    child.join()
    return child.exitcode


@on(2, kernels="the native ops", exchange="the direct exchange")
def after_a_fault_at_first_use_the_next_start_does_without(what):
    def obstacle():
        return gpus.obstacle(tf.distribute.MirroredStrategy().extended.worker_devices)

    def faulting():
        if what == "the direct exchange":
            assert devices.obstacle("GPU:0") is devices.obstacle("GPU:1") is None
        with simulator.kernels("fault"):
            obstacle()

    def next_start():
        with one_warning(f"ended while it was trying {what}", f"delete {FOLDER / what}"):
            assert obstacle()
        assert bool(devices.obstacle("GPU:0")) == (what == "the native ops")
        assert "stamp_row" not in simulator.take_counts()

    assert in_a_new_process(faulting) != -signal.SIGKILL
    assert in_a_new_process(next_start) == 0
    shutil.rmtree(FOLDER / what)
    assert obstacle() is None and not list(FOLDER.glob("*/*.trial"))


@on(1)
def a_kill_in_a_trial_that_has_passed_before_turns_nothing_off():
    def start():
        assert devices.obstacle("GPU:0") is None

    def killed():
        assert devices.obstacle("CPU:0") is None
        devices._trial = lambda *_: signal.raise_signal(signal.SIGKILL)
        start()

    assert (in_a_new_process(start), in_a_new_process(killed)) == (0, -signal.SIGKILL)
    start()


@on(2)
def the_simulator_refuses_a_wrong_context_stream_or_pointer():
    cuda, handle = simulator.driver(), ctypes.c_void_p

    def made(function, *arguments):
        assert function(ctypes.byref(found := handle()), *arguments) == 0
        return found

    owned = []
    for device in range(2):
        cuda.cuCtxSetCurrent(made(cuda.cuDevicePrimaryCtxRetain, device))
        kernel = made(cuda.cuModuleGetFunction, made(cuda.cuModuleLoadData, b""), b"stamp_row")
        owned.append((kernel, made(cuda.cuStreamCreate, 0), made(cuda.cuMemAlloc_v2, 64).value))

    def launch(kernel, stream, table):
        rows = (ctypes.c_size_t * 7)(0, 0, 0, 0, table, 0, 0)  # The struct of gpu.h.
        arguments = (handle * 1)(ctypes.addressof(rows))
        return cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, stream, arguments, None)

    foreign, own = owned
    assert launch(*own) == 0
    for index in range(3):
        assert launch(*own[:index], foreign[index], *own[index + 1 :]) != 0
    assert launch(own[0], None, own[2]) != 0 and launch(*own[:2], id(own)) != 0


def private_folder(recipe):
    """In the user's cache, the file of a trial that crashed here would stop later jobs."""
    (FOLDER / recipe[0]).mkdir(exist_ok=True)
    return FOLDER / recipe[0]


def run(name):
    count, check = CHECKS[name]
    os.environ["CUDA_SIMULATOR_GPUS"] = str(count)
    cache.writable_folder = private_folder
    warnings.filterwarnings("error", "tf_syncnorm")
    with open(FOLDER / "outcome", "w") as outcome:
        os.dup2(outcome.fileno(), 2)
    try:
        check()
    except BaseException:
        traceback.print_exc()
    else:
        (FOLDER / "passed").touch()


if __name__ == "__main__":
    tf.get_logger().setLevel("ERROR")
    compiler.libraries(), nvrtc.image(90)  # Or the first check would build them against its limit.
    for name in sys.argv[2:] or CHECKS:
        (FOLDER := Path(sys.argv[1], name)).mkdir(parents=True)
        start = time.monotonic()
        status = in_a_new_process(functools.partial(run, name))
        outcome = "passed" if (FOLDER / "passed").exists() else f"FAILED with status {status}"
        print(f"{name}: {outcome}, in {time.monotonic() - start:.1f} s")
