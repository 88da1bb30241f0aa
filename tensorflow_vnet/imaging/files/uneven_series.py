"""Reading structures that were drawn on a series with several slice distances.

Such a scan is held on even *planes*, while its structures lie on the slices. So they are read onto
a stand-in that has one plane for each slice, and each plane of the scan then takes its nearest.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from tensorflow_vnet.imaging.files import contours, dicom, slice_gaps, volumes
from tensorflow_vnet.imaging.files.volumes import Volume


def _move_onto_planes(numbers: Any, stack: dicom.Stack) -> list[float]:
    """Return points as a flat list, moved along the normal so that slice n lies on plane n."""
    points = np.array(numbers, float).reshape(-1, 3)
    to_indices = np.linalg.inv(stack.affine)
    levels = points @ to_indices[2, :3] + to_indices[2, 3]
    moves = np.interp(levels, stack.levels, np.arange(len(stack.levels)) - stack.levels)
    return list((points + np.outer(moves, stack.affine[:3, 2])).ravel().round(5).tolist())


def create_stand_in(data: Any, scan: Volume) -> Volume:
    """Return the scan's stand-in, and move the structures of the dataset `data` onto it."""
    stack = dicom.stack_of(list(scan.images.values()))
    for structure in data.get("ROIContourSequence") or ():
        for contour in structure.get("ContourSequence") or ():
            points = _move_onto_planes(contours.read_points(contour), stack)
            contour.add_new("ContourData", "DS", points)
    for frame in data.get("PerFrameFunctionalGroupsSequence") or ():
        for plane in frame.get("PlanePositionSequence") or ():
            plane.ImagePositionPatient = _move_onto_planes(plane.ImagePositionPatient, stack)
    columns, rows, _ = scan.stored_shape
    blank = np.broadcast_to(np.float32(0), (columns, rows, len(stack.levels)))
    stand_in = volumes.create_from_array(blank, scan.placement)
    return replace(stand_in, path=scan.path, images=scan.images)


def spread_over_planes(
    voxels: NDArray[np.bool_], stand_in: Volume, scan: Volume
) -> NDArray[np.bool_]:
    """Return a structure on the scan's grid, given its voxels on the stand-in's."""
    levels = dicom.stack_of(list(scan.images.values())).levels
    nearest_slices = np.rint(slice_gaps.locate_planes(levels)).astype(np.intp)
    planes = stand_in.as_stored(voxels)[:, :, nearest_slices]
    return np.asarray(orientations.apply_orientation(planes, scan.turn))
