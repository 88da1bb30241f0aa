"""ResNet-18, -34 and -50 in torchvision's form, and ResNet-20 and ResNet-8 for 32 px.

The layers' attribute names are the names of stored weights. Golden Stick, Huawei's own library for
SLB, rewrites the source of these cells, and the tests and `benchmark --compare` let it.
"""

from typing import Any

from mindspore import Tensor, nn, ops

from mindspore_slb.config import ARCHITECTURES
from mindspore_slb.packed.structure import LARGE_STEM_KERNEL, Arrays, is_classifier

BN_DECAY = 0.9  # the share of the running statistics that a step keeps
POOL_PADDING = ((0, 0), (0, 0), (1, 1), (1, 1))  # one pixel around each image
_BOTTLENECK_EXPANSION = 4


def _create_conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(
        inputs, outputs, size, stride, pad_mode="pad", padding=size // 2, weight_init="zeros"
    )


def _create_shortcut(inputs: int, outputs: int, stride: int, bn_momentum: float) -> nn.Cell | None:
    """Return the 1 x 1 convolution and normalisation of a block's shortcut.

    It returns None if the block's input has as many channels as its output, and so needs none.
    """
    if inputs == outputs:
        return None
    return nn.SequentialCell(
        _create_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs, momentum=bn_momentum)
    )


class _ZeroBorder(nn.Cell):
    """Pads with one pixel of zeros. On a CPU, `ops.Pad` takes a fifth of the whole forward pass."""

    def construct(self, x: Tensor) -> Any:
        batch, channels, height, width = x.shape
        row = ops.zeros((batch, channels, 1, width))
        column = ops.zeros((batch, channels, height + 2, 1))
        x = ops.concat((row, x, row), 2)
        return ops.concat((column, x, column), 3)


class Block(nn.Cell):
    """The basic residual block, of two 3 x 3 convolutions."""

    def __init__(self, inputs: int, outputs: int, stride: int, bn_momentum: float) -> None:
        super().__init__()
        self.conv1 = _create_conv(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs, momentum=bn_momentum)
        self.conv2 = _create_conv(outputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs, momentum=bn_momentum)
        self.shortcut = _create_shortcut(inputs, outputs, stride, bn_momentum)

    def construct(self, x: Tensor) -> Any:
        branch = ops.relu(self.bn1(self.conv1(x)))
        branch = self.bn2(self.conv2(branch))
        if self.shortcut is not None:
            x = self.shortcut(x)
        return ops.relu(branch + x)


class Bottleneck(nn.Cell):
    """ResNet-50's residual block, with the stride in its 3 x 3 convolution."""

    def __init__(self, inputs: int, outputs: int, stride: int, bn_momentum: float) -> None:
        super().__init__()
        width = outputs // _BOTTLENECK_EXPANSION
        self.conv1 = _create_conv(inputs, width, 1)
        self.bn1 = nn.BatchNorm2d(width, momentum=bn_momentum)
        self.conv2 = _create_conv(width, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width, momentum=bn_momentum)
        self.conv3 = _create_conv(width, outputs, 1)
        self.bn3 = nn.BatchNorm2d(outputs, momentum=bn_momentum)
        self.shortcut = _create_shortcut(inputs, outputs, stride, bn_momentum)

    def construct(self, x: Tensor) -> Any:
        branch = ops.relu(self.bn1(self.conv1(x)))
        branch = ops.relu(self.bn2(self.conv2(branch)))
        if self.shortcut is not None:
            x = self.shortcut(x)
        branch = self.bn3(self.conv3(branch))
        return ops.relu(branch + x)


class ResNet(nn.Cell):
    """The float network of an architecture's `name`, with all its weights at zero."""

    def __init__(self, name: str, classes: int, bn_momentum: float = BN_DECAY) -> None:
        super().__init__()
        architecture = ARCHITECTURES[name]
        channels = architecture.widths[0]
        self.has_large_stem = architecture.has_large_stem
        if self.has_large_stem:
            self.conv1 = _create_conv(3, channels, LARGE_STEM_KERNEL, stride=2)
        else:
            self.conv1 = _create_conv(3, channels, 3)
        self.bn1 = nn.BatchNorm2d(channels, momentum=bn_momentum)
        # Only a large stem pools, and Golden Stick fails on a cell of ours that is never called.
        self.pad = _ZeroBorder() if self.has_large_stem else ops.Pad(POOL_PADDING)
        self.pool = nn.MaxPool2d(3, 2)

        block_type = Bottleneck if architecture.has_bottlenecks else Block
        expansion = _BOTTLENECK_EXPANSION if architecture.has_bottlenecks else 1
        blocks = []
        self.stage_ends: list[int] = []  # the number of blocks up to the end of each stage
        for stage, depth in enumerate(architecture.depths):
            outputs = architecture.widths[stage] * expansion
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                blocks.append(block_type(channels, outputs, stride, bn_momentum))
                channels = outputs
            self.stage_ends.append(len(blocks))
        self.blocks = nn.SequentialCell(blocks)
        self.mean = ops.ReduceMean()
        self.end_point = nn.Dense(channels, classes, weight_init="zeros", bias_init="zeros")

    def run_stages(self, images: Tensor) -> list[Any]:
        """Return the output of each stage."""
        x = ops.relu(self.bn1(self.conv1(images)))
        if self.has_large_stem:
            x = self.pool(self.pad(x))
        outputs = []
        for index in range(len(self.blocks)):
            x = self.blocks[index](x)
            if index + 1 in self.stage_ends:
                outputs.append(x)
        return outputs

    def classify(self, last_stage: Tensor) -> Any:
        """Return the logits for the last stage's output."""
        return self.end_point(self.mean(last_stage, (2, 3)))  # the mean over height and width

    def construct(self, images: Tensor) -> Any:
        # It repeats the two methods above, since Golden Stick finds no layer that a method calls.
        x = ops.relu(self.bn1(self.conv1(images)))
        if self.has_large_stem:
            x = self.pool(self.pad(x))
        x = self.blocks(x)
        return self.end_point(self.mean(x, (2, 3)))


def identify_architecture(weights: Arrays) -> str | None:
    """Return the name of the architecture whose layers, the classifier aside, `weights` has."""
    block_numbers = {name.split(".")[1] for name in weights if name.startswith("blocks.")}
    for name, architecture in ARCHITECTURES.items():
        if sum(architecture.depths) != len(block_numbers):
            continue
        # Any number of classes will do, since the classifier is not compared.
        if _has_all_layers(weights, ResNet(name, classes=2)):
            return name
    return None


def _has_all_layers(weights: Arrays, network: ResNet) -> bool:
    """Return whether `weights` has each parameter before the classifier, in the right shape."""
    return all(
        name in weights and weights[name].shape == parameter.shape
        for name, parameter in network.parameters_dict().items()
        if not is_classifier(name)
    )
