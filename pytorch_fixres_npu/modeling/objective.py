"""The network with its input transforms and its loss."""

import torch
from torch import nn

from common.images.tuning.augmentation import Targets
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.distributed.device import Device


class Objective(nn.Module):
    """From 8-bit pixels to the loss in one module, so that it compiles as one graph."""

    def __init__(
        self, network: nn.Module, device: Device, dtype: torch.dtype, smoothing: float = 0.0
    ) -> None:
        super().__init__()
        self.network, self.augment = network, Augment(device.layout).to(device.place)
        self.kind, self.dtype, self.smoothing = device.kind, dtype, smoothing

    def forward(
        self, pixels: torch.Tensor, labels: torch.Tensor | Targets, draws: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        images = self.augment(pixels, draws)
        if self.dtype == torch.float32:
            logits = self.network(images)
        else:
            with torch.autocast(self.kind, self.dtype):
                logits = self.network(images).float()
        if isinstance(labels, Targets):
            own, other = (nn.functional.one_hot(some, logits.shape[1]) for some in labels[:2])
            targets, first = own.float().lerp(other.float(), labels.weights[:, None]), labels.own
        else:
            targets = first = labels
        loss = nn.functional.cross_entropy(logits, targets, label_smoothing=self.smoothing)
        return loss, torch.stack([loss.detach(), (logits.argmax(1) == first).float().mean()])
