"""Layers that train with INT8's rounding. `int8.py` writes the same arithmetic in integers."""

from collections.abc import Mapping
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import nn

RATE = 0.9  # of the moving maximum
SMALLEST_RANGE = 1e-8


def _rounded(steps: paddle.Tensor) -> paddle.Tensor:
    """Round, with a straight-through gradient."""
    return steps + (steps.round() - steps).detach()


def _weight(weight: paddle.Tensor, axes: list[int], bits: int) -> paddle.Tensor:
    """Fake-quantise with one scale per output channel, into which BN folds with no new error."""
    largest = weight.detach().abs().max(axes, keepdim=True).clip(min=SMALLEST_RANGE)
    scale = largest / (2 ** (bits - 1) - 1)
    return _rounded(weight / scale).multiply(scale)


# Paddle names parameters after the class, and stored optimiser state uses those names.
class Conv2D(nn.Conv2D):
    def __init__(self, bits: int, *shape: Any, **options: Any) -> None:
        super().__init__(*shape, **options)
        self.bits = bits

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        weight = _weight(self.weight, [1, 2, 3], self.bits)
        options: dict[str, Any] = {"padding": self._padding, "data_format": self._data_format}
        return nn.functional.conv2d(x, weight, stride=self._stride, **options)


class Linear(nn.Linear):
    def __init__(self, bits: int, *shape: Any, **options: Any) -> None:
        super().__init__(*shape, **options)
        self.bits = bits

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        return nn.functional.linear(x, _weight(self.weight, [0], self.bits), self.bias)


class Activation(nn.Layer):
    """Rounds to 256 levels of `range`. Training notes each batch's `peak` for `Ranges`."""

    range: paddle.Tensor
    peak: paddle.Tensor

    def __init__(self, signed: bool) -> None:
        super().__init__()
        self.low, self.high = (-128, 127) if signed else (0, 255)
        self.register_buffer("range", paddle.zeros([1]))
        self.register_buffer("peak", paddle.zeros([1]), persistable=False)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        values, limit = x.astype("float32"), self.range
        if self.training:
            seen = values.detach().abs() if self.low else values.detach()
            peak = seen.max().reshape([1]).clip(min=SMALLEST_RANGE)
            paddle.assign(peak, self.peak)
            limit = paddle.where(limit > 0, limit, peak)  # the first step has no range yet
        scale = limit.clip(min=SMALLEST_RANGE) / self.high
        return (_rounded((values / scale).clip(self.low, self.high)) * scale).astype(x.dtype)


class Ranges:
    """Updates activation ranges between steps, so that all replicas quantise alike within one."""

    def __init__(self, network: nn.Layer, replicas: int, ranks: int) -> None:
        self._layers = [layer for layer in network.sublayers() if isinstance(layer, Activation)]
        self._replicas, self._ranks = replicas, ranks
        self._peaks: list[paddle.Tensor] = []

    def note(self) -> None:
        """Record the peaks of the batch that has just run."""
        self._peaks.append(paddle.concat([layer.peak for layer in self._layers]))

    def update(self) -> None:
        """Move each range towards the replicas' mean peak, leaving out float16 overflows."""
        total, self._peaks = paddle.add_n(self._peaks), []
        if self._ranks > 1:
            paddle.distributed.all_reduce(total)
        old, peak = paddle.concat([layer.range for layer in self._layers]), total / self._replicas
        moved = paddle.where(old > 0, RATE * old + (1 - RATE) * peak, peak)
        new = paddle.where(peak.isfinite(), moved, old)
        for layer, value in zip(self._layers, new.split(len(self._layers)), strict=True):
            paddle.assign(value, layer.range)


def without_ranges(weights: Mapping[str, NDArray[Any]]) -> dict[str, NDArray[Any]]:
    return {name: values for name, values in weights.items() if not name.endswith(".range")}
