"""Fitting a whole scan to the network's input shape, here called the grid, and the way back.

With `--fit resize` a scan is stretched to the grid, and with `--fit pad` it is centred among zeros.

The *reference* is NVIDIA's V-Net for TensorFlow, whose scripts and flags this app also offers.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging.sequences import is_ct

Shape = Sequence[int]


def _locate_new_voxels(old_size: int, new_size: int) -> NDArray[np.float64]:
    """Return each new voxel's fractional old index. As in the reference, both start at 0."""
    return np.minimum(np.arange(new_size) * old_size / new_size, old_size - 1)


def resize_linear(values: NDArray[np.float32], shape: Shape) -> NDArray[np.float32]:
    """Resize the first axes to `shape` by linear interpolation, one after another."""
    for axis, new_size in enumerate(shape):
        old_size = values.shape[axis]
        positions = _locate_new_voxels(old_size, new_size)
        below = positions.astype(np.intp)
        above = np.minimum(below + 1, old_size - 1)
        later_axes = [1] * (values.ndim - axis - 1)
        share = (positions - below).astype(np.float32).reshape(-1, *later_axes)
        low = values.take(below, axis)
        high = values.take(above, axis)
        values = low + (high - low) * share
    return values


def resize_nearest(values: NDArray[Any], shape: Shape) -> NDArray[Any]:
    """Resize the first axes to `shape` by taking the nearest voxel."""
    for axis, new_size in enumerate(shape):
        positions = _locate_new_voxels(values.shape[axis], new_size)
        values = values.take((positions + 0.5).astype(np.intp), axis)
    return values


def _find_centre_box(shape: Shape, grid: Shape) -> tuple[slice, ...]:
    """Return the box of that shape in the middle of the grid."""
    box = []
    for size, grid_size in zip(shape, grid, strict=True):
        start = (grid_size - size) // 2
        box.append(slice(start, start + size))
    return tuple(box)


def _pad(values: NDArray[Any], grid: Shape) -> NDArray[Any]:
    """Return the values centred among zeros, with the grid's shape along the first three axes."""
    padded = np.zeros((*grid, *values.shape[3:]), values.dtype)
    padded[_find_centre_box(values.shape[:3], grid)] = values
    return padded


def fits(config: Config, shape: Shape) -> bool:
    """Return whether a scan can be put on the grid. Only padding sets a limit."""
    return config.fit != "pad" or bool(np.less_equal(shape, config.input_shape).all())


def check_fit(config: Config, shapes: dict[str, Shape]) -> None:
    """Refuse volumes that are too large to pad, and name the smallest grid that holds them all."""
    too_large = [name for name, shape in shapes.items() if not fits(config, shape)]
    if not too_large:
        return
    largest = np.max([config.input_shape, *shapes.values()], axis=0)
    # Each side is rounded up to a multiple of the factor by which the network shrinks its input.
    needed = " ".join(str(math.ceil(size / config.stride) * config.stride) for size in largest)
    example = too_large[0]
    raise UsageError(
        f"{len(too_large)} volumes do not fit the grid {config.input_shape}, such as {example} "
        f"with {shapes[example]}. Pass --input-shape {needed}, or train with --fit resize."
    )


def _standardise(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Return the z-scores of the values, or zeros if all are equal."""
    if values.min() == values.max():
        return np.zeros_like(values)
    exact = values.astype(np.float64)
    return np.asarray((exact - exact.mean()) / exact.std(), np.float32)


def fit_scan_to_grid(
    config: Config, voxels: NDArray[np.float32], modalities: Sequence[str]
) -> NDArray[np.float32]:
    """Return a scan (x, y, z, channel) as the network's input.

    In each channel, CT is clipped to its window and values that are not finite get the mean. The
    channel is then resized if --fit says so, turned into z-scores, and padded to the grid.
    """
    channels = []
    for values, modality in zip(np.moveaxis(voxels, 3, 0), modalities, strict=True):
        is_finite = np.isfinite(values)
        if is_ct(modality):
            values = values.clip(*config.ct_window)
        if not is_finite.all():
            mean = values[is_finite].mean(dtype=np.float64) if is_finite.any() else 0
            values = np.where(is_finite, values, np.float32(mean))
        if config.fit == "resize":
            values = resize_linear(values, config.input_shape)
        # One memory order, so that the sums do not depend on how the file was turned.
        channels.append(_standardise(np.ascontiguousarray(values)))
    return _pad(np.stack(channels, axis=-1), config.input_shape)


def fit_mask_to_grid(config: Config, codes: NDArray[Any]) -> NDArray[Any]:
    """Return a mask resized or padded to the grid, as its scan is."""
    fit = resize_nearest if config.fit == "resize" else _pad
    return fit(codes, config.input_shape)


def restore_planes_from_grid(
    config: Config, probabilities: NDArray[np.float32], shape: Shape
) -> Iterator[NDArray[np.float32]]:
    """Bring probabilities from the grid back to a scan of `shape`, and yield them by plane.

    The planes are along x. The whole scan's probabilities might not fit in memory.
    """
    if config.fit == "pad":
        return iter(probabilities[_find_centre_box(shape, config.input_shape)])
    return (resize_linear(plane, shape[1:]) for plane in resize_linear(probabilities, shape[:1]))
