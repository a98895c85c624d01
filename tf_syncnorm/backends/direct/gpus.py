"""The direct exchange between the GPUs of one process.

TensorFlow's all-reduce, like each of its copies between devices, ends only when the GPUs have done
all that was queued before it. The host then queues the next layer while they stand idle. This
exchange is itself queued on the GPUs' streams, so the host runs ahead. `gpu_exchange.cc` has the
protocol.
"""

import functools
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf

from tf_syncnorm._compat import effects, tracing
from tf_syncnorm._compat.placement import short_name
from tf_syncnorm.backends import private_threads
from tf_syncnorm.backends.direct import switch
from tf_syncnorm.core import choice
from tf_syncnorm.core.native import crashes, library
from tf_syncnorm.core.native.cache import Unavailable
from tf_syncnorm.core.native.devices import REPORT

_UNSAVEABLE = (
    "This trace holds tf_syncnorm's exchange between GPUs, which no file may hold. Save the "
    "`tf.function` itself, with an `input_signature`, in place of its concrete function."
)
_STALE = (
    "In the direct exchange of tf_syncnorm, a GPU read statistics that belong to another message, "
    "so the results of this step are NaN. Start again from your last checkpoint, with "
    f"{switch.SWITCH}=0, and please report this."
)
# Milliseconds: long enough for the other GPUs to run through all that does not wait for this one.
_DELAY = 10

_lock = threading.Lock()


def serves(devices: Sequence[str]) -> bool:
    """Whether the message that is being made takes the exchange. All replicas get one answer.

    Eager replicas run in turns, so the first one's op would wait for ever. A graph that is being
    saved, or that is a session's, must hold no native op.
    """
    traced = tf.inside_function() and tf.compat.v1.executing_eagerly_outside_functions()
    return bool(traced) and not tracing.saving() and obstacle(devices) is None


def obstacle(devices: Sequence[str]) -> str | None:
    """Why those devices keep the all-reduce, or None. The first answer takes a trial."""
    names = list(map(short_name, devices))
    if len(names) < 2 or not all(name.startswith("GPU") for name in names):
        return "The replicas are not several GPUs."
    if not switch.switched_on():
        return f"{switch.SWITCH}=0 turns the direct exchange off."
    if cause := next(filter(None, map(choice.obstacle, names)), None):
        return f"The direct exchange needs the native ops. {cause}"
    with _lock:
        if cause := _tried(tuple(devices)):
            _warn(cause)
    return cause


def all_sum(devices: Sequence[str], rank: int, parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """The sum of `parts`, which has the message of each of `devices`, for the one at `rank`."""
    effects.forbid_saving(_UNSAVEABLE)
    private_threads.on_return(_freshness(devices[rank]).check)
    return _exchange(devices, rank, parts[rank], parts[0].name)


class _Freshness:
    """A flag on a GPU, which that GPU clears for good if it ever reads a row of another turn.

    The ops take it for a second reason. A `tf.function` runs the stateful ops that take no resource
    one after the other, whatever their devices, and ours wait for each other.
    """

    def __init__(self, device: str) -> None:
        # A variable adopts the buffer of its first value, and the GPU clears the flag in place.
        # TensorFlow caches the tensor of a Python scalar, so with a plain `True` it would clear
        # every `True` on this GPU. An array gets a buffer of its own.
        with tf.device(device):
            self.device, self.flag = device, tf.Variable(np.array(True), trainable=False)

    def check(self) -> None:
        """The host reads the flag once, as the step ends. Nothing in the step waits for that."""
        with tf.device(self.device):
            effects.must_run(tf.raw_ops.Assert(condition=self.flag.value(), data=[_STALE]))


_freshness = functools.cache(_Freshness)


def _exchange(
    devices: Sequence[str],
    rank: int,
    message: tf.Tensor,
    key: str,
    delay_ms: int = 0,
    fresh: tf.Variable | None = None,
) -> tf.Tensor:
    fresh = _freshness(devices[rank]).flag if fresh is None else fresh
    place = {"group": ",".join(devices), "rank": rank, "size": len(devices)}
    with tf.device(devices[rank]):
        op = library.load().ops.sync_norm_gpu_exchange
        return op(message, fresh.handle, key=key, delay_ms=delay_ms, **place)


@functools.cache
def _warn(cause: str) -> None:
    warnings.warn(
        f"tf_syncnorm sends its statistics through the all-reduce, which is right but slower. "
        f"{cause} {switch.SWITCH}=0 does without the direct exchange, and without this warning.",
        stacklevel=2,
    )


@functools.cache
def _tried(devices: tuple[str, ...]) -> str | None:
    try:
        # A new thread is outside the caller's graph, tape and strategy.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(_trial, devices).result()
    except Unavailable as error:
        return str(error)
    except Exception as error:
        text = " ".join(str(error).split())
        said = text.partition("exchange between GPUs failed: ")[2].partition(" [[")[0] or text
        return f"The direct exchange failed in its trial on these GPUs: {said[:400]}. {REPORT}"
    return None


def _trial(devices: tuple[str, ...]) -> None:
    """Sends messages while one GPU lags: it reads each table late, and so writes the next late.

    A GPU that did not wait would miss its row, and one that ran too far ahead would overwrite a row
    that it has yet to read. The values are whole numbers, so their sums are exact.
    """
    rng, ranks = np.random.default_rng(0), range(len(devices))
    # The length and the type of each message, and the GPU that lags.
    plan = [(n, dtype, late) for late in (0, ranks[-1]) for n, dtype in ((769, "f8"), (513, "f4"))]
    plan = [turn for turn in plan for _ in range(2)]
    values = [rng.integers(1, 1000, (len(devices), n)).astype(dtype) for n, dtype, _ in plan]
    with crashes.guarded("the direct exchange", devices):
        messages, flags = [], []
        for rank, device in enumerate(devices):
            with tf.device(device):
                messages.append([tf.identity(rows[rank]) for rows in values])
            # Make the flag for the real steps now: a trace may not create a variable.
            _freshness(device)
            flags.append(_Freshness(device).flag)

        @tf.function(autograph=False)
        def send() -> list[list[tf.Tensor]]:
            return [
                [
                    _exchange(
                        devices, r, messages[r][turn], str(turn), _DELAY * (r == late), flags[r]
                    )
                    for r in ranks
                ]
                for turn, (_, _, late) in enumerate(plan)
            ]

        found = [[total.numpy() for total in totals] for totals in send.get_concrete_function()()]
    if not all((totals == rows.sum(0)).all() for totals, rows in zip(found, values, strict=True)):
        raise Unavailable(
            f"The direct exchange gave a wrong sum in its trial on these GPUs. {REPORT}"
        )
