"""Filling in a structure that was drawn on only every second or third slice.

Such gaps come in a regular series, and the structure goes on behind each. The gap between two
lesions is a single one, or is wider than the others, and stays empty.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

Pixels = NDArray[np.bool_]

_MAX_STEP_MM = 15  # between drawn slices; every second slice counts at any thickness
_MAX_STEP_RATIO = 1.5  # between neighbouring gaps of a series, as 2, 3, 2 from 2.5 mm on 1 mm
_MIN_SERIES = 2  # gaps in a row
_MIN_SERIES_IF_DENSE = 3  # in a structure that is mostly drawn on neighbouring slices


class Gap(NamedTuple):
    below: int  # the drawn slices on both sides
    above: int

    @property
    def step(self) -> int:
        return self.above - self.below


def _continues(previous: Gap, gap: Gap) -> bool:
    """Return whether a gap starts at the slice where the previous ends, and is about as wide."""
    shorter, longer = sorted((previous.step, gap.step))
    return previous.above == gap.below and longer <= _MAX_STEP_RATIO * shorter


def _select_regular_gaps(gaps: Sequence[Gap], min_length: int) -> list[Gap]:
    """Return the gaps that belong to a series of at least `min_length` similar gaps in a row."""
    all_series: list[list[Gap]] = []
    for gap in gaps:
        if all_series and _continues(all_series[-1][-1], gap):
            all_series[-1].append(gap)
        else:
            all_series.append([gap])
    return [gap for series in all_series if len(series) >= min_length for gap in series]


def _find_short_gaps(drawn: Collection[int], thickness_mm: float) -> list[Gap]:
    """Return the gaps between the `drawn` slices that are narrow enough to have been skipped."""
    gaps = itertools.starmap(Gap, itertools.pairwise(sorted(drawn)))
    return [gap for gap in gaps if 1 < gap.step <= max(2, _MAX_STEP_MM / thickness_mm)]


def _find_skipped(
    slices: Pixels, thickness_mm: float, list_slices_of_file: Callable[[], Collection[int]]
) -> list[Gap]:
    """Return the gaps in a structure that come from skipped slices, and so should be filled.

    A gap counts only if the structure overlaps itself across it. In a structure that is mostly
    drawn on neighbouring slices, it must be part of a long series. In any other, it must be no
    wider than the gaps of a series. `list_slices_of_file` is as in `fill_in`.
    """
    drawn = np.flatnonzero(slices.any((1, 2))).tolist()
    gaps = _find_short_gaps(drawn, thickness_mm)
    gaps = [gap for gap in gaps if (slices[gap.below] & slices[gap.above]).any()]
    # The number of pairs of drawn slices with no gap between them.
    neighbours = int((np.diff(drawn) == 1).sum())
    if neighbours > len(gaps):
        return _select_regular_gaps(gaps, _MIN_SERIES_IF_DENSE)
    regular = _select_regular_gaps(gaps, _MIN_SERIES)
    if gaps and not regular and not neighbours:  # too small to tell, so the other structures do
        regular = _select_regular_gaps(
            _find_short_gaps(list_slices_of_file(), thickness_mm), _MIN_SERIES
        )
    widest = max((gap.step for gap in regular), default=0)
    return [gap for gap in gaps if gap.step <= widest]


def _compute_signed_distances(pixels: Pixels) -> NDArray[np.float64]:
    """Return each pixel's distance to the outline, which is positive inside."""
    padded = np.pad(pixels, 1)
    distances = ndimage.distance_transform_edt(padded) - ndimage.distance_transform_edt(~padded)
    return np.asarray(distances[1:-1, 1:-1])


def _blend_shapes(first: Pixels, second: Pixels, share: float) -> Pixels:
    """Return the shape that lies a `share` of the way from the first to the second.

    Both shapes are moved so that their centres meet at that point of the way, and their signed
    distances are blended by that share.
    """
    offset = np.subtract(ndimage.center_of_mass(second), ndimage.center_of_mass(first))
    distances = np.zeros(first.shape)
    for pixels, weight, shift in ((first, 1 - share, share), (second, share, share - 1)):
        moved = ndimage.shift(
            _compute_signed_distances(pixels), shift * offset, order=1, mode="nearest"
        )
        distances += weight * moved
    return np.asarray((distances > 0) | (first & second))


def _interpolate(slices: Pixels, gap: Gap) -> None:
    """Fill a gap between those parts of its two slices that lie over each other."""
    parts = ndimage.label(slices[gap.below] | slices[gap.above], np.ones((3, 3)))[0]
    for number, box in enumerate(ndimage.find_objects(parts), start=1):
        below, above = (slices[index][box] & (parts[box] == number) for index in gap)
        if not (below & above).any():
            continue
        for index in range(gap.below + 1, gap.above):
            slices[index][box] |= _blend_shapes(below, above, (index - gap.below) / gap.step)


def fill_in(
    slices: Pixels, thickness_mm: float, list_slices_of_file: Callable[[], Collection[int]]
) -> int:
    """Fill a structure's skipped slices, which are along the first axis, and return their number.

    `list_slices_of_file` gives the slices on which any structure of the same file is drawn.
    """
    gaps = _find_skipped(slices, thickness_mm, list_slices_of_file)
    for gap in gaps:
        _interpolate(slices, gap)
    return sum(gap.step - 1 for gap in gaps)
