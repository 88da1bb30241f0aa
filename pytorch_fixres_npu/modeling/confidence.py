"""What a calibrated network needs besides its weights, to choose labels and tell unknown images.

An image is unknown if its features are far from those of every class. The temperature of the
calibration is part of the classifier's weights, so every file of an export has it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from common.checkpoints import Checkpoint

FILE = "confidence.npz"


def distances_to_nearest_centre(features: torch.Tensor, centres: torch.Tensor) -> torch.Tensor:
    """Scale each row of features to length 1; return its squared distance to the nearest centre."""
    products = functional.normalize(features) @ centres.T
    # |f - c|^2 = |f|^2 - 2 f.c + |c|^2, where |f| is 1.
    squared_distances = 1 - 2 * products + centres.square().sum(1)
    return squared_distances.amin(1)


class RecallTarget(NamedTuple):
    """What --target-recall asks of a class, and the probability from which an image is flagged."""

    recall: float
    threshold: float


@dataclass(frozen=True)
class Confidence:
    centres: NDArray[np.float32]  # the classes' mean features
    radius: NDArray[np.float32]  # an image further than that from all of them is unknown
    thresholds: NDArray[np.float32]  # by class if images may have several labels, else empty
    # A row for each class of --target-recall: its index, and its `RecallTarget`.
    recall_rows: NDArray[np.float64] = field(default_factory=lambda: np.zeros((0, 3)))

    @property
    def recall_targets(self) -> dict[int, RecallTarget]:
        """The targets of --target-recall, by class index."""
        return {int(index): RecallTarget(*target) for index, *target in self.recall_rows.tolist()}

    def list_recall_thresholds(self, classes: int) -> list[float | None] | None:
        """Return each class's threshold of --target-recall, or None if no class has one."""
        thresholds = {index: target.threshold for index, target in self.recall_targets.items()}
        return list(map(thresholds.get, range(classes))) if thresholds else None

    def with_recall_targets(self, targets: Mapping[int, RecallTarget]) -> Self:
        """Return a copy with these targets, which are by class index.

        Where an image may have several labels, a target's threshold also becomes its label's.
        """
        label_thresholds = self.thresholds.copy()
        if len(label_thresholds):
            label_thresholds[list(targets)] = [target.threshold for target in targets.values()]
        rows = np.array([(index, *target) for index, target in targets.items()])
        return replace(self, thresholds=label_thresholds, recall_rows=rows)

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
