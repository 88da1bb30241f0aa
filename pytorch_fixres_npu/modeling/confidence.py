"""What a calibrated network needs besides its weights, to choose labels and tell unknown images.

An image is unknown if its features are far from those of every class. The temperature of the
calibration is part of the classifier's weights, so every file of an export has it.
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


def distances_to_nearest_centre(features: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """Scale each row of features to length 1; return its squared distance to the nearest centre."""
    products = functional.normalize(features) @ centres.T
    squared_distances = 1 - 2 * products + centres.square().sum(1)
    return squared_distances.amin(1)


@dataclass(frozen=True)
class Confidence:
    centres: NDArray[np.float32]  # the classes' mean features
    radius: NDArray[np.float32]  # an image further than that from all of them is unknown
    thresholds: NDArray[np.float32]  # by class if images may have several labels, else empty

    @property
    def label_thresholds(self) -> list[float] | None:
        """Each class's threshold of probability, or None if every image has one label."""
        return list(self.thresholds.tolist()) or None

    def predict(self, logits: torch.Tensor, features: torch.Tensor) -> tuple[Any, Any]:
        """Return the probabilities, and whether each image is unknown."""
        distances = distances_to_nearest_centre(features, torch.from_numpy(self.centres))
        is_unknown = distances > float(self.radius)
        is_multi_label = len(self.thresholds) > 0
        probabilities = logits.sigmoid() if is_multi_label else logits.softmax(1)
        return probabilities, is_unknown

    def save(self, folder: Path) -> None:
        np.savez(folder / FILE, **vars(self))

    @classmethod
    def load(cls, stored: Checkpoint) -> Self | None:
        """Read it from a checkpoint or an export. Return None if the network is not calibrated."""
        if FILE not in stored.manifest.files:
            return None
        with np.load(stored.folder / FILE) as arrays:
            return cls(**arrays)
