"""The even grid of a DICOM series, whose slices may be closer in one stretch than in another.

A *gap* is the distance between neighbouring slices, and a *stretch* is a row of equal gaps. The
grid has a *plane* at every step of the narrowest stretch. A slice's *level* is its fractional index
among the planes.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
_MAX_DEVIATION = 0.1  # of equal gaps, as a share
_MIN_STRETCH = 3  # gaps; fewer wide ones are more likely slices that were lost


def _split_into_stretches(gaps: Floats) -> list[range]:
    """Return the indices of the gaps of each stretch."""
    stretches = []
    start = 0
    for index, gap in enumerate(gaps):
        if abs(gap - gaps[start]) > _MAX_DEVIATION * gaps[start]:
            stretches.append(range(start, index))
            start = index
    return [*stretches, range(start, len(gaps))]


def _is_transition(gaps: Floats, stretch: range) -> bool:
    """Return whether a stretch is one gap whose width lies between those of its neighbours."""
    if len(stretch) > 1 or stretch.start == 0 or stretch.stop == len(gaps):
        return False
    narrower, wider = sorted((gaps[stretch.start - 1], gaps[stretch.stop]))
    return bool(narrower < gaps[stretch.start] < wider)


def lay_out(gaps: Floats) -> tuple[float, Floats]:
    """Return the distance between the planes in mm, and each slice's level.

    Gaps that look like lost slices are refused. The slices of the narrowest stretch lie on planes.
    """
    if np.abs(gaps - np.median(gaps)).max() <= _MAX_DEVIATION * np.median(gaps):
        return float(gaps.mean()), np.arange(len(gaps) + 1, dtype=np.float64)
    stretches = [one for one in _split_into_stretches(gaps) if not _is_transition(gaps, one)]
    if min(map(len, stretches)) < _MIN_STRETCH:
        apart = f"{gaps.min():.3g} to {gaps.max():.3g} mm apart"
        raise ValueError(f"its slices are {apart}, as when one is missing")
    narrowest = min(stretches, key=lambda stretch: gaps[stretch].mean())
    spacing = float(gaps[narrowest].mean())
    heights = np.concatenate([[0], gaps.cumsum()])
    levels = (heights - heights[narrowest.start]) / spacing
    return spacing, levels - np.rint(levels[0])


def count_planes(levels: Floats) -> int:
    return int(np.rint(levels[-1])) + 1


def locate_planes(levels: Floats) -> Floats:
    """Return each plane's fractional index among the slices."""
    return np.interp(np.arange(count_planes(levels)), levels, np.arange(len(levels)))


def interpolate_planes(voxels: NDArray[np.float32], levels: Floats) -> NDArray[np.float32]:
    """Turn (column, row, slice, channel) into (column, row, plane, channel), linearly."""
    indices = locate_planes(levels)
    columns, rows, _, channels = voxels.shape
    planes: NDArray[Any] = np.empty((columns, rows, len(indices), channels), np.float32, order="F")
    for plane, index in enumerate(indices):
        below = voxels[:, :, int(np.floor(index))]
        above = voxels[:, :, int(np.ceil(index))]
        planes[:, :, plane] = below + (above - below) * np.float32(index % 1)
    return planes
