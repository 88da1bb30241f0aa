"""The structure of a ResNet, as the names and shapes of its weights show it.

The first convolution is `conv1`, the residual blocks are `blocks.0`, `blocks.1` and so on, and the
classifier is `end_point`, as in Huawei's reference.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Arrays = dict[str, NDArray[Any]]  # by parameter name

BN_EPSILON = 1e-5
CLASSIFIER_PREFIX = "end_point."
LARGE_STEM_KERNEL = 7  # of a network for ImageNet; one for 32 px images has 3

# An 8-bit activation has 256 values, and so this many steps from its lowest to its highest.
ACTIVATION_STEPS = 255
SMALLEST_ACTIVATION_STEP = 2.0**-40  # is added to each step, so that none is zero


class ConvBn(NamedTuple):
    """A convolution and the batch normalisation after it, by the names of their layers."""

    conv: str
    bn: str
    stride: int = 1

    def get_kernel(self, weights: Arrays) -> NDArray[Any]:
        """Return the convolution's weight, [outputs, inputs, height, width]."""
        return weights[f"{self.conv}.weight"]

    def compute_gain_and_bias(self, weights: Arrays) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return each channel's gain and bias, which batch normalisation amounts to."""
        deviation = np.sqrt(weights[f"{self.bn}.moving_variance"] + np.float32(BN_EPSILON))
        gain = weights[f"{self.bn}.gamma"] / deviation
        bias = weights[f"{self.bn}.beta"] - gain * weights[f"{self.bn}.moving_mean"]
        return gain, bias


class Block(NamedTuple):
    """A residual block, whose output is relu(branch(x) + shortcut(x))."""

    name: str
    branch: list[ConvBn]
    shortcut: ConvBn | None  # None for the identity


def is_convolution(name: str, values: NDArray[Any]) -> bool:
    return name.endswith("weight") and values.ndim == 4


def is_classifier(name: str) -> bool:
    return name.startswith(CLASSIFIER_PREFIX)


def list_layers(weights: Arrays) -> tuple[ConvBn, list[Block]]:
    """Return a ResNet's stem and blocks. A stem of stride 2 is followed by max pooling."""
    has_large_stem = weights["conv1.weight"].shape[-1] == LARGE_STEM_KERNEL
    stem = ConvBn("conv1", "bn1", stride=2 if has_large_stem else 1)
    blocks: list[Block] = []
    while f"blocks.{len(blocks)}.conv1.weight" in weights:
        blocks.append(_describe_block(weights, len(blocks)))
    return stem, blocks


def _describe_block(weights: Arrays, index: int) -> Block:
    """Return a block's layers with their strides, which the weights do not store.

    Only a stage's first block has a convolution in its shortcut. It halves the resolution, unless
    it is the network's first block. The stride is in the branch's first 3 x 3 convolution.
    """
    name = f"blocks.{index}"
    has_shortcut = f"{name}.shortcut.0.weight" in weights
    is_bottleneck = f"{name}.conv3.weight" in weights
    stride = 2 if has_shortcut and index > 0 else 1
    branch_strides = (1, stride, 1) if is_bottleneck else (stride, 1)
    branch = [
        ConvBn(f"{name}.conv{number}", f"{name}.bn{number}", layer_stride)
        for number, layer_stride in enumerate(branch_strides, start=1)
    ]
    shortcut = ConvBn(f"{name}.shortcut.0", f"{name}.shortcut.1", stride) if has_shortcut else None
    return Block(name, branch, shortcut)
