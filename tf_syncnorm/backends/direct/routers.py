"""Routes one replica's messages between processes: direct if possible, else by all-reduce."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_syncnorm.backends.direct.links import AllReduce, Link, Place, Route
from tf_syncnorm.core import headers
from tf_syncnorm.core.statistics import kept

APART = "The replicas do not all lie on one machine, to judge by the names of their hosts."


class Router(NamedTuple):
    """Adds a message among `place.members`: in shared memory if it can, else by the all-reduce.

    Attributes:
        place: This replica, and those that share its statistics.
        link: Its end of the direct exchange. If this process cannot offer one, the reason.
    """

    place: Place
    link: Link | str

    @property
    def usable_link(self) -> Link | None:
        """None if the all-reduce is certain, which spares a new trace the choice."""
        if isinstance(self.link, Link) and self.link.route is not Route.ALL_REDUCE:
            return self.link
        return None

    def all_sum(self, message: tf.Tensor, about: str, all_reduce: AllReduce) -> tf.Tensor:
        """`all_reduce` adds a tensor over the whole job, and errors call the message `about`."""
        if self.place.size == 1 < self.place.replicas:
            return message
        if link := self.usable_link:
            return link.complete(*link.exchange(message, about), self.among_members(all_reduce))
        return self.among_members(all_reduce)(message)

    def among_members(self, all_reduce: AllReduce) -> AllReduce:
        """For groups, the all-reduce adds a table in which each group has a row."""
        replica, replicas, size = self.place
        if size == replicas:
            return all_reduce

        def in_own_row(message: tf.Tensor) -> tf.Tensor:
            written = np.zeros([replicas // size, message.shape[0]], bool)
            written[replica // size] = True
            # The whole job must agree on these fields, so each replica adds its own to every row.
            written[:, headers.KEY_PROPOSAL] = written[:, headers.SEATED] = True
            table = kept(message[None], tf.constant(written))
            return tf.reshape(all_reduce(tf.reshape(table, [-1])), table.shape)[replica // size]

        return in_own_row
