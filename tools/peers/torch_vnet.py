"""The V-Net app's reference network, loss and optimiser in PyTorch, in channels-last."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

VOLUME_SHAPE = (32, 32, 32)
BATCH_SIZE = 2
LABELS = 3
_SPATIAL_AXES = (2, 3, 4)


def _add_bn_relu(convolution: Any) -> nn.Module:
    """Return the convolution followed by batch normalisation and a ReLU."""
    norm = nn.BatchNorm3d(convolution.out_channels, eps=1e-3)
    return nn.Sequential(convolution, norm, nn.ReLU(inplace=True))


def _create_block(width: int) -> nn.Module:
    """Return three convolutions that keep the shape."""
    return nn.Sequential(*(_add_bn_relu(nn.Conv3d(width, width, 3, padding=1)) for _ in range(3)))


def _create_downsampling(inputs: int, outputs: int) -> nn.Module:
    return _add_bn_relu(nn.Conv3d(inputs, outputs, kernel_size=2, stride=2))


def _create_upsampling(inputs: int, outputs: int) -> nn.Module:
    return _add_bn_relu(nn.ConvTranspose3d(inputs, outputs, kernel_size=2, stride=2))


class VNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        encoder_widths = (32, 64, 128)
        self.stem = _add_bn_relu(nn.Conv3d(1, 16, 3, padding=1))
        self.down = nn.ModuleList(
            _create_downsampling(width // 2, width) for width in encoder_widths
        )
        self.encoder = nn.ModuleList(_create_block(width) for width in encoder_widths)
        self.up = nn.ModuleList([_create_upsampling(128, 64), _create_upsampling(128, 32)])
        self.decoder = nn.ModuleList([_create_block(128), _create_block(64)])
        self.last_up = _create_upsampling(64, 16)
        self.output = nn.Conv3d(16, LABELS, 3, padding=1)

    def forward(self, volumes: torch.Tensor) -> Any:
        x = self.stem(volumes) + volumes
        skips = []
        for down, block in zip(self.down, self.encoder, strict=True):
            x = down(x)
            x = x + block(x)
            skips.append(x)
        skips.pop()  # the deepest level is `x` itself
        for up, block in zip(self.up, self.decoder, strict=True):
            x = torch.cat([up(x), skips.pop()], 1)
            x = x + block(x)
        return self.output(self.last_up(x))


def _read_volumes(paths: list[Path], interpolation: str) -> torch.Tensor:
    """Return NIfTI files as one batch with one channel, each resized to `VOLUME_SHAPE`."""
    import nibabel

    volumes = []
    for path in paths:
        image: Any = nibabel.load(path)
        volume = torch.from_numpy(image.get_fdata()).float()[None, None]
        volumes.append(functional.interpolate(volume, VOLUME_SHAPE, mode=interpolation))
    return torch.cat(volumes)


def _compute_dice_loss(logits: torch.Tensor, masks: torch.Tensor) -> Any:
    """Return one minus the soft Dice score, summed over the labels and averaged over the batch."""
    # Both have the shape (batch, label, x, y, z).
    predicted = logits.softmax(1)
    truth = functional.one_hot(masks, LABELS).movedim(-1, 1)
    dice = 2 * (predicted * truth).sum(_SPATIAL_AXES) / (predicted + truth).sum(_SPATIAL_AXES)
    return (1 - dice).sum(1).mean()


def train_forever(task: Path) -> None:
    """Train on a Decathlon task until the process is killed, and print a line for each step."""
    cases = json.loads((task / "dataset.json").read_bytes())["training"]
    volumes = _read_volumes([task / case["image"] for case in cases], "trilinear")
    volumes = functional.instance_norm(volumes)
    masks = _read_volumes([task / case["label"] for case in cases], "nearest")[:, 0].long()
    network: Any = VNet()
    network.to(memory_format=torch.channels_last_3d)
    optimizer = torch.optim.RMSprop(
        network.parameters(), lr=1e-4, alpha=0.9, centered=True, foreach=True
    )
    while True:
        indices = torch.randint(len(volumes), (BATCH_SIZE,))
        logits = network(volumes[indices].contiguous(memory_format=torch.channels_last_3d))
        loss = _compute_dice_loss(logits, masks[indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    train_forever(Path(sys.argv[1]))
