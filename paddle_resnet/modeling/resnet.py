"""ResNet v1.5: a bottleneck strides in its 3 x 3 convolution."""

import math
from collections.abc import Mapping
from functools import partial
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


def _conv(inputs: int, outputs: int, size: int, stride: int, layout: Any, bits: int) -> nn.Conv2D:
    by_fan_in = paddle.ParamAttr(initializer=nn.initializer.KaimingNormal())
    options: dict[str, Any] = {"weight_attr": by_fan_in, "bias_attr": False, "data_format": layout}
    kind = partial(quantisation.Conv2D, bits) if bits else nn.Conv2D
    return kind(inputs, outputs, size, stride, padding=size // 2, **options)


def _bn(channels: int, layout: Any) -> nn.BatchNorm2D:
    return nn.BatchNorm2D(channels, momentum=BN_DECAY, epsilon=BN_EPSILON, data_format=layout)


def _rounding(bits: int, signed: bool = False) -> nn.Layer:
    return quantisation.Activation(signed) if bits else nn.Identity()


class Block(nn.Layer):
    def __init__(
        self, inputs: int, width: int, stride: int, bottleneck: bool, layout: str, bits: int = 0
    ) -> None:
        super().__init__()
        self.bottleneck = bottleneck
        self.outputs = width * 4 if bottleneck else width
        first, second = ((1, 1), (3, stride)) if bottleneck else ((3, stride), (3, 1))
        self.conv1, self.bn1 = _conv(inputs, width, *first, layout, bits), _bn(width, layout)
        self.conv2, self.bn2 = _conv(width, width, *second, layout, bits), _bn(width, layout)
        self.round1, self.round2 = _rounding(bits), _rounding(bits, signed=not bottleneck)
        if bottleneck:
            self.conv3 = _conv(width, self.outputs, 1, 1, layout, bits)
            self.bn3, self.round3 = _bn(self.outputs, layout), _rounding(bits, signed=True)
        self.downsample: nn.Layer = nn.Identity()
        if stride != 1 or inputs != self.outputs:
            self.downsample = nn.Sequential(
                _conv(inputs, self.outputs, 1, stride, layout, bits),
                _bn(self.outputs, layout),
                _rounding(bits, signed=True),
            )
        self.round_sum = _rounding(bits)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        y = self.bn2(self.conv2(self.round1(relu(self.bn1(self.conv1(x))))))
        if self.bottleneck:
            y = self.round3(self.bn3(self.conv3(self.round2(relu(y)))))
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
    """With `bits`, weights are rounded to that many and activations to eight."""

    def __init__(
        self, shape: Architecture, classes: int, channels: int, layout: Any, bits: int = 0
    ) -> None:
        super().__init__()
        self.round_data = _rounding(bits, signed=True)
        self.conv1 = _conv(channels, shape.width, 3 if shape.small_stem else 7, 2, layout, bits)
        self.bn1, self.round1 = _bn(shape.width, layout), _rounding(bits)
        self.pool = nn.Identity() if shape.small_stem else nn.MaxPool2D(3, 2, 1, data_format=layout)
        self.stage_names = [f"layer{stage + 1}" for stage in range(len(shape.depths))]
        features = shape.width
        for stage, depth in enumerate(shape.depths):
            blocks = []
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                blocks.append(
                    Block(features, shape.width << stage, stride, shape.bottleneck, layout, bits)
                )
                features = blocks[-1].outputs
            self.add_sublayer(self.stage_names[stage], nn.Sequential(*blocks))
        self.average = nn.AdaptiveAvgPool2D(1, data_format=layout)
        self.round_features = _rounding(bits)
        uniform = nn.initializer.Uniform(-1 / math.sqrt(features), 1 / math.sqrt(features))
        linear = partial(quantisation.Linear, bits) if bits else nn.Linear
        self.fc = linear(features, classes, weight_attr=paddle.ParamAttr(initializer=uniform))

    def features(self, data: paddle.Tensor) -> paddle.Tensor:
        x = self.pool(self.round1(relu(self.bn1(self.conv1(self.round_data(data))))))
        for name in self.stage_names:
            x = getattr(self, name)(x)
        pooled: paddle.Tensor = self.round_features(self.average(x).flatten(1))
        return pooled

    def forward(self, data: paddle.Tensor) -> paddle.Tensor:
        logits: paddle.Tensor = self.fc(self.features(data))
        return logits

    def first_stages(self, count: int) -> list[nn.Layer]:
        """Return the stem and that many stages, or nothing for none."""
        stages = [getattr(self, name) for name in self.stage_names[:count]]
        return [self.conv1, self.bn1, *stages] if count else []

    def statistics(self) -> list[paddle.Tensor]:
        """BN's running means and variances."""
        return [t for name, t in self.state_dict().items() if name.endswith(("_mean", "_variance"))]

    def weights(self) -> dict[str, NDArray[Any]]:
        return {name: t.astype("float32").numpy() for name, t in self.state_dict().items()}


def create(config: Config, classes: int, weights: StateDict | None = None) -> ResNet:
    """Create a seeded network, and load `weights` into the parameters that they name."""
    paddle.seed(config.seed)
    # Optimiser state is stored under generated names, which must not depend on earlier networks.
    with paddle.utils.unique_name.guard():
        shape = ARCHITECTURES[config.model]
        bits = config.weight_bits if config.qat else 0
        network = ResNet(shape, classes, config.channels, config.data_layout, bits)
    tensors = network.state_dict()
    if weights and not config.qat:
        weights = quantisation.without_ranges(weights)
    for name, values in (weights or {}).items():
        if list(values.shape) != list(tensors[name].shape):
            raise UsageError(
                f"these weights are not a {config.model}'s: {name} has the shape "
                f"{list(values.shape)}, not {list(tensors[name].shape)}. Give other weights."
            )
        tensors[name].set_value(values)
    return network
