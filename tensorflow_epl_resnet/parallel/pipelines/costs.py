"""What a training step costs in each part of a model, and the cut that balances those costs.

Costs are in multiplications for one example. They are estimated from shapes and not timed, so
that every worker arrives at the same cut.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

_COST_PER_OUTPUT = 12  # of passing one value through memory
_COST_PER_WEIGHT = 3  # of summing and applying its gradient
_ASSUMED_LENGTH = 64  # of a dimension that the model leaves open
_FREE_OPERATIONS = ("Placeholder", "Identity", "Reshape", "Const", "ReadVariableOp")


class _Cut(NamedTuple):
    """A way to divide parts into stages. Of two, the one that compares as smaller is better."""

    slowest_stage_cost: float
    stage_starts: list[int]  # the index of the first part of each stage after the first


def estimate_weight_cost(layer: Any) -> int:
    """Return the cost of updating a layer's weights; 0 for anything that has none."""
    weights = getattr(layer, "trainable_weights", ())
    return _COST_PER_WEIGHT * sum(math.prod(weight.shape) for weight in weights)


def estimate_node_cost(node: Any) -> int:
    """Return the cost of one call in a functional model, by tracing it on one example."""

    def call(tensors: list[tf.Tensor]) -> None:
        # Keras's `fill_in` gives the call's arguments, with these in place of the symbolic tensors.
        value_by_id = dict(zip(map(id, node.input_tensors), tensors, strict=True))
        args, kwargs = node.arguments.fill_in(value_by_id)
        node.operation(*args, **kwargs)

    specs = [_make_spec_for_one_example(tensor) for tensor in node.input_tensors]
    graph = tf.function(call, autograph=False).get_concrete_function(specs).graph
    compute_cost = sum(_estimate_operation_cost(operation) for operation in graph.get_operations())
    return compute_cost + estimate_weight_cost(node.operation)


def balance_stages(costs: Sequence[float], stage_count: int) -> list[int]:
    """Return the stage of each of consecutive parts, such that the slowest stage is the fastest.

    This is dynamic programming. `best[end]` is the best cut of the first `end` parts into the
    stages so far. Each round adds one stage, and tries every start for it.
    """
    part_count = len(costs)
    cost_before = np.concatenate([[0], np.cumsum(costs)])
    best = {end: _Cut(cost_before[end], []) for end in range(1, part_count + 1)}
    for earlier_stages in range(1, stage_count):
        best_with_new_stage = {}
        for end in range(earlier_stages + 1, part_count + 1):
            candidates = []
            for start in range(earlier_stages, end):
                new_stage_cost = cost_before[end] - cost_before[start]
                slowest = max(best[start].slowest_stage_cost, new_stage_cost)
                candidates.append(_Cut(slowest, [*best[start].stage_starts, start]))
            best_with_new_stage[end] = min(candidates)
        best = best_with_new_stage
    # A part's stage is the number of later stages that start at it or before it.
    stage_of_part = np.searchsorted(best[part_count].stage_starts, range(part_count), side="right")
    return [int(stage) for stage in stage_of_part]


def _make_spec_for_one_example(tensor: Any) -> tf.TensorSpec:
    """Return the spec of a symbolic tensor with a batch of 1, and with no length left open."""
    if len(tensor.shape) == 0:
        return tf.TensorSpec([], tensor.dtype)
    example_shape = [length or _ASSUMED_LENGTH for length in tensor.shape[1:]]
    return tf.TensorSpec([1, *example_shape], tensor.dtype)


def _estimate_operation_cost(operation: tf.Operation) -> int:
    """Return an operation's multiplications, plus a fixed cost for each value that it outputs."""
    if not operation.outputs or operation.type in _FREE_OPERATIONS:
        return 0
    if operation.type in ("Conv2D", "Conv3D"):
        kernel_shape = operation.inputs[1].shape
        products_per_output = math.prod(kernel_shape[:-1])  # all but the output channels
    elif operation.type == "DepthwiseConv2dNative":
        kernel_shape = operation.inputs[1].shape
        products_per_output = math.prod(kernel_shape[:2])  # height and width
    elif "MatMul" in operation.type:
        products_per_output = operation.inputs[0].shape[-1] or 1
    else:
        products_per_output = 0
    output_count = operation.outputs[0].shape.num_elements() or 0
    return int(output_count * (_COST_PER_OUTPUT + products_per_output))
