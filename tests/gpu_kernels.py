"""Whether each op of a TensorFlow function has a kernel for a GPU. It needs no GPU to tell."""

from collections import defaultdict

import tensorflow as tf
from tensorflow.python.framework import kernels, op_callbacks, op_def_registry

STRUCTURE = {"Placeholder"}  # a function's argument, which is no op at run time


def _fits(kernel, node):
    for rule in kernel.constraint:
        value = node.attr[rule.name]
        types = value.list.type if value.HasField("list") else [value.type]
        if rule.allowed_values.list.type and not set(types) <= set(rule.allowed_values.list.type):
            return False
    return True


def find_missing_kernels(nodes):
    """Return the nodes' ops that lack a kernel, with their types."""
    registered = defaultdict(list)
    for kernel in kernels.get_all_registered_kernels().kernel:
        if kernel.device_type in ("GPU", "DEFAULT"):
            registered[kernel.op].append(kernel)
    assert registered["Conv2D"], "this build of TensorFlow has no kernels for a GPU"
    return {
        (node.op, *(tf.as_dtype(a.type).name for a in node.attr.values() if a.HasField("type")))
        for node in nodes
        if node.op not in STRUCTURE
        and not any(_fits(kernel, node) for kernel in registered[node.op])
    }


def trace_ops(function, *arguments):
    """Return the nodes of a function's graph, and of the functions that it calls."""
    graph = function.get_concrete_function(*arguments).graph.as_graph_def()
    return [*graph.node, *(node for inner in graph.library.function for node in inner.node_def)]


def without_a_kernel(function, *arguments):
    """Return the ops that lack one, with their types, and the number of ops that were checked."""
    nodes = trace_ops(function, *arguments)
    return find_missing_kernels(nodes), len(nodes)


def record_eager_ops(function, *arguments):
    """Call a function, and return a node with the types of each op that it runs in this thread."""
    nodes = []

    def record(op_type, _inputs, attributes, *_, **__):
        node = tf.compat.v1.NodeDef(op=op_type)
        definition = op_def_registry.get(op_type)
        type_names = {attribute.name for attribute in definition.attr if attribute.type == "type"}
        for name, value in zip(attributes[::2], attributes[1::2], strict=True):
            if name in type_names:
                node.attr[name].type = tf.as_dtype(value).as_datatype_enum
        nodes.append(node)

    op_callbacks.add_op_callback(record)
    try:
        function(*arguments)
    finally:
        op_callbacks.remove_op_callback(record)
    return nodes
