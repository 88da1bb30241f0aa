"""SLB's cells: convolutions whose weights are searched among a few levels, and 8-bit rounding.

The levels are the 2^bits values from -1 to 1 that a weight may take. During the search, training
uses a *soft* weight, a softmax-weighted mean of the levels, and evaluation the *hard* weight, the
most probable level. The softmax's inputs are multiplied by the temperature, so a rising
temperature draws the two together.

A cell's `bprop` is its own gradient. MindSpore passes it the inputs of `construct`, its result
`out`, and the loss's gradient `dout` with respect to that result.
"""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from numpy.typing import NDArray

from mindspore_slb.packed.levels import count_bits, list_levels
from mindspore_slb.packed.structure import ACTIVATION_STEPS, SMALLEST_ACTIVATION_STEP

_INITIAL_ACTIVATION_BOUND = 6  # as in Golden Stick
_UNREACHABLE_INDEX = 2.0**60  # a bound of the clamp that clips nothing


def _create_buffer(value: float) -> Parameter:
    """Return a parameter of one number, which is saved with the network but not trained."""
    return Parameter(Tensor([value], ms.float32), requires_grad=False)


class _MeanOfLevels(nn.Cell):
    """From scores [N, levels] to weights [1, N], the means under softmax(temperature x scores).

    Sums and broadcasts over the level axis are written as matrix products, which on a CPU are
    many times faster. The gradient keeps one array of the scores' size where autodiff keeps three.
    """

    def __init__(self, bits: int) -> None:
        super().__init__()
        levels = list_levels(bits)
        self.levels = Tensor(levels[None])
        self.levels_and_minus_one = Tensor(np.stack([levels, -np.ones_like(levels)]))
        self.softmax = ops.Softmax(-1)
        self.times_transposed = ops.MatMul(transpose_b=True)
        self.transposed_times = ops.MatMul(transpose_a=True)

    def construct(self, scores: Tensor, temperature: Tensor) -> Any:
        """Return the weights, and the probabilities, which only `bprop` needs."""
        probabilities = self.softmax(scores * temperature)
        weights = self.times_transposed(self.levels, probabilities)
        return weights, probabilities

    def bprop(self, scores: Tensor, temperature: Tensor, out: Any, dout: Any) -> Any:
        """Return the gradients of the scores and of the temperature, which is not trained.

        The softmax gives d weight / d score = temperature x probability x (level - weight).
        The chain rule multiplies that by the loss's gradient with respect to the weight.
        """
        weights, probabilities = out
        weights_gradient = dout[0]  # [1, N]; the loss does not use the probabilities
        upstream = weights_gradient * temperature
        # [2, N] transposed times [2, levels] is upstream x level - upstream x weight.
        factors = ops.concat((upstream, upstream * weights))
        scaled_differences = self.transposed_times(factors, self.levels_and_minus_one)
        return probabilities * scaled_differences, ops.zeros_like(temperature)


class _MeanOfTwoLevels(nn.Cell):
    """`_MeanOfLevels` for one bit, in closed form: tanh(temperature x (score 1 - score 0) / 2)."""

    def __init__(self) -> None:
        super().__init__()
        self.half_difference = Tensor([[-0.5, 0.5]], ms.float32)
        self.times_transposed = ops.MatMul(transpose_b=True)
        self.transposed_times = ops.MatMul(transpose_a=True)

    def construct(self, scores: Tensor, temperature: Tensor) -> Any:
        """Return the soft weights [1, N] of scores [N, 2], in a tuple as `_MeanOfLevels` does."""
        weights = ops.tanh(self.times_transposed(self.half_difference * temperature, scores))
        return (weights,)

    def bprop(self, scores: Tensor, temperature: Tensor, out: Any, dout: Any) -> Any:
        """Return the gradient of the scores, [N, 2], and a zero one for the temperature."""
        weights = out[0]
        weights_gradient = dout[0]
        # The slope of tanh is 1 - tanh^2.
        through_tanh = weights_gradient - weights_gradient * weights * weights
        gradient = self.transposed_times(through_tanh, self.half_difference * temperature)
        return gradient, ops.zeros_like(temperature)


