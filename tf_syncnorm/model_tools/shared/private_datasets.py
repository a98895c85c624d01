"""The private structure of a `tf.data` pipeline: its stages, their functions and their seeds."""

import contextlib
import random
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

import tensorflow as tf

from tf_syncnorm._compat import names, private

Dataset: TypeAlias = tf.data.Dataset
Seed = tuple[int | None, ...]
UNSEEDED = (0, 0)

# The ops that draw an order, by the start of their names, and where their two seeds come among
# their inputs. `sample_from_datasets` draws from a `RandomDataset`.
_SEEDS_AT = {"ShuffleDataset": 2, "ShuffleAndRepeatDataset": 2, "RandomDataset": 0}


@names.in_tensorflow("distribute.input_lib", "_original_dataset")
def undistributed(data: tf.distribute.DistributedDataset) -> Dataset | None:
    """The dataset that the strategy splits. None if a function gave each worker its own."""
    return getattr(data, "_original_dataset", None)


@names.in_tensorflow("data.ops.readers", "_impl")
def stages(dataset: Dataset) -> list[Dataset]:
    dataset = getattr(dataset, "_impl", dataset)  # A reader of files wraps a pipeline.
    return [dataset, *(stage for source in dataset._inputs() for stage in stages(source))]


def sources(dataset: Dataset) -> list[Dataset]:
    return [stage for stage in stages(dataset) if not stage._inputs()]


def has_reader(dataset: Dataset) -> bool:
    """Whether it reads records or lines from files, by which a strategy may split it."""
    ops = (node.op for stage in stages(dataset) for body in _bodies(stage) for node in body)
    return any(re.search("(Record|RecordIO|TextLine|SSTable|CSV)Dataset", op) for op in ops)


def repeatable_parts(dataset: Dataset) -> list[Dataset]:
    """`dataset`, or else what feeds its first stages that may draw random numbers, as to augment.

    A generator may draw some too. It is kept, because it is what makes the order.
    """

    def draws(stage: Dataset) -> bool:
        ops = [op for own in stage._functions() for op in own.function.graph.get_operations()]
        generates = any(op.type == "GeneratorDataset" for op in ops)
        return _is_random(stage) or (not generates and any(op.op_def.is_stateful for op in ops))

    if not any(map(draws, stages(dataset))):
        return [dataset]
    return [part for source in dataset._inputs() for part in repeatable_parts(source)]


@names.in_tensorflow("data.ops.shuffle_op", "_seed2")
@names.in_tensorflow("data.ops.directed_interleave_op", "_selector_input")
def seeds(dataset: Dataset) -> list[Seed]:
    """Those of each shuffle, also inside an `interleave`. None stands for a computed one."""
    found: list[Seed] = []
    # `Dataset.random` makes an order where it selects among datasets. Elsewhere it is the usual
    # source of seeds for a stateless augmentation, which may differ between the workers.
    selectors = (x._selector_input for x in stages(dataset) if hasattr(x, "_selector_input"))
    selecting = {id(stage) for selector in selectors for stage in stages(selector)}
    for stage in stages(dataset):
        if hasattr(stage, "_seed2") and (id(stage) in selecting or not _is_random(stage)):
            found.append((int(stage._seed), int(stage._seed2)))
        for nodes in _bodies(stage):
            constants = {node.name: node.attr["value"] for node in nodes if node.op == "Const"}
            for node in nodes:
                for at in (at for op, at in _SEEDS_AT.items() if node.op.startswith(op)):
                    pair = (constants.get(name.split(":")[0]) for name in node.input[at : at + 2])
                    found.append(tuple(x and int(tf.make_ndarray(x.tensor)) for x in pair))
    return found


@names.in_tensorflow("data.ops.interleave_op", "_cycle_length", "_num_parallel_calls")
@names.in_tensorflow("data.ops.map_op", "_deterministic")
def races(dataset: Dataset) -> bool:
    """Whether the user has let parallel calls hand on their elements as they finish."""
    asked = []
    for stage in stages(dataset):
        bodies = _bodies(stage)
        if hasattr(stage, "_cycle_length") and hasattr(stage, "_num_parallel_calls"):
            # A parallel `interleave` keeps the argument only in its op.
            ignore = tf.data.experimental.ExternalStatePolicy.IGNORE
            with contextlib.suppress(tf.errors.OpError):  # Not every input can be serialised.
                graph = stage._as_serialized_graph(external_state_policy=ignore)
                bodies.append(tf.compat.v1.GraphDef.FromString(graph.numpy()).node)
        nodes = (node for body in bodies for node in body if "deterministic" in node.attr)
        asked += [node.attr["deterministic"].s.decode() for node in nodes]
        asked.append(getattr(stage, "_deterministic", None))
    return "false" in asked or dataset.options().deterministic is False


@names.in_tensorflow("data.ops.random_op", "_seed2")
def _is_random(stage: Dataset) -> bool:
    return hasattr(stage, "_seed2") and not stage._inputs()


def _bodies(stage: Dataset) -> list[Any]:
    """The nodes of each function that `stage` runs, at any depth."""
    graphs = [own.function.graph.as_graph_def() for own in stage._functions()]
    inner = [function.node_def for graph in graphs for function in graph.library.function]
    return [graph.node for graph in graphs] + inner


def global_seed() -> int | None:
    return private.eager_context()._seed


@names.in_tensorflow("eager.context", "_seed", "_rng")
@contextlib.contextmanager
def seeded(seed: int | None) -> Iterator[None]:
    """As `tf.random.set_seed` for the pipelines made meanwhile, but the user's seeds go on."""
    context = private.eager_context()
    before = context._seed, getattr(context, "_rng", None)
    context._seed, context._rng = seed, random.Random(seed)
    try:
        yield
    finally:
        context._seed, context._rng = before
