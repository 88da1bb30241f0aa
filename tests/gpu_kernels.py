"""Whether each op of a TensorFlow function has a kernel for a GPU. It needs no GPU to tell."""

from collections import defaultdict

import tensorflow as tf
from tensorflow.python.framework import kernels

STRUCTURE = {"Placeholder"}  # a function's argument, which is no op at run time


def _fits(kernel, node):
    for rule in kernel.constraint:
        value = node.attr[rule.name]
        types = value.list.type if value.HasField("list") else [value.type]
        if rule.allowed_values.list.type and not set(types) <= set(rule.allowed_values.list.type):
            return False
    return True


def without_a_kernel(function, *arguments):
    """Return the ops that lack one, with their types, and the number of ops that were checked."""
    graph = function.get_concrete_function(*arguments).graph.as_graph_def()
    nodes = [*graph.node, *(node for own in graph.library.function for node in own.node_def)]
    registered = defaultdict(list)
    for kernel in kernels.get_all_registered_kernels().kernel:
        if kernel.device_type in ("GPU", "DEFAULT"):
            registered[kernel.op].append(kernel)
    assert registered["Conv2D"], "this build of TensorFlow has no kernels for a GPU"
    missing = {
        (node.op, *(tf.as_dtype(a.type).name for a in node.attr.values() if a.HasField("type")))
        for node in nodes
        if node.op not in STRUCTURE and not any(_fits(own, node) for own in registered[node.op])
    }
    return missing, len(nodes)
