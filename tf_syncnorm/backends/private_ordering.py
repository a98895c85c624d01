"""Gives a step's messages one order, whatever graphs they lie in. NCCL pairs them by that order.

A `tf.function` orders the collectives of its own graph. It does not order those that the gradients
of loops and inner functions hold, and the backward graph of a tape orders nothing. So each op that
sends a message, or calls a function that does, is made to wait for the one before it on its chain.
A device's collectives are one chain. Other messages share a second one, unless they name their own.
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

ASIDE = "syncnorm_aside"  # The name scope of a collective that needs no turn.
_MARK = "syncnorm_turn"
_CALLS = {"StatefulPartitionedCall", "While", "If", "Case"}

# For each graph: each chain's ops in the order of their making, and the chains of each function.
_members: WeakKeyDictionary[tf.Graph, dict[str, list[tuple[int, str]]]] = WeakKeyDictionary()
_known: WeakKeyDictionary[tf.Graph, dict[str, set[str]]] = WeakKeyDictionary()


def in_turn(
    send: Callable[[tf.Tensor], tf.Tensor], message: tf.Tensor, chain: str = "shared"
) -> tf.Tensor:
    """`send(message)`, through ops that are not TensorFlow's collectives. `chain` is one word."""
    if tf.executing_eagerly():
        return send(message)
    mark = f"{_MARK}.{chain}"
    return ordered(lambda: tf.identity(send(tf.identity(message, mark)), mark))


@contextlib.contextmanager
def out_of_program_order() -> Iterator[None]:
    """A `tf.function` runs all stateful ops that have no resource in one sequence. Not these."""
    graph = tf.compat.v1.get_default_graph()
    known = len(graph.get_operations())
    yield
    if manager := not tf.executing_eagerly() and graph.experimental_acd_manager:
        for op in graph.get_operations()[known:]:
            if op._is_stateful and all(x.dtype != tf.resource for x in op.inputs):
                manager.run_independently(op)


@names.in_tensorflow("framework.ops", "_gradient_function")
def ordered(make: Callable[[], T]) -> T:
    """`make()`, whose ops take their turns, as do all that later call them or their gradients."""
    _watch_all_functions()
    graph = tf.compat.v1.get_default_graph()
    known = len(graph.get_operations())
    result = make()
    for op in graph.get_operations()[known:]:
        _take_turn(op)
    return result


@functools.cache
def _watch_all_functions() -> None:
    # TensorFlow shows a resolver each op of a function whose trace has ended.
    def syncnorm_turns(op: tf.Operation, reads: Any, writes: Any) -> bool:
        _take_turn(op)
        return False

    private.register_resolver(syncnorm_turns)


def _take_turn(op: tf.Operation) -> None:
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
    """Under two tapes, a loop lies in a function of its own, which does not list its body."""
    function = graph._get_function(name)
    return (
        function.cached_definition if function else private.eager_context().get_function_def(name)
    )
