"""The V-Net app's reference network, loss and optimiser in PyTorch, in channels-last."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional

SIDE, BATCH, LABELS = 32, 2, 3


def _unit(convolution: Any) -> nn.Module:
    return nn.Sequential(convolution, nn.BatchNorm3d(convolution.out_channels, 1e-3), nn.ReLU(True))


def _block(width: int) -> nn.Module:
    return nn.Sequential(*(_unit(nn.Conv3d(width, width, 3, padding=1)) for _ in range(3)))


class VNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = _unit(nn.Conv3d(1, 16, 3, padding=1))
        self.down = nn.ModuleList(_unit(nn.Conv3d(w // 2, w, 2, 2)) for w in (32, 64, 128))
        self.encoder = nn.ModuleList(map(_block, (32, 64, 128)))
        self.up = nn.ModuleList(_unit(nn.ConvTranspose3d(128, w, 2, 2)) for w in (64, 32))
        self.decoder = nn.ModuleList(map(_block, (128, 64)))
        self.last = _unit(nn.ConvTranspose3d(64, 16, 2, 2))
        self.output = nn.Conv3d(16, LABELS, 3, padding=1)

    def forward(self, volumes: torch.Tensor) -> Any:
        x, skips = self.first(volumes) + volumes, []
        for down, block in zip(self.down, self.encoder, strict=True):
            x = down(x)
            x = x + block(x)
            skips.append(x)
        for up, block, skip in zip(self.up, self.decoder, skips[-2::-1], strict=True):
            x = torch.cat([up(x), skip], 1)
            x = x + block(x)
        return self.output(self.last(x))


def _read(paths: list[Path], mode: str) -> torch.Tensor:
    import nibabel

    images: list[Any] = [nibabel.load(path) for path in paths]
    arrays = (torch.from_numpy(image.get_fdata()).float()[None, None] for image in images)
    return torch.cat([functional.interpolate(array, (SIDE,) * 3, mode=mode) for array in arrays])


def train(task: Path) -> None:
    cases = json.loads((task / "dataset.json").read_bytes())["training"]
    volumes = functional.instance_norm(_read([task / c["image"] for c in cases], "trilinear"))
    masks = _read([task / c["label"] for c in cases], "nearest")[:, 0].long()
    network: Any = VNet()
    network.to(memory_format=torch.channels_last_3d)
    optimizer = torch.optim.RMSprop(network.parameters(), 1e-4, 0.9, centered=True, foreach=True)
    while True:
        chosen = torch.randint(len(volumes), (BATCH,))
        logits = network(volumes[chosen].contiguous(memory_format=torch.channels_last_3d))
        predicted = logits.softmax(1)
        truth = functional.one_hot(masks[chosen], LABELS).movedim(-1, 1)
        dice = 2 * (predicted * truth).sum((2, 3, 4)) / (predicted + truth).sum((2, 3, 4))
        loss = (1 - dice).sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"step loss {loss.item():.3f}", flush=True)


if __name__ == "__main__":
    train(Path(sys.argv[1]))
