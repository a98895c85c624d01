"""Finds the layers of a traced step that could share a message."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_syncnorm._compat.models import Layer
from tf_syncnorm.layers.parallel.dispatch import message_key


class Sender(NamedTuple):
    """A forward message, and the layers that send it."""

    layers: Sequence[Layer]
    message: tf.Tensor


def independent(senders: Sequence[Sender]) -> list[list[Layer]]:
    """Sets of layers whose messages could be one, in the graph that is being traced.

    Two messages can be joined only if neither needs the result of the other. Call a tensor's depth
    the greatest number of messages on any path that leads to it. A message that depends on another
    is deeper than it, so those of one depth are independent. And since dependencies only lead from
    smaller depths to greater ones, all the sets can be joined at once without making a cycle.
    """
    graph = tf.compat.v1.get_default_graph()
    senders = [sender for sender in senders if sender.message.graph is graph]
    messages = {sender.message.name for sender in senders}
    depth: dict[str, int] = {}
    for op in graph.get_operations():
        found = [depth.get(x.name, 0) for x in op.inputs]
        for index, y in enumerate(op.outputs):
            # The pass links each call to the one before with an `IdentityN`, only to fix the order
            # of their gradients. No value crosses between its inputs, so each output keeps its own
            # depth.
            own = found[index] if op.type == "IdentityN" else max(found, default=0)
            depth[y.name] = own + (y.name in messages)
    alike: defaultdict[Hashable, list[Sender]] = defaultdict(list)
    for sender in senders:
        if key := message_key(sender.layers[0]):
            alike[depth[sender.message.name], key].append(sender)
    return [[x for own in each for x in own.layers] for each in alike.values() if len(each) > 1]
