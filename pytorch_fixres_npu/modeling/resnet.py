"""torchvision's ResNets and ResNeXts, and a small one for the demo."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
import torchvision
from torch import nn
from torchvision.models.resnet import BasicBlock

from pytorch_fixres_npu.config import ARCHITECTURES

StateDict = Mapping[str, torch.Tensor]


def _resnet8(classes: int) -> nn.Module:
    def stage(inputs: int, width: int) -> nn.Module:
        shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width))
        return nn.Sequential(BasicBlock(inputs, width, 2, shortcut))

    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(3, 16, 3, 2, 1, bias=False),
        bn1=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
        layer1=nn.Sequential(BasicBlock(16, 16)),
        layer2=stage(16, 32),
        layer3=stage(32, 64),
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(64, classes),
    )
    return nn.Sequential(layers)


def _build(architecture: str, classes: int) -> Any:
    if architecture == "ResNet8":
        return _resnet8(classes)
    return torchvision.models.get_model(architecture.lower(), num_classes=classes)


def create(architecture: str, classes: int, seed: int = 0, weights: StateDict | None = None) -> Any:
    """A seeded network, with `weights` in place of the ones they name."""
    torch.manual_seed(seed)
    network = _build(architecture, classes)
    network.load_state_dict(network.state_dict() | dict(weights or {}))
    return network


def recognise(weights: StateDict) -> str | None:
    """Return the architecture whose tensors, the classifier aside, are all in `weights`."""

    def shapes(tensors: StateDict) -> dict[str, torch.Size]:
        floats = {name: t.shape for name, t in tensors.items() if t.is_floating_point()}
        return {name: shape for name, shape in floats.items() if not name.startswith("fc.")}

    wanted = shapes(weights)
    with torch.device("meta"):
        return next((a for a in ARCHITECTURES if shapes(_build(a, 2).state_dict()) == wanted), None)


def first_stages(network: nn.Module, count: int) -> list[nn.Module]:
    """Return the stem and that many stages, or nothing for none."""
    names = {"conv1", "bn1", *(f"layer{stage + 1}" for stage in range(count))}
    return [module for name, module in network.named_children() if count and name in names]


def last_bn(network: nn.Module) -> tuple[str, nn.Module]:
    """`layer4.2.bn3` in ResNet-50: the last one on the main path."""
    norms = [(name, m) for name, m in network.named_modules() if isinstance(m, nn.BatchNorm2d)]
    return [(name, norm) for name, norm in norms if "downsample" not in name][-1]


def head(network: nn.Module) -> dict[str, torch.Tensor]:
    """Return a copy of the tensors that fine-tuning changes."""
    parts = ("fc.", f"{last_bn(network)[0]}.running_")
    return {name: t for name, t in weights_of(network).items() if name.startswith(parts)}


def weights_of(network: nn.Module) -> dict[str, torch.Tensor]:
    tensors = network.state_dict().items()
    return {n: t.cpu().clone(memory_format=torch.contiguous_format) for n, t in tensors}
