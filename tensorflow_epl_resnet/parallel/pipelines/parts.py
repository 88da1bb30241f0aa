"""Some consecutive calls of a functional model, as a layer that can be cut further."""

from typing import Any, NamedTuple

import keras

from common.errors import UsageError


class _Graph(NamedTuple):
    nodes: list[Any]
    arriving: list[Any]
    leaving: Any  # a list, or the model's own structure of outputs


class Part(keras.layers.Layer):
    """Unlike in a Keras model, any tensor may arrive, and may leave again untouched."""

    def __init__(self, nodes: list[Any], arriving: list[Any], leaving: Any) -> None:
        super().__init__(autocast=False)
        graph = _Graph(nodes, arriving, leaving)
        self.graph = lambda: graph  # Keras would copy and track the lists of an attribute
        self.called = [n.operation for n in nodes if isinstance(n.operation, keras.layers.Layer)]
        self.built = True

    def call(self, inputs: Any, training: bool = False) -> Any:
        nodes, arriving, leaving = self.graph()
        given = zip(arriving, keras.tree.flatten(inputs), strict=True)
        values = {id(own): keras.ops.cast(value, own.dtype) for own, value in given}
        for node in nodes:
            args, kwargs = node.arguments.fill_in(values)
            kwargs = kwargs | {"training": training} if "training" in kwargs else kwargs
            outputs = keras.tree.flatten(node.operation(*args, **kwargs))
            values |= zip(map(id, node.outputs), outputs, strict=True)
        return keras.tree.map_structure(lambda tensor: values[id(tensor)], leaving)

    def cut(self, numbers: list[int], count: int) -> list["Part"]:
        """Return `count` parts that run one after another. `numbers` has each call's part."""
        nodes, arriving, leaving = self.graph()
        groups = [
            [node for node, own in zip(nodes, numbers, strict=True) if own == n]
            for n in range(count)
        ]
        parts = []
        for index, group in enumerate(groups[:-1]):
            later = (t for own in groups[index + 1 :] for node in own for t in node.input_tensors)
            needed = set(map(id, (*keras.tree.flatten(leaving), *later)))
            made = [*arriving, *(tensor for node in group for tensor in node.outputs)]
            crossing = [tensor for tensor in made if id(tensor) in needed]
            if any(getattr(tensor, "_keras_mask", None) is not None for tensor in crossing):
                raise UsageError("a Keras mask cannot pass between stages. Pass it as a tensor.")
            parts.append(Part(group, arriving, crossing))
            arriving = crossing
        return [*parts, Part(groups[-1], arriving, leaving)]
