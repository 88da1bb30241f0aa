"""Normalising a scan and resampling it to the plan's spacing, and bringing the result back.

The old and the new grid span the same box, and each axis is resampled on its own. Scans take the
Lanczos kernel, which keeps them sharp. Masks and probabilities are resampled linearly.

The *plan* is the settings of a training on patches, such as the spacing and the patch size, which
are derived from the data.

A mask holds a *code* for each voxel: a row of the mask's `table`, which has a column for each
label, the background first, and says whether the voxel is inside that label, outside it, or
unknown.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from common.errors import UsageError
from tensorflow_vnet.config import FLAT_AXIS, Config
from tensorflow_vnet.imaging import normalisation
from tensorflow_vnet.imaging.files.nifti import MAX_VOXELS, format_spacing
from tensorflow_vnet.imaging.label_map import UNKNOWN, Box, LabelMap

Floats = NDArray[np.float32]
_UNLABELLED_WEIGHT = 0.5  # against a label's share of a voxel, so that thin scribbles survive
_MAX_UNRESAMPLED_FACTOR = 2  # thick slices within this factor of the plan's are used as they are
_LANCZOS_LOBES = 3
_BAND_ROWS = 32
_PLANES_AT_ONCE = 4  # few enough for the processor's cache

# For a manifest, so that another program can repeat what this module and windows.py do.
METHOD = [
    "With correct_ct, subtract 1024 from a CT that has it added.",
    "Turn the axes to the nearest of RAS. If one side of spacing is over 3 times both others and "
    "one of the scan's over 1.5 times, make that axis of the scan the plan's coarse one.",
    "Give voxels that are not finite the mean. Normalise each channel: ct is (clip(x, ct_window) - "
    "ct_statistics[0]) / ct_statistics[1]; ct_asinh is the asinh of that; zscore is over the scan; "
    "nonzero is over the voxels that are not 0, and leaves the others.",
    "Resample each axis to round(size * the scan's spacing / spacing) voxels over the same box, "
    "with the three-lobed Lanczos kernel, widened when shrinking and scaled to sum to 1. Leave "
    "the plan's coarse axis as it is if the two spacings are within a factor of 2.",
    "Centre the result among zeros along each axis that is shorter than input_shape.",
    "Average the logits of evenly spread windows of input_shape, with Gaussian weights of sigma "
    "input_shape / 8. They overlap by at least half or, if that takes over 256, by a quarter. With "
    "mirror, a window's logits are the mean with those of its mirror image along x, in which "
    "the outputs of each pair of twins are swapped. Windows beyond a first cover, and mirror "
    "images, may be left out where that cover gives the background over 0.98.",
    "Resample their softmax linearly to the scan's grid, and take label_values[argmax]. With "
    "largest_component, keep the largest 26-connected part of the foreground, and likewise of "
    "each label whose index is in whole_labels, where 0 is the foreground.",
    "An image has x to the right, y upwards and a spacing of 1. With flat, a single slice is "
    "turned to lie along z, and each slice is normalised and resampled on its own: with "
    "image_side, to the area of a square of that side. The windows then grow to the slice's size, "
    "rounded up to the strides. A side over 1024 gets the fewest windows up to that size that "
    "overlap by half.",
    "With regions, the background has no output. Each other has a sigmoid in place of the softmax, "
    "and those over 0.5 are painted with their label_values in regions.order.",
]


def compute_planned_shape(config: Config, shape: Sequence[float], spacing: Any) -> tuple[int, ...]:
    """Return the shape that a scan has once it is resampled to the plan's spacing."""
    factors = np.divide(spacing, config.spacing)
    if config.image_side:
        factors[:] = config.image_side / np.sqrt(shape[0] * shape[1])
    if config.flat:
        factors[FLAT_AXIS] = 1
    # The axis along which the plan has thick slices, or None if it has none.
    axis = config.slice_axis
    if axis is not None:
        # A slice that is blended from two distant ones shows anatomy that is in neither.
        slice_factor = round(factors[axis], 3)
        if 1 / _MAX_UNRESAMPLED_FACTOR <= slice_factor <= _MAX_UNRESAMPLED_FACTOR:
            factors[axis] = 1
    return tuple(max(1, round(side)) for side in shape * factors)


def check_size(config: Config, path: Path, shape: Sequence[int], spacing: Any) -> None:
    """Refuse a scan that would have too many voxels at the plan's spacing."""
    if math.prod(compute_planned_shape(config, shape, spacing)) > MAX_VOXELS:
        raise UsageError(
            f"{path} has voxels of {format_spacing(spacing)} mm, so at "
            f"--spacing it would pass the limit of {MAX_VOXELS:,} voxels. Check its header's units."
        )


