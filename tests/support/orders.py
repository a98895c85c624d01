"""Reads from a traced graph whether its messages have one order."""

import collections
import itertools


def unordered(
    concrete, sends=("CollectiveReduceV2", "PyFunc", "HorovodAllreduce", "SyncNormExchange")
):
    """The pairs of nodes that send on one device, in any graph, with no path between them.

    Also returns how many nodes send.
    """
    definition = concrete.graph.as_graph_def()
    functions = {f.signature.name: f.node_def for f in definition.library.function}
    pairs, senders = [], set()

    def devices(graph, node):
        if node.op in sends:
            senders.add((graph, node.name))
            return {node.device}
        attributes = node.attr.values()
        called = [f.name for value in attributes for f in (value.func, *value.list.func) if f.name]
        return set().union(*(visit(name, functions[name]) for name in called))

    def visit(graph, nodes):
        inputs = {n.name: [i.lstrip("^").split(":")[0] for i in n.input] for n in nodes}

        def ancestors(name):
            found, waiting = set(), [name]
            while waiting:
                fresh = set(inputs.get(waiting.pop(), ())) - found
                found |= fresh
                waiting += fresh
            return found

        sending = collections.defaultdict(dict)
        for node in nodes:
            for device in devices(graph, node):
                sending[device][node.name] = ancestors(node.name)
        for own in sending.values():
            loose = itertools.combinations(own, 2)
            pairs.extend((a, b) for a, b in loose if a not in own[b] and b not in own[a])
        return set(sending)

    visit("", definition.node)
    return pairs, len(senders)


def assert_one_order(concrete):
    pairs, senders = unordered(concrete)
    assert senders and not pairs, pairs
