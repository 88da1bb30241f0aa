"""Whether a scan's mirror image can be trained on, and which labels then swap."""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.dataloading.auto import survey
from tensorflow_vnet.dataloading.auto.survey import CENTRE, SIDES, THICKNESS, VOLUME, Measures

_FORM = [VOLUME, THICKNESS, *range(SIDES.start, SIDES.stop)]
# Factors on those figures, within which two labels could be mistaken for each other, and within
# which they are taken for each other's mirror images.
_ALIKE, _TWINS = (2.5, 1.4, 1.5, 1.5, 1.5), (1.3, 1.15, 1.2, 1.2, 1.2)

Figures = NDArray[np.float64]  # of a label, by case


def _lie_side_by_side(first: Figures, second: Figures, factors: Sequence[float], axis: int) -> bool:
    """Whether two labels are alike in form, and always lie beside each other along an axis."""
    is_both = ~np.isnan(first[:, VOLUME] + second[:, VOLUME])
    first, second = first[is_both], second[is_both]
    if not is_both.any():
        return False
    ratios = np.abs(np.median(np.log(first[:, _FORM] / second[:, _FORM]), axis=0))
    offset = first[:, CENTRE] - second[:, CENTRE]
    is_beside = np.abs(offset[:, axis]) > np.linalg.norm(np.delete(offset, axis, 1), axis=1)
    is_steady = abs(np.mean(np.sign(offset[:, axis]) * is_beside)) > 0.8
    return bool(is_steady and (ratios < np.log(factors)).all())


def _side(rows: Figures, middles: Figures, axis: int) -> int:
    """Return -1 or 1 if a label keeps to that side of the scan, and else 0."""
    is_there = ~np.isnan(rows[:, VOLUME])
    offset = (rows[:, CENTRE.start + axis] - middles)[is_there] / rows[is_there, SIDES.start + axis]
    lean = np.mean(np.sign(offset) * (np.abs(offset) > 0.5))
    return int(np.sign(lean)) if is_there.sum() >= 3 and abs(lean) > 0.8 else 0


def find_twins(
    measures: Sequence[Measures], are_scribbles: bool = False, axis: int = 0
) -> list[int] | None:
    """Return pairs of the indices of labels that swap, or None if a mirror image would mislead.

    It would if a label keeps to one side and has no twin. Names would tell in only some languages.
    """
    labels = survey.by_label(measures)
    middles = np.array([one.shape[axis] * one.spacing[axis] / 2 for one in measures])
    sides = {label: _side(rows, middles, axis) for label, rows in labels.items()}
    pairs = [
        (a, b)
        for a, b in itertools.combinations(labels, 2)
        if _lie_side_by_side(labels[a], labels[b], _ALIKE, axis)
    ]
    if are_scribbles:  # they all have one form, so only a pair across the middle counts
        leans = {
            n: np.nanmedian(rows[:, CENTRE.start + axis] - middles) for n, rows in labels.items()
        }
        pairs = [(a, b) for a, b in pairs if leans[a] * leans[b] < 0]
    paired = [
        label
        for a, b in pairs
        if sides[a] * sides[b] < 0 and _lie_side_by_side(labels[a], labels[b], _TWINS, axis)
        for label in (a, b)
    ]
    sided = {label for label, side in sides.items() if side}
    sided |= {label for pair in pairs if set(paired).isdisjoint(pair) for label in pair}
    return paired if sorted(paired) == sorted(sided) else None
