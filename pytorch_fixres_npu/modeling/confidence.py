"""What a calibrated network needs besides its weights, to tell unknown pictures and its labels.

The temperature is part of the classifier's weights, so every file of an export has it.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from common.checkpoints import Checkpoint

FILE = "confidence.npz"


def distances(features: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """Return each picture's squared distance from the nearest centre, at a length of 1."""
    products = functional.normalize(features) @ centres.T
    return (1 - 2 * products + centres.square().sum(1)).amin(1)


@dataclass(frozen=True)
class Confidence:
    centres: NDArray[np.float32]  # the classes' mean features
    radius: NDArray[np.float32]  # a picture further than that from all of them is unknown
    thresholds: NDArray[np.float32]  # by class if pictures may have several labels, else empty

    @property
    def label_thresholds(self) -> list[float] | None:
        return list(self.thresholds.tolist()) or None

    def answers(self, logits: torch.Tensor, features: torch.Tensor) -> tuple[Any, Any]:
        """Return the probabilities, and whether each picture is unknown."""
        is_far = distances(features, torch.from_numpy(self.centres)) > float(self.radius)
        return logits.sigmoid() if len(self.thresholds) else logits.softmax(1), is_far

    def save(self, folder: Path) -> None:
        np.savez(folder / FILE, **vars(self))

    @classmethod
    def load(cls, stored: Checkpoint) -> Self | None:
        if FILE not in stored.manifest.files:
            return None
        with np.load(stored.folder / FILE) as arrays:
            return cls(**arrays)
