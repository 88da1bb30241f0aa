"""The INT8 ONNX file of a network that was trained with --qat.

Each operation stands between DequantizeLinear and QuantizeLinear nodes with the learned scales,
the form in which onnxruntime and TensorRT replace it with an integer kernel. The graph follows
`modeling/resnet.py` layer by layer. There, each layer named `round...` quantises an activation, and
its weight `range` is the largest magnitude that it has learned to expect.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper

from common.deploy.inference import INT8_SUFFIX
from common.deploy.onnx_graph import Graph
from paddle_resnet.config import Config
from paddle_resnet.modeling.architectures import ARCHITECTURES, BN_EPSILON
from paddle_resnet.modeling.quantisation import SMALLEST_RANGE

SUFFIX = INT8_SUFFIX
_INT8_MAX = 127
_UINT8_MAX = 255
_SIGNED_ZERO_POINT = 128  # the uint8 that stands for zero in an activation that can be negative
_LARGEST_BIAS = 2**30  # leaves room in an int32 for the products
_SMALLEST_SCALE = 1e-20


class _Activation(NamedTuple):
    """A quantised tensor of the graph."""

    name: str
    scale: NDArray[Any]


class _Int8Graph(Graph):
    """Each `add_` method appends nodes and returns their output. A `str` names a float tensor."""

    def __init__(self, weights: Mapping[str, NDArray[Any]], bits: int) -> None:
        """Start an empty graph for the network's `weights`, which are rounded to `bits` bits."""
        super().__init__()
        self.weights = weights
        self.largest_weight_integer = 2 ** (bits - 1) - 1

    def add_rounding(self, x: str, layer: str, *, signed: bool) -> _Activation:
        """Quantise to uint8 with the range that `layer` has learned, and dequantise again."""
        limit = np.maximum(self.weights[f"{layer}.range"][0], np.float32(SMALLEST_RANGE))
        scale = limit / np.float32(_INT8_MAX if signed else _UINT8_MAX)
        zero_point = _SIGNED_ZERO_POINT if signed else 0
        unique_name = f"{layer}_{len(self.nodes)}"  # one layer's range may be used twice
        scale_name = self.constant(scale, np.float32, f"{unique_name}.scale")
        zero_name = self.constant(zero_point, np.uint8, f"{unique_name}.zero")
        integers = self.node("QuantizeLinear", x, scale_name, zero_name)
        return _Activation(self.node("DequantizeLinear", integers, scale_name, zero_name), scale)

    def add_relu(self, x: str, rounding_layer: str) -> _Activation:
        """Add a ReLU, and quantise its output with the range that `rounding_layer` has learned."""
        return self.add_rounding(self.node("Relu", x), rounding_layer, signed=False)

    def _add_integer_constant(
        self, name: str, integers: NDArray[Any], scales: NDArray[Any], dtype: Any
    ) -> str:
        """Store integers with one scale for each output channel, and dequantise them."""
        return self.node(
            "DequantizeLinear",
            self.constant(integers, dtype, name),
            self.constant(scales, np.float32, f"{name}.scale"),
            self.constant(np.zeros(len(scales)), dtype, f"{name}.zero"),
            axis=0,
        )

    def add_weight_and_bias(
        self,
        layer: str,
        x: _Activation,
        weight: NDArray[Any],
        gain: NDArray[Any],
        bias: NDArray[Any],
    ) -> tuple[str, str]:
        """Store `weight`, times each output's `gain`, as int8, and the bias as int32.

        The weight is first rounded as in training. The gain then only changes each output's scale
        and sign, so it adds no error. An integer kernel adds the bias to the sum of the products,
        so the bias's scale is that of the weight times that of the input `x`.
        """
        # One row, and so one scale, for each output channel.
        rows = weight.reshape(len(weight), -1)
        largest = np.maximum(np.abs(rows).max(axis=1), SMALLEST_RANGE)
        trained_scale = largest / np.float32(self.largest_weight_integer)
        folded = np.round(rows / trained_scale[:, None]) * (trained_scale * gain)[:, None]

        # An output that BN has all but switched off would need a bias beyond int32.
        smallest_scale = np.maximum(np.abs(bias) / x.scale / _LARGEST_BIAS, _SMALLEST_SCALE)
        weight_scale = np.maximum(trained_scale * np.abs(gain), smallest_scale).astype(np.float32)
        weight_integers = np.round(folded / weight_scale[:, None]).reshape(weight.shape)
        bias_scale = weight_scale * x.scale
        bias_integers = np.round(bias / bias_scale)
        return (
            self._add_integer_constant(f"{layer}.weight", weight_integers, weight_scale, np.int8),
            self._add_integer_constant(f"{layer}.bias", bias_integers, bias_scale, np.int32),
        )

    def add_conv_bn(self, x: _Activation, conv: str, bn: str, stride: int = 1) -> str:
        """Add a convolution with its BN folded in."""
        weight = self.weights[f"{conv}.weight"]
        # With fixed statistics, BN is `gain * x + bias` for each channel.
        gain = self.weights[f"{bn}.weight"] / np.sqrt(self.weights[f"{bn}._variance"] + BN_EPSILON)
        bias = self.weights[f"{bn}.bias"] - gain * self.weights[f"{bn}._mean"]
        parameters = self.add_weight_and_bias(conv, x, weight, gain, bias)
        padding = weight.shape[-1] // 2
        return self.node("Conv", x.name, *parameters, strides=[stride] * 2, pads=[padding] * 4)

    def add_block(
        self, x: _Activation, block: str, stride: int, *, bottleneck: bool
    ) -> _Activation:
        """Add the residual block whose layers' names start with `block`."""
        conv_strides = (1, stride, 1) if bottleneck else (stride, 1)
        y = x
        for number, conv_stride in enumerate(conv_strides, start=1):
            output = self.add_conv_bn(
                y, f"{block}.conv{number}", f"{block}.bn{number}", conv_stride
            )
            if number < len(conv_strides):
                y = self.add_relu(output, f"{block}.round{number}")
            else:
                y = self.add_rounding(output, f"{block}.round{number}", signed=True)

        shortcut = x
        if f"{block}.downsample.0.weight" in self.weights:
            output = self.add_conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1", stride)
            shortcut = self.add_rounding(output, f"{block}.downsample.2", signed=True)
        return self.add_relu(self.node("Add", y.name, shortcut.name), f"{block}.round_sum")


