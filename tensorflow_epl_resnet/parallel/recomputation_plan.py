"""Choosing the blocks that gradient checkpointing recomputes. A block is any layer or model."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from common.errors import UsageError
from tensorflow_epl_resnet.parallel import keras_graph
from tensorflow_epl_resnet.parallel.recomputation import replace_calls


class RecomputationPlan(NamedTuple):
    segments: list[Any]  # called one after another, they compute the model
    blocks: list[Any]  # the layers whose activations are recomputed


class _BlockCall(NamedTuple):
    block: Any
    output_size: int  # in elements


def mark_for_recomputation(layer: Any) -> Any:
    """Mark a layer for gradient checkpointing, and return it.

    The type `collection` recomputes the marked layers alone; `auto` adds repeated blocks.
    """
    layer.is_marked_for_recomputation = True
    return layer


def plan_for_model(model: Any, checkpoint_type: str) -> RecomputationPlan:
    """Choose the blocks to recompute. `checkpoint_type` is "collection", "auto", or "" for none.

    `auto` takes the layers that have sublayers and whose class occurs more than once, such as a
    ResNet's units. A model without any is cut into segments, and each of those is a block.
    """
    if not checkpoint_type:
        return RecomputationPlan(segments=[model], blocks=[])
    if checkpoint_type == "collection":
        blocks = _find_outermost(model, _is_marked)
        if not blocks:
            raise UsageError("gradient_checkpoint.type collection needs mark_for_recomputation.")
        return RecomputationPlan(segments=[model], blocks=blocks)

    class_counts = Counter(type(layer) for layer in model._flatten_layers(include_self=False))

    def is_repeated(layer: Any) -> bool:
        return bool(_list_sublayers(layer)) and class_counts[type(layer)] > 1

    if _find_outermost(model, is_repeated):
        blocks = _find_outermost(model, lambda layer: is_repeated(layer) or _is_marked(layer))
        return RecomputationPlan(segments=[model], blocks=blocks)

    functional = keras_graph.find_functional_model(model)
    segments = [] if functional is None else _cut_into_segments(functional)
    if len(segments) < 2:
        raise UsageError(f"{model.name} has no repeated blocks. Mark some, and use collection.")
    return RecomputationPlan(segments=segments, blocks=segments)


def plan_for_stage(model: Any, stage: Any, checkpoint_type: str) -> RecomputationPlan:
    """Like `plan_for_model`, for the part of the model that one stage of a pipeline runs.

    If the model has no blocks of its own and is cut into segments, the stage's N nodes (calls of
    layers) are cut into about sqrt(N) segments.
    """
    model_plan = plan_for_model(model, checkpoint_type)
    if len(model_plan.segments) > 1 and stage.trainable_weights:
        # The model's segments may cross the stage's borders, so cut the stage itself.
        node_count = len(stage.graph().nodes)
        segment_count = round(math.sqrt(node_count))
        segment_of_node = [index * segment_count // node_count for index in range(node_count)]
        segments = stage.cut(segment_of_node, segment_count)
        return RecomputationPlan(segments=segments, blocks=segments)
    stage_layer_ids = {id(layer) for layer in stage._flatten_layers()}
    blocks = [block for block in model_plan.blocks if id(block) in stage_layer_ids]
    return RecomputationPlan(segments=[stage], blocks=blocks)


def drop_small_last_blocks(plan: RecomputationPlan, inputs: Any) -> list[Any]:
    """Return the plan's blocks, less some at the end that are not worth recomputing.

    Blocks are dropped from the end while their outputs together are smaller than the largest
    block's. The backward pass frees their activations before it recomputes the largest block. So
    storing them hardly raises the peak of memory, and it saves running them twice.
    """
    calls = _measure_block_calls(plan, inputs)
    room = max((call.output_size for call in calls), default=0)
    while len(calls) > 1 and calls[-1].output_size < room:
        room -= calls.pop().output_size
    return _drop_duplicates([call.block for call in calls])


def _measure_block_calls(plan: RecomputationPlan, inputs: Any) -> list[_BlockCall]:
    """Return the blocks' calls in the order of the forward pass, which is traced but not run."""
    calls = []

    def make_measuring_call(block: Any) -> Callable[..., Any]:
        original_call = block.call

        def call(*args: Any, **kwargs: Any) -> Any:
            outputs = original_call(*args, **kwargs)
            size = sum(_count_elements(tensor) for tensor in keras.tree.flatten(outputs))
            calls.append(_BlockCall(block, size))
            return outputs

        return call

    def forward(x: Any) -> None:
        for segment in plan.segments:
            x = segment(x, training=True)

    with replace_calls(plan.blocks, make_measuring_call):
        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, inputs)
        tf.function(forward, autograph=False).get_concrete_function(specs)
    return calls


def _count_elements(tensor: tf.Tensor) -> int:
    """Count a tensor's elements, taking a dimension of unknown length for 1."""
    return math.prod(length or 1 for length in tensor.shape)


def _is_marked(layer: Any) -> bool:
    return hasattr(layer, "is_marked_for_recomputation")


def _list_sublayers(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _drop_duplicates(layers: Sequence[Any]) -> list[Any]:
    return list({id(layer): layer for layer in layers}.values())


def _find_outermost(layer: Any, is_block: Callable[[Any], bool]) -> list[Any]:
    """Return the blocks inside a layer that are not inside another block."""
    blocks = []
    for sublayer in _list_sublayers(layer):
        if is_block(sublayer):
            blocks.append(sublayer)
        else:
            blocks.extend(_find_outermost(sublayer, is_block))
    return _drop_duplicates(blocks)


def _cut_into_segments(model: Any) -> list[Any]:
    """Cut a functional model into consecutive models, which together compute the same.

    It can be cut at any of N tensors that no skip connection passes. About sqrt(N) of them, evenly
    spaced, are used, since that needs the least memory.
    """
    cut_tensors = keras_graph.find_cut_tensors(model)
    stride = max(1, round(math.sqrt(len(cut_tensors))))
    # Every `stride`-th of the tensors is a border between two segments.
    borders = [model.input, *cut_tensors[stride - 1 :: stride], model.output]
    return [keras.Model(start, end) for start, end in itertools.pairwise(borders)]