def _locate_new_centres(old_size: int, new_size: int) -> NDArray[np.float64]:
    """Return the centre of each new voxel along an axis, as a fractional index of the old ones."""
    return (np.arange(new_size) + 0.5) * old_size / new_size - 0.5


def _compute_lanczos_kernel(distances: NDArray[Any]) -> NDArray[Any]:
    window = np.sinc(distances / _LANCZOS_LOBES)
    return np.asarray(np.sinc(distances) * window * (distances < _LANCZOS_LOBES))


def _compute_linear_kernel(distances: NDArray[Any]) -> NDArray[Any]:
    return np.asarray(np.maximum(1 - distances, 0))


def _make_matrix(
    old_size: int, new_size: int, kernel: Callable[[NDArray[Any]], NDArray[Any]]
) -> Floats:
    """Return the matrix (new, old) that resamples one axis. Each row sums to 1.

    `kernel` gives an old voxel's weight from its distance to a new voxel's centre.
    """
    centres = _locate_new_centres(old_size, new_size)
    kernel_width = max(1, old_size / new_size)  # wider when shrinking, against aliasing
    weights = kernel(np.abs(centres[:, None] - np.arange(old_size)) / kernel_width)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def _apply_along(values: Floats, axis: int, matrix: Floats) -> Floats:
    """Resample one axis of the values with a matrix (new, old)."""
    return np.moveaxis(np.tensordot(matrix, values, (1, axis)), 0, axis)


class _AxisResampler:
    """Resamples one axis with the Lanczos kernel.

    Its matrix is zero but near the diagonal, so it is applied in bands of rows, each to only those
    old voxels that it reads.
    """

    def __init__(self, old_size: int, new_size: int) -> None:
        self._bands: list[tuple[slice, Floats]] = []
        if old_size == new_size:
            return
        matrix = _make_matrix(old_size, new_size, _compute_lanczos_kernel)
        for first_row in range(0, new_size, _BAND_ROWS):
            rows = matrix[first_row : first_row + _BAND_ROWS]
            used = np.flatnonzero(rows.any(0))
            columns = slice(used[0], used[-1] + 1)
            self._bands.append((columns, rows[:, columns]))

    def apply(self, values: Floats, axis: int) -> Floats:
        """Return the values with that axis resampled, and moved to the front."""
        moved = np.moveaxis(values, axis, 0)
        if not self._bands:
            return moved
        lines = moved.reshape(len(moved), -1)
        resampled = np.concatenate([band @ lines[columns] for columns, band in self._bands])
        return resampled.reshape(-1, *moved.shape[1:])


def _resample_channel(slabs: Iterable[Floats], old_shape: Sequence[int], out: Floats) -> None:
    """Resample a channel of `old_shape`, given in slabs (z, y, x), into `out` (x, y, z)."""
    along_x, along_y, along_z = map(_AxisResampler, old_shape, out.shape)
    slices = np.empty((old_shape[2], *out.shape[:2]), np.float32)  # z, x, y
    z = 0
    for slab in slabs:
        resampled = along_y.apply(along_x.apply(slab, axis=2), axis=2)  # y, x, z
        slices[z : z + len(slab)] = resampled.T
        z += len(slab)
    for x in range(0, len(out), _PLANES_AT_ONCE):
        planes = slice(x, x + _PLANES_AT_ONCE)
        out[planes] = np.moveaxis(along_z.apply(slices[:, planes], axis=0), 0, 2)


def prepare_scan(config: Config, voxels: Floats, spacing: Any) -> Floats:
    """Normalise each channel of (x, y, z, channel), and resample it to the plan's spacing."""
    if config.flat and voxels.shape[FLAT_AXIS] > 1:  # each slice as if it were an image
        slices = np.split(voxels, voxels.shape[FLAT_AXIS], FLAT_AXIS)
        return np.concatenate([prepare_scan(config, one, spacing) for one in slices], FLAT_AXIS)
    shape = compute_planned_shape(config, voxels.shape[:3], spacing)
    prepared = np.empty((*shape, len(config.normalization)), np.float32)
    for channel, scheme in enumerate(config.normalization):
        slabs = normalisation.normalise_slabs(config, voxels[..., channel], scheme)
        _resample_channel(slabs, voxels.shape[:3], out=prepared[..., channel])
    return prepared


def _resample_box(values: Floats, box: Box, matrices: Sequence[Floats]) -> tuple[Box, Floats]:
    """Resample the values of a box; return the box that they reach and the new values in it.

    `matrices` has a matrix (new, old) for each whole axis.
    """
    new_box = []
    for axis, matrix in enumerate(matrices):
        reached = np.flatnonzero(matrix[:, box[axis]].any(1))
        new_range = slice(reached[0], reached[-1] + 1)
        values = _apply_along(values, axis, matrix[new_range, box[axis]])
        new_box.append(new_range)
    return tuple(new_box), values


