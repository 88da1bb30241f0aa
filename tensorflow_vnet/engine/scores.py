"""Scores of each validation case, and their means.

The *reference* is NVIDIA's V-Net for TensorFlow, whose scripts and flags this app also offers.

A mask holds a *code* for each voxel: a row of the mask's `table`, which has a column for each
label, the background first, and says whether the voxel is inside that label, outside it, or
unknown.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.engine import lesions, surfaces
from tensorflow_vnet.imaging.label_map import INSIDE, UNKNOWN, LabelMap, PackedMap

LEGEND = (
    "dice is hard and taken on each scan's own grid; "
    "soft_dice is the reference's score, on the network's grid."
)


# The rows of a case in `SegmentationMetrics.table`.
_TIMES_SCORED, _LOSS, _SOFT_DICE, _TWICE_INTERSECTION, _SIZES = _ROWS = range(5)


def count_overlaps(predicted: LabelMap, truth: LabelMap) -> NDArray[Any]:
    """Return the numerator and the denominator of each label's Dice, where the label is known.

    These are twice the voxels in both masks, and the sum of the masks' sizes. A voxel's code is a
    row of its mask's table, so it is enough to count how often each pair of codes occurs.
    """
    true_code_count = len(truth.table)
    is_nonzero = (predicted.codes > 0) | (truth.codes > 0)
    predicted_codes = predicted.codes[is_nonzero].astype(np.int32)
    # One number stands for each pair of codes. Division and remainder take it apart again below.
    voxel_pairs = predicted_codes * true_code_count + truth.codes[is_nonzero]
    pairs, counts = np.unique(voxel_pairs, return_counts=True)
    # Most voxels have code 0 in both masks. They are counted without being sorted.
    pairs = np.append(pairs, 0)
    counts = np.append(counts, is_nonzero.size - len(voxel_pairs))

    is_predicted = predicted.table[pairs // true_code_count] == INSIDE  # by pair and label
    true_states = truth.table[pairs % true_code_count]
    is_true = true_states == INSIDE
    sizes = counts @ (is_predicted & (true_states != UNKNOWN)) + counts @ is_true
    return np.stack([2 * counts @ (is_predicted & is_true), sizes])


def _average_finite(values: NDArray[np.float64]) -> float:
    """Return the mean of the finite values."""
    known = values[np.isfinite(values)]
    return float(known.mean()) if len(known) else np.nan


class SegmentationMetrics:
    """Results by validation case. Other ranks' rows are zero, so an all-reduce joins the tables."""

    def __init__(self, cases: int, labels: Sequence[str], *, in_pixels: bool = False) -> None:
        """Start with zeros for that many `cases`. `labels` has the background first.

        `in_pixels` says that the scans have no spacing, so lengths and sizes are in pixels.
        """
        self.in_pixels = in_pixels
        self.surface_columns = surfaces.name_columns(in_pixels=in_pixels)
        self.labels = list(labels)
        self.table = np.zeros((cases, len(_ROWS), len(labels)))
        self.surfaces = np.zeros((cases, len(labels) - 1, len(surfaces.COLUMNS)))
        self.lesions = np.zeros((cases, len(labels) - 1, len(lesions.COLUMNS)))
        self.packed_masks: dict[int, PackedMap] = {}  # this rank's predictions, for the report

    def add(self, item: int, loss: float, soft: NDArray[Any], overlap: NDArray[Any]) -> None:
        """Record a case's loss, its soft Dice by label, and the result of `count_overlaps`."""
        # The rows are those of `_ROWS`, with a column for each label. The loss fills its whole row.
        self.table[item] += [np.ones_like(soft), np.full_like(soft, loss), soft, *overlap]

    def add_mask(self, item: int, overlap: NDArray[Any]) -> None:
        """Record a case that has only the result of `count_overlaps`, and no loss or soft Dice."""
        self.add(item, np.nan, np.full(len(self.labels), np.nan), overlap)

    def select(self, items: Sequence[int], foreground: Sequence[str]) -> "SegmentationMetrics":
        """Return a copy with only these cases and these foreground labels, in the given order."""
        columns = [self.labels[1:].index(label) for label in foreground]
        selected = SegmentationMetrics(0, [self.labels[0], *foreground], in_pixels=self.in_pixels)
        selected.table = self.table[list(items)][..., [0, *(column + 1 for column in columns)]]
        selected.surfaces = self.surfaces[np.ix_(items, columns)]
        selected.lesions = self.lesions[np.ix_(items, columns)]
        return selected

    def _average_by_label(self, by_case: NDArray[np.float64]) -> dict[str, float]:
        """Return each foreground label's mean over the cases, if it has a score in any."""
        means = zip(self.labels[1:], map(_average_finite, by_case.T), strict=True)
        return {label: mean for label, mean in means if not np.isnan(mean)}

    def compute_surface_scores(self) -> dict[str, dict[str, float]]:
        """Return the mean HD95 and the mean surface Dice of each label.

        A case in which only one mask has the label has no finite HD95. It is left out of that mean,
        and counted under "unmatched".
        """
        hd95 = self.surfaces[..., surfaces.HD95]
        unmatched = zip(self.labels[1:], np.isinf(hd95).sum(0).tolist(), strict=True)
        return {
            self.surface_columns[surfaces.HD95]: self._average_by_label(hd95),
            "surface_dice": self._average_by_label(self.surfaces[..., surfaces.SURFACE_DICE]),
            "unmatched": {label: count for label, count in unmatched if count},
        }

    @property
    def dice(self) -> NDArray[np.float64]:
        """By case and foreground label; NaN where neither mask has the label, or it is unknown."""
        with np.errstate(invalid="ignore"):
            return np.asarray(self.table[:, _TWICE_INTERSECTION, 1:] / self.table[:, _SIZES, 1:])

    @property
    def soft_dice(self) -> NDArray[np.float64]:
        """By case and label, with the background; NaN for a case that has only a mask."""
        return self.table[:, _SOFT_DICE]

    @property
    def losses(self) -> NDArray[np.float64]:
        """By case; NaN for a case that has only a mask."""
        return self.table[:, _LOSS, 0]

    @property
    def case_dice(self) -> NDArray[np.float64]:
        """Each case's mean Dice, which is 1 where both masks are empty."""
        return np.nan_to_num([_average_finite(row) for row in self.dice], nan=1.0)

    def compute_scores(self) -> dict[str, Any]:
        """Return the means over the cases: Dice, and the soft Dice and loss if there are such."""
        assert (self.table[:, _TIMES_SCORED] == 1).all(), "each case must be scored exactly once"
        dice = self._average_by_label(self.dice)
        means: dict[str, Any] = {}
        if dice:
            means["mean_dice"] = float(np.mean(list(dice.values())))
        means["dice"] = dice
        if not np.isnan(self.losses).all():
            soft = zip(self.labels, map(_average_finite, self.soft_dice.T), strict=True)
            means["soft_dice"] = {label: mean for label, mean in soft if not np.isnan(mean)}
            means["loss"] = float(self.losses.mean())
        return means


def format_as_reference(scores: dict[str, Any]) -> dict[str, str]:
    """Return a log record in the reference's form, where LABEL_dice is the soft Dice, as text."""
    record = {}
    for name, suffix in (("soft_dice", "dice"), ("dice", "hard_dice")):
        for label, value in scores.get(name, {}).items():
            record[f"{label.lower().replace(' ', '_')}_{suffix}"] = str(value)
    return record


def rename_for_scribbles(scores: dict[str, Any], *, are_scribbles: bool) -> dict[str, Any]:
    """Return the scores, with "scribble_dice" for "dice" if the true masks are scribbles.

    The Dice of scribbled voxels is far above that of whole masks, and must not be taken for it.
    """
    if not are_scribbles:
        return dict(scores)
    return {name.replace("dice", "scribble_dice"): value for name, value in scores.items()}
