"""The network of a planned training: a backbone with two cheap heads on top.

The pooled head is linear, and reads the last feature with the statistics of every stage. The patch
head gives each patch a logit for each class, so its output is a heat map. The backbone keeps its
own classifier, through which it is fine-tuned and with which it also works alone.

Of the backbone's `Features`, `last` is the input of its own classifier, `statistics` has each
stage's means and deviations, and `patches` is a feature map, [images, rows, columns, channels].
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pytorch_fixres_npu.modeling import networks, stages
from pytorch_fixres_npu.modeling.networks import HEADS_PREFIX, StateDict
from pytorch_fixres_npu.modeling.stages import Features

PATCH_HEAD_MEMBERS = 3  # the patch head is the mean of this many, one from each fold
MEMBER_UNITS = 64  # in the hidden layer of each
STRONGEST_PATCHES = 3  # whose mean counts in an image's logit, beside the mean of all
_BACKBONE_PREFIX = "backbone."


class Explanation(NamedTuple):
    logits: Tensor  # [images, classes]
    heat_map: Tensor  # [images, classes, rows, columns]; the grid covers the whole input evenly
    features: Tensor  # [images, channels], on which `unknown` is measured


def pool_patch_logits(logits: Tensor) -> Tensor:
    """Turn [images, patches, classes] into [images, classes].

    The strongest patches find a small defect, and the mean of all tells a texture.
    """
    count = min(STRONGEST_PATCHES, int(logits.shape[1]))
    return logits.topk(count, dim=1).values.mean(1) + logits.mean(1)


class Heads(nn.Module):
    """From features to logits. The heads are fitted apart, and never get a gradient here."""

    patch_weight: Tensor  # of the patch head in the logits; the pooled head's is in its layer
    classifier_weight: Tensor  # of the backbone's classifier: 1 while it is fine-tuned, else 0

    def __init__(self, pooled_width: int, patch_width: int, hidden: int, classes: int) -> None:
        super().__init__()
        self.pooled = nn.Linear(pooled_width, classes)
        self.patch_hidden = nn.Linear(patch_width, hidden)
        self.patch_output = nn.Linear(hidden, classes)
        self.register_buffer("patch_weight", torch.ones(()))
        self.register_buffer("classifier_weight", torch.zeros(()))
        self.requires_grad_(requires_grad=False)

    def forward(self, features: Features) -> Explanation:
        """Return the sum of the two heads' logits, with the patch head's heat maps."""
        pooled_logits = self.pooled(torch.cat([features.last, features.statistics], dim=1))
        patch_logits = self.patch_output(functional.relu(self.patch_hidden(features.patches)))
        logits = pooled_logits + self.patch_weight * pool_patch_logits(patch_logits.flatten(1, 2))
        return Explanation(logits, patch_logits.permute(0, 3, 1, 2), features.last)

    def defer_to_classifier(self) -> None:
        """Let the backbone's classifier give the logits, since fine-tuning outdates the heads."""
        for tensor in (self.pooled.weight, self.pooled.bias, self.patch_weight):
            tensor.zero_()
        self.classifier_weight.fill_(1)


class NetworkWithHeads(nn.Module):
    """Its state dict has the backbone's tensors under their usual names, and `heads.*`."""

    def __init__(self, architecture: str, backbone: nn.Module, heads: Heads) -> None:
        super().__init__()
        self.architecture = architecture
        self.backbone = backbone
        self.heads = heads
        self.register_state_dict_post_hook(_remove_backbone_prefix)
        self.register_load_state_dict_pre_hook(_add_backbone_prefix)

    def explain(self, images: Tensor) -> Explanation:
        """Return the logits, the heat maps and the features of normalised images."""
        classifier_logits, features = read_features(self.architecture, self.backbone, images)
        explanation: Explanation = self.heads(features)
        logits = explanation.logits + self.heads.classifier_weight * classifier_logits
        return explanation._replace(logits=logits)

    def forward(self, images: Tensor) -> Tensor:
        return self.explain(images).logits


def _remove_backbone_prefix(_module: Any, tensors: dict[str, Any], prefix: str, *_: Any) -> None:
    """Rename `backbone.X` to `X` in a state dict that is being saved."""
    for name in list(tensors):
        if name.startswith(prefix + _BACKBONE_PREFIX):
            tensors[prefix + name.removeprefix(prefix + _BACKBONE_PREFIX)] = tensors.pop(name)


def _add_backbone_prefix(_module: Any, tensors: dict[str, Any], prefix: str, *_: Any) -> None:
    """Rename `X` to `backbone.X` in a state dict that is being loaded, except in the heads."""
    for name in list(tensors):
        if name.startswith(prefix) and not name.startswith(prefix + HEADS_PREFIX):
            tensors[prefix + _BACKBONE_PREFIX + name.removeprefix(prefix)] = tensors.pop(name)


def read_features(
    architecture: str, backbone: nn.Module, images: Tensor
) -> tuple[Tensor, Features]:
    """Run a backbone once, and return its classifier's logits and what the heads read."""
    with networks.record_features(architecture, backbone) as get_last_feature:
        logits, maps = stages.run_backbone(backbone, images)
        return logits, stages.summarise(get_last_feature(), maps)


@torch.no_grad()
def measure_pooled_widths(architecture: str, backbone: nn.Module, images: Tensor) -> list[int]:
    """Return how many of the pooled head's inputs come from each layer that it reads."""
    with networks.record_features(architecture, backbone) as get_last_feature:
        _logits, maps = stages.run_backbone(backbone, images)
        return stages.list_pooled_widths(get_last_feature(), maps)


def get_backbone(network: nn.Module) -> Any:
    """Return the network without its heads, if it has any."""
    return network.backbone if isinstance(network, NetworkWithHeads) else network


def has_heads(weights: Mapping[str, Any]) -> bool:
    return any(name.startswith(HEADS_PREFIX) for name in weights)


@torch.no_grad()
def add_heads(architecture: str, backbone: nn.Module, size: int) -> NetworkWithHeads:
    """Put random heads on a backbone on the CPU. One blank image shows how wide they must be."""
    logits, features = read_features(architecture, backbone.eval(), torch.zeros(1, 3, size, size))
    pooled_width = features.last.shape[1] + features.statistics.shape[1]
    hidden = PATCH_HEAD_MEMBERS * MEMBER_UNITS
    heads = Heads(pooled_width, features.patches.shape[3], hidden, logits.shape[1])
    return NetworkWithHeads(architecture, backbone, heads)


def restore_network(architecture: str, classes: int, weights: StateDict, size: int | None) -> Any:
    """Build the network that `weights` are of, with heads if they have them."""
    backbone_weights = networks.remove_heads(weights)
    backbone = networks.create(architecture, classes, weights=backbone_weights, size=size)
    return restore_heads(architecture, backbone, weights) if has_heads(weights) else backbone


def restore_heads(architecture: str, backbone: nn.Module, weights: StateDict) -> NetworkWithHeads:
    """Put the heads that `weights` have on a backbone."""
    tensors = {
        name.removeprefix(HEADS_PREFIX): tensor
        for name, tensor in weights.items()
        if name.startswith(HEADS_PREFIX)
    }
    hidden, patch_width = tensors["patch_hidden.weight"].shape
    classes, pooled_width = tensors["pooled.weight"].shape
    heads = Heads(pooled_width, patch_width, hidden, classes)
    heads.load_state_dict(tensors)
    return NetworkWithHeads(architecture, backbone, heads)
