"""ResNet v1.5: a bottleneck strides in its 3 x 3 convolution."""

import math
from collections.abc import Mapping
from typing import Any

import paddle
from numpy.typing import NDArray
from paddle import nn

from common.errors import UsageError
from paddle_resnet.architectures import ARCHITECTURES, Architecture
from paddle_resnet.config import Config

Weights = Mapping[str, NDArray[Any]]


def _conv(inputs: int, outputs: int, size: int, stride: int, layout: Any) -> nn.Conv2D:
    by_fan_in = paddle.ParamAttr(initializer=nn.initializer.KaimingNormal())
    options: dict[str, Any] = {"weight_attr": by_fan_in, "bias_attr": False, "data_format": layout}
    return nn.Conv2D(inputs, outputs, size, stride, padding=size // 2, **options)


def _bn(channels: int, layout: Any) -> nn.BatchNorm2D:
    return nn.BatchNorm2D(channels, momentum=0.9, epsilon=1e-5, data_format=layout)


class Block(nn.Layer):
    def __init__(self, inputs: int, width: int, stride: int, bottleneck: bool, layout: str) -> None:
        super().__init__()
        self.bottleneck = bottleneck
        self.outputs = width * 4 if bottleneck else width
        first, second = ((1, 1), (3, stride)) if bottleneck else ((3, stride), (3, 1))
        self.conv1, self.bn1 = _conv(inputs, width, *first, layout), _bn(width, layout)
        self.conv2, self.bn2 = _conv(width, width, *second, layout), _bn(width, layout)
        if bottleneck:
            self.conv3 = _conv(width, self.outputs, 1, 1, layout)
            self.bn3 = _bn(self.outputs, layout)
        self.downsample: nn.Layer = nn.Identity()
        if stride != 1 or inputs != self.outputs:
            projection = _conv(inputs, self.outputs, 1, stride, layout)
            self.downsample = nn.Sequential(projection, _bn(self.outputs, layout))

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        y = self.bn2(self.conv2(nn.functional.relu(self.bn1(self.conv1(x)))))
        if self.bottleneck:
            y = self.bn3(self.conv3(nn.functional.relu(y)))
        return nn.functional.relu(y + self.downsample(x))


class ResNet(nn.Layer):
    def __init__(self, shape: Architecture, classes: int, channels: int, layout: Any) -> None:
        super().__init__()
        self.conv1 = _conv(channels, shape.width, 3 if shape.small_stem else 7, 2, layout)
        self.bn1 = _bn(shape.width, layout)
        self.pool = nn.Identity() if shape.small_stem else nn.MaxPool2D(3, 2, 1, data_format=layout)
        self.stage_names = [f"layer{stage + 1}" for stage in range(len(shape.depths))]
        features = shape.width
        for stage, depth in enumerate(shape.depths):
            blocks = []
            for index in range(depth):
                stride = 2 if stage > 0 and index == 0 else 1
                blocks.append(
                    Block(features, shape.width << stage, stride, shape.bottleneck, layout)
                )
                features = blocks[-1].outputs
            self.add_sublayer(self.stage_names[stage], nn.Sequential(*blocks))
        self.average = nn.AdaptiveAvgPool2D(1, data_format=layout)
        uniform = nn.initializer.Uniform(-1 / math.sqrt(features), 1 / math.sqrt(features))
        self.fc = nn.Linear(features, classes, weight_attr=paddle.ParamAttr(initializer=uniform))

    def forward(self, data: paddle.Tensor) -> paddle.Tensor:
        x = self.pool(nn.functional.relu(self.bn1(self.conv1(data))))
        for name in self.stage_names:
            x = getattr(self, name)(x)
        logits: paddle.Tensor = self.fc(self.average(x).flatten(1))
        return logits

    def statistics(self) -> list[paddle.Tensor]:
        """BN's running means and variances."""
        return [t for name, t in self.state_dict().items() if name.endswith(("_mean", "_variance"))]

    def weights(self) -> dict[str, NDArray[Any]]:
        return {name: t.astype("float32").numpy() for name, t in self.state_dict().items()}


def create(config: Config, classes: int, weights: Weights | None = None) -> ResNet:
    """A seeded network, with `weights` (see `sources.fit`) in place of the ones they name."""
    paddle.seed(config.seed)
    # Optimiser state is stored under generated names, which must not depend on earlier networks.
    with paddle.utils.unique_name.guard():
        shape = ARCHITECTURES[config.model_arch_name]
        network = ResNet(shape, classes, config.channels, config.data_layout)
    tensors = network.state_dict()
    for name, values in (weights or {}).items():
        if list(values.shape) != list(tensors[name].shape):
            raise UsageError(
                f"these weights are not a {config.model_arch_name}'s: {name} has the shape "
                f"{list(values.shape)}, not {list(tensors[name].shape)}. Give other weights."
            )
        tensors[name].set_value(values)
    return network
