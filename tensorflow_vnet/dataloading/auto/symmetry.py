"""Whether a scan's mirror image can be trained on, and which labels then swap.

A label is *sided* if only its place tells it: it keeps to one side of the scan, or to one side of
a label of similar form. A mirror image would teach the wrong place, unless the label has a *twin*
to swap with, as the left kidney has in the right one. This is judged by the masks alone, since the
labels' names would tell in only some languages.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.dataloading.auto import survey
from tensorflow_vnet.dataloading.auto.survey import (
    BOX_CENTRE,
    BOX_SIDES,
    THICKNESS,
    VOLUME,
    Measures,
)

Figures = NDArray[np.float64]  # of a label: a row for each case, which is NaN where it is absent

# A label's form is its volume, its thickness and its box's three sides.
_FORM = [VOLUME, THICKNESS, *range(BOX_SIDES.start, BOX_SIDES.stop)]
_SIMILAR_FACTORS = (2.5, 1.4, 1.5, 1.5, 1.5)  # within these, two forms could be confused
_TWIN_FACTORS = (1.3, 1.15, 1.2, 1.2, 1.2)  # within these, they are taken for mirror images
_MIN_CONSISTENCY = 0.8  # the share of the cases on one side, less the share on the other
_MIN_CASES = 3  # that can show on which side of the scan a label lies


def _are_side_by_side(first: Figures, second: Figures, factors: Sequence[float], axis: int) -> bool:
    """Return whether two labels have a similar form and lie in a fixed order along `axis`.

    `factors` has the largest allowed ratio for each figure of `_FORM`. A case counts for an order
    only if the labels are further apart along the axis than across it.
    """
    # The sum is NaN in a case that lacks either label.
    has_both = ~np.isnan(first[:, VOLUME] + second[:, VOLUME])
    if not has_both.any():
        return False
    first = first[has_both]
    second = second[has_both]
    log_ratios = np.median(np.log(first[:, _FORM] / second[:, _FORM]), axis=0)
    has_same_form = (np.abs(log_ratios) < np.log(factors)).all()

    offsets = first[:, BOX_CENTRE] - second[:, BOX_CENTRE]
    along = offsets[:, axis]
    across = np.linalg.norm(np.delete(offsets, axis, 1), axis=1)
    directions = np.where(np.abs(along) > across, np.sign(along), 0)
    return bool(has_same_form and abs(np.mean(directions)) > _MIN_CONSISTENCY)


def _find_side(figures: Figures, offsets: NDArray[np.float64], axis: int) -> int:
    """Return -1 or 1 if a label keeps to that side of the scan, and else 0.

    `offsets` has the distance of its centre from the middle of each scan, along the axis.
    """
    is_present = ~np.isnan(figures[:, VOLUME])
    if is_present.sum() < _MIN_CASES:
        return 0
    # In units of the label's own width, so beyond a half it lies wholly on one side.
    offsets_in_widths = offsets[is_present] / figures[is_present, BOX_SIDES.start + axis]
    is_clear_of_middle = np.abs(offsets_in_widths) > 0.5
    mean_side = np.mean(np.where(is_clear_of_middle, np.sign(offsets_in_widths), 0))
    return int(np.sign(mean_side)) if abs(mean_side) > _MIN_CONSISTENCY else 0


def find_twins(
    measures: Sequence[Measures], axis: int = 0, *, are_scribbles: bool = False
) -> list[int] | None:
    """Return the labels that swap in a mirror image along `axis`, as a flat list of pairs.

    Return None if a mirror image would mislead, because a sided label has no twin or several.
    `are_scribbles` says that the masks label only some strokes of each structure.
    """
    figures = survey.group_by_label(measures)
    middles = np.array([case.shape[axis] * case.spacing[axis] / 2 for case in measures])
    offsets = {label: figures[label][:, BOX_CENTRE.start + axis] - middles for label in figures}
    side_of = {label: _find_side(figures[label], offsets[label], axis) for label in figures}

    similar_pairs = []
    for first, second in itertools.combinations(figures, 2):
        if not _are_side_by_side(figures[first], figures[second], _SIMILAR_FACTORS, axis):
            continue
        # Scribbles all have one form, so of those only a pair across the middle counts.
        is_across_middle = np.nanmedian(offsets[first]) * np.nanmedian(offsets[second]) < 0
        if is_across_middle or not are_scribbles:
            similar_pairs.append((first, second))

    twins = []
    for first, second in similar_pairs:
        are_opposite = side_of[first] * side_of[second] < 0
        if are_opposite and _are_side_by_side(figures[first], figures[second], _TWIN_FACTORS, axis):
            twins += [first, second]

    # Mirroring is safe if each sided label is in exactly one pair of twins. Similar labels in a
    # fixed order are sided too, unless one of them has a twin.
    sided = {label for label, side in side_of.items() if side}
    for pair in similar_pairs:
        if set(twins).isdisjoint(pair):
            sided.update(pair)
    return twins if sorted(twins) == sorted(sided) else None
