"""Gives a step's messages one order on all replicas, whatever graphs they lie in.

NCCL, the direct exchange and a user's backend pair messages by their order alone. But TensorFlow
may run independent ops in any order. A `tf.function` does order the collectives of its own graph
(tensorflow/python/framework/auto_control_deps.py). It does not order those inside the gradients of
loops and inner functions, and the backward graph of a tape around a function orders nothing.

So we link the ops that send messages into chains of control dependencies, in the order in which
they were made. An op that calls a function, a loop or a branch joins every chain that has an op
inside it. The collectives of each device are one chain. Other messages share a chain, unless they
name their own.
"""

import bisect
import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import tensorflow as tf

from tf_syncnorm._compat import names, placement, private

T = TypeVar("T")

# A collective in this name scope joins no chain, so that later ones need not wait for it.
ASIDE = "syncnorm_aside"
_MARK = "syncnorm_turn"
_CALLS = {"StatefulPartitionedCall", "While", "If", "Case"}

# For each graph: the id and the name of each chain's ops, and the chains inside each function.
_members: WeakKeyDictionary[tf.Graph, dict[str, list[tuple[int, str]]]] = WeakKeyDictionary()
_known: WeakKeyDictionary[tf.Graph, dict[str, set[str]]] = WeakKeyDictionary()


def in_turn(
    send: Callable[[tf.Tensor], tf.Tensor], message: tf.Tensor, chain: str = "shared"
) -> tf.Tensor:
    """`send(message)` as the next link of `chain`, for ops that are not TensorFlow's collectives.

    We cannot recognise such ops by their type, so we put a marked identity before and after them.
    The mark is part of an op's name, in which `chain` must be one word.
    """
    if tf.executing_eagerly():
        return send(message)
    mark = f"{_MARK}.{chain}"
    return ordered(lambda: tf.identity(send(tf.identity(message, mark)), mark))


@contextlib.contextmanager
def out_of_program_order() -> Iterator[None]:
    """The stateful ops that are made in this context wait only for their inputs.

    A `tf.function` would otherwise run all stateful ops that take no resource one after the other.
    """
    graph = tf.compat.v1.get_default_graph()
    known = len(graph.get_operations())
    yield
    if manager := not tf.executing_eagerly() and graph.experimental_acd_manager:
        for op in graph.get_operations()[known:]:
            if op._is_stateful and all(x.dtype != tf.resource for x in op.inputs):
                manager.run_independently(op)


@names.in_tensorflow("framework.ops", "_gradient_function")
def ordered(make: Callable[[], T]) -> T:
    """Returns `make()`, and links its ops into their chains, and later those of their gradients."""
    _watch_all_functions()
    graph = tf.compat.v1.get_default_graph()
    known = len(graph.get_operations())
    result = make()
    for op in graph.get_operations()[known:]:
        _take_turn(op)
    return result


@functools.cache
def _watch_all_functions() -> None:
    # When a trace ends, TensorFlow shows each of its ops to every registered resolver, to ask which
    # resources it touches. We use that only as a hook, to find the ops that call our messages.
    def syncnorm_turns(op: tf.Operation, reads: Any, writes: Any) -> bool:
        _take_turn(op)
        return False

    private.register_resolver(syncnorm_turns)


def _take_turn(op: tf.Operation) -> None:
    """Links `op` between its neighbours in each of its chains, if it has any."""
    if not (op.type in _CALLS or op.type.startswith("Collective") or _MARK in op.name):
        return
    chains = _chains(op.graph, op.node_def)
    for chain in chains:
        members = _members.setdefault(op.graph, {}).setdefault(chain, [])
        if (entry := (op._id, op.name)) in members:
            return
        members.insert(at := bisect.bisect(members, entry), entry)
        around = (
            op.graph.get_operation_by_name(name) for _, name in members[max(at - 1, 0) : at + 2]
        )
        for earlier, later in itertools.pairwise(around):
            if earlier not in later.control_inputs:
                later._add_control_input(earlier)
    if chains and op.type in _CALLS and (gradient := private.get_gradient_function(op)):
        op._gradient_function = lambda *arguments: ordered(lambda: gradient(*arguments))


def _chains(graph: tf.Graph, node: Any) -> set[str]:
    if node.op.startswith("Collective"):
        return set() if ASIDE in node.name else {placement.short_name(node.device)}
    if node.op not in _CALLS:
        return set(re.findall(rf"{_MARK}\.([^\W_]+)[^/]*$", node.name))
    called = (f.name for value in node.attr.values() for f in (value.func, *value.list.func))
    known = _known.setdefault(graph, {})
    chains: set[str] = set()
    for name in filter(None, called):
        if name not in known:
            nodes = _definition(graph, name).node_def
            known[name] = {chain for inner in nodes for chain in _chains(graph, inner)}
        chains |= known[name]
    return chains


def _definition(graph: tf.Graph, name: str) -> Any:
    """The function of that name.

    Under two tapes, TensorFlow wraps a loop in a function whose graph does not list the loop's
    body. The eager context still knows it.
    """
    function = graph._get_function(name)
    return (
        function.cached_definition if function else private.eager_context().get_function_def(name)
    )
