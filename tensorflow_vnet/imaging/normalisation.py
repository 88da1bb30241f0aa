"""Normalising one channel of a scan. `resampling.METHOD` defines each scheme.

The work is done in *slabs* of a few slices, with the axes (z, y, x). Those fit into the processor's
cache, most files store their voxels in that order, and the scan is never copied whole.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.config import Config

Floats = NDArray[np.float32]
_SLAB_VOXELS = 1 << 18


def _copy_slabs(values: Floats) -> Iterator[Floats]:
    """Yield copies in one memory order, so that sums do not depend on how the file was turned."""
    slices = max(1, _SLAB_VOXELS // values[:, :, 0].size)
    for z in range(0, values.shape[2], slices):
        yield np.array(values[:, :, z : z + slices].T, order="C")


def _compute_mean(parts: Iterator[Floats]) -> float:
    """Return the mean over the values of all parts, or 0 if there are none."""
    total = 0.0
    count = 0
    for part in parts:
        total += float(part.sum(dtype=np.float64))
        count += part.size
    return total / max(1, count)


class _Channel:
    """A channel's values, clipped if it is CT, and with the mean for those that are not finite."""

    def __init__(self, values: Floats, window: tuple[float, float] | None) -> None:
        self._values = values
        self._window = window
        self._finite_mean: float | None = None  # computed if it is needed

    def _clip_slabs(self) -> Iterator[Floats]:
        for slab in _copy_slabs(self._values):
            yield slab.clip(*self._window, out=slab) if self._window else slab

    def read_slabs(self) -> Iterator[Floats]:
        for slab in self._clip_slabs():
            is_finite = np.isfinite(slab)
            if not is_finite.all():
                if self._finite_mean is None:
                    finite_values = (other[np.isfinite(other)] for other in self._clip_slabs())
                    self._finite_mean = _compute_mean(finite_values)
                slab[~is_finite] = self._finite_mean
            yield slab

    def measure(self, *, skip_zeros: bool) -> tuple[float, float]:
        """Return the mean and the standard deviation, which is 1 if all values are equal."""

        def read_used_values() -> Iterator[Floats]:
            return (slab[slab != 0] if skip_zeros else slab for slab in self.read_slabs())

        mean = _compute_mean(read_used_values())
        squares = (np.square(part.astype(np.float64) - mean) for part in read_used_values())
        deviation = float(np.sqrt(_compute_mean(squares)))
        return mean, deviation or 1.0


def normalise_slabs(config: Config, values: Floats, scheme: str) -> Iterator[Floats]:
    """Yield the normalised slabs (z, y, x) of one channel (x, y, z)."""
    skip_zeros = scheme == "nonzero"
    if scheme.startswith("ct"):
        channel = _Channel(values, config.ct_window)
        mean, deviation = config.ct_statistics
    else:
        channel = _Channel(values, window=None)
        mean, deviation = channel.measure(skip_zeros=skip_zeros)
    for slab in channel.read_slabs():
        np.subtract(slab, mean, out=slab, where=slab != 0 if skip_zeros else True)
        slab /= deviation
        if scheme == "ct_asinh":
            np.arcsinh(slab, out=slab)
        yield slab
