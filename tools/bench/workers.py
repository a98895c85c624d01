"""50 small layers across processes: what groups save, and what a full sync costs.

python -m tools.bench.workers DELAY_MS      # 2 workers with 2 logical CPUs each
horovodrun -np 2 python -m tools.bench.workers horovod
"""

import asyncio
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf

import tf_syncnorm as sn
from tools import fork
from tools.bench import timing
from tools.bench.timing import Job, Row

LAYERS, SHAPE = 50, (2, 7, 7, 64)
AllSum = Callable[[tf.Tensor], tf.Tensor]


def step(
    strategy: tf.distribute.Strategy, all_sum: AllSum, bare: bool = False, **options: Any
) -> Job:
    """Forward, backward, and one all-reduce of the gradients.

    With `bare`, a bare all-reduce of a message's size holds up each layer, both ways.
    """
    with strategy.scope():
        layers = [sn.SyncBatchNormalization(**options) for _ in range(LAYERS)]
        for layer in layers:
            layer.build(SHAPE)

    def held_up(x: tf.Tensor, size: int, dtype: tf.DType) -> tf.Tensor:
        with tf.control_dependencies([x]):
            message = tf.identity(tf.zeros(size * SHAPE[-1], dtype))
        with tf.control_dependencies([all_sum(message + tf.cast(x[0, 0, 0, 0], dtype))]):
            return tf.identity(x)

    @tf.custom_gradient
    def two_all_reduces(x: tf.Tensor) -> Any:
        return held_up(x, 3, tf.float64), lambda dy: held_up(dy, 2, tf.float32)

    def replica(x: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(y := x)
            for layer in layers:
                y = layer(two_all_reduces(y) if bare else y, training=True)
        dx, *gradients = tape.gradient(y, [x, *(w for n in layers for w in n.trainable_weights)], x)
        return dx, all_sum(tf.concat(gradients, 0))

    x = strategy.run(tf.random.normal, (SHAPE,))
    return timing.on_replicas(strategy, tf.autograph.experimental.do_not_convert(replica), x)


def compare(strategy: tf.distribute.Strategy, all_sum: AllSum, rounds: int, **more: Row) -> Row:
    job = partial(step, strategy, all_sum)
    short = {"no_sync": job(synchronized=False)} | {name: job(**own) for name, own in more.items()}
    long = {"sync": job(), "bare": job(synchronized=False, bare=True)}
    # The short steps vary most, and can afford more rounds.
    return timing.interleave(long, rounds) | timing.interleave(short, 101)


def worker(delay: float, index: int) -> None:
    tf.config.set_visible_devices([], "GPU")
    strategy = fork.multi_worker_strategy(devices=2, timeout=0)

    def all_sum(x: tf.Tensor) -> tf.Tensor:
        return tf.distribute.get_replica_context().all_reduce("sum", x)

    times = compare(strategy, all_sum, 5 if delay else 11, groups={"replicas_per_group": 2})
    if index == 0:
        timing.emit(times)


def rank() -> None:
    import horovod.tensorflow as hvd

    os.environ["HOROVOD_CYCLE_TIME"] = "0.1"
    hvd.init()
    tf.config.set_visible_devices([], "GPU")

    def all_sum(x: tf.Tensor) -> tf.Tensor:
        # Grappler would drop Horovod's op, which is stateless, if nothing read its result.
        total = hvd.allreduce(x, op=hvd.Sum)
        kept = tf.raw_ops.Assert(condition=True, data=[total])
        with tf.control_dependencies([kept]):
            return tf.identity(total)

    times = compare(tf.distribute.get_strategy(), all_sum, 31)
    if hvd.rank() == 0:
        timing.emit(times)


async def relay(listen: str, target: str, delay: float) -> None:
    """Passes a loopback port's connections on to another, `delay` seconds late each way."""
    loop = asyncio.get_running_loop()

    async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while data := await reader.read(2**16):
            loop.call_later(delay, writer.write, data)
        loop.call_later(delay, writer.close)

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            theirs = await asyncio.open_connection(*target.split(":"))
            await asyncio.gather(pipe(reader, theirs[1]), pipe(theirs[0], writer))
        except OSError:  # The other worker is not there yet, or no longer.
            writer.close()

    host, port = listen.split(":")
    await (await asyncio.start_server(connect, host, int(port))).serve_forever()


def main(delay: float) -> None:
    """Each worker listens on its own port, and knows the other by a relay's."""
    addresses = fork.addresses(4)
    own, others = addresses[:2], addresses[2:] if delay else addresses[:2]

    def wait(ranks: Any) -> None:
        for pair in zip(others, own, strict=True) if delay else ():
            threading.Thread(target=asyncio.run, args=(relay(*pair, delay),), daemon=True).start()
        fork.join(ranks)

    views = [{"worker": [own[0], others[1]]}, {"worker": [others[0], own[1]]}]
    fork.with_views(views, partial(worker, delay), wait)


if __name__ == "__main__":
    if sys.argv[1] == "horovod":
        rank()
    else:
        main(float(sys.argv[1]) / 1000)
