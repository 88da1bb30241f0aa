"""From a scan's voxels to those of a plan, normalised, and back. Both grids span the same box."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging.files.volumes import MAX_VOXELS
from tensorflow_vnet.imaging.label_map import UNKNOWN, Box, LabelMap

Floats = NDArray[np.float32]
_CLAIM_OF_UNLABELLED = 0.5  # on a voxel, against a label's, so that thin scribbles survive
_SLICES_KEPT = 2  # thick slices within this factor of the plan's are used as they are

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
    "With regions, the background has no output. Each other has a sigmoid in place of the softmax, "
    "and those over 0.5 are painted with their label_values in regions.order.",
]


def planned_shape(config: Config, shape: Sequence[float], spacing: Any) -> tuple[int, ...]:
    factors, axis = np.divide(spacing, config.spacing), config.slice_axis
    # A slice that is blended from two distant ones shows anatomy that is in neither.
    if axis is not None and 1 / _SLICES_KEPT <= round(factors[axis], 3) <= _SLICES_KEPT:
        factors[axis] = 1
    return tuple(max(1, round(side)) for side in shape * factors)


def check_size(config: Config, path: Path, shape: Sequence[int], spacing: Any) -> None:
    if np.prod(np.multiply(shape, spacing) / config.spacing) > MAX_VOXELS:
        raise UsageError(
            f"{path} has voxels of {' x '.join(f'{side:.3g}' for side in spacing)} mm, so at "
            f"--spacing it would pass the limit of {MAX_VOXELS:,} voxels. Check its header's units."
        )


def _centres(old: int, new: int) -> NDArray[np.float64]:
    return (np.arange(new) + 0.5) * old / new - 0.5


def _weights(old: int, new: int, is_sharp: bool) -> Floats:
    """The matrix (new, old) that resamples one axis: Lanczos's if `is_sharp`, else linear."""
    far = np.abs(_centres(old, new)[:, None] - np.arange(old)) / max(1, old / new)
    weights = np.sinc(far) * np.sinc(far / 3) * (far < 3) if is_sharp else np.maximum(1 - far, 0)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def _along(values: Floats, axis: int, weights: Floats) -> Floats:
    return np.moveaxis(np.tensordot(weights, values, (1, axis)), 0, axis)


def _normalised(config: Config, values: Floats, kind: str) -> Floats:
    values = np.array(values, order="C")  # so that sums do not depend on how the file was turned
    if kind.startswith("ct"):
        values.clip(*config.ct_window, out=values)
    if not (is_finite := np.isfinite(values)).all():
        values[~is_finite] = values[is_finite].mean(dtype=np.float64) if is_finite.any() else 0
    inside = values != 0 if kind == "nonzero" else np.broadcast_to(True, values.shape)
    mean, deviation = config.ct_statistics
    if not kind.startswith("ct"):
        count = int(np.count_nonzero(inside)) or 1
        mean = float(values.sum(dtype=np.float64)) / count
        squares = (
            np.square(plane[own] - np.float64(mean)).sum()  # a plane at a time, to save memory
            for plane, own in zip(values, inside, strict=True)
        )
        deviation = float(np.sqrt(sum(squares) / count)) or 1.0
    np.subtract(values, mean, out=values, where=inside)
    np.divide(values, deviation, out=values)
    return np.arcsinh(values, out=values) if kind == "ct_asinh" else values


def prepare_scan(config: Config, voxels: Floats, spacing: Any) -> Floats:
    """Normalise each channel of (x, y, z, channel), and resample it to the plan's spacing."""
    shape, channels = planned_shape(config, voxels.shape[:3], spacing), []
    for channel, kind in enumerate(config.normalization):
        values = _normalised(config, voxels[..., channel], kind)
        for axis, (old, new) in enumerate(zip(values.shape, shape, strict=True)):
            if old != new:
                values = _along(values, axis, _weights(old, new, is_sharp=True))
        channels.append(values)
    return np.stack(channels, axis=-1)


def prepare_mask(labelled: LabelMap, shape: tuple[int, ...]) -> LabelMap:
    """Resample each code linearly, within its own box. The largest share wins."""
    if (mask := labelled.codes).shape == shape:
        return labelled
    claims = np.where((labelled.table == UNKNOWN).all(1), _CLAIM_OF_UNLABELLED, 1).tolist()
    matrices = [_weights(*sides, is_sharp=False) for sides in zip(mask.shape, shape, strict=True)]
    result = np.zeros(shape, mask.dtype)
    best, background = np.zeros(shape, np.float16), np.ones(shape, np.float16)
    for label, box in enumerate(ndimage.find_objects(mask), start=1):
        if box is None:
            continue
        share, reach = (mask[box] == label).astype(np.float32), []
        for axis, matrix in enumerate(matrices):
            rows = np.flatnonzero(matrix[:, box[axis]].any(1))
            reach.append(slice(rows[0], rows[-1] + 1))
            share = _along(share, axis, matrix[reach[-1], box[axis]])
        place = tuple(reach)
        background[place] -= share
        share *= claims[label]
        result[place][share > best[place]] = label
        best[place] = np.maximum(best[place], share)
    result[background > best] = 0
    return LabelMap(result, labelled.table)


def _neighbours(old: int, new: int) -> tuple[NDArray[np.intp], NDArray[np.intp], Floats]:
    centres = _centres(old, new).clip(0, old - 1)
    below = centres.astype(np.intp)
    return below, np.minimum(below + 1, old - 1), (centres - below).astype(np.float32)


def _resized_part(
    plane: Floats, is_wanted: NDArray[np.bool_], shape: Sequence[int]
) -> tuple[Box, Floats]:
    """Resample the box of a plane that the wanted pixels reach, and return that box too."""
    box = []
    for axis, side in enumerate(shape):
        below, above, share = _neighbours(plane.shape[axis], side)
        rows = np.asarray(is_wanted.any(1 - axis))
        reached = np.flatnonzero(rows[below] | rows[above])
        box.append(own := slice(reached[0], reached[-1] + 1) if len(reached) else slice(0))
        low, high = plane.take(below[own], axis), plane.take(above[own], axis)
        plane = low + (high - low) * share[own].reshape(-1, *[1] * (2 - axis))
    return tuple(box), plane


def restore_planes(
    planes: Iterable[Floats],
    count: int,
    shape: Sequence[int],
    is_wanted: Callable[[Floats], NDArray[np.bool_]],
) -> Iterator[tuple[Box, Floats]]:
    """Resample `count` planes (y, z, label) along x linearly to `shape`, holding two at a time.

    Of each new plane, only the box around its wanted pixels is made.
    """
    stream, held = enumerate(planes), dict[int, Floats]()
    for below, above, share in zip(*_neighbours(count, shape[0]), strict=True):
        while above not in held:
            index, plane = next(stream)
            held[index] = plane
            held.pop(index - 2, None)
        plane = held[below] + (held[above] - held[below]) * share if share else held[below]
        yield _resized_part(plane, is_wanted(plane), shape[1:])
