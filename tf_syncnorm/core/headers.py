"""The header that says whose a message is, in ordinary ops. `native/src/channels.h` is its twin.

An all-reduce adds the headers too. If all were equal, the sum is the own header times the number
of senders; if not, some replica sees otherwise. The values are whole numbers below `BASE`, which
float32 adds exactly for 16,384 replicas.

| Place    | Field        | Meaning                                                              |
|----------|--------------|----------------------------------------------------------------------|
| 0        | senders      | 1, so that the total counts the replicas that sent anything.         |
| 1 to 10  | fingerprints | Two digits for each of the five in `backends/identity.py`.           |
| 11       | call         | A number that differs between the calls in a trace.                  |
| 12       | sample       | Some values of the forward total, which differ from run to run.      |
| 13 to 16 | key proposal | The instance keys that a worker would reuse: `instance_keys.py`.     |
| 17 to 22 | `OFFER`      | The agreement on the direct exchange: `native/src/exchange_link.h`.  |

A backward message takes its call and its sample from the forward total, which is the same on all
replicas. This *ticket* shows that they differentiate the same call. The last two fields are not
checked here.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_syncnorm.core.statistics import kept, sizes

BASE = 1024
_CALL, _CHECKSUM, SIZE = 11, 12, 23
KEY_PROPOSAL, OFFER = slice(13, 17), slice(17, SIZE)
SEATED = OFFER.start + 1  # Counts the replicas that have opened their shared memory.


class Watch(Protocol):
    """Tells the watchdog that a message waits. The native ops set the flag `slot` themselves."""

    slot: int

    def leave(self, sealed: tf.Tensor) -> None: ...

    def arrive(self, total: tf.Tensor) -> None: ...


class Header(NamedTuple):
    """`values` end with the call's number. With a `forward_total`, its ticket replaces that."""

    values: list[int]
    forward: bool
    forward_total: tf.Tensor | None
    watch: Watch | None


def values(fingerprints: Sequence[int], call: int) -> list[int]:
    return [
        1,
        *(digit for fingerprint in fingerprints for digit in divmod(fingerprint % BASE**2, BASE)),
        call % BASE,
    ]


def seal(message: tf.Tensor, header: Header | None) -> tf.Tensor:
    if header is None:
        return message
    parts = [[*header.values, *[0] * (SIZE - _CHECKSUM)]]
    if header.forward_total is not None:
        fields = tf.cast(_forward_fields(tf.stop_gradient(header.forward_total)), message.dtype)
        parts = [header.values[:_CALL], fields, [0] * (SIZE - KEY_PROPOSAL.start)]
    sealed = tf.concat([*(tf.convert_to_tensor(p, message.dtype) for p in parts), message], 0)
    if header.watch:
        header.watch.leave(sealed)
    return sealed


def unseal(
    total: tf.Tensor, sent: tf.Tensor, header: Header | None
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """The sum of the messages, or NaN; and whether all had the header of the one `sent`."""
    if header is None:
        return total, None
    if header.watch:
        header.watch.arrive(total)
    sums = total[: KEY_PROPOSAL.start]
    # A Horovod rank that has joined sends zeros, so the senders count themselves.
    expected = sums[0] * sent[: KEY_PROPOSAL.start]
    equal = tf.equal(sums, expected)
    made, by_making, by_name, by_use, by_name_and_use = tf.unstack(
        tf.reduce_all(tf.reshape(equal[1:_CALL], [5, 2]), 1)
    )
    matched = (sums[0] >= 1) & tf.where(made, by_making | by_name, by_use | by_name_and_use)
    if not header.forward:
        error = tf.abs(sums[_CHECKSUM] - expected[_CHECKSUM])
        matched &= equal[_CALL] & (error <= 1e-3 * expected[_CHECKSUM])
    # 0 / 0, because a constant NaN would trip `enable_check_numerics`.
    one = tf.cast(matched, total.dtype)
    return total[SIZE:] * (one / one), matched


def with_key_proposal(sealed: tf.Tensor, proposal: tf.Tensor) -> tf.Tensor:
    proposal.set_shape([KEY_PROPOSAL.stop - KEY_PROPOSAL.start])
    return tf.concat([sealed[: KEY_PROPOSAL.start], proposal, sealed[KEY_PROPOSAL.stop :]], 0)


def _forward_fields(total: tf.Tensor) -> tf.Tensor:
    stride = (sizes(total)[0] - SIZE + 15) // 16
    checksum = tf.reduce_sum(tf.abs(total[SIZE::stride]))
    return tf.stack([total[_CALL] % BASE, kept(checksum, checksum < 1e30)])