class _BetweenLevels(nn.Cell):
    """From latent numbers, which are fractional indices of levels, to soft weights.

    With the scores -(latent - index)^2 / 2, the two nearest levels hold nearly all of the softmax,
    which is then a sigmoid.
    """

    def __init__(self, bits: int) -> None:
        super().__init__()
        # A latent number lies between a lower level and the next, so the top level is never the
        # lower.
        self.last_lower_index = 2.0**bits - 2
        self.level_spacing = 2 / (2**bits - 1)

    def construct(self, latent: Tensor, temperature: Tensor) -> Any:
        """Return the weights, and the upper level's probability, which only `bprop` needs."""
        lower_index = 0.0  # with one bit, there is no other
        if self.last_lower_index > 0:
            lower_index = ops.floor(latent).clamp(0.0, self.last_lower_index)
        upper_probability = ops.sigmoid((latent - lower_index - 0.5) * temperature)
        # The expected index, on the levels' scale from -1 to 1.
        weights = (lower_index + upper_probability) * self.level_spacing - 1
        return weights, upper_probability

    def bprop(self, latent: Tensor, temperature: Tensor, out: Any, dout: Any) -> Any:
        """Return the gradients of the latent numbers and of the temperature, which is not trained.

        A weight depends on its latent number only through the upper level's probability, a sigmoid.
        """
        probability = out[1]  # of the upper level
        weights_gradient = dout[0]
        sigmoid_slope = probability - probability * probability
        slope = sigmoid_slope * (temperature * self.level_spacing)
        return weights_gradient * slope, ops.zeros_like(temperature)


class _RoundStraightThrough(nn.Cell):
    """Rounds to multiples of `step`, and passes the gradient through unchanged."""

    def __init__(self) -> None:
        super().__init__()
        self.round = ops.Rint()

    def construct(self, x: Tensor, step: Tensor) -> Any:
        return self.round(x * (1 / step)) * step

    def bprop(self, x: Tensor, step: Tensor, out: Tensor, dout: Tensor) -> Any:
        return dout, ops.zeros_like(step)


class ActivationQuantiser(nn.Cell):
    """Rounds to 256 values that span the last training batch and include zero.

    MindSpore's own fake quantisation has no CPU kernel. `active` is 0 or 1. While it is 0, the grid
    is too fine and too wide to change a value, which spares the compiled graph a branch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.minimum = _create_buffer(-_INITIAL_ACTIVATION_BOUND)
        self.maximum = _create_buffer(_INITIAL_ACTIVATION_BOUND)
        self.active = _create_buffer(0)
        self.round = _RoundStraightThrough()
        self.one = Tensor([1], ms.float32)

    def construct(self, x: Tensor) -> Any:
        if self.training:
            return self._measure_and_round(x)
        return self._round_and_clip(x)

    def _measure_and_round(self, x: Tensor) -> Any:
        """Store the range of the batch `x`, and return `x` rounded to 256 values that span it.

        No clipping is needed, since the batch lies within its own range.
        """
        low, high = ops.aminmax(ops.stop_gradient(x).reshape(-1), keepdims=True)
        low = -ops.relu(-low)  # at most zero
        high = ops.relu(high)  # at least zero
        ops.assign(self.minimum, low)
        ops.assign(self.maximum, high)
        return self.round(x, self._compute_step(low, high))

    def _round_and_clip(self, x: Tensor) -> Any:
        """Return `x` clipped to the stored range, and rounded to the 256 values that span it.

        It uses floor and a division, since MindSpore writes neither Round nor Reciprocal to ONNX.
        While the quantiser is not active, `margin` moves the bounds so far out that nothing is
        clipped.
        """
        step = self._compute_step(self.minimum, self.maximum)
        lowest_index = ops.floor(self.minimum / step + 0.5)
        margin = (1 - self.active) * _UNREACHABLE_INDEX  # zero once the quantiser is active
        index = ops.floor(x * (self.one / step) + 0.5)
        # On a CPU, bounds with an axis make the clamp 15 times slower.
        lower_bound = (lowest_index - margin).squeeze(0)
        upper_bound = (lowest_index + ACTIVATION_STEPS + margin).squeeze(0)
        return ops.clamp(index, lower_bound, upper_bound) * step

    def _compute_step(self, low: Tensor, high: Tensor) -> Any:
        """Return the distance between the grid's values, which is tiny while it is not active."""
        return self.active * (high - low) / ACTIVATION_STEPS + SMALLEST_ACTIVATION_STEP


