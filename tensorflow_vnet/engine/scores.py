"""Scores of each validation case, and their means."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.engine import surfaces
from tensorflow_vnet.imaging.label_map import INSIDE, UNKNOWN, LabelMap, PackedMap

LEGEND = (
    "dice is hard and taken on each scan's own grid; "
    "soft_dice is the reference's score, on the network's grid."
)


def overlaps(predicted: LabelMap, truth: LabelMap) -> NDArray[Any]:
    """For each label, where it is known: twice the voxels in both masks, and the masks' sizes."""
    is_used, codes = (predicted.codes > 0) | (truth.codes > 0), len(truth.table)
    joint = predicted.codes[is_used].astype(np.int32) * codes + truth.codes[is_used]
    pairs, counts = np.unique(joint, return_counts=True)
    pairs, counts = np.append(pairs, 0), np.append(counts, is_used.size - len(joint))
    ours, theirs = predicted.table[pairs // codes] == INSIDE, truth.table[pairs % codes]
    sizes = counts @ (ours & (theirs != UNKNOWN)) + counts @ (theirs == INSIDE)
    return np.stack([2 * counts @ (ours & (theirs == INSIDE)), sizes])


def _mean(values: NDArray[np.float64]) -> float:
    """Return the mean of the finite values."""
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else np.nan


class SegmentationMetrics:
    """Results by validation case. Other ranks' rows are zero, so an all-reduce joins the tables."""

    def __init__(self, cases: int, labels: Sequence[str]) -> None:
        self.labels = list(labels)
        # For each label: times seen, loss, soft Dice, and the two results of `overlaps`.
        self.table = np.zeros((cases, 5, len(labels)))
        self.surfaces = np.zeros((cases, len(labels) - 1, len(surfaces.COLUMNS)))
        self.packed_masks: dict[int, PackedMap] = {}  # this rank's predictions, for the report

    def add(self, item: int, loss: float, soft: NDArray[Any], overlap: NDArray[Any]) -> None:
        self.table[item] += [np.ones_like(soft), np.full_like(soft, loss), soft, *overlap]

    def add_mask(self, item: int, overlap: NDArray[Any]) -> None:
        """For a mask with no one grid of probabilities behind it, and so no loss or soft Dice."""
        self.add(item, np.nan, np.full(len(self.labels), np.nan), overlap)

    def _means(self, by_case: NDArray[np.float64]) -> dict[str, float]:
        means = zip(self.labels[1:], map(_mean, by_case.T), strict=True)
        return {label: mean for label, mean in means if not np.isnan(mean)}

    def surface_scores(self) -> dict[str, dict[str, float]]:
        """Means by label. HD95 leaves out the `unmatched` cases, where one mask lacks it."""
        unmatched = np.isinf(self.surfaces[..., 0]).sum(0).tolist()
        return {
            "hd95_mm": self._means(self.surfaces[..., 0]),
            "surface_dice": self._means(self.surfaces[..., 1]),
            "unmatched": {n: c for n, c in zip(self.labels[1:], unmatched, strict=True) if c},
        }

    @property
    def dice(self) -> NDArray[np.float64]:
        """By case and foreground label; NaN where neither mask has the label, or it is unknown."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self.table[:, 3, 1:] / self.table[:, 4, 1:])

    @property
    def case_dice(self) -> NDArray[np.float64]:
        """Each case's mean Dice, which is 1 where both masks are empty."""
        return np.nan_to_num([_mean(row) for row in self.dice], nan=1.0)

    def scores(self) -> dict[str, Any]:
        assert (self.table[:, 0] == 1).all(), "each case must be scored exactly once"
        hard = self._means(self.dice)
        means = {
            **({"mean_dice": float(np.mean(list(hard.values())))} if hard else {}),
            "dice": hard,
        }
        if np.isnan(self.table[:, 1]).all():
            return means
        soft = zip(self.labels, map(_mean, self.table[:, 2].T), strict=True)
        return means | {
            "soft_dice": {label: mean for label, mean in soft if not np.isnan(mean)},
            "loss": float(self.table[:, 1, 0].mean()),
        }


def reference_record(scores: dict[str, Any]) -> dict[str, str]:
    """The reference's keys, which are the soft Dice, then the hard one. Its values are text."""
    kinds = {"soft_dice": "dice", "dice": "hard_dice"}
    return {
        f"{label.lower().replace(' ', '_')}_{suffix}": str(value)
        for kind, suffix in kinds.items()
        for label, value in scores.get(kind, {}).items()
    }


def named(scores: dict[str, Any], *, are_scribbles: bool) -> dict[str, Any]:
    """The Dice of scribbled voxels is far above that of whole masks, so it has another name."""
    prefix = "scribble_" if are_scribbles else ""
    return {name.replace("dice", f"{prefix}dice"): value for name, value in scores.items()}
