"""Optimises a traced function for a GPU that is not there, and says what the host must do.

Grappler and the kernel registry need no device, so this is what a real GPU would be given.
"""

import collections

import tensorflow as tf
from tensorflow.core.protobuf import device_properties_pb2
from tensorflow.python.eager import context
from tensorflow.python.framework import kernels, op_def_registry
from tensorflow.python.grappler import cluster, tf_optimizer

from tf_syncnorm._compat import placement
from tf_syncnorm.core.native import devices

GPU = "/job:localhost/replica:0/task:0/device:GPU:0"
_CALLS = ("PartitionedCall", "StatefulPartitionedCall")


def executed(function, *inputs):
    """The result, and how often each type of op occurs in the graph that really ran."""
    assert devices.obstacle(placement.device()) is None  # Its trial would be counted too.
    context.enable_run_metadata()
    try:
        result = function(*inputs)
        graphs = context.export_run_metadata().function_graphs
    finally:
        context.disable_run_metadata()
    nodes = (node for graph in graphs for part in graph.partition_graphs for node in part.node)
    return result, collections.Counter(node.op for node in nodes)


def optimized(function):
    """The nodes of a concrete function that was traced under `tf.device(GPU)`."""
    graph = function.graph
    meta = tf.compat.v1.train.export_meta_graph(graph=graph, graph_def=graph.as_graph_def())
    kept = [t.op for t in graph.outputs + graph.inputs] + list(graph.control_outputs)
    meta.collection_def["train_op"].node_list.value.extend(op.name for op in kept)
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.min_graph_nodes = -1
    named = []
    for name in ("CPU:0", "GPU:0", "GPU:1"):
        device = device_properties_pb2.NamedDevice(name=GPU.replace("GPU:0", name))
        device.properties.type = name[:3]
        device.properties.environment["architecture"] = "7.0"
        named.append(device)
    machine = cluster.Cluster(devices=named)
    return list(tf_optimizer.OptimizeGraph(config, meta, cluster=machine).node)


def waits(nodes):
    """Each place where a tensor must come from the GPU before the host can go on."""
    by_name = {node.name: node for node in nodes}
    found = []
    for node in nodes:
        for index, source in enumerate(name for name in node.input if name[0] != "^"):
            name, _, output = source.partition(":")
            origin = by_name[name]
            if (
                origin.op not in ("Const", "Placeholder")
                and _on_host(node, "input_arg", index)
                and not _on_host(origin, "output_arg", int(output or 0))
            ):
                found.append(f"{origin.op} {name} -> {node.op} {node.name}")
    return found


def _on_host(node, side, index):
    if node.op in _CALLS:
        return node.attr["Tin" if side == "input_arg" else "Tout"].list.type[index] == tf.resource
    arguments = []
    for argument in getattr(op_def_registry.get(node.op), side):
        count = node.attr[argument.number_attr].i if argument.number_attr else 1
        if argument.type_list_attr:
            count = len(node.attr[argument.type_list_attr].list.type)
        arguments += [argument] * count
    if arguments[index].type == tf.resource.as_datatype_enum:
        return True
    for kernel in kernels.get_registered_kernels_for_op(node.op).kernel:
        fits = (node.attr[c.name].type in c.allowed_values.list.type for c in kernel.constraint)
        if kernel.device_type in ("GPU", "DEFAULT") and all(fits):
            return arguments[index].name in kernel.host_memory_arg
    return True
