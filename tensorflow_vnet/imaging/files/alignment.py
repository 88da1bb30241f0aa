"""Bringing a scan's later channels onto the grid of its first, if they show the same place.

Nothing is registered here: the headers say where each voxel lies. A *transform* is the matrix from
the first channel's indices to those of another.
"""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from tensorflow_vnet.imaging.files import placement
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume

Floats = NDArray[np.float64]

_MIN_SHARED_VOLUME = 0.5  # of the smaller of two scans
_SAMPLE_POINTS = 10_000
_INTENSITY_BINS = 12
_MIN_POINTS_PER_BIN = 10  # of the joint histogram, on average
_SEARCH_STEPS_MM = (-32, -16, -8, -4, 4, 8, 16, 32)
_MAX_SEARCH_MOVES = 6
# Two channels are out of register if a shift of this length multiplies their mutual information by
# this factor, and adds this much to it. Breathing and distortion do less, and so does chance.
_MIN_SHIFT_MM = 8
_MIN_INFORMATION_FACTOR = 1.5
_MIN_INFORMATION_GAIN = 0.1  # in nats


def _refuse(channel: Volume, scan: Volume, cause: str, *, can_be_assumed: bool) -> BadFileError:
    """Return the error for a channel that is not aligned with its scan."""
    remedy = "Register it first"
    if can_be_assumed:
        remedy += ", or pass --assume-aligned if it is"
    return BadFileError(channel.path, f"it is not aligned with {scan.path}: {cause}. {remedy}")


def _get_frame_of_reference(volume: Volume) -> str:
    """Return the UID of a DICOM series' coordinate system, or "" if there is none."""
    first_header: Any = next(iter(volume.images.values()), {})
    return str(first_header.get("FrameOfReferenceUID") or "")


def _find_inside(indices: Floats, shape: tuple[int, ...]) -> NDArray[np.bool_]:
    """Return which of the fractional indices (axis, point) lie in a voxel of a grid."""
    return np.asarray(((indices >= -0.5) & (indices <= np.array(shape)[:, None] - 0.5)).all(0))


def _apply(matrix: NDArray[Any], points: Floats) -> Floats:
    """Map points (axis, point) by an affine matrix."""
    return np.asarray(matrix[:3, :3] @ points + matrix[:3, 3:])


def _sample_positions(volume: Volume) -> Floats:
    """Return points (axis, point) in mm that are spread over a volume, the same every time."""
    shares = np.random.default_rng(0).random((3, _SAMPLE_POINTS))
    return _apply(volume.affine, shares * np.array(volume.shape)[:, None] - 0.5)


def _measure_extent(volume: Volume) -> float:
    """Return the space that a scan covers, in cubic millimetres."""
    return float(np.prod(volume.spacing * volume.shape))


def _look_up(volume: Volume, positions: Floats) -> Floats:
    """Return a volume's values at positions in mm, and NaN at those outside it."""
    indices = _apply(np.linalg.inv(volume.affine), positions)
    values = ndimage.map_coordinates(volume.voxels[..., 0], indices, order=1, mode="nearest")
    return np.where(_find_inside(indices, volume.shape), values, np.nan)


def _measure_mutual_information(first: Floats, second: Floats) -> float:
    """Return the mutual information of paired values in nats, or 0 if too few pairs are known.

    It is weighted by the share of known pairs, since a small overlap may agree well by chance.
    """
    is_known = np.isfinite(first) & np.isfinite(second)
    if is_known.sum() < _MIN_POINTS_PER_BIN * _INTENSITY_BINS**2:
        return 0
    # Bins of equal counts, so that a few very bright voxels, as in PET, do not take up the range.
    quantiles = np.linspace(0, 1, _INTENSITY_BINS + 1)[1:-1]
    bins = [
        np.searchsorted(np.quantile(values[is_known], quantiles), values[is_known])
        for values in (first, second)
    ]
    joint = np.zeros((_INTENSITY_BINS, _INTENSITY_BINS))
    np.add.at(joint, tuple(bins), 1 / is_known.sum())
    independent = joint.sum(1, keepdims=True) * joint.sum(0)
    is_seen = joint > 0
    information = joint[is_seen] @ np.log(joint[is_seen] / independent[is_seen])
    return float(information * is_known.mean())


