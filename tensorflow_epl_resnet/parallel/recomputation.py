"""Gradient checkpointing: a block stores its input only, and runs again in the backward pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import tensorflow as tf

from common.errors import UsageError


@contextmanager
def replace_calls(blocks: Sequence[Any], make_call: Callable[[Any], Any]) -> Iterator[None]:
    """Replace each layer's `call` by `make_call(layer)`, until the context ends."""
    original_calls = [block.call for block in blocks]
    for block in blocks:
        block.call = make_call(block)
    try:
        yield
    finally:
        for block, original_call in zip(blocks, original_calls, strict=True):
            block.call = original_call


def recompute(blocks: Sequence[Any]) -> AbstractContextManager[None]:
    """Return a context in which calls of these layers are recomputed for their gradient."""
    return replace_calls(blocks, _RecomputedCall)


class _Arguments:
    """A call's nested arguments, whose floating-point tensors can be taken out and replaced."""

    def __init__(self, args: Any, kwargs: Any) -> None:
        self._structure = (args, kwargs)
        self._leaves = keras.tree.flatten(self._structure)
        self._float_positions = [
            position
            for position, leaf in enumerate(self._leaves)
            if tf.is_tensor(leaf) and leaf.dtype.is_floating
        ]
        self.float_tensors = [self._leaves[position] for position in self._float_positions]

    def replace_float_tensors(self, tensors: Sequence[tf.Tensor]) -> Any:
        """Return `args` and `kwargs` with these tensors in the places of `float_tensors`."""
        leaves = list(self._leaves)
        for position, tensor in zip(self._float_positions, tensors, strict=True):
            leaves[position] = tensor
        return keras.tree.pack_sequence_as(self._structure, leaves)


class _RecomputedCall:
    """Stands in for a block's `call`, with a gradient that runs the block again.

    Both passes run in a `keras.StatelessScope`, from one snapshot of the block's state (its
    non-trainable variables), and only the first pass's new state is stored. So batch
    normalisation's statistics move once, and dropout drops the same units in both passes.
    """

    def __init__(self, block: Any) -> None:
        self._block = block
        self._original_call = block.call
        self._is_running = False
        self._weights = list(block.trainable_variables)
        self._state = list(block.non_trainable_variables)
        # TensorFlow's variables are taken now, since inside a call AMP would cast them.
        self._raw_weights = [variable.value for variable in self._weights]
        self._raw_state = [variable.value for variable in self._state]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the block and return its outputs. Its new state is kept, but no activations."""
        if self._is_running:  # `_run_stateless` calls the block, which leads back here
            return self._original_call(*args, **kwargs)
        # Keras's call context is gone by the time of the second pass.
        kwargs.setdefault("training", self._block._get_call_context().get_value("training"))
        arguments = _Arguments(args, kwargs)
        weight_values = [tf.convert_to_tensor(variable) for variable in self._raw_weights]
        state_values = [tf.convert_to_tensor(variable) for variable in self._raw_state]
        output_structure = None
        new_state_values: list[tf.Tensor] = []

        @tf.custom_gradient
        def forward(*inputs_and_weights: tf.Tensor) -> Any:
            """Return the block's outputs as a flat list, and the function for their gradient."""
            nonlocal output_structure
            outputs, scope = self._run_stateless(arguments, inputs_and_weights, state_values)
            if scope.losses:
                raise UsageError(f"{self._block.name} adds a loss, so it cannot be recomputed.")
            new_state_values.extend(scope.get_current_value(variable) for variable in self._state)
            output_structure = outputs

            def backward(*output_gradients: tf.Tensor) -> Any:
                """Run the block again, and return the gradients of its inputs and weights."""
                # The wait keeps the second pass from running early, or being merged with the first.
                with tf.control_dependencies(output_gradients):
                    sources = [tf.identity(tensor) for tensor in inputs_and_weights]
                with tf.GradientTape() as tape:
                    tape.watch(sources)
                    recomputed, _ = self._run_stateless(arguments, sources, state_values)
                targets = keras.tree.flatten(recomputed)
                gradients = tape.gradient(targets, sources, list(output_gradients))
                # Finish all before the next block starts, or two blocks' activations pile up.
                return tf.tuple(gradients)

            return keras.tree.flatten(outputs), backward

        flat_outputs = forward(*arguments.float_tensors, *weight_values)
        for variable, value in zip(self._state, new_state_values, strict=True):
            variable.assign(value)
        return keras.tree.pack_sequence_as(output_structure, flat_outputs)

    def _run_stateless(
        self,
        arguments: _Arguments,
        inputs_and_weights: Sequence[tf.Tensor],
        state_values: Sequence[tf.Tensor],
    ) -> tuple[Any, Any]:
        """Run the block on these values. Return its outputs, and the scope with its new state.

        `inputs_and_weights` has values for the floating-point tensors of `arguments`, and after
        them for the block's trainable variables. The variables themselves do not change.
        """
        input_count = len(arguments.float_tensors)
        args, kwargs = arguments.replace_float_tensors(inputs_and_weights[:input_count])
        value_of_variable = [
            *zip(self._weights, inputs_and_weights[input_count:], strict=True),
            *zip(self._state, state_values, strict=True),
        ]
        self._is_running = True
        try:
            with keras.StatelessScope(value_of_variable, collect_losses=True) as scope:
                return self._block(*args, **kwargs), scope
        finally:
            self._is_running = False
