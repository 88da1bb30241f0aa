"""SLB's cells: convolutions whose weights are searched among a few levels, and 8-bit rounding."""

from typing import Any

import mindspore as ms
import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from numpy.typing import NDArray

from mindspore_slb.modeling.quant_types import levels


def _state(value: float) -> Parameter:
    return Parameter(Tensor([value], ms.float32), requires_grad=False)


class _MeanOfLevels(nn.Cell):
    """From scores [N, levels] to weights [1, N], the means under softmax(T x scores).

    Sums and broadcasts over the level axis are written as matrix products, which on a CPU are
    many times faster. The gradient keeps one array of the scores' size where autodiff keeps three.
    """

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.levels = Tensor(levels(bits)[None])
        self.levels_and_minus_one = Tensor(np.stack([levels(bits), -np.ones(2**bits, np.float32)]))
        self.softmax = ops.Softmax(-1)
        self.times_transposed = ops.MatMul(transpose_b=True)
        self.transposed_times = ops.MatMul(transpose_a=True)

    def construct(self, scores: Tensor, temperature: Tensor) -> Any:
        shares = self.softmax(scores * temperature)
        return self.times_transposed(self.levels, shares), shares

    def bprop(self, scores: Tensor, temperature: Tensor, out: Any, dout: Any) -> Any:
        # d weight / d score = T x share x (level - weight)
        weights, shares = out
        pull = dout[0] * temperature
        gaps = self.transposed_times(ops.concat((pull, pull * weights)), self.levels_and_minus_one)
        return shares * gaps, ops.zeros_like(temperature)


class _MeanOfTwoLevels(nn.Cell):
    """`_MeanOfLevels` for one bit, in closed form: tanh(T x (second score - first) / 2)."""

    def __init__(self) -> None:
        super().__init__()
        self.half_difference = Tensor([[-0.5, 0.5]], ms.float32)
        self.times_transposed = ops.MatMul(transpose_b=True)
        self.transposed_times = ops.MatMul(transpose_a=True)

    def construct(self, scores: Tensor, temperature: Tensor) -> Any:
        return (ops.tanh(self.times_transposed(self.half_difference * temperature, scores)),)

    def bprop(self, scores: Tensor, temperature: Tensor, out: Any, dout: Any) -> Any:
        pull = dout[0] - dout[0] * out[0] * out[0]
        gradient = self.transposed_times(pull, self.half_difference * temperature)
        return gradient, ops.zeros_like(temperature)


class _BetweenLevels(nn.Cell):
    """From latent numbers to weights. With the scores -(latent - index)^2 / 2, the two nearest
    levels hold nearly all of the softmax, which is then a sigmoid.
    """

    def __init__(self, bits: int) -> None:
        super().__init__()
        self.last, self.gap = 2.0**bits - 2, 2 / (2**bits - 1)

    def construct(self, latent: Tensor, temperature: Tensor) -> Any:
        low = ops.floor(latent).clamp(0.0, self.last) if self.last else 0.0
        share = ops.sigmoid((latent - low - 0.5) * temperature)
        return (low + share) * self.gap - 1, share

    def bprop(self, latent: Tensor, temperature: Tensor, out: Any, dout: Any) -> Any:
        slope = (out[1] - out[1] * out[1]) * (temperature * self.gap)
        return dout[0] * slope, ops.zeros_like(temperature)


class _RoundStraightThrough(nn.Cell):
    def __init__(self) -> None:
        super().__init__()
        self.round = ops.Rint()

    def construct(self, x: Tensor, step: Tensor) -> Any:
        return self.round(x * (1 / step)) * step

    def bprop(self, x: Tensor, step: Tensor, out: Tensor, dout: Tensor) -> Any:
        return dout, ops.zeros_like(step)


