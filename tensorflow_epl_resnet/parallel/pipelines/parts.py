"""Some consecutive nodes (calls of layers) of a functional model, as a layer that can be cut."""

from typing import Any, NamedTuple

import keras

from common.errors import UsageError


class _Graph(NamedTuple):
    nodes: list[Any]
    inputs: list[Any]  # symbolic tensors
    outputs: Any  # a list of them, or the model's own structure of outputs


class Part(keras.layers.Layer):
    """Runs the nodes. Unlike in a Keras model, an input may also be an output, untouched."""

    def __init__(self, nodes: list[Any], inputs: list[Any], outputs: Any) -> None:
        super().__init__(autocast=False)
        graph = _Graph(nodes, inputs, outputs)
        self.graph = lambda: graph  # Keras would copy and track the lists of a plain attribute
        # Through this attribute, Keras counts the layers' weights and losses as the part's.
        self.sublayers = [
            node.operation for node in nodes if isinstance(node.operation, keras.layers.Layer)
        ]
        self.built = True

    def call(self, inputs: Any, *, training: bool = False) -> Any:
        """Run the nodes in order on `inputs`, and return the values of the part's outputs."""
        graph = self.graph()
        value_by_id = {}  # of each symbolic tensor
        for symbolic, value in zip(graph.inputs, keras.tree.flatten(inputs), strict=True):
            value_by_id[id(symbolic)] = keras.ops.cast(value, symbolic.dtype)
        for node in graph.nodes:
            # The node's arguments, with the values in place of the symbolic tensors.
            args, kwargs = node.arguments.fill_in(value_by_id)
            if "training" in kwargs:
                kwargs = kwargs | {"training": training}
            outputs = keras.tree.flatten(node.operation(*args, **kwargs))
            value_by_id.update(zip(map(id, node.outputs), outputs, strict=True))
        return keras.tree.map_structure(lambda symbolic: value_by_id[id(symbolic)], graph.outputs)

    def cut(self, part_of_node: list[int], count: int) -> list["Part"]:
        """Return `count` parts that run one after another, given the part that each node is in.

        A part's outputs are all tensors so far that a later node or the final output needs. So a
        skip connection passes through the parts between its ends.
        """
        graph = self.graph()
        nodes_by_part: list[list[Any]] = [[] for _ in range(count)]
        for node, index in zip(graph.nodes, part_of_node, strict=True):
            nodes_by_part[index].append(node)

        parts = []
        inputs = graph.inputs
        for index, nodes in enumerate(nodes_by_part[:-1]):
            needed_ids = {id(tensor) for tensor in keras.tree.flatten(graph.outputs)}
            for node, part_index in zip(graph.nodes, part_of_node, strict=True):
                if part_index > index:
                    needed_ids.update(id(tensor) for tensor in node.input_tensors)
            available = list(inputs)
            for node in nodes:
                available.extend(node.outputs)
            outputs = [tensor for tensor in available if id(tensor) in needed_ids]
            if any(getattr(tensor, "_keras_mask", None) is not None for tensor in outputs):
                raise UsageError("a Keras mask cannot pass between stages. Pass it as a tensor.")
            parts.append(Part(nodes, inputs, outputs))
            inputs = outputs
        parts.append(Part(nodes_by_part[-1], inputs, graph.outputs))
        return parts
