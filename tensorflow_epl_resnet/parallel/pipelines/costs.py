"""What a training step costs in each part of a model, estimated alike on every worker."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

# In multiplications, for one example: a value that an operation passes through memory, and a
# weight, whose gradient is summed and applied.
_A_VALUE, _A_WEIGHT = 12, 3
_UNKNOWN_SIDE = 64


def _of_operation(operation: tf.Operation) -> int:
    if not operation.outputs or operation.type in ("Placeholder", "Identity", "Reshape", "Const"):
        return 0
    size = operation.outputs[0].shape.num_elements() or 0
    if operation.type in ("Conv2D", "Conv3D"):
        return int(size * (_A_VALUE + math.prod(operation.inputs[1].shape[:-1])))
    if operation.type == "DepthwiseConv2dNative":
        return int(size * (_A_VALUE + math.prod(operation.inputs[1].shape[:2])))
    if "MatMul" in operation.type:
        return int(size * (_A_VALUE + (operation.inputs[0].shape[-1] or 1)))
    return 0 if operation.type == "ReadVariableOp" else int(size * _A_VALUE)


def of_weights(layer: Any) -> int:
    return _A_WEIGHT * sum(math.prod(v.shape) for v in getattr(layer, "trainable_weights", ()))


def of_node(node: Any) -> int:
    """The cost of one call in a functional model."""

    def call(tensors: list[tf.Tensor]) -> None:
        args, kwargs = node.arguments.fill_in(
            dict(zip(map(id, node.input_tensors), tensors, strict=True))
        )
        node.operation(*args, **kwargs)

    specs = [
        tf.TensorSpec(
            [1, *(side or _UNKNOWN_SIDE for side in one.shape[1:])][: len(one.shape)], one.dtype
        )
        for one in node.input_tensors
    ]
    graph = tf.function(call, autograph=False).get_concrete_function(specs).graph
    return sum(map(_of_operation, graph.get_operations())) + of_weights(node.operation)


def balanced(costs: Sequence[float], count: int) -> list[int]:
    """Return a stage for each of consecutive parts, so that the slowest stage is the fastest."""
    ends = np.concatenate([[0], np.cumsum(costs)])
    # best[end]: for the parts before `end`, the largest stage's cost and each later stage's start
    best: dict[int, tuple[float, list[int]]] = {end: (ends[end], []) for end in range(1, len(ends))}
    for stage in range(1, count):
        best = {
            end: min(
                (max(best[start][0], ends[end] - ends[start]), [*best[start][1], start])
                for start in range(stage, end)
            )
            for end in range(stage + 1, len(ends))
        }
    return list(np.searchsorted(best[len(costs)][1], range(len(costs)), side="right").tolist())
