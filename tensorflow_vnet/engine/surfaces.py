"""Distances between two masks' surfaces, weighted by area as in DeepMind's surface-distance."""

import itertools
from typing import Any

import numpy as np
import SimpleITK
from numpy.typing import NDArray
from surface_distance import lookup_tables

from common import watchdog
from tensorflow_vnet.imaging.files.volumes import MM3_PER_ML
from tensorflow_vnet.imaging.label_map import LabelMap, find_enclosing_box

COLUMNS = ("hd95_mm", "surface_dice", "true_ml", "predicted_ml")
PIXEL_COLUMNS = ("hd95_px", "surface_dice", "true_px", "predicted_px")  # without a spacing
HD95, SURFACE_DICE, TRUE_ML, PREDICTED_ML = range(len(COLUMNS))
_ROUNDING = 1e-6  # relative; the distances have single precision


def name_columns(*, in_pixels: bool) -> tuple[str, ...]:
    """Return the names of the columns of `score_labels`, which state their unit."""
    return PIXEL_COLUMNS if in_pixels else COLUMNS


def _encode_corners(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """Return a code for each corner between voxels: a bit for each of those that meet there."""
    padded = np.pad(mask, 1).view(np.uint8)
    codes = np.zeros(np.add(mask.shape, 1), np.uint8)
    # Each shifted view has, for every corner, one of the voxels that meet there.
    for view in itertools.product((slice(None, -1), slice(1, None)), repeat=mask.ndim):
        codes <<= 1
        codes |= padded[view]
    return codes


def _measure_distances(
    start: NDArray[np.bool_], end: NDArray[np.bool_], spacing: Any
) -> NDArray[Any]:
    """Return the mm from each point of `start` to the nearest of `end`.

    SciPy's distance transform would need ten times the memory.
    """
    image = SimpleITK.GetImageFromArray(np.pad(end, 1).view(np.uint8))
    image.SetSpacing([float(side) for side in spacing[::-1]])
    field = SimpleITK.SignedMaurerDistanceMap(image, squaredDistance=False, useImageSpacing=True)
    # Cut off the padding. The distances are negative inside `end`, where they count as 0.
    inner = (slice(1, -1),) * end.ndim
    return np.asarray(SimpleITK.GetArrayViewFromImage(field)[inner][start].clip(0))


def _compare_surfaces(
    first: NDArray[np.bool_], second: NDArray[np.bool_], spacing: Any, tolerance: float
) -> tuple[float, float]:
    """Return HD95 in mm and the surface Dice of two masks, neither of which is empty.

    HD95 is the distance within which 95% of a surface's area lies from the other surface, in the
    worse direction. The surface Dice is the share of both areas that lies within `tolerance`.
    Masks with two axes have outlines in place of surfaces.
    """
    if first.ndim == 2:
        area_by_code = lookup_tables.create_table_neighbour_code_to_contour_length(spacing)
    else:
        area_by_code = lookup_tables.create_table_neighbour_code_to_surface_area(spacing)
    all_inside = len(area_by_code) - 1  # the code of a corner whose voxels are all in the mask
    corner_codes = [_encode_corners(mask) for mask in (first, second)]
    surfaces = [(codes != 0) & (codes != all_inside) for codes in corner_codes]
    hd95 = 0.0
    near_area = 0.0
    total_area = 0.0
    for codes, surface, other in zip(corner_codes, surfaces, surfaces[::-1], strict=True):
        # Most distances are alike, so the areas are summed by distance rather than sorted.
        point_distances = _measure_distances(surface, other, spacing)
        distances, distance_indices = np.unique(point_distances, return_inverse=True)
        areas = np.bincount(distance_indices, area_by_code[codes[surface]])
        percentile_index = np.searchsorted(areas.cumsum(), 0.95 * areas.sum())
        hd95 = max(hd95, float(distances[percentile_index]))
        near_area += areas[distances <= tolerance * (1 + _ROUNDING)].sum()
        total_area += areas.sum()
    return hd95, near_area / total_area


@watchdog.suspend_timeout()
def score_labels(
    predicted: LabelMap, truth: LabelMap, spacing: Any, tolerance: float, *, in_pixels: bool = False
) -> NDArray[np.float64]:
    """Return an array with a row for each foreground label, and the columns of COLUMNS.

    `spacing` and the surface Dice's `tolerance` are in mm. Where only one mask has a label, HD95 is
    infinite. If the truth leaves a label unknown anywhere in the box around it, its surface scores
    and its true volume are NaN. With `in_pixels`, lengths are in pixels and volumes count them.
    """
    rows = np.full((truth.table.shape[1] - 1, len(COLUMNS)), np.nan)
    voxel_size = 1 if in_pixels else np.prod(spacing) / MM3_PER_ML
    rows[:, TRUE_ML] = truth.count_voxels_by_label()[1:] * voxel_size
    rows[:, PREDICTED_ML] = predicted.count_voxels_by_label()[1:] * voxel_size
    # The top and the bottom of a single slice are no surface of what it shows.
    single_axes = tuple(axis for axis, size in enumerate(truth.codes.shape) if size == 1)[-1:]
    for label, boxes in enumerate(
        zip(truth.find_boxes(), predicted.find_boxes(), strict=True), start=1
    ):
        row = rows[label - 1]
        box = find_enclosing_box(boxes)
        # If neither mask has the label, the empty tuple selects the whole scan.
        if truth.is_unknown(label, box or ()).any():
            row[TRUE_ML] = np.nan
        elif box and all(boxes):  # both masks have the label
            row[HD95], row[SURFACE_DICE] = _compare_surfaces(
                truth.is_inside(label, box).squeeze(single_axes),
                predicted.is_inside(label, box).squeeze(single_axes),
                np.delete(spacing, list(single_axes)),
                tolerance,
            )
        elif box:  # only one has it
            row[HD95] = np.inf
            row[SURFACE_DICE] = 0
    return rows
