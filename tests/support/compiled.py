"""Checks of a step that XLA compiles for several replicas, on a TPU or on GPUs."""

import ast
import re

import numpy as np

from examples import digits
from tests.support.cases import (
    assert_close,
)
from tests.support.helpers import copies, stock_batch_norm


def all_reduces(program):
    """The replica groups of each all-reduce, after a check that nothing else communicates."""
    assert not re.search(r"stablehlo\.(send|recv|infeed|outfeed|custom_call)", program)
    assert not re.search(r"stablehlo\.(all_gather|all_to_all|collective_|reduce_scatter)", program)
    found = re.findall(r'"stablehlo\.all_reduce".*replica_groups = dense<(.*?)>', program)
    assert len(found) == program.count("stablehlo.all_reduce")
    return list(map(ast.literal_eval, found))


def assert_every_replica_matches(strategy, model, reference):
    for layer, stock in zip(model.layers, reference.layers, strict=True):
        for weight, expected in zip(layer.weights, stock.get_weights(), strict=True):
            first, *others = copies(weight)
            assert len(others) == strategy.num_replicas_in_sync - 1
            assert_close({weight.name: first}, {weight.name: expected}, label=layer.name)
            for other in others:
                np.testing.assert_array_equal(other, first)


def stock_network():
    return digits.network(lambda: stock_batch_norm(momentum=0.9))