def _measure_misregistration(channel: Volume, scan: Volume, positions: Floats) -> float:
    """Return the length in mm of a shift that makes two channels agree far better, or else 0."""
    values = _look_up(scan, positions)

    def measure_agreement(shift: Floats) -> float:
        return _measure_mutual_information(values, _look_up(channel, positions + shift[:, None]))

    best_shift = np.zeros(3)
    unshifted = measure_agreement(best_shift)
    best = unshifted
    moves = [step * direction for step in _SEARCH_STEPS_MM for direction in np.eye(3)]
    for _ in range(_MAX_SEARCH_MOVES):
        agreements = [measure_agreement(best_shift + move) for move in moves]
        if max(agreements) <= best:
            break
        best = max(agreements)
        best_shift = best_shift + moves[agreements.index(best)]
    is_far_better = best > max(
        _MIN_INFORMATION_FACTOR * unshifted, unshifted + _MIN_INFORMATION_GAIN
    )
    return float(np.linalg.norm(best_shift)) if is_far_better else 0


def _check_other_grid(channel: Volume, scan: Volume, *, assume_aligned: bool) -> None:
    """Refuse a channel on another grid that does not show the same place as its scan."""
    for volume in (channel, scan):
        if placement.lacks_geometry(volume) and not (volume.images or assume_aligned):
            cause = f"their grids differ, and {volume.path.name} does not say where it lies"
            raise _refuse(channel, scan, cause, can_be_assumed=True)
    smaller, larger = sorted((channel, scan), key=_measure_extent)
    positions = _sample_positions(smaller)
    shared = _find_inside(_apply(np.linalg.inv(larger.affine), positions), larger.shape).mean()
    if shared == 0 or (shared < _MIN_SHARED_VOLUME and not assume_aligned):
        cause = f"only {shared:.0%} of the smaller one lies inside the other"
        raise _refuse(channel, scan, cause, can_be_assumed=shared > 0)
    if assume_aligned:
        return
    shift_mm = _measure_misregistration(channel, scan, positions)
    if shift_mm >= _MIN_SHIFT_MM:
        cause = f"the two agree far better after a shift of about {shift_mm:.0f} mm"
        raise _refuse(channel, scan, cause, can_be_assumed=True)


def _resample(values: NDArray[Any], source: Volume, target: Volume, fill: float) -> NDArray[Any]:
    """Return values on the grid of `source` at the voxels of `target`, interpolated linearly.

    Voxels that the source does not reach get `fill`.
    """
    transform = np.linalg.solve(source.affine, target.affine)
    resampled = ndimage.affine_transform(
        values, transform, output_shape=target.shape, output=np.float32, order=1, mode="nearest"
    )
    # With this mode and order, a voxel counts up to its faces, and not only up to its centre.
    is_reached = ndimage.affine_transform(
        np.ones(source.shape, np.uint8),
        transform,
        output_shape=target.shape,
        order=0,
        mode="grid-constant",
    )
    resampled[is_reached == 0] = fill
    return np.asarray(resampled)


def _resample_channel(values: NDArray[np.float32], channel: Volume, scan: Volume) -> NDArray[Any]:
    """Return one channel on the scan's grid. Beyond its own, it has its lowest value."""
    is_finite = np.isfinite(values)
    lowest = float(values.min(where=is_finite, initial=np.inf)) if is_finite.any() else 0
    # How many of the channel's voxels one of the scan's spans, along each axis of the channel.
    spans = np.linalg.norm(np.linalg.solve(channel.affine, scan.affine)[:3, :3], axis=1)
    against_aliasing = np.maximum(spans - 1, 0) / 2
    smooth = ndimage.gaussian_filter(np.where(is_finite, values, lowest), against_aliasing)
    return _resample(smooth, channel, scan, fill=lowest)


def resample_structure(
    voxels: NDArray[np.bool_], drawn_on: Volume, scan: Volume
) -> NDArray[np.bool_]:
    """Return a structure that was drawn on another series of the study, on the scan's grid."""
    return np.asarray(_resample(voxels.view(np.uint8), drawn_on, scan, fill=0) >= 0.5)


def align(channel: Volume, scan: Volume, *, assume_aligned: bool = False) -> Volume:
    """Return a later channel on its scan's grid, and refuse one that is not aligned with it.

    With `assume_aligned`, the headers' coordinates are trusted, whatever speaks against them.
    """
    if channel.image_info or scan.image_info:
        return placement.lay_on_pixels(channel, scan)
    frames = {_get_frame_of_reference(channel), _get_frame_of_reference(scan)} - {""}
    if len(frames) > 1 and not assume_aligned:
        raise _refuse(channel, scan, "their frames of reference differ", can_be_assumed=True)
    if on_grid := placement.find_on_grid(channel, scan):
        return on_grid
    _check_other_grid(channel, scan, assume_aligned=assume_aligned)
    parts = [_resample_channel(one, channel, scan) for one in np.moveaxis(channel.voxels, 3, 0)]
    mended = {**channel.mended, "resampled channels": 1}
    return replace(scan, voxels=np.stack(parts, axis=3), mended=mended)
