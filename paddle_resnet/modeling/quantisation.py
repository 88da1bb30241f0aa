"""Layers for quantisation-aware training: they compute in floats, rounded as INT8 would round.

A weight's scale comes from its largest magnitude. An activation's scale comes from its *range*,
a moving average of each batch's largest magnitude, the *peak*. `deploy/int8.py` writes the same
arithmetic in integers.
"""

from collections.abc import Mapping
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import nn

RANGE_DECAY = 0.9  # the part of an activation's range that each step keeps
SMALLEST_RANGE = 1e-8  # so that no scale is zero
INT8_LIMITS = (-128, 127)
UINT8_LIMITS = (0, 255)


def _round_straight_through(values: paddle.Tensor) -> paddle.Tensor:
    """Round in the forward pass, and pass the gradient on unchanged."""
    return values + (values.round() - values).detach()


def _fake_quantise_weight(weight: paddle.Tensor, input_axes: list[int], bits: int) -> paddle.Tensor:
    """Return the weight rounded to `bits` bits, but still as floats.

    `input_axes` are all axes but that of the outputs, so each output channel has its own scale. BN
    can later be folded into those scales without a new rounding error.
    """
    largest = weight.detach().abs().max(input_axes, keepdim=True).clip(min=SMALLEST_RANGE)
    largest_integer = 2 ** (bits - 1) - 1
    scale = largest / largest_integer
    return _round_straight_through(weight / scale).multiply(scale)


# Paddle names parameters after the class, and stored optimiser state uses those names. So these
# two classes must keep the names of the ones that they extend.
class Conv2D(nn.Conv2D):
    """A convolution without bias, whose weight is rounded to `bits`."""

    def __init__(self, bits: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bits = bits

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        weight = _fake_quantise_weight(self.weight, input_axes=[1, 2, 3], bits=self.bits)
        options: dict[str, Any] = {"padding": self._padding, "data_format": self._data_format}
        return nn.functional.conv2d(x, weight, stride=self._stride, **options)


class Linear(nn.Linear):
    """A linear layer whose weight is rounded to `bits`."""

    def __init__(self, bits: int, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bits = bits

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        weight = _fake_quantise_weight(self.weight, input_axes=[0], bits=self.bits)
        return nn.functional.linear(x, weight, self.bias)


class Activation(nn.Layer):
    """Rounds its input to 256 levels within `range`. In training it also notes the `peak`."""

    range: paddle.Tensor
    peak: paddle.Tensor

    def __init__(self, *, signed: bool) -> None:
        super().__init__()
        self.signed = signed
        self.low, self.high = INT8_LIMITS if signed else UINT8_LIMITS
        self.register_buffer("range", paddle.zeros([1]))
        self.register_buffer("peak", paddle.zeros([1]), persistable=False)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        values = x.astype("float32")
        limit = self.range
        if self.training:
            # An unsigned input follows a ReLU, so it has no negative values.
            magnitudes = values.detach().abs() if self.signed else values.detach()
            peak = magnitudes.max().reshape([1]).clip(min=SMALLEST_RANGE)
            paddle.assign(peak, self.peak)
            limit = paddle.where(limit > 0, limit, peak)  # the first step has no range yet
        scale = limit.clip(min=SMALLEST_RANGE) / self.high
        integers = _round_straight_through((values / scale).clip(self.low, self.high))
        return (integers * scale).astype(x.dtype)


class RangeUpdater:
    """Updates activation ranges between steps, so that all replicas quantise alike within one."""

    def __init__(self, network: nn.Layer, replicas: int, ranks: int) -> None:
        self._layers = [layer for layer in network.sublayers() if isinstance(layer, Activation)]
        self._replicas = replicas
        self._ranks = ranks
        self._batch_peaks: list[paddle.Tensor] = []

    def record_peaks(self) -> None:
        """Record every layer's peak in the batch that has just run."""
        self._batch_peaks.append(paddle.concat([layer.peak for layer in self._layers]))

    def update(self) -> None:
        """Move each range towards the replicas' mean peak, unless that overflowed in float16."""
        peak_sums = paddle.add_n(self._batch_peaks)
        self._batch_peaks = []
        if self._ranks > 1:
            paddle.distributed.all_reduce(peak_sums)
        peaks = peak_sums / self._replicas

        old_ranges = paddle.concat([layer.range for layer in self._layers])
        averaged = RANGE_DECAY * old_ranges + (1 - RANGE_DECAY) * peaks
        new_ranges = paddle.where(old_ranges > 0, averaged, peaks)  # the first peak is the range
        new_ranges = paddle.where(peaks.isfinite(), new_ranges, old_ranges)
        for layer, new_range in zip(self._layers, new_ranges.split(len(self._layers)), strict=True):
            paddle.assign(new_range, layer.range)


def drop_ranges(weights: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    """Return the weights without the activation ranges, which a float network has no place for."""
    return {name: values for name, values in weights.items() if not name.endswith(".range")}
