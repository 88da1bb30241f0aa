"""The ONNX file for onnxruntime's integer kernels. Its weights are exact; activations have 8 bits.

Each operation stands between DequantizeLinear and QuantizeLinear nodes, which the runtime fuses.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from common import watchdog
from mindspore_slb.packed.slb_file import Arrays, Unit, layers_of
from mindspore_slb.packed.slb_graph import FloatGraph

Ranges = dict[str, list[float]]  # the lowest and highest value of each activation, by layer

_LARGEST_BIAS = 2**30  # leaves room in an int32 for the products
_DEVIATIONS = 12


class _IntegerGraph(FloatGraph):
    def __init__(self, weights: Arrays, bits: int, ranges: Ranges) -> None:
        super().__init__(weights)
        self.top, self.ranges = 2**bits - 1, ranges
        self.steps: dict[str, np.float32] = {}

    def activation(self, x: str, layer: str) -> str:
        low, high = min(self.ranges[layer][0], 0), max(self.ranges[layer][1], 1e-6)
        step = np.float32((high - low) / 255)
        grid = self.constant(step), self.constant(round(-low / step), np.uint8)
        x = self.node("DequantizeLinear", self.node("QuantizeLinear", x, *grid), *grid)
        self.steps[x] = step
        return x

    def unit(self, x: str, unit: Unit) -> str:
        """The levels are odd integers over `top`, and batch normalisation goes into their scale."""
        gain, bias = unit.affine(self.weights)
        # A channel that is all but switched off would need a bias beyond int32.
        floor = np.maximum(np.abs(bias) / self.steps[x] / _LARGEST_BIAS, 1e-20)
        scale = np.maximum(np.abs(gain) / self.top, floor).astype(np.float32)
        weight = self.weights[f"{unit.conv}.weight"] * (gain / scale)[:, None, None, None]
        bias_scale = scale * self.steps[x]
        return self.convolve(
            unit,
            x,
            self._integers(weight, scale, np.int8),
            self._integers(bias / bias_scale, bias_scale, np.int32),
        )

    def _integers(self, values: NDArray[Any], scale: NDArray[Any], dtype: type) -> str:
        grid = self.constant(scale), self.constant(np.zeros(len(scale)), dtype)
        return self.node("DequantizeLinear", self.constant(np.rint(values), dtype), *grid, axis=0)


def build(weights: Arrays, bits: int, ranges: Ranges) -> bytes:
    return bytes(_IntegerGraph(weights, bits, ranges).build().SerializeToString())


def calibrate(weights: Arrays, images: Iterable[NDArray[np.float32]]) -> Ranges:
    """Return the extremes that the activations reach on these normalised images."""
    graph = FloatGraph(weights)
    model, kinds = graph.build(), ("ReduceMin", "ReduceMax")
    ends = [f"{layer}.{kind}" for layer in graph.activations for kind in kinds]
    for end in ends:
        layer, _, kind = end.rpartition(".")
        model.graph.node.append(
            onnx.helper.make_node(kind, [graph.activations[layer]], [end], keepdims=0)
        )
        model.graph.output.append(onnx.ValueInfoProto(name=end))
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    with watchdog.suspend_timeout():
        found = np.array([session.run(ends, {"images": image[None]}) for image in images])
    pairs = np.column_stack([found[:, ::2].min(0), found[:, 1::2].max(0)])
    return dict(zip(graph.activations, pairs.tolist(), strict=True))


def ranges_of_a8(weights: Arrays) -> Ranges:
    """Return the ranges that training measured at each convolution's input and output."""

    def measured(unit: Unit, side: str) -> list[float]:
        return [weights[f"{unit.conv}.{side}_range.{end}"].item() for end in ("minimum", "maximum")]

    def after_bn(unit: Unit) -> list[float]:
        # The range is that of all channels together, and far too wide for most of them.
        mean, variance = (weights[f"{unit.bn}.moving_{part}"] for part in ("mean", "variance"))
        ends = mean + np.sqrt(variance) * [[-_DEVIATIONS], [_DEVIATIONS]]
        gain, bias = unit.affine(weights)
        values = ends.clip(*measured(unit, "output")) * gain + bias
        return [float(values.min()), float(values.max())]

    stem, blocks = layers_of(weights)
    ranges, before = {"images": measured(stem, "input")}, stem.conv
    for block in blocks:
        sources = [before, *(unit.conv for unit in block.branch[:-1])]
        ranges |= {
            n: measured(unit, "input") for n, unit in zip(sources, block.branch, strict=True)
        }
        ranges |= {unit.conv: after_bn(unit) for unit in (block.branch[-1], block.shortcut) if unit}
        before = block.name
    return ranges
