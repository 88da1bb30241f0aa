"""The transforms that run on the device: flip, colour jitter and normalisation.

The loader draws the random numbers, and sends them along as one row for each image, its "draw".
A row has 1 or 0 for the flip, and then three weights for each step of the jitter. Brightness,
contrast and saturation are each a blend of the image, its mean grey and its grey version, so one
formula serves for all three, and each image of a batch can have them in its own order.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from pytorch_fixres_npu.config import DEVIATION, MEAN

BRIGHTNESS, CONTRAST, SATURATION = range(3)
_WEIGHTS_PER_STEP = 3  # of the image, of its mean grey and of its grey version
_LUMA = (0.2989, 0.587, 0.114)  # torchvision's weights of red, green and blue in grey


def encode(jitter_steps: list[tuple[int, float]], *, flip: bool) -> NDArray[np.float32]:
    """Return the row for a flip and for jitter steps such as (CONTRAST, 1.2)."""
    row = [float(flip)]
    for kind, factor in jitter_steps:
        mean_grey_weight = 1 - factor if kind == CONTRAST else 0.0
        grey_weight = 1 - factor if kind == SATURATION else 0.0
        row += [factor, mean_grey_weight, grey_weight]
    return np.array(row, np.float32)


def draw(
    random: np.random.Generator, jitter: float, *, may_flip: bool = True
) -> NDArray[np.float32]:
    """Draw one image's row: a flip, and the three steps of a jitter in a random order.

    Each step's factor lies within `jitter` of 1. The same numbers are taken from `random` even if
    the flip or the jitter is off, so that later draws do not depend on that.
    """
    factors = random.uniform(1 - jitter, 1 + jitter, 3).tolist()
    kinds = random.permutation(3).tolist()
    is_flip_drawn = random.random() < 0.5
    jitter_steps = list(zip(kinds, factors, strict=True)) if jitter else []
    return encode(jitter_steps, flip=is_flip_drawn and may_flip)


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
        constants = {"mean": mean, "deviation": std, "luma": _LUMA}
        for name, values in constants.items():
            self.register_buffer(name, torch.tensor(values).view(1, 3, 1, 1), persistent=False)

    def forward(self, pixels: torch.Tensor, draws: torch.Tensor | None = None) -> torch.Tensor:
        """Turn uint8 N x H x W x 3 into the network's input. Without `draws`, only normalise."""
        # Channels first, since on a CPU arithmetic along an axis of three does not vectorise.
        images = pixels.permute(0, 3, 1, 2).contiguous().float() / 255
        if draws is not None:
            # Each column of `draws` becomes [N, 1, 1, 1], to broadcast over its image.
            flip, *weights = draws[:, :, None, None, None].unbind(1)
            images = torch.where(flip > 0, images.flip(3), images)
            for start in range(0, len(weights), _WEIGHTS_PER_STEP):
                factor, mean_grey_weight, grey_weight = weights[start : start + _WEIGHTS_PER_STEP]
                grey = (images * self.luma).sum(1, keepdim=True)
                blend = grey_weight * grey + mean_grey_weight * grey.mean((2, 3), keepdim=True)
                images = (factor * images + blend).clamp(0, 1)
        return ((images - self.mean) / self.deviation).contiguous(memory_format=self.layout)
