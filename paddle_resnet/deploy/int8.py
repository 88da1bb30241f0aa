"""The INT8 ONNX file of a network that was trained with --qat.

Each operation stands between DequantizeLinear and QuantizeLinear nodes with the learned scales,
the form in which onnxruntime and TensorRT replace it with an integer kernel.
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
_LARGEST_BIAS = 2**30  # leaves room in an int32 for the products


class _Value(NamedTuple):
    name: str
    scale: NDArray[Any]


class _Graph(Graph):
    def __init__(self, weights: Mapping[str, NDArray[Any]], bits: int) -> None:
        super().__init__()
        self.weights, self.levels = weights, 2 ** (bits - 1) - 1

    def rounded(self, x: str, layer: str, signed: bool = False) -> _Value:
        """Quantise to uint8. With a zero point of 0, its clipping is also the ReLU."""
        limit = np.maximum(self.weights[f"{layer}.range"][0], np.float32(SMALLEST_RANGE))
        scale, at = limit / np.float32(127 if signed else 255), f"{layer}_{len(self.nodes)}"
        grid = (
            self.constant(scale, np.float32, f"{at}.scale"),
            self.constant(128 * signed, np.uint8, f"{at}.zero"),
        )
        integers = self.node("QuantizeLinear", x, *grid)
        return _Value(self.node("DequantizeLinear", integers, *grid), scale)

    def parameters(
        self, layer: str, x: _Value, weight: NDArray[Any], gain: NDArray[Any], bias: NDArray[Any]
    ) -> list[str]:
        """`weight` times `gain` for each output as int8, and the bias as int32."""
        rows = weight.reshape(len(weight), -1)
        step = np.maximum(np.abs(rows).max(axis=1), SMALLEST_RANGE) / np.float32(self.levels)
        folded = np.round(rows / step[:, None]) * (step * gain)[:, None]
        # An output that BN has all but switched off would need a bias beyond int32.
        floor = np.maximum(np.abs(bias) / x.scale / _LARGEST_BIAS, 1e-20)
        scale = np.maximum(step * np.abs(gain), floor).astype(np.float32)
        tensors = {
            "weight": (np.round(folded / scale[:, None]).reshape(weight.shape), scale, np.int8),
            "bias": (np.round(bias / (scale * x.scale)), scale * x.scale, np.int32),
        }
        return [
            self.node(
                "DequantizeLinear",
                self.constant(integers, dtype, f"{layer}.{part}"),
                self.constant(scales, np.float32, f"{layer}.{part}.scale"),
                self.constant(np.zeros(len(scales)), dtype, f"{layer}.{part}.zero"),
                axis=0,
            )
            for part, (integers, scales, dtype) in tensors.items()
        ]

    def unit(self, x: _Value, conv: str, bn: str, stride: int = 1) -> str:
        """A convolution with its BN folded in."""
        weight, size = self.weights[f"{conv}.weight"], self.weights[f"{conv}.weight"].shape[-1]
        gain = self.weights[f"{bn}.weight"] / np.sqrt(self.weights[f"{bn}._variance"] + BN_EPSILON)
        bias = self.weights[f"{bn}.bias"] - gain * self.weights[f"{bn}._mean"]
        shape: dict[str, Any] = {"strides": [stride] * 2, "pads": [size // 2] * 4}
        return self.node("Conv", x.name, *self.parameters(conv, x, weight, gain, bias), **shape)

    def relu(self, x: str, layer: str) -> _Value:
        return self.rounded(self.node("Relu", x), layer)

    def block(self, x: _Value, at: str, stride: int, bottleneck: bool) -> _Value:
        y, strides = x, (1, stride, 1) if bottleneck else (stride, 1)
        for n, own in enumerate(strides, start=1):
            raw, layer = self.unit(y, f"{at}.conv{n}", f"{at}.bn{n}", own), f"{at}.round{n}"
            y = self.relu(raw, layer) if n < len(strides) else self.rounded(raw, layer, True)
        if f"{at}.downsample.0.weight" in self.weights:
            raw = self.unit(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
            x = self.rounded(raw, f"{at}.downsample.2", signed=True)
        return self.relu(self.node("Add", y.name, x.name), f"{at}.round_sum")


def build(config: Config, weights: Mapping[str, NDArray[Any]]) -> onnx.ModelProto:
    shape, graph = ARCHITECTURES[config.model], _Graph(weights, config.weight_bits)
    data = "data"
    if config.data_layout == "NHWC":
        data = graph.node("Transpose", data, perm=[0, 3, 1, 2])
    x = graph.rounded(data, "round_data", signed=True)
    x = graph.relu(graph.unit(x, "conv1", "bn1", stride=2), "round1")
    if not shape.small_stem:
        pooled = graph.node("MaxPool", x.name, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        x = graph.rounded(pooled, "round1")
    for stage, depth in enumerate(shape.depths):
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            x = graph.block(x, f"layer{stage + 1}.{index}", stride, shape.bottleneck)
    x = graph.rounded(graph.node("GlobalAveragePool", x.name), "round_features")
    x = graph.rounded(graph.node("Flatten", x.name), "round_features")
    bias = weights["fc.bias"]
    classifier = graph.parameters("fc", x, weights["fc.weight"].T, np.ones_like(bias), bias)
    graph.node("Gemm", x.name, *classifier, name="logits", transB=1)
    return graph.classifier("data", config.batch_shape(1)[1:], len(bias))


def for_tensorrt(model: onnx.ModelProto) -> onnx.ModelProto:
    """TensorRT takes only int8 around zero, and float biases. A ReLU's output loses one bit."""
    signed = onnx.ModelProto()
    signed.CopyFrom(model)
    values = {t.name: numpy_helper.to_array(t) for t in signed.graph.initializer}
    for node in list(signed.graph.node):
        if node.op_type != "DequantizeLinear":
            continue
        source, scale, zero = node.input
        if values[zero].dtype == np.uint8:
            values[scale] = values[scale] * np.float32(1 if values[zero] else 255 / 127)
            values[zero] = np.zeros((), np.int8)
        elif values[zero].dtype == np.int32:
            del values[zero]
            values[node.output[0]] = (values.pop(source) * values.pop(scale)).astype(np.float32)
            signed.graph.node.remove(node)
    del signed.graph.initializer[:]
    signed.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in values.items()
    )
    return signed
