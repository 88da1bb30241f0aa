"""ResNet-18, -34 and -50 in torchvision's form, and ResNet-20 and ResNet-8 for 32 px."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from mindspore import Tensor, nn, ops
from numpy.typing import NDArray

from common.errors import UsageError
from mindspore_slb.config import ARCHITECTURES, FLOAT, WITH_BOTTLENECKS, Config
from mindspore_slb.modeling import slb
from mindspore_slb.modeling.quant_types import Arrays

BN_DECAY = 0.9
_MARGINS = ((0, 0), (0, 0), (1, 1), (1, 1))


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, "pad", size // 2, weight_init="zeros")


def _shortcut(inputs: int, outputs: int, stride: int, bn_momentum: float) -> nn.Cell | None:
    if inputs == outputs:
        return None
    return nn.SequentialCell(
        _conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs, momentum=bn_momentum)
    )


class _Border(nn.Cell):
    """A border of zeros. On a CPU, `ops.Pad` takes a fifth of the whole forward pass."""

    def construct(self, x: Tensor) -> Any:
        row = ops.zeros((x.shape[0], x.shape[1], 1, x.shape[3]))
        column = ops.zeros((x.shape[0], x.shape[1], x.shape[2] + 2, 1))
        return ops.concat((column, ops.concat((row, x, row), 2), column), 3)


class Block(nn.Cell):
    def __init__(self, inputs: int, outputs: int, stride: int, bn_momentum: float) -> None:
        super().__init__()
        self.conv1 = _conv(inputs, outputs, 3, stride)
        self.bn1 = nn.BatchNorm2d(outputs, momentum=bn_momentum)
        self.conv2 = _conv(outputs, outputs, 3)
        self.bn2 = nn.BatchNorm2d(outputs, momentum=bn_momentum)
        self.shortcut = _shortcut(inputs, outputs, stride, bn_momentum)

    def construct(self, x: Tensor) -> Any:
        branch = self.bn2(self.conv2(ops.relu(self.bn1(self.conv1(x)))))
        if self.shortcut is not None:
            x = self.shortcut(x)
        return ops.relu(branch + x)


class Bottleneck(nn.Cell):
    def __init__(self, inputs: int, outputs: int, stride: int, bn_momentum: float) -> None:
        super().__init__()
        width = outputs // 4
        self.conv1 = _conv(inputs, width, 1)
        self.bn1 = nn.BatchNorm2d(width, momentum=bn_momentum)
        self.conv2 = _conv(width, width, 3, stride)
        self.bn2 = nn.BatchNorm2d(width, momentum=bn_momentum)
        self.conv3 = _conv(width, outputs, 1)
        self.bn3 = nn.BatchNorm2d(outputs, momentum=bn_momentum)
        self.shortcut = _shortcut(inputs, outputs, stride, bn_momentum)

    def construct(self, x: Tensor) -> Any:
        branch = ops.relu(self.bn2(self.conv2(ops.relu(self.bn1(self.conv1(x))))))
        if self.shortcut is not None:
            x = self.shortcut(x)
        return ops.relu(self.bn3(self.conv3(branch)) + x)


class ResNet(nn.Cell):
    def __init__(self, name: str, classes: int, bn_momentum: float = BN_DECAY) -> None:
        super().__init__()
        widths, _, self.has_large_stem = ARCHITECTURES[name]
        self.conv1 = _conv(3, widths[0], *((7, 2) if self.has_large_stem else (3, 1)))
        self.bn1 = nn.BatchNorm2d(widths[0], momentum=bn_momentum)
        # Golden Stick fails on a cell of ours that the network never calls.
        self.pad = _Border() if self.has_large_stem else ops.Pad(_MARGINS)
        self.pool = nn.MaxPool2d(3, 2)
        kind, expansion = (Bottleneck, 4) if name in WITH_BOTTLENECKS else (Block, 1)
        blocks, inputs, self.stage_ends = [], widths[0], list[int]()
        for stage, depth in enumerate(ARCHITECTURES[name].depths):
            for index in range(depth):
                outputs, stride = widths[stage] * expansion, 2 if stage and not index else 1
                blocks.append(kind(inputs, outputs, stride, bn_momentum))
                inputs = outputs
            self.stage_ends.append(len(blocks))
        self.blocks, self.mean = nn.SequentialCell(blocks), ops.ReduceMean()
        self.end_point = nn.Dense(inputs, classes, "zeros", "zeros")

    def stages(self, images: Tensor) -> list[Any]:
        """Return the output of each stage."""
        x, outputs = ops.relu(self.bn1(self.conv1(images))), []
        if self.has_large_stem:
            x = self.pool(self.pad(x))
        for index in range(len(self.blocks)):
            x = self.blocks[index](x)
            if index + 1 in self.stage_ends:
                outputs.append(x)
        return outputs

    def classify(self, x: Tensor) -> Any:
        return self.end_point(self.mean(x, (2, 3)))

    def construct(self, images: Tensor) -> Any:
        # Written out, since Golden Stick finds no layer that another method calls.
        x = ops.relu(self.bn1(self.conv1(images)))
        if self.has_large_stem:
            x = self.pool(self.pad(x))
        return self.end_point(self.mean(self.blocks(x), (2, 3)))


def freeze(network: Any, stages: int, all_statistics: bool) -> None:
    """Fix the stem and the first stages, if any, and perhaps all of BN's statistics."""
    count = network.stage_ends[:stages][-1] if stages else 0
    frozen = [network.conv1, network.bn1, *list(network.blocks)[:count]] if stages else []
    for parameter in (parameter for cell in frozen for parameter in cell.get_parameters()):
        parameter.requires_grad = False
    for cell in [network] if all_statistics else frozen:
        for norm in slb.cells_of(cell, nn.BatchNorm2d):
            norm.use_batch_statistics = False


