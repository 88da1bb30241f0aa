"""Laying the contours of an RTSTRUCT on the slices of their scan.

`mended` counts, by kind, the faults that reading has repaired, so that the user can be told.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.files import itk_files, polygons, skipped_slices
from tensorflow_vnet.imaging.files.polygons import Floats, Polygon
from tensorflow_vnet.imaging.files.volumes import Volume

OFF_GRID = 0.25  # of a voxel: planning systems round positions to a tenth of a millimetre
_LARGEST_FLAT_EXTENT = 2 * OFF_GRID  # a contour may stray to either side of its slice
_SLICE_AXIS_IN_FILE = 2
_XOR = "CLOSEDPLANAR_XOR"
_OUTSIDE = "its contours lie outside the scan"


def to_voxels(scan: Volume) -> Floats:
    """Return the matrix from DICOM's patient coordinates to the scan's indices."""
    # The affine leads from indices to RAS. FLIP negates x and y, which gives DICOM's LPS.
    return np.linalg.inv(itk_files.FLIP @ scan.affine)


def read_points(contour: Any) -> Floats:
    """Return a contour's points, with a row of x, y and z for each.

    The file's bytes are parsed here, which is many times quicker than pydicom's decimal strings.
    pydicom also leaves a value of over 64 kB as bytes, since Explicit VR stores that as UN.
    """
    numbers = contour.get_item("ContourData").value
    if isinstance(numbers, bytes):
        text = numbers.strip(b"\0 ")
        numbers = text.split(b"\\") if text else ()
    return np.array(numbers or (), float).reshape(-1, 3)


def _to_corners(numbers: Any, matrix: Floats) -> Floats:
    """Return a row for each point of a flat list of x, y and z, mapped by an affine matrix."""
    return np.asarray(np.array(numbers, float).reshape(-1, 3) @ matrix[:3, :3].T + matrix[:3, 3])


def _read_corners(contours: Sequence[Any], scan: Volume) -> list[Floats]:
    """Return each contour's corners, as fractional indices into the scan."""
    matrix = to_voxels(scan)
    return [_to_corners(read_points(contour), matrix) for contour in contours]


def _measure_extents(outlines: Sequence[Floats]) -> Floats:
    """Return, for each axis, the largest extent of any contour along it."""
    return np.asarray(
        np.max([np.ptp(corners, axis=0) for corners in outlines if len(corners)], axis=0)
    )


def _find_slice_axis(outlines: Sequence[Floats], scan: Volume) -> int:
    """Return the axis of the scan along which the contours are stacked.

    That is the axis along which they are flat. A dot or a line is flat along several, so the axis
    of the file's own slices is preferred.
    """
    # Reading has reordered the axes. For each of the file's, `turn` has its new axis and direction.
    new_axis, _direction = scan.turn[_SLICE_AXIS_IN_FILE]
    preferred_axis = int(new_axis)
    extents = _measure_extents(outlines)
    if extents[preferred_axis] <= _LARGEST_FLAT_EXTENT:
        return preferred_axis
    return int(extents.argmin())


def _find_slice(corners: Floats, axis: int, shape: tuple[int, ...]) -> int | None:
    """Return the slice of a contour, or None if it lies beyond the scan's ends."""
    index = round(float(corners[:, axis].mean()))
    if not 0 <= index < shape[axis]:
        return None
    if np.abs(corners[:, axis] - index).max() > OFF_GRID:
        raise ValueError(
            "its contours do not lie on the scan's slices, as when they were drawn on another "
            "reconstruction or the series lacks slices"
        )
    return index


def rasterise(
    contours: Sequence[Any],
    contours_of_file: Sequence[Any],
    scan: Volume,
    mended: Counter[str],
    *,
    is_complete: bool = False,
) -> NDArray[np.bool_]:
    """Return which voxels of the scan lie in the structure that `contours` outline.

    Slices that were skipped in drawing are interpolated. `contours_of_file` has the contours of all
    structures in the file, which show whether slices were skipped as a rule. A structure that
    `is_complete`, as a prediction is, has no skipped slices.
    """
    outlines = _read_corners(contours, scan)
    if not any(map(len, outlines)):
        raise ValueError("a structure's contours have no points")
    axis = _find_slice_axis(outlines, scan)
    # The polygons by their slice's index, and by whether they are to be combined by XOR.
    by_slice: dict[tuple[int, bool], list[Polygon]] = defaultdict(list)
    for contour, corners in zip(contours, outlines, strict=True):
        if not len(corners):
            continue
        index = _find_slice(corners, axis, scan.shape)
        if index is None:
            mended["contours beyond the scan"] += 1
        else:
            is_xor = contour.ContourGeometricType == _XOR
            by_slice[index, is_xor].append(Polygon.from_corners(np.delete(corners, axis, 1)))
    if not by_slice:
        raise ValueError(_OUTSIDE)

    voxels = np.zeros(scan.shape, bool)
    slices = np.moveaxis(voxels, axis, 0)
    for (index, is_xor), members in by_slice.items():
        fill = polygons.fill_xor if is_xor else polygons.fill_union
        slices[index] |= fill(members, slices.shape[1:])
    if is_complete:
        return voxels

    def list_slices_of_file() -> set[int]:
        """Return the slices on which any structure of the file has a contour."""
        everything = _read_corners(contours_of_file, scan)
        return {round(float(corners[:, axis].mean())) for corners in everything if len(corners)}

    mended["skipped slices"] += skipped_slices.fill_in(
        slices, scan.spacing[axis], list_slices_of_file
    )
    return voxels


def rasterise_by_basic_rules(contours: Sequence[Any], scan: Volume) -> NDArray[np.bool_]:
    """Return a structure as runs of earlier releases trained on it: the XOR of its contours."""
    matrix = to_voxels(scan)
    outlines = [_to_corners(contour.ContourData, matrix) for contour in contours]
    axis = int(_measure_extents(outlines).argmin())
    indices = [_find_slice(corners, axis, scan.shape) for corners in outlines]
    if all(index is None for index in indices):
        raise ValueError(_OUTSIDE)
    voxels = np.zeros(scan.shape, bool)
    slices = np.moveaxis(voxels, axis, 0)
    for index, corners in zip(indices, outlines, strict=True):
        if index is not None:
            slices[index] ^= polygons.fill(np.delete(corners, axis, 1).round(4), slices.shape[1:])
    return voxels
