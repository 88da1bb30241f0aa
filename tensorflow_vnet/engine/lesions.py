"""Counting the lesions that a prediction finds, misses and invents.

Dice weighs a lesion by its size, so it stays high if only the few largest of many are found.

A *lesion* is a 26-connected piece of a label, of any size. A true lesion is *detected* if any of
its voxels is predicted. A predicted lesion is a *false positive* if none of its voxels is true.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from common import watchdog
from tensorflow_vnet.imaging.label_map import (
    FULL_CONNECTIVITY,
    UNKNOWN,
    Box,
    LabelMap,
    find_enclosing_box,
)

COLUMNS = ("true_lesions", "detected_lesions", "predicted_lesions", "false_positives")
TRUE, DETECTED, PREDICTED, FALSE_POSITIVES = range(len(COLUMNS))

# Of the masks that have a label. A stray voxel splits an organ in a few masks of any data set.
_MIN_SHARE_IN_PIECES = 0.1


def _count_pieces(mask: NDArray[np.bool_], *places: NDArray[np.bool_]) -> list[int]:
    """Return, for each of the `places` within the mask, how many of its pieces reach into it."""
    pieces, _ = ndimage.label(mask, FULL_CONNECTIVITY)
    return [int(np.count_nonzero(np.bincount(pieces[place]))) for place in places]


def _count_label(predicted: LabelMap, truth: LabelMap, label: int, box: Box) -> list[float]:
    """Return one label's counts, given a box that holds it in both masks."""
    # The margin shows what borders on the lesions at the edge of the box.
    box = tuple(slice(max(0, span.start - 1), span.stop + 1) for span in box)
    is_true = truth.is_inside(label, box)
    is_predicted = predicted.is_inside(label, box)
    is_judged = is_predicted
    if (truth.table[:, label] == UNKNOWN).any():
        is_unknown = truth.is_unknown(label, box)
        if is_unknown.any() and is_unknown[ndimage.maximum_filter(is_true, size=3)].any():
            return [np.nan] * len(COLUMNS)
        is_judged = is_predicted & ~is_unknown
    overlap = is_true & is_predicted
    true_count, detected_count = _count_pieces(is_true, is_true, overlap)
    predicted_count, right_count = _count_pieces(is_predicted, is_judged, overlap)
    return [true_count, detected_count, predicted_count, predicted_count - right_count]


@watchdog.suspend_timeout()
def count(predicted: LabelMap, truth: LabelMap) -> NDArray[np.float64]:
    """Return an array with a row for each foreground label, and the columns of COLUMNS.

    A predicted lesion does not count if it lies wholly where the truth is unknown. A row is NaN if
    nobody has drawn the label, or if a true lesion borders on unknown voxels, as a scribble does:
    two such pieces may be one lesion.
    """
    rows = np.zeros((truth.table.shape[1] - 1, len(COLUMNS)))
    boxes_by_label = zip(truth.find_boxes(), predicted.find_boxes(), strict=True)
    for label, boxes in enumerate(boxes_by_label, start=1):
        if (truth.table[:, label] == UNKNOWN).all():
            rows[label - 1] = np.nan
        elif box := find_enclosing_box(boxes):
            rows[label - 1] = _count_label(predicted, truth, label, box)
    return rows


def comes_in_pieces(counts: NDArray[np.float64]) -> bool:
    """Return whether a label's true masks often have several pieces, given its counts by case."""
    in_pieces = np.sum(counts[:, TRUE] > 1)
    return bool(in_pieces and in_pieces / np.sum(counts[:, TRUE] > 0) >= _MIN_SHARE_IN_PIECES)


def compute_recall(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the share of the true lesions that are detected, or NaN where there is none."""
    with np.errstate(invalid="ignore"):
        return np.asarray(counts[..., DETECTED] / counts[..., TRUE])


def compute_precision(counts: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the share of the predicted lesions that are right, or NaN where there is none."""
    with np.errstate(invalid="ignore"):
        return np.asarray(1 - counts[..., FALSE_POSITIVES] / counts[..., PREDICTED])
