"""The part of a flat plan that says how large a pixel and a patch are.

A *flat* plan trains a 2-D network on single slices, which lie along z. `measures` has an entry for
each case. A label's *thickness* is its area over its outline: half the width of a line, and about
a fifth of the diameter of a disc.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import stats

from tensorflow_vnet.config import FLAT_AXIS, Config
from tensorflow_vnet.dataloading.auto import survey
from tensorflow_vnet.dataloading.auto.survey import BOX_CENTRE, BOX_SIDES, THICKNESS, Measures
from tensorflow_vnet.imaging.files import profiles, volumes

Floats = NDArray[np.float64]

_THIN_PERCENTILE = 25  # of a label's thicknesses over the cases
_MIN_THICKNESS = 4  # in pixels, below which no label is shrunk
_MIN_SEEN_SHARE = 0.5  # of an image, which a patch should cover if the labels allow it
_MIN_PATCH_SHARE = 4 / 9  # of the pixels that the device allows
_PATCH_OVER_THICKNESS = 24  # a patch's side over the thickest label's thickness

# Images show one scene at many resolutions if their sides differ, and the labels grow with them.
_SIDE_PERCENTILES = (10, 90)
_MIN_SIDE_RATIO = 1.5
_MIN_GROWTH = 0.5  # of the labels' thickness with the images' side, as an exponent
_MAX_ASPECT_RATIO_SPREAD = 2  # crops of one resolution differ in form more than a camera's images


def are_images(measures: Sequence[Measures]) -> bool:
    """Return whether every case is a single slice, or a movie of one."""
    return all(1 in case.shape or case.is_movie for case in measures)


def lay_flat(case: Measures) -> Measures:
    """Return a case's measures as they are once its slices lie along z."""
    axis = volumes.find_slice_axis(case.shape, case.spacing)

    def swap(values: Sequence[float]) -> list[float]:
        return profiles.swap_axes(values, axis, FLAT_AXIS)

    labels = [list(figures) if figures else None for figures in case.labels]
    for figures in filter(None, labels):
        figures[BOX_CENTRE] = swap(figures[BOX_CENTRE])
        figures[BOX_SIDES] = swap(figures[BOX_SIDES])
    shape = [int(side) for side in swap(case.shape)]
    return case._replace(shape=shape, spacing=swap(case.spacing), labels=labels)


def _measure_sides(measures: Sequence[Measures]) -> Floats:
    """Return, for each image, the side in pixels of a square of its area."""
    return np.sqrt([case.shape[0] * case.shape[1] for case in measures])


def _list_thicknesses(measures: Sequence[Measures]) -> Floats:
    """Return the thicknesses by label and case, which are NaN where a case lacks the label."""
    return np.array([figures[:, THICKNESS] for figures in survey.group_by_label(measures).values()])


def are_labels_thin(measures: Sequence[Measures]) -> bool:
    """Return whether every label is often so thin that it needs all of the images' pixels."""
    in_pixels = _list_thicknesses(measures) / [case.spacing[0] for case in measures]
    return bool(np.nanpercentile(in_pixels, _THIN_PERCENTILE, axis=1).max() < _MIN_THICKNESS)


def _measure_spread(values: Floats) -> float:
    low, high = np.percentile(values, _SIDE_PERCENTILES)
    return float(high / low)


def _differ_in_resolution(measures: Sequence[Measures]) -> bool:
    """Return whether larger images show the same things with more pixels, and not more things."""
    sides = _measure_sides(measures)
    aspect_ratios = np.array([max(case.shape[:2]) / min(case.shape[:2]) for case in measures])
    if any(case.has_spacing for case in measures) or _measure_spread(sides) < _MIN_SIDE_RATIO:
        return False
    if _measure_spread(aspect_ratios) > _MAX_ASPECT_RATIO_SPREAD:
        return False
    log_thicknesses = np.log(_list_thicknesses(measures))
    log_thicknesses -= np.nanmean(log_thicknesses, axis=1, keepdims=True)
    is_present = ~np.isnan(log_thicknesses)
    log_sides = np.broadcast_to(np.log(sides), is_present.shape)[is_present]
    if np.ptp(log_sides) == 0:
        return False
    growth = stats.linregress(log_sides, log_thicknesses[is_present])
    return bool(growth.slope - growth.stderr > _MIN_GROWTH)


def _choose_pixel_side(area: float, thicknesses: Floats, patch_pixels: int) -> float:
    """Return the side of a pixel at which a patch sees enough of an image of that `area`.

    It is smaller if the thinnest label would otherwise be lost.
    """
    thinnest = np.nanpercentile(thicknesses, _THIN_PERCENTILE, axis=1).min()
    return float(min(np.sqrt(area * _MIN_SEEN_SHARE / patch_pixels), thinnest / _MIN_THICKNESS))


def choose_image_side(measures: Sequence[Measures], patch_pixels: int) -> int:
    """Return the side that all images are resized to, or 0 if they should keep their sizes."""
    if not _differ_in_resolution(measures):
        return 0
    sides = _measure_sides(measures)
    typical_side = np.median(sides)
    thicknesses = _list_thicknesses(measures) * typical_side / sides
    shrinking = _choose_pixel_side(typical_side**2, thicknesses, patch_pixels)
    return round(typical_side / max(1, shrinking))


def choose_spacing(
    config: Config, measures: Sequence[Measures], patch_pixels: int
) -> tuple[float, ...]:
    """Return the median spacing, coarsened in the plane as far as the labels allow."""
    spacing = np.median([case.spacing for case in measures], axis=0)
    if not config.image_side:
        area = np.median([np.prod(np.multiply(case.shape, case.spacing)[:2]) for case in measures])
        pixel_side = _choose_pixel_side(area, _list_thicknesses(measures), patch_pixels)
        spacing = np.maximum(spacing, float(f"{pixel_side:.2g}"))
    spacing[FLAT_AXIS] = spacing.max()  # nothing is resampled along it
    return tuple(float(f"{side:.5g}") for side in spacing)


def choose_patch(config: Config, measures: Sequence[Measures], max_pixels: int) -> Floats:
    """Return a patch's sides: the typical image, cut down until it is small enough.

    Thin structures are told by what is near them, and learn faster from more and smaller patches.
    """
    if config.image_side:
        scales = (config.image_side / _measure_sides(measures))[:, None]
    else:
        scales = np.array([case.spacing[:2] for case in measures]) / config.spacing[:2]
    shapes = np.array([case.shape[:2] for case in measures]) * scales
    spacings = np.array([case.spacing[0] for case in measures])
    thickest = np.nanmedian(_list_thicknesses(measures) / spacings * scales[:, 0], axis=1).max()
    pixels = np.clip(
        (_PATCH_OVER_THICKNESS * thickest) ** 2, _MIN_PATCH_SHARE * max_pixels, max_pixels
    )
    patch = np.maximum(np.rint(np.median(shapes, axis=0)), 1)
    while patch.prod() > round(pixels):
        patch[patch.argmax()] -= 1
    return np.append(patch, 1)