def prepare_mask(mask: LabelMap, shape: tuple[int, ...]) -> LabelMap:
    """Resample a mask to `shape`, with smoother borders than the nearest neighbour gives.

    The voxels of each code are resampled linearly, which gives that code's share of each new voxel.
    The background has what the others leave, and the largest share wins.
    """
    if mask.codes.shape == shape:
        return mask
    is_unlabelled = (mask.table == UNKNOWN).all(1)
    code_weights = np.where(is_unlabelled, _UNLABELLED_WEIGHT, 1).tolist()
    matrices = [
        _make_matrix(old_size, new_size, _compute_linear_kernel)
        for old_size, new_size in zip(mask.codes.shape, shape, strict=True)
    ]
    codes = np.zeros(shape, mask.codes.dtype)
    best_share = np.zeros(shape, np.float16)
    background_share = np.ones(shape, np.float16)
    for code, old_box in enumerate(ndimage.find_objects(mask.codes), start=1):
        if old_box is None:
            continue
        has_code = (mask.codes[old_box] == code).astype(np.float32)
        box, share = _resample_box(has_code, old_box, matrices)
        background_share[box] -= share
        share *= code_weights[code]
        codes[box][share > best_share[box]] = code
        best_share[box] = np.maximum(best_share[box], share)
    codes[background_share > best_share] = 0
    return LabelMap(codes, mask.table)


class _Neighbours(NamedTuple):
    """For each new voxel along an axis, the two old ones that it is interpolated from."""

    below: NDArray[np.intp]
    above: NDArray[np.intp]
    share_of_above: Floats


def _find_neighbours(old_size: int, new_size: int) -> _Neighbours:
    """Return the old voxels and the weights that resample one axis linearly."""
    centres = _locate_new_centres(old_size, new_size).clip(0, old_size - 1)
    below = centres.astype(np.intp)
    above = np.minimum(below + 1, old_size - 1)
    return _Neighbours(below, above, (centres - below).astype(np.float32))


def _resample_wanted_part(
    plane: Floats, is_wanted: NDArray[np.bool_], neighbours_by_axis: Sequence[_Neighbours]
) -> tuple[Box, Floats]:
    """Resample a plane (y, z, output), but only the box that its wanted pixels reach.

    Return that box, and the values in it.
    """
    box = []
    old_box = []
    for axis, (below, above, _) in enumerate(neighbours_by_axis):
        other_axis = 1 - axis
        is_line_wanted = np.asarray(is_wanted.any(other_axis))
        reached = np.flatnonzero(is_line_wanted[below] | is_line_wanted[above])
        if not len(reached):
            return (slice(0), slice(0)), plane[:0, :0]
        box.append(slice(reached[0], reached[-1] + 1))
        old_box.append(slice(below[reached[0]], above[reached[-1]] + 1))

    values = plane[tuple(old_box)]
    for axis in (1, 0):  # the last axis first, while there are few rows, since it is the slower
        below, above, share = neighbours_by_axis[axis]
        new_range = box[axis]
        low = values.take(below[new_range] - old_box[axis].start, axis)
        values = values.take(above[new_range] - old_box[axis].start, axis)
        later_axes = [1] * (plane.ndim - axis - 1)
        values -= low
        values *= share[new_range].reshape(-1, *later_axes)
        values += low
    return tuple(box), values


def restore_planes(
    planes: Iterable[Floats],
    count: int,
    shape: Sequence[int],
    is_wanted: Callable[[Floats], NDArray[np.bool_]],
) -> Iterator[tuple[Box, Floats]]:
    """Resample `count` planes (y, z, output) linearly to a volume of `shape`, holding two at once.

    For each new plane along x, yield the box around its wanted pixels and the values in that box.

    `is_wanted` takes a plane's values and marks the pixels that matter, such as the foreground.
    """
    stream = enumerate(planes)
    recent: dict[int, Floats] = {}  # the last two planes, by their index
    neighbours_in_plane: list[_Neighbours] = []  # known with the first plane
    for below, above, share in zip(*_find_neighbours(count, shape[0]), strict=True):
        while above not in recent:
            index, plane = next(stream)
            recent[index] = plane
            recent.pop(index - 2, None)
        plane = recent[below]
        if share:
            plane = plane + (recent[above] - plane) * share
        if not neighbours_in_plane:
            neighbours_in_plane = list(map(_find_neighbours, plane.shape, shape[1:]))
        yield _resample_wanted_part(plane, is_wanted(plane), neighbours_in_plane)
