"""The ONNX file for onnxruntime's integer kernels. Its weights are exact; activations have 8 bits.

Each operation stands between DequantizeLinear and QuantizeLinear nodes, which the runtime fuses.
An activation is named after the layer or the block that gives it, and is rounded over its *range*,
from its lowest to its highest value.

`weights` are a low-bit network's arrays by name, and `bits` the bits of a convolution's weight. A
string `x` is the name of a value in the graph. `node` and `constant` add a value and return its
name.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray

from common import watchdog
from mindspore_slb.deploy.records import Ranges
from mindspore_slb.packed.slb_graph import FloatGraph
from mindspore_slb.packed.structure import ACTIVATION_STEPS, Arrays, ConvBn, list_layers

_MAX_INTEGER_BIAS = 2**30  # leaves room in an int32 for the products
_MIN_RANGE = 1e-6  # of an activation that was always zero
_MIN_SCALE = 1e-20  # of a channel whose gain and bias are zero
_DEVIATIONS_IN_RANGE = 12  # on each side of a channel's mean


class _IntegerGraph(FloatGraph):
    """The float graph with quantised activations and integer convolutions in its place."""

    def __init__(self, weights: Arrays, bits: int, ranges: Ranges) -> None:
        super().__init__(weights)
        self.largest_weight = 2**bits - 1  # the levels times this are the odd integers up to it
        self.ranges = ranges
        self.activation_scales: dict[str, np.float32] = {}  # by the name of the graph's value

    def mark_activation(self, x: str, layer: str) -> str:
        """Round `x` to uint8 over the range of `layer`, which is widened to include zero."""
        low, high = self.ranges[layer]
        low = min(low, 0)
        high = max(high, _MIN_RANGE)
        scale = np.float32((high - low) / ACTIVATION_STEPS)
        scale_constant = self.constant(scale)
        zero_point = self.constant(round(-low / scale), np.uint8)
        x = self.node("QuantizeLinear", x, scale_constant, zero_point)
        x = self.node("DequantizeLinear", x, scale_constant, zero_point)
        self.activation_scales[x] = scale
        return x

    def add_conv_bn(self, x: str, layer: ConvBn) -> str:
        """Add one integer convolution. Batch normalisation goes into its scales and its bias."""
        gain, bias = layer.compute_gain_and_bias(self.weights)
        input_scale = self.activation_scales[x]
        # A channel that is all but switched off would need a bias beyond int32.
        smallest_scale = np.maximum(np.abs(bias) / input_scale / _MAX_INTEGER_BIAS, _MIN_SCALE)
        weight_scale = np.maximum(np.abs(gain) / self.largest_weight, smallest_scale)
        weight_scale = weight_scale.astype(np.float32)
        # The kernel is [outputs, inputs, height, width], with one gain and scale for each output.
        # Its values are levels from -1 to 1, so this product is an odd integer, except in a channel
        # whose scale was raised above.
        integer_weight = layer.get_kernel(self.weights) * (gain / weight_scale)[:, None, None, None]
        bias_scale = weight_scale * input_scale
        return self.add_convolution(
            layer,
            x,
            self._add_integers(integer_weight, weight_scale, np.int8),
            self._add_integers(bias / bias_scale, bias_scale, np.int32),
        )

    def _add_integers(self, values: NDArray[Any], scales: NDArray[Any], dtype: type) -> str:
        """Add `values` as an integer constant, dequantised with a scale for each channel."""
        scales_constant = self.constant(scales)
        zero_points = self.constant(np.zeros(len(scales)), dtype)
        integers = self.constant(np.rint(values), dtype)
        return self.node("DequantizeLinear", integers, scales_constant, zero_points, axis=0)


def build(weights: Arrays, bits: int, ranges: Ranges) -> bytes:
    """Return the contents of the integer file."""
    return bytes(_IntegerGraph(weights, bits, ranges).build().SerializeToString())


def calibrate(weights: Arrays, images: Iterable[NDArray[np.float32]]) -> Ranges:
    """Return the ranges that the activations reach on these normalised images.

    The float graph runs with two more outputs for each activation: its minimum and its maximum.
    """
    graph = FloatGraph(weights)
    model = graph.build()
    output_names = []
    for layer, activation in graph.activations.items():
        for operator in ("ReduceMin", "ReduceMax"):
            name = f"{layer}.{operator}"
            node = onnx.helper.make_node(operator, [activation], [name], keepdims=0)
            model.graph.node.append(node)
            model.graph.output.append(onnx.ValueInfoProto(name=name))
            output_names.append(name)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    with watchdog.suspend_timeout():
        outputs = [session.run(output_names, {"images": image[None]}) for image in images]
    # [images, activations, 2], where the last axis holds the minimum and the maximum.
    extremes = np.reshape(outputs, (len(outputs), len(graph.activations), 2))
    return {
        layer: [float(extremes[:, index, 0].min()), float(extremes[:, index, 1].max())]
        for index, layer in enumerate(graph.activations)
    }


def read_trained_ranges(weights: Arrays) -> Ranges:
    """Return the activations' ranges of a network that was trained with 8-bit activations.

    Training has measured each convolution's input and output. So an activation that a convolution
    reads has that input's range. No convolution reads the outputs of a block's branch and shortcut,
    which are only added up, so their ranges are estimated.
    """
    stem, blocks = list_layers(weights)
    ranges = {"images": _read_range(weights, stem, "input")}
    block_input = stem.conv
    for block in blocks:
        activation = block_input
        for layer in block.branch:
            ranges[activation] = _read_range(weights, layer, "input")
            activation = layer.conv
        last_layer = block.branch[-1]
        ranges[last_layer.conv] = _estimate_range_after_bn(weights, last_layer)
        if block.shortcut:
            ranges[block.shortcut.conv] = _estimate_range_after_bn(weights, block.shortcut)
        block_input = block.name
    return ranges


def _read_range(weights: Arrays, layer: ConvBn, end: str) -> list[float]:
    """Return the range that training has measured at a convolution's "input" or "output"."""
    quantiser = f"{layer.conv}.{end}_range"
    return [weights[f"{quantiser}.minimum"].item(), weights[f"{quantiser}.maximum"].item()]


def _estimate_range_after_bn(weights: Arrays, layer: ConvBn) -> list[float]:
    """Return the range of batch normalisation's output, from that of the convolution before it.

    That range is of all channels together, and far too wide for most of them. So each channel's is
    first narrowed to some standard deviations around its mean.
    """
    mean = weights[f"{layer.bn}.moving_mean"]
    deviation = np.sqrt(weights[f"{layer.bn}.moving_variance"])
    # [2, channels]: each channel's lower bound, and its upper bound.
    channel_bounds = mean + deviation * [[-_DEVIATIONS_IN_RANGE], [_DEVIATIONS_IN_RANGE]]
    channel_bounds = channel_bounds.clip(*_read_range(weights, layer, "output"))
    gain, bias = layer.compute_gain_and_bias(weights)
    normalised_bounds = channel_bounds * gain + bias
    return [float(normalised_bounds.min()), float(normalised_bounds.max())]
