"""The part of a plan that says how large a voxel and a patch are.

Scans have *thick slices* if their voxels are much longer along one axis than along the others.
Such scans are all turned so that this is the same axis.

The *plan* is the settings of a training on patches, such as the spacing and the patch size, which
are derived from the data. `measures` has an entry for each case. A label's *figures* are an array
with a row for each case, and columns such as its thickness and the sides of its box.
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.config import THICK, Config
from tensorflow_vnet.dataloading.auto import survey
from tensorflow_vnet.dataloading.auto.survey import BOX_SIDES, THICKNESS, Measures
from tensorflow_vnet.imaging.files import profiles, volumes

Floats = NDArray[np.float64]

_SLICE_PERCENTILE = 10  # of the slices' thicknesses, as in nnU-Net, so that thin ones are not lost
_MIN_SEEN_SHARE = 1 / 16  # of a scan, which a patch should cover
_COARSENING_FACTOR = 1.05
_PATCH_OVER_LABEL = 2  # a patch's side over the typical label's longest one
_MIN_PATCH_SHARE = 3 / 8  # of the voxels that the device allows
_THICK_PATCH_FLATNESS = 5  # a patch's side in a slice over its side across the slices, in mm
_MIN_PATCH_SIDE = 4  # voxels


class TypicalScan(NamedTuple):
    spacing: Floats  # mm
    extent: Floats  # mm


def _find_thick_axis(measures: Sequence[Measures]) -> int | None:
    """Return the axis across most cases' slices, if the median case has thick slices."""
    # A case's anisotropy is its voxels' longest side over their second longest.
    anisotropies = [max(case.spacing) / sorted(case.spacing)[1] for case in measures]
    if np.median(anisotropies) <= THICK:
        return None
    axes = [volumes.slice_axis(case.spacing) for case in measures]
    axis, _ = Counter(axis for axis in axes if axis is not None).most_common()[0]
    return axis


def find_typical_scan(measures: Sequence[Measures]) -> TypicalScan:
    """Return the median spacing and extent. Across thick slices, the spacing is a finer one."""
    thick_axis = _find_thick_axis(measures)
    spacing_rows = []
    shape_rows = []
    for case in measures:
        case_axis = volumes.slice_axis(case.spacing)
        # Put each case's own slice axis where most cases have theirs, if both exist.
        spacing_rows.append(profiles.swap_axes(case.spacing, case_axis, thick_axis))
        shape_rows.append(profiles.swap_axes(case.shape, case_axis, thick_axis))
    spacings = np.array(spacing_rows)

    spacing = np.median(spacings, axis=0)
    if thick_axis is not None:
        thin_slice = np.percentile(spacings[:, thick_axis], _SLICE_PERCENTILE)
        in_plane_spacing = np.delete(spacing, thick_axis).max()
        spacing[thick_axis] = max(thin_slice, in_plane_spacing)
    return TypicalScan(spacing, extent=np.median(spacings * np.array(shape_rows), axis=0))


def choose_spacing(
    scan: TypicalScan, measures: Sequence[Measures], patch_voxels: int
) -> tuple[float, ...]:
    """Return the typical spacing, coarsened until a patch sees enough of a scan.

    The finest axes are coarsened first, and never beyond half the thinnest label's thickness.

    `patch_voxels` is the most voxels that a patch may have on this device.
    """
    labels = survey.group_by_label(measures).values()
    max_spacing = min(np.nanmedian(figures[:, THICKNESS]) for figures in labels) / 2
    spacing = scan.spacing
    finest = scan.spacing.min()
    # Go on while the share of a scan that a patch should cover has more voxels than a patch may.
    while (scan.extent / spacing).prod() * _MIN_SEEN_SHARE > patch_voxels:
        finest = finest * _COARSENING_FACTOR
        if finest > max_spacing:
            break
        spacing = np.maximum(scan.spacing, finest)
    return tuple(float(f"{side:.5g}") for side in spacing)


def _count_voxels_for_labels(config: Config, measures: Sequence[Measures]) -> float:
    """Return the voxels of a cube that holds the typical label with room around it."""
    labels = survey.group_by_label(measures).values()
    lengths_mm = [np.nanmedian(figures[:, BOX_SIDES].max(1)) for figures in labels]
    side_mm = _PATCH_OVER_LABEL * np.median(lengths_mm)
    return float(side_mm**3 / np.prod(config.spacing))


def choose_patch(
    config: Config, scan: TypicalScan, measures: Sequence[Measures], max_voxels: int
) -> Floats:
    """Return a patch's sides in voxels: the typical scan, cut down until it is small enough.

    The side that is longest in mm is cut first, so a patch tends to a cube. With thick slices, it
    tends to a flat box of half as many voxels.
    """
    patch: Floats = np.maximum(np.rint(scan.extent / config.spacing), 1)
    voxel_lengths = np.array(config.spacing)
    if config.slice_axis is not None:
        # The slices count as thicker than they are, so that this axis is cut the most.
        voxel_lengths[config.slice_axis] *= _THICK_PATCH_FLATNESS
        max_voxels //= 2
    elif patch.prod() > max_voxels:  # small structures learn faster from more and smaller patches
        enough = _count_voxels_for_labels(config, measures)
        max_voxels = int(np.clip(enough, _MIN_PATCH_SHARE * max_voxels, max_voxels))

    while patch.prod() > max_voxels:
        cuttable_lengths = np.where(patch > _MIN_PATCH_SIDE, patch * voxel_lengths, 0)
        patch[np.argmax(cuttable_lengths)] -= 1
    return patch
