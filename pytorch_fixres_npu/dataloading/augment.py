"""The transforms that run on the device: flip, colour jitter and normalisation."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from pytorch_fixres_npu.config import DEVIATION, MEAN

BRIGHTNESS, CONTRAST, SATURATION = range(3)


def encode(flip: bool, turns: list[tuple[int, float]]) -> NDArray[np.float32]:
    weights = [(f, (1 - f) * (k == CONTRAST), (1 - f) * (k == SATURATION)) for k, f in turns]
    return np.array([flip, *(weight for turn in weights for weight in turn)], np.float32)


def draw(random: np.random.Generator, jitter: float, flips: bool = True) -> NDArray[np.float32]:
    factors = random.uniform(1 - jitter, 1 + jitter, 3).tolist()
    turns = list(zip(random.permutation(3).tolist(), factors, strict=True))
    return encode(random.random() < 0.5 and flips, turns if jitter else [])


class Augment(torch.nn.Module):
    mean: torch.Tensor
    deviation: torch.Tensor
    luma: torch.Tensor

    def __init__(
        self,
        layout: torch.memory_format,
        mean: Sequence[float] = MEAN,
        std: Sequence[float] = DEVIATION,
    ) -> None:
        super().__init__()
        self.layout = layout
        constants = {"mean": mean, "deviation": std, "luma": (0.2989, 0.587, 0.114)}
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values).view(1, 3, 1, 1), persistent=False)

    def forward(self, pixels: torch.Tensor, draws: torch.Tensor | None = None) -> torch.Tensor:
        """From uint8 N x H x W x 3 to the network's input."""
        # Planes, since on a CPU arithmetic along an axis of three does not vectorise.
        x = pixels.permute(0, 3, 1, 2).contiguous().float() / 255
        if draws is not None:
            flip, *weights = draws[:, :, None, None, None].unbind(1)
            x = torch.where(flip > 0, x.flip(3), x)
            for turn in range(len(weights) // 3):
                own, of_mean, of_grey = weights[3 * turn : 3 * turn + 3]
                grey = (x * self.luma).sum(1, keepdim=True)
                other = of_grey * grey + of_mean * grey.mean((2, 3), keepdim=True)
                x = (own * x + other).clamp(0, 1)
        return ((x - self.mean) / self.deviation).contiguous(memory_format=self.layout)
