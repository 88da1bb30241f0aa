"""Reading the graph of a functional Keras model. A node is one call of a layer or an operation."""

from collections import Counter
from typing import Any


def find_functional_model(model: Any) -> Any | None:
    """Return the model if it is functional, the one inside a Sequential, and otherwise None."""
    # Keras has no public test: a Sequential has `_functional`, and a functional model its nodes.
    candidate = getattr(model, "_functional", None) or model
    return candidate if hasattr(candidate, "_nodes_by_depth") else None


def list_nodes(model: Any) -> list[Any]:
    """Return a functional model's nodes, each after those that it depends on."""
    nodes = []
    # Keras counts a node's depth back from the outputs, so the deepest nodes run first.
    for depth in sorted(model._nodes_by_depth, reverse=True):
        nodes.extend(model._nodes_by_depth[depth])
    return nodes


def find_cut_tensors(model: Any) -> list[Any]:
    """Return the inner tensors at which a functional model can be cut in two.

    No skip connection passes such a tensor. The nodes are visited in order, and a tensor is live
    until its last use. Where only one is live, all that follows depends on that one alone.
    """
    nodes = list_nodes(model)
    uses_left = Counter(id(tensor) for tensor in model.outputs)
    for node in nodes:
        uses_left.update(id(tensor) for tensor in node.input_tensors)

    live = {id(tensor): tensor for tensor in model.inputs}
    cut_tensors: list[Any] = []
    for node in nodes:
        uses_left.subtract(id(tensor) for tensor in node.input_tensors)
        live.update({id(tensor): tensor for tensor in node.outputs})
        live = {key: tensor for key, tensor in live.items() if uses_left[key]}
        if len(live) == 1 and not node.is_input:
            cut_tensors.extend(live.values())
    return cut_tensors[:-1]  # the last one is the model's output
