"""ResNet v1.5: a bottleneck strides in its 3 x 3 convolution.

`bits` is the size of a weight in quantisation-aware training, or 0 for a float network, whose
`round*` layers do nothing. Stored runs depend on the layers' names and on their order.
"""

import math
from collections.abc import Mapping
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import nn
from paddle.nn.functional import relu

from common.errors import UsageError
from paddle_resnet.config import Config
from paddle_resnet.modeling import quantisation
from paddle_resnet.modeling.architectures import ARCHITECTURES, BN_DECAY, BN_EPSILON, Architecture

StateDict = Mapping[str, NDArray[Any]]

_BOTTLENECK_EXPANSION = 4  # a bottleneck has this many times as many outputs as inner channels


def _create_conv(
    inputs: int, outputs: int, *, size: int, stride: int, layout: Any, bits: int
) -> nn.Conv2D:
    options: dict[str, Any] = {
        "padding": size // 2,
        "weight_attr": paddle.ParamAttr(initializer=nn.initializer.KaimingNormal()),
        "bias_attr": False,
        "data_format": layout,
    }
    if bits:
        return quantisation.Conv2D(bits, inputs, outputs, size, stride, **options)
    return nn.Conv2D(inputs, outputs, size, stride, **options)


def _create_bn(channels: int, layout: Any) -> nn.BatchNorm2D:
    return nn.BatchNorm2D(channels, momentum=BN_DECAY, epsilon=BN_EPSILON, data_format=layout)


def _create_rounding(bits: int, *, signed: bool) -> nn.Layer:
    """Create the layer that quantises an activation, which is unsigned after a ReLU."""
    return quantisation.Activation(signed=signed) if bits else nn.Identity()


def _create_classifier(features: int, classes: int, bits: int) -> nn.Linear:
    bound = 1 / math.sqrt(features)
    weight_attr = paddle.ParamAttr(initializer=nn.initializer.Uniform(-bound, bound))
    if bits:
        return quantisation.Linear(bits, features, classes, weight_attr=weight_attr)
    return nn.Linear(features, classes, weight_attr=weight_attr)


class Block(nn.Layer):
    """A residual block: two 3 x 3 convolutions, or a bottleneck of 1 x 1, 3 x 3 and 1 x 1."""

    def __init__(
        self, inputs: int, width: int, stride: int, *, bottleneck: bool, layout: str, bits: int = 0
    ) -> None:
        super().__init__()
        self.bottleneck = bottleneck
        self.outputs = width * _BOTTLENECK_EXPANSION if bottleneck else width

        def create_conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2D:
            return _create_conv(inputs, outputs, size=size, stride=stride, layout=layout, bits=bits)

        if bottleneck:
            self.conv1 = create_conv(inputs, width, size=1)
        else:
            self.conv1 = create_conv(inputs, width, size=3, stride=stride)
        self.bn1 = _create_bn(width, layout)
        self.conv2 = create_conv(width, width, size=3, stride=stride if bottleneck else 1)
        self.bn2 = _create_bn(width, layout)
        self.round1 = _create_rounding(bits, signed=False)
        self.round2 = _create_rounding(bits, signed=not bottleneck)
        if bottleneck:
            self.conv3 = create_conv(width, self.outputs, size=1)
            self.bn3 = _create_bn(self.outputs, layout)
            self.round3 = _create_rounding(bits, signed=True)

        self.downsample: nn.Layer = nn.Identity()
        if stride != 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(
                create_conv(inputs, self.outputs, size=1, stride=stride),
                _create_bn(self.outputs, layout),
                _create_rounding(bits, signed=True),
            )
        self.round_sum = _create_rounding(bits, signed=False)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        y = self.bn1(self.conv1(x))
        y = self.round1(relu(y))
        y = self.bn2(self.conv2(y))
        if self.bottleneck:
            y = self.round2(relu(y))
            y = self.bn3(self.conv3(y))
            y = self.round3(y)
        else:
            y = self.round2(y)
        total = y + self.downsample(x)
        if self.training and not self.bn2.training:
            # In float16 and NHWC, Paddle fuses BN, addition and ReLU into an operator that always
            # takes the batch's statistics, even for a frozen BN. This view keeps them apart.
            total = total.reshape([0, 0, 0, 0])  # 0 keeps a dimension's size
        output: paddle.Tensor = self.round_sum(relu(total))
        return output


