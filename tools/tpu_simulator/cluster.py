"""Cuts a graph that holds one `TPUStrategy.run` into the host's side and the device's."""

from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops as xla
from tensorflow.python.eager import context
from tensorflow.python.framework.graph_util_impl import extract_sub_graph


class Cluster:
    """The ops that TensorFlow marked for the TPU, and the tensors that cross to and from them.

    Attributes:
        arguments: The tensors that enter, variables aside.
        handles: For each replica, its own copies of the variables.
        padding: (argument, axis, the argument that holds its true size) for each padded axis.
        outputs: The tensors that leave.
    """

    def __init__(self, graph: Any, replicas: int) -> None:
        self.graph, self.replicas = graph, replicas
        self.definition = _for_cpu(graph.as_graph_def(add_shapes=True))
        everything = graph.get_operations()
        ops = [op for op in everything if "_tpu_replicate" in op.node_def.attr]
        self.inside = {op.name for op in ops if op.type != "TPUReplicateMetadata"}
        entering = {t.name: t for op in ops for t in op.inputs if t.op.name not in self.inside}
        self.arguments = [t for t in entering.values() if t.dtype != tf.resource]
        self.variables = [t for t in entering.values() if t.dtype == tf.resource]
        self.captures = {inner.name: outer for outer, inner in graph.captures}
        self.handles = [
            [self.captures[name] for name in own] for own in self._sources(self.variables)
        ]
        self.exits = [op for op in everything if op.type == "TPUReplicatedOutput"]
        self.outputs = [op.inputs[0] for op in self.exits]

        index = {t.name: i for i, t in enumerate(self.arguments)}
        self.padding = []
        for op in ops:
            if op.type == "XlaSetDynamicDimensionSize" and op.inputs[2].name in index:
                padded, axis, size = op.inputs
                while padded.name not in index:
                    padded = padded.op.inputs[0]
                axis = int(tf.get_static_value(axis))
                self.padding.append((index[padded.name], axis, index[size.name]))

    def host_side(self) -> list[list[tf.Tensor]]:
        """Adds TensorFlow's padding ops to the current graph. Returns each replica's arguments."""
        sources = self._sources(self.arguments)
        names = tf.nest.flatten(sources)
        part = extract_sub_graph(self.definition, [name.split(":")[0] for name in names])
        present = {f"{node.name}:0" for node in part.node}
        feeds = {name: t for name, t in self.captures.items() if name in present}
        return list(tf.nest.pack_sequence_as(sources, _splice(part, feeds, names)))

    def device_side(self, *arguments: tf.Tensor) -> list[tf.Tensor]:
        """Adds one replica's ops to the current graph, on the first replica's variables."""
        part = tf.compat.v1.GraphDef(library=self.definition.library)
        part.versions.CopyFrom(self.definition.versions)
        part.node.extend(node for node in self.definition.node if node.name in self.inside)
        for node in part.node:
            node.input[:] = [i for i in node.input if i[0] != "^" or i[1:] in self.inside]
        entering = [*self.arguments, *self.variables]
        feeds = zip([t.name for t in entering], [*arguments, *self.handles[0]], strict=True)
        return _splice(part, dict(feeds), [t.name for t in self.outputs])

    def locate(self, result: tf.Tensor) -> tuple[int, int]:
        """The replica and the index in `outputs` of a tensor that `run` returned."""
        (source,) = result.op.inputs
        return source.value_index, self.exits.index(source.op)

    def _sources(self, entering: list[tf.Tensor]) -> list[list[str]]:
        return [
            [(t.op.inputs[rank] if t.op.type == "TPUReplicatedInput" else t).name for t in entering]
            for rank in range(self.replicas)
        ]


def _splice(part: Any, feeds: dict[str, tf.Tensor], fetches: list[str]) -> list[tf.Tensor]:
    graph = tf.compat.v1.get_default_graph()
    feeds = {name: graph.capture(tensor) for name, tensor in feeds.items()}
    for function in part.library.function:
        context.context().add_function_def(function)
    return list(tf.graph_util.import_graph_def(part, feeds, fetches))


def _for_cpu(definition: Any) -> Any:
    """Drops the TPU's marks, and swaps its collectives for the one that exports on a CPU."""
    functions = definition.library.function
    # The runtime already knows the original functions by their names.
    renamed = {f.signature.name: f"{f.signature.name}_simulated" for f in functions}
    for function in functions:
        function.signature.name = renamed[function.signature.name]
    for node in [*definition.node, *(node for f in functions for node in f.node_def)]:
        if "_xla_outside_compilation" in node.attr:
            raise ValueError(f"The step makes a round trip to the host, at '{node.name}'.")
        node.device = ""
        for mark in ("_tpu_replicate", "_pivot_for_cluster", "_class"):
            node.attr.pop(mark, None)
        for attr in node.attr.values():
            for called in (attr.func, *attr.list.func):
                if called.name in renamed:
                    called.name = renamed[called.name]
        if node.op == "CrossReplicaSum" and node.attr["T"].type != tf.float64:
            node.op = "XlaAllReduce"
            node.attr["reduce_op"].s, node.attr["mode"].s = b"Add", b"CrossReplica"
        elif node.op == "CrossReplicaSum":
            _call_instead(_sum_float64, node, functions)
        elif node.op == "AllToAll" and _is_broadcast(node):
            _call_instead(_all_to_all, node, functions)
    return definition


def _is_broadcast(node: Any) -> bool:
    """Whether an all-to-all has the form that TPUStrategy gives it: a row for each replica."""
    rows = node.attr["_output_shapes"].list.shape[0].dim[0].size
    form = [node.attr[name].i for name in ("split_dimension", "concat_dimension", "split_count")]
    return form == [0, 0, rows]


def _call_instead(function: Any, node: Any, library: Any) -> None:
    specs = tf.TensorSpec(None, node.attr["T"].type), tf.TensorSpec(None, tf.int32)
    definition = function.get_concrete_function(*specs).function_def
    if definition not in library:
        library.append(definition)
    node.op = definition.signature.name
    node.ClearField("attr")


@tf.function(autograph=False)
def _sum_float64(values: tf.Tensor, groups: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(_gather(values, groups), 0)


@tf.function(autograph=False)
def _all_to_all(values: tf.Tensor, groups: tf.Tensor) -> tf.Tensor:
    """Keras 3 broadcasts its step counter with one."""
    return tf.gather(_gather(values, groups), xla.xla_replica_id(), axis=1)


def _gather(values: tf.Tensor, groups: tf.Tensor) -> tf.Tensor:
    """A row for each replica, zero outside the group. XlaAllReduce takes only 32-bit words."""
    words = tf.bitcast(values, tf.int32)
    own = tf.one_hot(xla.xla_replica_id(), tf.size(groups), dtype=tf.int32)
    rows = xla.xla_all_reduce(own[:, None] * tf.reshape(words, [-1]), groups, "Add", "CrossReplica")
    rows = tf.reshape(rows, tf.concat([tf.shape(own), tf.shape(words)], 0))
    return tf.bitcast(rows, values.dtype)