def name_of(weights: Arrays) -> str | None:
    """Return the architecture that has these convolutions and normalisations."""

    def shapes(arrays: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
        return {name: a.shape for name, a in arrays.items() if not name.startswith("end_point.")}

    blocks = len({name.split(".")[1] for name in weights if name.startswith("blocks.")})
    for name in (name for name, own in ARCHITECTURES.items() if sum(own.depths) == blocks):
        if shapes(ResNet(name, 2).parameters_dict()).items() <= shapes(weights).items():
            return name
    return None


def _truncated_normal(random: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    values = random.standard_normal(shape, dtype=np.float32)
    while (outside := np.abs(values) > 2).any():
        values[outside] = random.standard_normal(int(outside.sum()), dtype=np.float32)
    return values


def _xavier_uniform(random: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    bound = math.sqrt(6 / ((shape[0] + shape[1]) * shape[2] * shape[3]))
    return (random.random(shape, dtype=np.float32) * 2 - 1) * np.float32(bound)


def _variance_scaling(random: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    deviation_after_truncation = 0.87962566
    scale = 1 / math.sqrt(math.prod(shape[1:4])) / deviation_after_truncation
    return _truncated_normal(random, shape) * np.float32(scale)


_CONV_INITS = {"XavierUniform": _xavier_uniform, "TruncatedNormal": _variance_scaling}


def for_training(config: Config, classes: int) -> Any:
    """Create the network with initial weights that depend only on the seed, alike on all ranks."""
    network, random = ResNet(config.model, classes), np.random.default_rng([2, config.seed])
    shape = network.end_point.weight.shape
    is_truncated = config.dense_init == "TruncatedNormal"
    dense = _truncated_normal(random, shape) if is_truncated else random.standard_normal(shape)
    slb.assign(network.end_point.weight, (0.01 * dense).astype(np.float32))
    draw = _CONV_INITS[config.conv_init]
    for conv in slb.cells_of(network, nn.Conv2d):
        slb.assign(conv.weight, draw(random, conv.weight.shape))
    scores = draw if config.score_init == "conv_init" else slb.normal_scores
    if config.quant_type == FLOAT:
        freeze(network, config.frozen_stages, config.freeze_bn)
    return slb.create_slb(config.quant_type, config.seed, scores, config.search).apply(network)


def as_teacher(name: str, weights: Arrays) -> Any:
    network = for_inference(Config(model=name, quant_type=FLOAT), weights)
    freeze(network, len(network.stage_ends), all_statistics=True)
    network.update_parameters_name("teacher.")
    return network


def for_inference(config: Config, weights: Arrays, bn_momentum: float = BN_DECAY) -> Any:
    network = ResNet(config.model, len(weights["end_point.bias"]), bn_momentum)
    network = slb.create_slb(config.quant_type).apply_for_inference(network)
    load(network, weights)
    return network.set_train(False)


def for_export(config: Config, weights: Arrays) -> Any:
    """Return the network with the standard padding operator, which takes any batch size."""
    network = for_inference(config, weights)
    del network.pad
    network.pad = ops.Pad(_MARGINS)
    return network


def load(network: nn.Cell, arrays: Mapping[str, NDArray[Any]], whole: bool = True) -> None:
    """Set each parameter that `arrays` names; with `whole`, none may be missing."""
    for parameter in network.get_parameters():
        values = arrays.get(parameter.name)
        if values is None and not whole:
            continue
        if values is None or values.shape != parameter.shape:
            raise UsageError(
                f"the weights have no {parameter.name} of shape {parameter.shape}. "
                "Give a checkpoint or a packed file that this app wrote."
            )
        slb.assign(parameter, values)
