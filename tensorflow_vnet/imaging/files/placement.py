"""Laying a mask, or another channel, on the grid of its scan."""

from dataclasses import replace

import numpy as np
from nibabel import orientations

from tensorflow_vnet.imaging.files import image_files, volumes
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume

_TAKE_SCANS = "If it was drawn on the scan's voxels, pass --mask-geometry scan"


def _do_headers_agree(mask: Volume, scan: Volume) -> bool:
    """Return whether two headers describe the same grid, if their units of length are ignored.

    Where one of them lacks an sform, it is enough that their qforms agree.
    """
    # `placement` is the affine that reading chose, in the file's own axes and unit of length.
    affine_pairs = [(mask.placement, scan.placement)]
    both_have_qform = mask.header["qform_code"] and scan.header["qform_code"]
    both_have_sform = mask.header["sform_code"] and scan.header["sform_code"]
    if both_have_qform and not both_have_sform:
        affine_pairs.append((mask.header.get_qform(), scan.header.get_qform()))
    return any(
        volumes.measure_corner_offset(
            scan.reorient_affine(of_scan), mask.reorient_affine(of_mask), scan.shape
        )
        == 0
        for of_mask, of_scan in affine_pairs
    )


def _undo_crop(mask: Volume, scan: Volume) -> Volume | None:
    """Return a cropped mask padded with zeros to its scan's shape, or None if it is no crop.

    A crop lies on the scan's grid and wholly inside the scan.
    """
    # The margins that the crop has cut off before and after the mask, along each axis.
    before = np.rint(np.linalg.solve(scan.affine, mask.affine)[:3, 3]).astype(int)  # in voxels
    after = np.subtract(scan.shape, mask.shape) - before
    shift = np.eye(4)
    shift[:3, 3] = before
    if (
        min(*before, *after) < 0
        or volumes.measure_corner_offset(scan.affine @ shift, mask.affine, mask.shape) > 0
    ):
        return None
    # A mask of another scan may also start at the same corner, but it would not be cut so close.
    cut_axes = np.flatnonzero(after)
    touches_each_cut = all(mask.voxels.take(-1, axis).any() for axis in cut_axes)
    if not (before.any() or touches_each_cut):
        return None
    margins = [*zip(before, after, strict=True), (0, 0)]
    return replace(mask, voxels=np.pad(mask.voxels, margins))


def lacks_geometry(volume: Volume) -> bool:
    """Return whether a file's header does not say where it lies, or has only the default."""
    # A code of 0 says that NIfTI's affine of that name is not set.
    is_unset = not (volume.header["sform_code"] or volume.header["qform_code"])
    return is_unset or np.allclose(np.abs(volume.header.get_best_affine()), np.eye(4))


def _describe_mismatch(mask: Volume, scan: Volume) -> str:
    """Return why a mask does not lie on its scan's grid, with a remedy if there is one."""
    has_same_stored_shape = mask.stored_shape == scan.stored_shape
    if not has_same_stored_shape and mask.shape != scan.shape:
        return f"its shape is {mask.stored_shape}, and its scan's {scan.stored_shape}"
    if lacks_geometry(mask):
        cause = "it has no geometry of its own"
    else:
        distance_mm = volumes.measure_grid_distance(scan, mask)
        cause = f"its geometry is up to {distance_mm:.3g} mm from its scan's"
    return f"{cause}. {_TAKE_SCANS}" if has_same_stored_shape else cause


def _turn_like(mask: Volume, scan: Volume) -> Volume:
    """Return a mask with its axes nearest to its scan's.

    Near 45 degrees, the scan's axes need not be those of RAS that are nearest to the mask's.
    """
    mask_to_scan = np.linalg.solve(scan.affine, mask.placement)
    return mask.reorient(orientations.io_orientation(mask_to_scan))


def find_on_grid(mask: Volume, scan: Volume) -> Volume | None:
    """Return a mask on its scan's axes if their headers describe one grid, and else None."""
    mask = _turn_like(mask, scan)
    if mask.shape != scan.shape:
        return None
    is_same = volumes.measure_grid_distance(scan, mask) == 0 or _do_headers_agree(mask, scan)
    return mask if is_same else None


def lay_on_pixels(mask: Volume, scan: Volume) -> Volume:
    """Return a mask pixel for pixel on its scan, one of which is an image and has no geometry.

    A mask belongs to the upright image, unless its sides fit only the image as it is stored.
    """
    if mask.stored_shape != scan.stored_shape and mask.image_info and scan.image_info:
        pixels = image_files.turn_upright(mask.as_stored(mask.voxels), scan.image_info.orientation)
        if pixels.shape[:3] == scan.stored_shape:
            turned = volumes.create_from_image(mask.path, pixels, mask.image_info)
            mask = replace(turned, mended=mask.mended)
    if mask.stored_shape != scan.stored_shape:
        raise BadFileError(mask.path, _describe_mismatch(mask, scan))
    return mask.reorient(scan.turn)


def place_on_grid(mask: Volume, scan: Volume, geometry: str = "own") -> Volume:
    """Return a mask on its scan's axes and grid, and refuse one that lies elsewhere.

    With the `geometry` "scan", the mask's own is passed over, and only the shapes must agree.
    """
    if mask.image_info or scan.image_info:
        return lay_on_pixels(mask, scan)
    if geometry == "scan":
        # Swap and flip the axes of the mask's file just as those of the scan's file were.
        mask = mask.reorient(scan.turn)
        if mask.shape == scan.shape:
            return mask
    elif on_grid := find_on_grid(mask, scan):
        return on_grid
    else:
        mask = _turn_like(mask, scan)
        if mask.shape != scan.shape and (uncropped := _undo_crop(mask, scan)):
            return uncropped
    raise BadFileError(mask.path, _describe_mismatch(mask, scan))
