"""What FixRes's fine-tuning changes in each network."""

import torch
from torch import nn

from pytorch_fixres_npu.config import PNASNET
from pytorch_fixres_npu.modeling import networks

_LAST_CELLS = ("cell_9", "cell_10", "cell_11")


def last_bn(network: nn.Module) -> dict[str, nn.Module]:
    """`layer4.2.bn3` in ResNet-50: the last one on the main path, if the network has any."""
    norms = [(name, m) for name, m in network.named_modules() if isinstance(m, nn.BatchNorm2d)]
    return dict([(name, norm) for name, norm in norms if "downsample" not in name][-1:])


def trained(architecture: str) -> tuple[str, ...]:
    """Return the names of the modules that get gradients."""
    cells = _LAST_CELLS if architecture == PNASNET else ()
    return (*cells, *networks.classifier_names(architecture))


def in_training_mode(architecture: str, network: nn.Module) -> tuple[str, ...]:
    return (*_LAST_CELLS, "head_drop") if architecture == PNASNET else tuple(last_bn(network))


def head(architecture: str, network: nn.Module) -> dict[str, torch.Tensor]:
    """Return a copy of the tensors that fine-tuning changes."""
    parts = [f"{name}." for name in trained(architecture)]
    parts += [f"{name}.running_" for name in last_bn(network)]
    tensors = network.state_dict().items()
    return {
        n: t.cpu().clone(memory_format=torch.contiguous_format)
        for n, t in tensors
        if n.startswith(tuple(parts))
    }