class FixedConv2d(nn.Cell):
    """A convolution whose `weight` is given and not trained. It takes its form from `conv`."""

    def __init__(self, conv: nn.Conv2d, *, quantises_activations: bool) -> None:
        super().__init__()
        self.convolve = conv.conv2d
        self.bias = conv.bias
        self.weight = Parameter(ops.zeros(conv.weight.shape), requires_grad=False)
        self.input_range = ActivationQuantiser() if quantises_activations else None
        self.output_range = ActivationQuantiser() if quantises_activations else None

    def select_weight(self) -> Any:
        """Return the weight that `construct` convolves with."""
        return self.weight

    def construct(self, x: Tensor) -> Any:
        if self.input_range is not None:
            x = self.input_range(x)
        x = self.convolve(x, self.select_weight())
        if self.bias is not None:
            x = ops.bias_add(x, self.bias)
        if self.output_range is not None:
            x = self.output_range(x)
        return x


class SearchingConv2d(FixedConv2d):
    """Trains on soft weights and evaluates hard ones, until its search has ended."""

    level_count: int
    levels: Tensor
    has_ended: bool

    def __init__(self, conv: nn.Conv2d, bits: int, *, quantises_activations: bool) -> None:
        super().__init__(conv, quantises_activations=quantises_activations)
        self.level_count = 2**bits
        self.levels = Tensor(list_levels(bits))
        self.has_ended = False

    def select_weight(self) -> Any:
        if self.has_ended:
            return self.weight
        if self.training:
            return self.compute_soft_weight()
        return self.compute_hard_weight()

    def get_search_parameter(self) -> Parameter:
        """Return the parameter that the search trains in place of the weight."""
        raise NotImplementedError

    def encode_indices(self, indices: NDArray[Any]) -> NDArray[Any]:
        """Return the search parameter's values that put each weight at the level of its index."""
        raise NotImplementedError

    def compute_soft_weight(self) -> Any:
        """Return the kernel that training uses, whose values lie between the levels."""
        raise NotImplementedError

    def compute_hard_weight(self) -> Any:
        """Return the kernel with each value at its most probable level."""
        raise NotImplementedError


class SlbConv2d(SearchingConv2d):
    """Trains `scores`, one for each level of each weight: [out, in / groups, kh, kw, levels]."""

    def __init__(
        self, conv: nn.Conv2d, scores: NDArray[Any], *, quantises_activations: bool
    ) -> None:
        bits = count_bits(scores.shape[-1])
        super().__init__(conv, bits, quantises_activations=quantises_activations)
        self.scores = Parameter(Tensor(scores))
        self.temperature = _create_buffer(1)
        self.mean_of_levels = _MeanOfTwoLevels() if bits == 1 else _MeanOfLevels(bits)

    def get_search_parameter(self) -> Parameter:
        return self.scores

    def encode_indices(self, indices: NDArray[Any]) -> NDArray[Any]:
        """Return scores that fall with the square of a level's distance from each index."""
        distances = indices[..., None] - np.arange(self.level_count, dtype=np.float32)
        return np.asarray(distances**2 / -2)

    def compute_soft_weight(self) -> Any:
        flat_scores = self.scores.reshape(-1, self.level_count)
        # The cell returns a tuple, whose first item is the weights.
        flat_weights = self.mean_of_levels(flat_scores, self.temperature)[0]
        return flat_weights.reshape(self.weight.shape)

    def compute_hard_weight(self) -> Any:
        best_indices = ops.argmax(self.scores.reshape(-1, self.level_count), -1)
        return ops.gather(self.levels, best_indices, 0).reshape(self.weight.shape)


class LatentConv2d(SearchingConv2d):
    """Trains one number for each weight, its place among the levels: 0 is the lowest, 1 the next.

    The paper learns every score. This form is not in it; its cost does not grow with the bits.
    """

    def __init__(
        self, conv: nn.Conv2d, bits: int, latent: NDArray[Any], *, quantises_activations: bool
    ) -> None:
        super().__init__(conv, bits, quantises_activations=quantises_activations)
        self.latent = Parameter(Tensor(latent))
        self.temperature = _create_buffer(1)
        self.between_levels = _BetweenLevels(bits)

    def get_search_parameter(self) -> Parameter:
        return self.latent

    def encode_indices(self, indices: NDArray[Any]) -> NDArray[Any]:
        return indices

    def compute_soft_weight(self) -> Any:
        # On a CPU, a factor with an axis is many times slower.
        temperature = self.temperature.squeeze(0)
        # The cell returns a tuple, whose first item is the weights.
        return self.between_levels(self.latent, temperature)[0]

    def compute_hard_weight(self) -> Any:
        nearest_indices = ops.floor(self.latent + 0.5).clamp(0.0, self.level_count - 1.0)
        return ops.gather(self.levels, nearest_indices.astype(ms.int32), 0)
