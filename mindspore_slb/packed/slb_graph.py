"""The network of a packed file as an ONNX graph in float32, built without MindSpore."""

from typing import Any

import numpy as np
import onnx

from common.deploy.onnx_graph import Graph
from mindspore_slb.packed.slb_file import Arrays, Unit, layers_of


class FloatGraph(Graph):
    def __init__(self, weights: Arrays) -> None:
        super().__init__()
        self.weights = weights
        self.activations: dict[str, str] = {}  # the graph's values, by the layer that gives them

    def build(self) -> onnx.ModelProto:
        stem, blocks = layers_of(self.weights)
        x = self.activation("images", "images")
        x = self.activation(self.node("Relu", self.unit(x, stem)), stem.conv)
        if stem.stride > 1:
            x = self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
            x = self.activation(x, stem.conv)
        for block in blocks:
            branch, (*inner, last) = x, block.branch
            for unit in inner:
                branch = self.activation(self.node("Relu", self.unit(branch, unit)), unit.conv)
            branch = self.activation(self.unit(branch, last), last.conv)
            if block.shortcut:
                x = self.activation(self.unit(x, block.shortcut), block.shortcut.conv)
            x = self.node("Relu", self.node("Add", branch, x))
            if block is not blocks[-1]:
                x = self.activation(x, block.name)
        x = self.node("Flatten", self.node("GlobalAveragePool", x))
        weight, bias = self.weights["end_point.weight"], self.weights["end_point.bias"]
        self.node("Gemm", x, self.constant(weight), self.constant(bias), name="logits", transB=1)
        return self.classifier("images", (3, "height", "width"), len(bias))

    def activation(self, x: str, layer: str) -> str:
        """Mark a value that an integer graph holds in 8 bits."""
        self.activations[layer] = x
        return x

    def convolve(self, unit: Unit, *inputs: str) -> str:
        margin = self.weights[f"{unit.conv}.weight"].shape[-1] // 2
        shape: dict[str, Any] = {"strides": [unit.stride] * 2, "pads": [margin] * 4}
        return self.node("Conv", *inputs, **shape)

    def unit(self, x: str, unit: Unit) -> str:
        """onnxruntime folds the gain and the bias into a convolution that A8 does not round."""
        x = self._rounded(x, f"{unit.conv}.input_range")
        x = self.convolve(unit, x, self.constant(self.weights[f"{unit.conv}.weight"]))
        x = self._rounded(x, f"{unit.conv}.output_range")
        gain, bias = (self.constant(part[:, None, None]) for part in unit.affine(self.weights))
        return self.node("Add", self.node("Mul", x, gain), bias)

    def _rounded(self, x: str, quantiser: str) -> str:
        """A8's rounding. With QuantizeLinear, onnxruntime would round the weights anew too."""
        if not self.weights.get(f"{quantiser}.active", [0])[0]:
            return x
        low, high = (self.weights[f"{quantiser}.{end}"][0] for end in ("minimum", "maximum"))
        step = (high - low) / np.float32(255) + np.float32(2.0**-40)
        lowest = np.floor(low / step + 0.5)
        index = self.node("Round", self.node("Mul", x, self.constant(1 / step)))
        index = self.node("Clip", index, self.constant(lowest), self.constant(lowest + 255))
        return self.node("Mul", index, self.constant(step))