def build(config: Config, weights: Mapping[str, NDArray[Any]]) -> onnx.ModelProto:
    """Return the INT8 model of these weights, from the input `data` to the output `logits`."""
    architecture = ARCHITECTURES[config.model]
    graph = _Int8Graph(weights, config.weight_bits)
    data = "data"
    if config.data_layout == "NHWC":
        data = graph.node("Transpose", data, perm=[0, 3, 1, 2])

    x = graph.add_rounding(data, "round_data", signed=True)
    x = graph.add_relu(graph.add_conv_bn(x, "conv1", "bn1", stride=2), "round1")
    if not architecture.small_stem:
        pooled = graph.node("MaxPool", x.name, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        x = graph.add_rounding(pooled, "round1", signed=False)

    for stage, depth in enumerate(architecture.depths):
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            block = f"layer{stage + 1}.{index}"
            x = graph.add_block(x, block, stride, bottleneck=architecture.bottleneck)

    x = graph.add_rounding(graph.node("GlobalAveragePool", x.name), "round_features", signed=False)
    x = graph.add_rounding(graph.node("Flatten", x.name), "round_features", signed=False)
    bias = weights["fc.bias"]
    no_gain = np.ones_like(bias)
    parameters = graph.add_weight_and_bias("fc", x, weights["fc.weight"].T, no_gain, bias)
    graph.node("Gemm", x.name, *parameters, name="logits", transB=1)
    # The model's input is "data", with the shape of one image after an axis for the batch.
    return graph.classifier("data", config.batch_shape(1)[1:], len(bias))


def convert_for_tensorrt(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy of the model in the only INT8 form that TensorRT takes.

    Activations become int8 with a zero point of 0, and biases become floats. Since int8 is signed,
    values after a ReLU then use only 7 bits.
    """
    converted = onnx.ModelProto()
    converted.CopyFrom(model)
    graph = converted.graph
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in list(graph.node):
        if node.op_type != "DequantizeLinear":
            continue
        integers_name, scale_name, zero_name = node.input
        zero_point = constants[zero_name]
        if zero_point.dtype == np.uint8:  # an activation
            if zero_point == 0:  # unsigned: the same range now has half as many levels
                constants[scale_name] = constants[scale_name] * np.float32(_UINT8_MAX / _INT8_MAX)
            constants[zero_name] = np.zeros((), np.int8)
        elif zero_point.dtype == np.int32:  # a bias, whose node becomes a float constant
            del constants[zero_name]
            bias = constants.pop(integers_name) * constants.pop(scale_name)
            constants[node.output[0]] = bias.astype(np.float32)
            graph.node.remove(node)

    del graph.initializer[:]
    for name, array in constants.items():
        graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return converted
