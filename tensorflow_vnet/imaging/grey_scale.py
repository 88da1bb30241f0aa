"""The grey scale of a slice, whatever its modality and however closely it is cropped."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_OUTLIER_PERCENTILES = (1, 99)  # values beyond these, such as metal, count as these
_DARK_TISSUE_PERCENTILE = 10
_MAX_AIR_LEVEL = 0.25  # on a scale from the darkest value, at 0, to typical bright tissue, at 1
_DARK_MARGIN = 1 / 3  # of the range of the tissue; it keeps dark tissue from being black


def _leave_out_air(values: NDArray[Any]) -> NDArray[Any]:
    """Return the values above the mean if the others are mostly air, and otherwise all of them.

    A view from inside a body has no air, and its darker half is tissue that must be seen.
    """
    is_dark = values < values.mean()
    if is_dark.all() or not is_dark.any():
        return values
    darkest = values.min()
    dark_level = (np.median(values[is_dark]) - darkest) / (np.median(values[~is_dark]) - darkest)
    return values[~is_dark] if dark_level < _MAX_AIR_LEVEL else values


def _choose_window(values: NDArray[Any], structure_medians: Sequence[float]) -> tuple[float, float]:
    """Return the values that are shown as black and as white."""
    lowest = values.min()
    unpadded = values[values > lowest]  # scanners and masking tools pad with the lowest value
    if len(unpadded) == 0:
        return lowest, lowest
    tissue = _leave_out_air(unpadded.clip(*np.percentile(unpadded, _OUTLIER_PERCENTILES)))
    white = tissue.max()
    # A structure may be nearly as dark as air, as a lung or a heart's muscle is.
    dark = min([np.percentile(tissue, _DARK_TISSUE_PERCENTILE), *structure_medians])
    if dark >= white:  # all tissue has one value
        return lowest, white
    return max(lowest, dark - _DARK_MARGIN * (white - dark)), white


def to_grey_levels(plane: NDArray[Any], structures: Sequence[NDArray[np.bool_]]) -> NDArray[Any]:
    """Scale a plane to 0 to 255, so that its tissue and each of the `structures` can be seen.

    Values that are not finite are black.
    """
    levels = np.zeros(plane.shape)
    is_finite = np.isfinite(plane)
    if not is_finite.any():
        return levels
    values = plane[is_finite].astype(np.float64)
    values_by_structure = [values[is_inside[is_finite]] for is_inside in structures]
    medians = [float(np.median(inside)) for inside in values_by_structure if len(inside)]
    black, white = _choose_window(values, medians)
    levels[is_finite] = 255 * ((values - black) / ((white - black) or 1)).clip(0, 1)
    return levels
