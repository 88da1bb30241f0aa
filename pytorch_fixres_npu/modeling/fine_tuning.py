"""What FixRes's fine-tuning changes in each network."""

import torch
from torch import nn

from pytorch_fixres_npu.config import PNASNET
from pytorch_fixres_npu.modeling import heads, networks

_LAST_CELLS = ("cell_9", "cell_10", "cell_11")  # of PNASNet, which the original also fine-tunes


def find_last_batch_norm(network: nn.Module) -> str | None:
    """Return the name of the last BatchNorm on the main path: `layer4.2.bn3` in ResNet-50."""
    names = [
        name
        for name, module in network.named_modules()
        if isinstance(module, nn.BatchNorm2d) and "downsample" not in name
    ]
    return names[-1] if names else None


def list_trained_modules(architecture: str) -> tuple[str, ...]:
    """Return the names of the modules that get gradients."""
    cells = _LAST_CELLS if architecture == PNASNET else ()
    return (*cells, *networks.classifier_names(architecture))


def list_modules_in_training_mode(architecture: str, network: nn.Module) -> tuple[str, ...]:
    """Return the names of the modules whose statistics are updated or whose dropout is on."""
    if architecture == PNASNET:
        return (*_LAST_CELLS, "head_drop")
    last_norm = find_last_batch_norm(network)
    return (last_norm,) if last_norm else ()


def copy_changing_tensors(architecture: str, network: nn.Module) -> dict[str, torch.Tensor]:
    """Return a copy of the tensors that fine-tuning changes.

    Those are the trained modules', any heads', and the last BatchNorm's running statistics.
    """
    prefixes = [f"{name}." for name in list_trained_modules(architecture)]
    prefixes.append(networks.HEADS_PREFIX)
    if last_norm := find_last_batch_norm(heads.get_backbone(network)):
        prefixes.append(f"{last_norm}.running_")
    return {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in network.state_dict().items()
        if name.startswith(tuple(prefixes))
    }
