"""Laying a mask, or another channel, on the grid of its scan."""

from dataclasses import replace

import numpy as np
from nibabel import orientations

from tensorflow_vnet.imaging.files import volumes
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume

_TAKE_SCANS = "If it was drawn on the scan's voxels, pass --mask-geometry scan"


def _agree_otherwise(mask: Volume, scan: Volume) -> bool:
    """Whether the two headers agree in their numbers, or in the only form that one of them has."""
    headers = (mask.header, scan.header)
    forms = [[mask.placement, scan.placement]]
    if all(h["qform_code"] for h in headers) and not all(h["sform_code"] for h in headers):
        forms.append([header.get_qform() for header in headers])
    return any(
        not volumes.offset(scan.reorient_affine(its), mask.reorient_affine(own), scan.shape)
        for own, its in forms
    )


def _uncropped(mask: Volume, scan: Volume) -> Volume | None:
    """Put a mask that was cropped to its labels back among zeros, if it lies on the scan's grid."""
    start = np.rint(np.linalg.solve(scan.affine, mask.affine)[:3, 3]).astype(int)
    rest, moved = np.subtract(scan.shape, mask.shape) - start, np.eye(4)
    moved[:3, 3] = start
    if min(*start, *rest) < 0 or volumes.offset(scan.affine @ moved, mask.affine, mask.shape):
        return None
    # A mask of another scan may also start at the same corner, but it would not be cut so close.
    if not (start.any() or all(mask.voxels.take(-1, axis).any() for axis in np.flatnonzero(rest))):
        return None
    margins = [*zip(start, rest, strict=True), (0, 0)]
    return replace(mask, voxels=np.pad(mask.voxels, margins))


def on_grid(mask: Volume, scan: Volume, geometry: str = "own") -> Volume:
    """Turn a mask to its scan's axes, which near 45 degrees need not be its own nearest."""
    relative = np.linalg.solve(scan.affine, mask.placement)
    mask = mask.reorient(scan.turn if geometry == "scan" else orientations.io_orientation(relative))
    is_placed = geometry == "scan" or not volumes.distance(scan, mask)
    if mask.shape == scan.shape and (is_placed or _agree_otherwise(mask, scan)):
        return mask
    if mask.shape != scan.shape and geometry == "own" and (whole := _uncropped(mask, scan)):
        return whole
    own, its = ((*one.header.get_data_shape(), 1, 1)[:3] for one in (mask, scan))
    if own != its and mask.shape != scan.shape:
        raise BadFileError(mask.path, f"its shape is {own}, and its scan's {its}")
    cause = f"its geometry is up to {volumes.distance(scan, mask):.3g} mm from its scan's"
    is_unset = not (mask.header["sform_code"] or mask.header["qform_code"])
    if is_unset or np.allclose(np.abs(mask.header.get_best_affine()), np.eye(4)):
        cause = "it has no geometry of its own"
    raise BadFileError(mask.path, f"{cause}. {_TAKE_SCANS}" if own == its else cause)
