"""Dice scores of each validation case, and their means."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

LEGEND = (
    "dice is hard and taken on each scan's own grid; "
    "soft_dice is the reference's score, on the network's grid."
)


def overlaps(predicted: NDArray[np.uint8], truth: NDArray[np.uint8], labels: int) -> NDArray[Any]:
    """For each label: twice the voxels in both masks, and the sum of the masks' sizes."""

    def count(values: NDArray[np.uint8]) -> NDArray[np.intp]:
        return np.bincount(values.ravel(), minlength=labels)

    return np.stack([2 * count(truth[predicted == truth]), count(predicted) + count(truth)])


def _mean(values: NDArray[np.float64]) -> float:
    """Return the mean of the values that are not NaN."""
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else np.nan


class SegmentationMetrics:
    """Results by validation case. Other ranks' rows are zero, so an all-reduce joins the tables."""

    def __init__(self, cases: int, labels: Sequence[str]) -> None:
        self.labels = list(labels)
        # For each label: times seen, loss, soft Dice, and the two results of `overlaps`.
        self.table = np.zeros((cases, 5, len(labels)))

    def add(self, item: int, loss: float, soft: NDArray[Any], overlap: NDArray[Any]) -> None:
        self.table[item] += [np.ones_like(soft), np.full_like(soft, loss), soft, *overlap]

    @property
    def dice(self) -> NDArray[np.float64]:
        """By case and foreground label; NaN where neither mask has the label."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self.table[:, 3, 1:] / self.table[:, 4, 1:])

    @property
    def case_dice(self) -> NDArray[np.float64]:
        """Each case's mean Dice, which is 1 where both masks are empty."""
        return np.nan_to_num([_mean(row) for row in self.dice], nan=1.0)

    def scores(self) -> dict[str, Any]:
        assert (self.table[:, 0] == 1).all(), "each case must be scored exactly once"
        hard = dict(zip(self.labels[1:], map(_mean, self.dice.T), strict=True))
        hard = {label: value for label, value in hard.items() if not np.isnan(value)}
        return {
            **({"mean_dice": float(np.mean(list(hard.values())))} if hard else {}),
            "dice": hard,
            "soft_dice": dict(zip(self.labels, self.table[:, 2].mean(0).tolist(), strict=True)),
            "loss": float(self.table[:, 1, 0].mean()),
        }


def reference_record(scores: dict[str, Any]) -> dict[str, str]:
    """The reference's keys, which are the soft Dice, then the hard one. Its values are text."""
    kinds = {"soft_dice": "dice", "dice": "hard_dice"}
    return {
        f"{label.lower().replace(' ', '_')}_{suffix}": str(value)
        for kind, suffix in kinds.items()
        for label, value in scores[kind].items()
    }
