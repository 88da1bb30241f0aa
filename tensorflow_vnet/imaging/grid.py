"""From a scan's own grid to the network's, and back."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from tensorflow_vnet.config import Config

Shape = Sequence[int]


def _positions(old: int, new: int) -> NDArray[np.float64]:
    """As in the reference, both grids start at the same voxel centre."""
    return np.minimum(np.arange(new) * old / new, old - 1)


def resize_linear(values: NDArray[np.float32], shape: Shape) -> NDArray[np.float32]:
    for axis, side in enumerate(shape):
        old = values.shape[axis]
        positions = _positions(old, side)
        below = positions.astype(np.intp)
        share = (positions - below).astype(np.float32).reshape(-1, *[1] * (values.ndim - axis - 1))
        low, high = (values.take(i, axis) for i in (below, np.minimum(below + 1, old - 1)))
        values = low + (high - low) * share
    return values


def resize_nearest(values: NDArray[Any], shape: Shape) -> NDArray[Any]:
    for axis, side in enumerate(shape):
        values = values.take((_positions(values.shape[axis], side) + 0.5).astype(np.intp), axis)
    return values


def _middle(shape: Shape, grid: Shape) -> tuple[slice, ...]:
    return tuple(slice((g - s) // 2, (g - s) // 2 + s) for s, g in zip(shape, grid, strict=True))


def _pad(values: NDArray[Any], grid: Shape) -> NDArray[Any]:
    padded = np.zeros((*grid, *values.shape[3:]), values.dtype)
    padded[_middle(values.shape[:3], grid)] = values
    return padded


def fits(config: Config, shape: Shape) -> bool:
    return config.fit != "pad" or bool(np.less_equal(shape, config.input_shape).all())


def check_fit(config: Config, shapes: dict[str, Shape]) -> None:
    """Refuse volumes that are too large to pad, with the smallest grid that holds them all."""
    if large := [name for name, shape in shapes.items() if not fits(config, shape)]:
        sides = np.max([config.input_shape, *shapes.values()], axis=0)
        needed = " ".join(str(-(-side // config.stride) * config.stride) for side in sides)
        raise UsageError(
            f"{len(large)} volumes do not fit the grid {config.input_shape}, such as {large[0]} "
            f"with {shapes[large[0]]}. Pass --input-shape {needed}, or train with --fit resize."
        )


def _z_score(values: NDArray[np.float32]) -> NDArray[np.float32]:
    if values.min() == values.max():
        return np.zeros_like(values)
    exact = values.astype(np.float64)
    return np.asarray((exact - exact.mean()) / exact.std(), np.float32)


def scan_to_grid(
    config: Config, voxels: NDArray[np.float32], modalities: Sequence[str]
) -> NDArray[np.float32]:
    """Channel by channel: fill what is not finite, clip CT, resize, z-score, pad."""
    channels = []
    for values, modality in zip(np.moveaxis(voxels, 3, 0), modalities, strict=True):
        is_finite = np.isfinite(values)
        if modality.strip().upper() == "CT":
            values = values.clip(*config.ct_window)
        if not is_finite.all():
            typical = values[is_finite].mean(dtype=np.float64) if is_finite.any() else 0
            values = np.where(is_finite, values, np.float32(typical))
        if config.fit == "resize":
            values = resize_linear(values, config.input_shape)
        # One memory order, so that the sums do not depend on how the file was turned.
        channels.append(_z_score(np.ascontiguousarray(values)))
    return _pad(np.stack(channels, axis=-1), config.input_shape)


def mask_to_grid(config: Config, codes: NDArray[Any]) -> NDArray[Any]:
    fit = resize_nearest if config.fit == "resize" else _pad
    return fit(codes, config.input_shape)


def planes_from_grid(
    config: Config, chances: NDArray[np.float32], shape: Shape
) -> Iterator[NDArray[np.float32]]:
    """Yield the probabilities on a scan of `shape` a plane at a time, since it may be large."""
    if config.fit == "pad":
        return iter(chances[_middle(shape, config.input_shape)])
    return (resize_linear(plane, shape[1:]) for plane in resize_linear(chances, shape[:1]))
