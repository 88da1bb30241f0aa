"""The network with its input transforms and its loss."""

import torch
from torch import nn
from torch.nn import functional

from common.images.tuning.augmentation import MixedLabels
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.distributed.device import Device


def compute_loss_and_top1(
    logits: torch.Tensor, targets: torch.Tensor, *, multi_label: bool, smoothing: float = 0.0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a batch's mean loss and accuracy.

    `targets` has each image's class or, for mixed images and several labels, a row of weights.
    """
    predicted = logits.argmax(1)
    if multi_label:  # without smoothing, whose pull on many absent labels would drown the rest
        loss = functional.binary_cross_entropy_with_logits(logits, targets)
    else:
        loss = functional.cross_entropy(logits, targets, label_smoothing=smoothing)
    # With a row of weights, a prediction earns the weight of its class.
    hits = predicted == targets if targets.ndim == 1 else targets.gather(1, predicted[:, None])
    return loss, hits.float().mean()


def _to_class_rows(labels: torch.Tensor, classes: int) -> torch.Tensor:
    """Turn class numbers, or rows that flag several labels, into [images, classes] of 0 and 1."""
    if labels.ndim == 1:
        return functional.one_hot(labels, classes).float()
    return functional.pad(labels.float(), (0, classes - labels.shape[1]))


class Objective(nn.Module):
    """From 8-bit pixels to the loss in one module, so that it compiles as one graph."""

    def __init__(self, config: Config, network: nn.Module, device: Device) -> None:
        super().__init__()
        self.network = network
        self.augment = Augment(device.layout, config.mean, config.std).to(device.place)
        self.device_kind = device.kind
        self.dtype = device.dtype(config)
        self.multi_label = config.multi_label
        self.smoothing = config.label_smoothing

    def forward(
        self, pixels: torch.Tensor, labels: torch.Tensor | MixedLabels, draws: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the loss to differentiate, and [loss, top-1] to log.

        `draws` are the random numbers of the flip and the colour jitter.
        """
        images = self.augment(pixels, draws)
        if self.dtype == torch.float32:
            logits = self.network(images)
        else:
            with torch.autocast(self.device_kind, self.dtype):
                logits = self.network(images).float()
        classes = logits.shape[1]
        if isinstance(labels, MixedLabels):  # mixup or CutMix has blended each image with a partner
            image_labels, partner_labels, partner_weights = labels
            image_rows = _to_class_rows(image_labels, classes)
            partner_rows = _to_class_rows(partner_labels, classes)
            labels = image_rows.lerp(partner_rows, partner_weights[:, None])
        elif self.multi_label:
            labels = _to_class_rows(labels, classes)
        loss, top1 = compute_loss_and_top1(
            logits, labels, multi_label=self.multi_label, smoothing=self.smoothing
        )
        return loss, torch.stack([loss.detach(), top1])
