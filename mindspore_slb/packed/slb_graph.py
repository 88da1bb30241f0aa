"""The network of a packed file as an ONNX graph in float32, built without MindSpore.

A string such as `x` is the name of a value in the graph. `Graph.node` adds an operator and returns
the name of its output. "A8" is a network that was trained with 8-bit activations.
"""

import numpy as np
import onnx

from common.deploy.onnx_graph import Graph
from mindspore_slb.packed.structure import (
    ACTIVATION_STEPS,
    SMALLEST_ACTIVATION_STEP,
    Arrays,
    Block,
    ConvBn,
    list_layers,
)


class FloatGraph(Graph):
    """Builds the graph of a ResNet. The integer graph overrides how layers and activations look."""

    def __init__(self, weights: Arrays) -> None:
        super().__init__()
        self.weights = weights
        self.activations: dict[str, str] = {}  # the graph's values, by the layer that gives them

    def build(self) -> onnx.ModelProto:
        """Return the ONNX model, from normalised images of any size to logits."""
        stem, blocks = list_layers(self.weights)
        x = self.mark_activation("images", layer="images")  # the input counts as a layer's output
        x = self._add_conv_bn_relu(x, stem)
        # Only ImageNet's stem has a stride, and only it is followed by max pooling.
        if stem.stride > 1:
            x = self.node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
            x = self.mark_activation(x, stem.conv)
        for block in blocks:
            x = self._add_block(x, block)
            if block is not blocks[-1]:  # the pooling and the classifier always compute in float
                x = self.mark_activation(x, block.name)
        x = self.node("GlobalAveragePool", x)
        x = self.node("Flatten", x)
        weight = self.weights["end_point.weight"]
        bias = self.weights["end_point.bias"]
        self.node("Gemm", x, self.constant(weight), self.constant(bias), name="logits", transB=1)
        # Wraps the nodes in a model, given its input's name and shape and its number of classes.
        return self.classifier("images", (3, "height", "width"), len(bias))

    def mark_activation(self, x: str, layer: str) -> str:
        """Note `x` as the output of `layer`, which an integer graph would hold in 8 bits."""
        self.activations[layer] = x
        return x

    def add_conv_bn(self, x: str, layer: ConvBn) -> str:
        """Add a convolution, then batch normalisation as a gain and a bias.

        onnxruntime folds the two into the convolution, unless A8's rounding stands between them.
        """
        x = self._add_a8_rounding(x, f"{layer.conv}.input_range")
        x = self.add_convolution(layer, x, self.constant(layer.get_kernel(self.weights)))
        x = self._add_a8_rounding(x, f"{layer.conv}.output_range")
        gain, bias = layer.compute_gain_and_bias(self.weights)
        gain_constant = self.constant(gain[:, None, None])
        bias_constant = self.constant(bias[:, None, None])
        x = self.node("Mul", x, gain_constant)
        return self.node("Add", x, bias_constant)

    def add_convolution(self, layer: ConvBn, *inputs: str) -> str:
        """Add a Conv node. `inputs` are its input, its weight and perhaps its bias."""
        padding = layer.get_kernel(self.weights).shape[-1] // 2
        return self.node("Conv", *inputs, strides=[layer.stride] * 2, pads=[padding] * 4)

    def _add_conv_bn_relu(self, x: str, layer: ConvBn) -> str:
        x = self.add_conv_bn(x, layer)
        x = self.node("Relu", x)
        return self.mark_activation(x, layer.conv)

    def _add_block(self, x: str, block: Block) -> str:
        """Add a residual block that takes `x`, and return its output."""
        *inner_layers, last_layer = block.branch
        branch = x
        for layer in inner_layers:
            branch = self._add_conv_bn_relu(branch, layer)
        branch = self.add_conv_bn(branch, last_layer)
        branch = self.mark_activation(branch, last_layer.conv)
        if block.shortcut:
            x = self.add_conv_bn(x, block.shortcut)
            x = self.mark_activation(x, block.shortcut.conv)
        return self.node("Relu", self.node("Add", branch, x))

    def _add_a8_rounding(self, x: str, quantiser: str) -> str:
        """Round `x` to 256 values, if the weights hold an active quantiser of this name.

        It uses plain arithmetic: with QuantizeLinear, onnxruntime would round the weights anew too.
        """
        active = self.weights.get(f"{quantiser}.active")
        if active is None or not active[0]:
            return x
        low = self.weights[f"{quantiser}.minimum"][0]
        high = self.weights[f"{quantiser}.maximum"][0]
        step = (high - low) / np.float32(ACTIVATION_STEPS) + np.float32(SMALLEST_ACTIVATION_STEP)
        lowest_index = np.floor(low / step + 0.5)
        highest_index = lowest_index + ACTIVATION_STEPS
        index = self.node("Round", self.node("Mul", x, self.constant(1 / step)))
        index = self.node("Clip", index, self.constant(lowest_index), self.constant(highest_index))
        return self.node("Mul", index, self.constant(step))
