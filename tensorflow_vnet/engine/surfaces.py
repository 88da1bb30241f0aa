"""Distances between two masks' surfaces, weighted by area as in DeepMind's surface-distance."""

import itertools
from typing import Any

import numpy as np
import SimpleITK
from numpy.typing import NDArray
from surface_distance import lookup_tables

from common import watchdog
from tensorflow_vnet.imaging.label_map import LabelMap, enclosing_box

COLUMNS = ("hd95_mm", "surface_dice", "true_ml", "predicted_ml")


def _corner_codes(mask: NDArray[np.bool_]) -> NDArray[np.uint8]:
    """For each corner between voxels, a bit for each of the eight voxels that meet there."""
    padded, codes = np.pad(mask, 1).view(np.uint8), np.zeros(np.add(mask.shape, 1), np.uint8)
    for x, y, z in itertools.product((slice(None, -1), slice(1, None)), repeat=3):
        codes <<= 1
        codes |= padded[x, y, z]
    return codes


def _distances(start: NDArray[np.bool_], end: NDArray[np.bool_], spacing: Any) -> NDArray[Any]:
    """From each point of `start` to the nearest of `end`. SciPy's needs ten times the memory."""
    image = SimpleITK.GetImageFromArray(np.pad(end, 1).view(np.uint8))
    image.SetSpacing([float(side) for side in spacing[::-1]])
    field = SimpleITK.SignedMaurerDistanceMap(image, squaredDistance=False, useImageSpacing=True)
    return np.asarray(SimpleITK.GetArrayViewFromImage(field)[1:-1, 1:-1, 1:-1][start].clip(0))


def hd95_and_dice(
    first: NDArray[np.bool_], second: NDArray[np.bool_], spacing: Any, tolerance: float
) -> tuple[float, float]:
    """Return HD95 in mm and the surface Dice of two masks, neither of which is empty."""
    area_of = lookup_tables.create_table_neighbour_code_to_surface_area(spacing)
    codes = [_corner_codes(mask) for mask in (first, second)]
    surfaces = [(own != 0) & (own != 255) for own in codes]
    hd95 = near = total = 0.0
    for own, surface, other in zip(codes, surfaces, surfaces[::-1], strict=True):
        # Most distances are alike, so the areas are summed by distance rather than sorted.
        distances, kinds = np.unique(_distances(surface, other, spacing), return_inverse=True)
        areas = np.bincount(kinds, area_of[own[surface]])
        hd95 = max(hd95, float(distances[np.searchsorted(areas.cumsum(), 0.95 * areas.sum())]))
        near += areas[distances <= tolerance * (1 + 1e-6)].sum()  # they have single precision
        total += areas.sum()
    return hd95, near / total


@watchdog.suspend_timeout()
def by_label(
    predicted: LabelMap, truth: LabelMap, spacing: Any, tolerance: float
) -> NDArray[np.float64]:
    """Return COLUMNS for each foreground label. Without both surfaces, HD95 is infinite.

    A label that is unknown anywhere near has no true surface or volume.
    """
    rows = np.full((truth.table.shape[1] - 1, len(COLUMNS)), np.nan)
    rows[:, 2:] = np.column_stack([truth.sizes(), predicted.sizes()])[1:] * np.prod(spacing) / 1000
    for label, pair in enumerate(zip(truth.boxes(), predicted.boxes(), strict=True), start=1):
        box = enclosing_box(pair)
        if truth.unknown(label, box or ()).any():
            rows[label - 1, 2] = np.nan
        elif box:
            both = truth.inside(label, box), predicted.inside(label, box)
            rows[label - 1, :2] = (
                hd95_and_dice(*both, spacing, tolerance) if all(pair) else (np.inf, 0)
            )
    return rows