class ActivationQuantiser(nn.Cell):
    """Rounds to 256 values that span the last training batch and include zero.

    MindSpore's own fake quantisation has no CPU kernel. Until `active` is set the grid is too
    fine and too wide to change a value, which spares the graph a branch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.minimum, self.maximum, self.active = _state(-6), _state(6), _state(0)
        self.round, self.one = _RoundStraightThrough(), Tensor([1], ms.float32)

    def construct(self, x: Tensor) -> Any:
        if self.training:
            low, high = ops.aminmax(ops.stop_gradient(x).reshape(-1), keepdims=True)
            low, high = -ops.relu(-low), ops.relu(high)
            ops.assign(self.minimum, low)
            ops.assign(self.maximum, high)
            return self.round(x, self._step(low, high))  # its own range clips nothing
        # Of these operators, since MindSpore can write neither Round nor Reciprocal to ONNX.
        step = self._step(self.minimum, self.maximum)
        lowest, margin = ops.floor(self.minimum / step + 0.5), (1 - self.active) * 2.0**60
        index = ops.floor(x * (self.one / step) + 0.5)
        # On a CPU, bounds with an axis make the clamp 15 times slower.
        bounds = (lowest - margin).squeeze(0), (lowest + 255 + margin).squeeze(0)
        return ops.clamp(index, *bounds) * step

    def _step(self, low: Tensor, high: Tensor) -> Any:
        return self.active * (high - low) / 255 + 2.0**-40


class FixedConv2d(nn.Cell):
    """A convolution whose `weight` is given and not trained."""

    def __init__(self, conv: nn.Conv2d, quantises_activations: bool) -> None:
        super().__init__()
        self.convolve, self.bias = conv.conv2d, conv.bias
        self.weight = Parameter(ops.zeros(conv.weight.shape), requires_grad=False)
        self.input_range = ActivationQuantiser() if quantises_activations else None
        self.output_range = ActivationQuantiser() if quantises_activations else None

    def current_weight(self) -> Any:
        return self.weight

    def construct(self, x: Tensor) -> Any:
        if self.input_range is not None:
            x = self.input_range(x)
        x = self.convolve(x, self.current_weight())
        if self.bias is not None:
            x = ops.bias_add(x, self.bias)
        if self.output_range is not None:
            x = self.output_range(x)
        return x


class SearchingConv2d(FixedConv2d):
    """Trains on soft weights and evaluates hard ones, until its search has ended."""

    count: int
    levels: Tensor
    has_ended: bool

    def __init__(self, conv: nn.Conv2d, quantises_activations: bool, bits: int) -> None:
        super().__init__(conv, quantises_activations)
        self.count, self.levels, self.has_ended = 2**bits, Tensor(levels(bits)), False

    def current_weight(self) -> Any:
        if self.has_ended:
            return self.weight
        if self.training:
            return self.soft_weight()
        return self.hard_weight()


class SlbConv2d(SearchingConv2d):
    """Trains `scores`, one for each level of each weight: [out, in / groups, kh, kw, levels]."""

    def __init__(self, conv: nn.Conv2d, quantises_activations: bool, scores: NDArray[Any]) -> None:
        bits = scores.shape[-1].bit_length() - 1
        super().__init__(conv, quantises_activations, bits)
        self.scores, self.temperature = Parameter(Tensor(scores)), _state(1)
        self.mean = _MeanOfTwoLevels() if bits == 1 else _MeanOfLevels(bits)

    def searched(self) -> Parameter:
        return self.scores

    def state_at(self, indices: NDArray[Any]) -> NDArray[Any]:
        """Return the scores of weights that start at these indices of levels."""
        distances = indices[..., None] - np.arange(self.count, dtype=np.float32)
        return np.asarray(distances**2 / -2)

    def soft_weight(self) -> Any:
        flat = self.scores.reshape(-1, self.count)
        return self.mean(flat, self.temperature)[0].reshape(self.weight.shape)

    def hard_weight(self) -> Any:
        best = ops.argmax(self.scores.reshape(-1, self.count), -1)
        return ops.gather(self.levels, best, 0).reshape(self.weight.shape)


class LatentConv2d(SearchingConv2d):
    """Trains one number for each weight, its place among the levels: 0 is the lowest, 1 the next.

    The paper learns every score. This form is not in it; its cost does not grow with the bits.
    """

    def __init__(
        self, conv: nn.Conv2d, quantises_activations: bool, bits: int, latent: NDArray[Any]
    ) -> None:
        super().__init__(conv, quantises_activations, bits)
        self.latent, self.temperature = Parameter(Tensor(latent)), _state(1)
        self.between = _BetweenLevels(bits)

    def searched(self) -> Parameter:
        return self.latent

    def state_at(self, indices: NDArray[Any]) -> NDArray[Any]:
        return indices

    def soft_weight(self) -> Any:
        # On a CPU, a factor with an axis is many times slower.
        return self.between(self.latent, self.temperature.squeeze(0))[0]

    def hard_weight(self) -> Any:
        best = ops.floor(self.latent + 0.5).clamp(0.0, self.count - 1.0).astype(ms.int32)
        return ops.gather(self.levels, best, 0)
