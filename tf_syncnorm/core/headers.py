"""The header of a message between processes, which shows whether all replicas are at one layer.

An all-reduce adds whatever it is given. If one process reaches layer A while another reaches layer
B of the same width, their statistics are added without an error, and the model trains on wrong
values. To ask the others first would cost a second round trip for each layer. So each message
starts with a header that identifies its sender, and the same all-reduce adds the headers too.

No replica sees another's header, only the sum. But if n replicas sent the same value, the sum is n
times that value, and each replica checks this against its own. If the values differ, the sum is
less than n times the largest and more than n times the smallest, so at least the replicas that sent
those two notice. With three replicas:

  sent 7, 7, 7   the sum is 21, and each expects 3 * 7 = 21
  sent 7, 7, 4   the sum is 18, but they expect 21, 21 and 12

One replica that fails its step is enough to stop the job. The comparison must be exact, although a
message may be float32, which holds whole numbers only up to 2^24. So fields 0 to 11 are whole
numbers below `BASE` = 2^10, which leaves room for 2^14 = 16,384 replicas.

| Index    | Field          | Content                                           | Checked  |
|----------|----------------|---------------------------------------------------|----------|
| 0        | senders        | 1, so that the sum is n.                          | always   |
| 1 to 10  | fingerprints   | Five hashes of the layer, in two values each.     | always   |
| 11       | call           | Which call of a layer this is, in the trace.      | backward |
| 12       | checksum       | Of the forward total: which run of the call.      | backward |
| 13 to 16 | `KEY_PROPOSAL` | The instance keys that this worker would reuse.   | not here |
| 17 to 22 | `OFFER`        | The agreement on the exchange in shared memory.   | not here |

**Senders.** n is not always the size of the job: a Horovod rank that has run out of data and called
`hvd.join()` contributes zeros. So the senders count themselves.

**Fingerprints.** Keras names layers separately in each process, so no single hash identifies a
layer in all of them. `backends/identity.py` explains the five, and `unseal` has the rule for which
must agree. `backends/replicas.py` mixes the message's `Phase` into all but the first, so a forward
message never matches a backward one. Each is cut to 20 bits, and sent as two values of 10. They are
hashes, so two layers are taken for one about twice in a million.

**Call and checksum.** A layer may be called twice in one step, as in a GAN, and replicas whose
losses differ could then differentiate different calls. Each process numbers its calls for itself,
so the numbers cannot be compared. But their sum, in the forward total, is the same on all replicas,
and the backward message sends that sum back. One traced call may also run several times, as in a
loop. Its number is then the same but its statistics are not, so the backward message also carries a
checksum of them. The messages of higher derivatives leave both fields zero.

The key proposal and the offer only travel here, to save messages of their own. They belong to
`backends/strategy/instance_keys.py` and to `native/src/exchange_link.h`.

This module writes and checks headers with ordinary ops. `native/src/channels.h` does the same for
the native ops, and the two must agree.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import tensorflow as tf

from tf_syncnorm.core.statistics import kept, sizes

BASE = 1024
_CALL, _CHECKSUM, SIZE = 11, 12, 23
KEY_PROPOSAL, OFFER = slice(13, 17), slice(17, SIZE)
SEATED = OFFER.start + 1  # The field of the offer that counts who has opened the shared memory.


class Watch(Protocol):
    """Tells the watchdog when a message leaves, and when its total arrives or its sending fails.

    For the first two, the native ops set the watchdog's flag number `slot` themselves.
    """

    slot: int

    def leave(self, sealed: tf.Tensor) -> None: ...

    def arrive(self, total: tf.Tensor) -> None: ...

    def fail(self, error: BaseException) -> None: ...


class Header(NamedTuple):
    """What goes into the header of one message.

    Attributes:
        values: The fields from the senders to the call, as `values` makes them.
        forward: Whether this is a forward message, whose call and checksum are not checked.
        forward_total: For a backward message, the total from which it takes those two fields.
        watch: The watchdog's record of this message, if it is watched.
    """

    values: list[int]
    forward: bool
    forward_total: tf.Tensor | None
    watch: Watch | None


def values(fingerprints: Sequence[int], call: int) -> list[int]:
    """The fields of a header that are known when the call is traced."""
    return [
        1,
        *(digit for fingerprint in fingerprints for digit in divmod(fingerprint % BASE**2, BASE)),
        call % BASE,
    ]


def seal(message: tf.Tensor, header: Header | None) -> tf.Tensor:
    """`message` with its header in front, if it has one."""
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
    """Checks the header of `total` against that of the message which this replica `sent`.

    Returns the total without its header, and whether the headers matched. If they did not, the
    total is all NaN, because a step that XLA has compiled cannot raise an error.
    """
    if header is None:
        return total, None
    if header.watch:
        header.watch.arrive(total)
    sums = total[: KEY_PROPOSAL.start]
    # This is the sum if every sender had our header.
    expected = sums[0] * sent[: KEY_PROPOSAL.start]
    equal = tf.equal(sums, expected)
    made, by_making, by_name, by_use, by_name_and_use = tf.unstack(
        tf.reduce_all(tf.reshape(equal[1:_CALL], [5, 2]), 1)
    )
    # `made` says that all processes have made equally many layers. If so, a layer is known by its
    # place in the order of making, or by its name. If not, those are shifted, and it is known by
    # the order of first use. Either fingerprint of the pair that applies is enough.
    matched = (sums[0] >= 1) & tf.where(made, by_making | by_name, by_use | by_name_and_use)
    if not header.forward:
        # The checksum is no whole number, so its sum is rounded, and is compared with a tolerance.
        error = tf.abs(sums[_CHECKSUM] - expected[_CHECKSUM])
        matched &= equal[_CALL] & (error <= 1e-3 * expected[_CHECKSUM])
    # The factor is 1 / 1 or 0 / 0. To select a constant NaN would be plainer, but then
    # `tf.debugging.enable_check_numerics` would report that constant in every healthy step.
    one = tf.cast(matched, total.dtype)
    return total[SIZE:] * (one / one), matched


def with_key_proposal(sealed: tf.Tensor, proposal: tf.Tensor) -> tf.Tensor:
    """The message `sealed`, with `proposal` in its field `KEY_PROPOSAL`."""
    proposal.set_shape([KEY_PROPOSAL.stop - KEY_PROPOSAL.start])
    return tf.concat([sealed[: KEY_PROPOSAL.start], proposal, sealed[KEY_PROPOSAL.stop :]], 0)


def _forward_fields(total: tf.Tensor) -> tf.Tensor:
    """The call and the checksum of a backward message, from the forward `total`.

    The checksum adds the magnitudes of 16 evenly spaced statistics. If that is NaN, or so large
    that its sum over the replicas could overflow, it is 0. Otherwise a batch that merely holds a
    NaN would be reported as replicas at different layers.
    """
    stride = (sizes(total)[0] - SIZE + 15) // 16
    checksum = tf.reduce_sum(tf.abs(total[SIZE::stride]))
    return tf.stack([total[_CALL] % BASE, kept(checksum, checksum < 1e30)])
