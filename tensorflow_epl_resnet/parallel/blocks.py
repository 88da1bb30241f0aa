"""Which parts of a model gradient checkpointing recomputes."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from common.errors import UsageError
from tensorflow_epl_resnet.parallel.recomputation import replacing_calls


def mark_for_recomputation(layer: Any) -> Any:
    """The type `collection` recomputes the marked layers alone; `auto` adds repeated blocks."""
    layer.is_marked_for_recomputation = True
    return layer


def _is_marked(layer: Any) -> bool:
    return hasattr(layer, "is_marked_for_recomputation")


def _children(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _outermost(layer: Any, is_block: Any) -> list[Any]:
    found = (
        [child] if is_block(child) else _outermost(child, is_block) for child in _children(layer)
    )
    return list({id(block): block for blocks in found for block in blocks}.values())


def nodes_of(model: Any) -> list[Any]:
    """The calls of a functional model, each after those that it depends on."""
    return [n for _, level in sorted(model._nodes_by_depth.items(), reverse=True) for n in level]


def narrow_tensors(model: Any) -> list[Any]:
    """The tensors inside a functional model that alone carry all that comes before them."""
    nodes = nodes_of(model)
    uses = Counter(id(t) for t in (*model.outputs, *(t for n in nodes for t in n.input_tensors)))
    alive = {id(tensor): tensor for tensor in model.inputs}
    cuts: list[Any] = []
    for node in nodes:
        uses.subtract(id(tensor) for tensor in node.input_tensors)
        alive |= {id(tensor): tensor for tensor in node.outputs}
        alive = {key: tensor for key, tensor in alive.items() if uses[key]}
        if len(alive) == 1 and not node.is_input:
            cuts += alive.values()
    return cuts[:-1]


def _in_segments(model: Any) -> Any:
    """A flat functional model as a chain of about sqrt(N) parts."""
    inner = narrow_tensors(model)
    stride = max(1, round(math.sqrt(len(inner))))
    ends = [model.input, *inner[stride - 1 :: stride], model.output]
    return [keras.Model(start, end) for start, end in itertools.pairwise(ends)]


def plan(model: Any, kind: str) -> tuple[list[Any], list[Any]]:
    """The parts that compute the model one after another, and the blocks to recompute."""
    if not kind:
        return [model], []
    if kind == "collection":
        blocks = _outermost(model, _is_marked)
        if not blocks:
            raise UsageError("gradient_checkpoint.type collection needs mark_for_recomputation.")
        return [model], blocks
    counts = Counter(type(layer) for layer in model._flatten_layers(include_self=False))

    def is_repeated(layer: Any) -> bool:
        return bool(_children(layer)) and counts[type(layer)] > 1

    if _outermost(model, is_repeated):
        return [model], _outermost(model, lambda layer: is_repeated(layer) or _is_marked(layer))
    functional = getattr(model, "_functional", model)  # that of a Sequential
    if not hasattr(functional, "_nodes_by_depth") or len(parts := _in_segments(functional)) < 2:
        raise UsageError(f"{model.name} has no repeated blocks. Mark some, and use collection.")
    return parts, parts


def plan_for_stage(model: Any, part: Any, kind: str) -> tuple[list[Any], list[Any]]:
    """Like `plan`, for the part of a model that one stage of a pipeline runs."""
    parts, found = plan(model, kind)
    if parts[1:] and part.trainable_weights:
        calls = len(part.graph().nodes)
        count = round(math.sqrt(calls))
        segments = part.cut([call * count // calls for call in range(calls)], count)
        return segments, segments
    own = set(map(id, part._flatten_layers()))
    return [part], [block for block in found if id(block) in own]


def without_the_small_last(parts: Sequence[Any], blocks: Sequence[Any], inputs: Any) -> list[Any]:
    """Leave out the last blocks while they are smaller, together, than the largest.

    Their activations are freed before that one runs again, so keeping them costs little memory.
    """
    sizes: list[tuple[Any, int]] = []

    def measured(block: Any) -> Any:
        original = block.call

        def call(*args: Any, **kwargs: Any) -> Any:
            outputs = original(*args, **kwargs)
            shapes = [tensor.shape for tensor in keras.tree.flatten(outputs)]
            sizes.append((block, sum(math.prod(side or 1 for side in shape) for shape in shapes)))
            return outputs

        return call

    def forward(x: Any) -> None:
        for part in parts:
            x = part(x, training=True)

    with replacing_calls(blocks, measured):  # traced for the shapes, and never run
        specs = tf.nest.map_structure(tf.TensorSpec.from_tensor, inputs)
        tf.function(forward, autograph=False).get_concrete_function(specs)
    room = max((size for _, size in sizes), default=0)
    while len(sizes) > 1 and (room := room - sizes[-1][1]) > 0:
        sizes.pop()
    return list({id(block): block for block, _ in sizes}.values())
