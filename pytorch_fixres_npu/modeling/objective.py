"""The network with its input transforms and its loss."""

import torch
from torch import nn
from torch.nn import functional

from common.images.tuning.augmentation import MixedLabels
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.distributed.device import Device


def loss_and_top1(
    logits: torch.Tensor, targets: torch.Tensor, multi_label: bool, smoothing: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """`targets` has each picture's class, or a row with its share of each."""
    best = logits.argmax(1)
    if multi_label:  # without smoothing, whose pull on many absent labels would drown the rest
        loss = functional.binary_cross_entropy_with_logits(logits, targets)
    else:
        loss = functional.cross_entropy(logits, targets, label_smoothing=smoothing)
    is_right = best == targets if targets.ndim == 1 else targets.gather(1, best[:, None])
    return loss, is_right.float().mean()


class Objective(nn.Module):
    """From 8-bit pixels to the loss in one module, so that it compiles as one graph."""

    def __init__(self, config: Config, network: nn.Module, device: Device) -> None:
        super().__init__()
        self.network, self.kind, self.dtype = network, device.kind, device.dtype(config)
        self.augment = Augment(device.layout, config.mean, config.std).to(device.place)
        self.multi_label, self.smoothing = config.multi_label, config.label_smoothing

    def forward(
        self, pixels: torch.Tensor, labels: torch.Tensor | MixedLabels, draws: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        images = self.augment(pixels, draws)
        if self.dtype == torch.float32:
            logits = self.network(images)
        else:
            with torch.autocast(self.kind, self.dtype):
                logits = self.network(images).float()
        if isinstance(labels, MixedLabels):
            own, other = (self._rows(some, logits.shape[1]) for some in labels[:2])
            labels = own.lerp(other, labels.weights[:, None])
        elif self.multi_label:
            labels = self._rows(labels, logits.shape[1])
        loss, top1 = loss_and_top1(logits, labels, self.multi_label, self.smoothing)
        return loss, torch.stack([loss.detach(), top1])

    def _rows(self, labels: torch.Tensor, classes: int) -> torch.Tensor:
        if labels.ndim == 1:
            return functional.one_hot(labels, classes).float()
        return functional.pad(labels.float(), (0, classes - labels.shape[1]))
