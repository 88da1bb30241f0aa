"""Gradient checkpointing: a block keeps its input, and runs again in the backward pass."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from common.errors import UsageError


def mark_for_recomputation(layer: Any) -> Any:
    """Add a layer to those that the type `collection` recomputes."""
    layer.is_marked_for_recomputation = True
    return layer


def _children(layer: Any) -> list[Any]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def _outermost(layer: Any, is_block: Any) -> list[Any]:
    found = (
        [child] if is_block(child) else _outermost(child, is_block) for child in _children(layer)
    )
    return list({id(block): block for blocks in found for block in blocks}.values())


def _in_segments(model: Any) -> Any:
    """A flat functional model as a chain of about sqrt(N) parts, cut where one tensor passes."""
    nodes = [n for _, level in sorted(model._nodes_by_depth.items(), reverse=True) for n in level]
    uses = Counter(id(t) for t in (*model.outputs, *(t for n in nodes for t in n.input_tensors)))
    alive = {id(tensor): tensor for tensor in model.inputs}
    cuts: list[Any] = []
    for node in nodes:
        uses.subtract(id(tensor) for tensor in node.input_tensors)
        alive |= {id(tensor): tensor for tensor in node.outputs}
        alive = {key: tensor for key, tensor in alive.items() if uses[key]}
        if len(alive) == 1 and not node.is_input:
            cuts += alive.values()
    inner = cuts[:-1]
    stride = max(1, round(math.sqrt(len(inner))))
    ends = [model.input, *inner[stride - 1 :: stride], model.output]
    return [keras.Model(start, end) for start, end in itertools.pairwise(ends)]


def plan(model: Any, kind: str) -> tuple[list[Any], list[Any]]:
    """The parts that compute the model one after another, and the blocks to recompute."""
    if not kind:
        return [model], []
    if kind == "collection":
        blocks = _outermost(model, lambda layer: hasattr(layer, "is_marked_for_recomputation"))
        if not blocks:
            raise UsageError("gradient_checkpoint.type collection needs mark_for_recomputation.")
        return [model], blocks
    counts = Counter(type(layer) for layer in model._flatten_layers(include_self=False))
    if blocks := _outermost(model, lambda layer: _children(layer) and counts[type(layer)] > 1):
        return [model], blocks
    functional = getattr(model, "_functional", model)  # that of a Sequential
    if not hasattr(functional, "_nodes_by_depth") or len(parts := _in_segments(functional)) < 2:
        raise UsageError(f"{model.name} has no repeated blocks. Mark some, and use collection.")
    return parts, parts[:-1]


@contextmanager
def recomputing(blocks: Sequence[Any]) -> Iterator[None]:
    """Calls of the blocks inside are recomputed when their gradient is taken."""
    for block in blocks:
        block.call = _Recomputed(block)
    try:
        yield
    finally:
        for block in blocks:
            block.call = block.call.original


class _Recomputed:
    """Both passes start from one copy of the state, so BN moves once and dropout drops the same."""

    def __init__(self, block: Any) -> None:
        self.block, self.original, self.is_inside = block, block.call, False
        self.variables = [*block.trainable_variables, *block.non_trainable_variables]
        self.uncast = [v.value for v in self.variables]  # inside a call, AMP would cast them

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_inside:
            return self.original(*args, **kwargs)
        block, result = self.block, []
        new_state: list[tf.Tensor] = []
        kwargs.setdefault("training", block._get_call_context().get_value("training"))
        leaves = keras.tree.flatten((args, kwargs))
        places = [
            i for i, leaf in enumerate(leaves) if tf.is_tensor(leaf) and leaf.dtype.is_floating
        ]
        variables, values = self.variables, [tf.convert_to_tensor(raw) for raw in self.uncast]
        trained = len(block.trainable_variables)

        def run(tensors: Sequence[tf.Tensor]) -> tuple[Any, Any]:
            given = dict(zip(places, tensors, strict=False))
            filled = [given.get(index, leaf) for index, leaf in enumerate(leaves)]
            own_args, own_kwargs = keras.tree.pack_sequence_as((args, kwargs), filled)
            state = zip(variables, [*tensors[len(places) :], *values[trained:]], strict=True)
            self.is_inside = True
            try:
                with keras.StatelessScope(list(state), collect_losses=True) as scope:
                    return block(*own_args, **own_kwargs), scope
            finally:
                self.is_inside = False

        @tf.custom_gradient
        def forward(*tensors: tf.Tensor) -> Any:
            outputs, scope = run(tensors)
            if scope.losses:
                raise UsageError(f"{block.name} adds a loss, so it cannot be recomputed.")
            new_state.extend(scope.get_current_value(v) for v in variables[trained:])
            result.append(outputs)

            def backward(*gradients: tf.Tensor) -> Any:
                # The wait keeps the second pass from running early, or being merged with the first.
                with tf.control_dependencies(gradients):
                    again = [tf.identity(tensor) for tensor in tensors]
                with tf.GradientTape() as tape:
                    tape.watch(again)
                    outputs = keras.tree.flatten(run(again)[0])
                return tape.gradient(outputs, again, list(gradients))

            return keras.tree.flatten(outputs), backward

        outputs = forward(*(leaves[place] for place in places), *values[:trained])
        for variable, value in zip(variables[trained:], new_state, strict=True):
            variable.assign(value)
        return keras.tree.pack_sequence_as(result[0], outputs)