class ResNet(nn.Layer):
    """With `bits`, weights are rounded to that many bits and activations to eight."""

    def __init__(
        self, architecture: Architecture, classes: int, channels: int, layout: Any, bits: int = 0
    ) -> None:
        """Build the layers, for inputs with that many `channels` in the `layout` NCHW or NHWC."""
        super().__init__()
        self.round_data = _create_rounding(bits, signed=True)
        stem_size = 3 if architecture.small_stem else 7
        self.conv1 = _create_conv(
            channels, architecture.width, size=stem_size, stride=2, layout=layout, bits=bits
        )
        self.bn1 = _create_bn(architecture.width, layout)
        self.round1 = _create_rounding(bits, signed=False)
        self.pool: nn.Layer = nn.Identity()
        if not architecture.small_stem:
            self.pool = nn.MaxPool2D(kernel_size=3, stride=2, padding=1, data_format=layout)

        self.stage_names = [f"layer{stage + 1}" for stage in range(len(architecture.depths))]
        inputs = architecture.width
        for stage, depth in enumerate(architecture.depths):
            width = architecture.width * 2**stage
            blocks = []
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                block = Block(
                    inputs,
                    width,
                    stride,
                    bottleneck=architecture.bottleneck,
                    layout=layout,
                    bits=bits,
                )
                blocks.append(block)
                inputs = block.outputs
            self.add_sublayer(self.stage_names[stage], nn.Sequential(*blocks))

        self.average = nn.AdaptiveAvgPool2D(1, data_format=layout)
        self.round_features = _create_rounding(bits, signed=False)
        self.fc = _create_classifier(inputs, classes, bits)

    def forward_features(self, data: paddle.Tensor) -> paddle.Tensor:
        """Return the pooled features that the classifier reads, one row for each image."""
        x = self.round_data(data)
        x = self.bn1(self.conv1(x))
        x = self.pool(self.round1(relu(x)))
        for name in self.stage_names:
            x = getattr(self, name)(x)
        pooled: paddle.Tensor = self.round_features(self.average(x).flatten(1))
        return pooled

    def forward(self, data: paddle.Tensor) -> paddle.Tensor:
        logits: paddle.Tensor = self.fc(self.forward_features(data))
        return logits

    def get_blocks(self) -> list[Block]:
        """Return the residual blocks of all stages, in the order in which they run."""
        return [block for name in self.stage_names for block in getattr(self, name)]

    def get_first_stages(self, count: int) -> list[nn.Layer]:
        """Return the stem and the first `count` stages. With a count of 0, not even the stem."""
        if not count:
            return []
        stages = [getattr(self, name) for name in self.stage_names[:count]]
        return [self.conv1, self.bn1, *stages]

    def get_bn_statistics(self) -> list[paddle.Tensor]:
        """Return the running means and variances of all BN layers."""
        tensors = self.state_dict()
        return [tensors[name] for name in tensors if name.endswith(("_mean", "_variance"))]

    def get_trained_parameters(self) -> list[paddle.Tensor]:
        """Return the parameters that get gradients. That leaves out BN's statistics."""
        return [parameter for parameter in self.parameters() if not parameter.stop_gradient]

    def copy_weights(self) -> dict[str, NDArray[Any]]:
        """Return the whole state dict as float32 arrays."""
        tensors = self.state_dict()
        return {name: tensor.astype("float32").numpy() for name, tensor in tensors.items()}


def create(config: Config, classes: int, weights: StateDict | None = None) -> ResNet:
    """Create a seeded network, and load `weights` into the parameters that they name."""
    architecture = ARCHITECTURES[config.model]
    bits = config.weight_bits if config.qat else 0
    paddle.seed(config.seed)
    # Optimiser state is stored under generated names, which must not depend on earlier networks.
    with paddle.utils.unique_name.guard():
        network = ResNet(architecture, classes, config.channels, config.data_layout, bits)
    if not weights:
        return network

    if not config.qat:
        weights = quantisation.drop_ranges(weights)
    tensors = network.state_dict()
    for name, values in weights.items():
        if list(values.shape) != list(tensors[name].shape):
            raise UsageError(
                f"these weights are not a {config.model}'s: {name} has the shape "
                f"{list(values.shape)}, not {list(tensors[name].shape)}. Give other weights."
            )
        tensors[name].set_value(values)
    return network
