"""Gradient checkpointing: a block keeps its input, and runs again in the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import tensorflow as tf

from common.errors import UsageError


@contextmanager
def replacing_calls(blocks: Sequence[Any], replacement: Callable[[Any], Any]) -> Iterator[None]:
    originals = [block.call for block in blocks]
    for block in blocks:
        block.call = replacement(block)
    try:
        yield
    finally:
        for block, original in zip(blocks, originals, strict=True):
            block.call = original


def recomputing(blocks: Sequence[Any]) -> AbstractContextManager[None]:
    """Calls of the blocks inside are recomputed when their gradient is taken."""
    return replacing_calls(blocks, _Recomputed)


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
                found = tape.gradient(outputs, again, list(gradients))
                # All of them before the next block starts, or two blocks' activations pile up.
                return tf.tuple(found)

            return keras.tree.flatten(outputs), backward

        outputs = forward(*(leaves[place] for place in places), *values[:trained])
        for variable, value in zip(variables[trained:], new_state, strict=True):
            variable.assign(value)
        return keras.tree.pack_sequence_as(result[0], outputs)
