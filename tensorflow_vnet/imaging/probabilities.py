"""Keeping a scan's probabilities, so that each label's map can be put on the scan's grid later.

The maps of all labels might not fit in memory. But most values are next to nothing, so only the
others are stored, at the plan's spacing, and one map is built at a time.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging import resampling

Floats = NDArray[np.float32]
_MIN_PROBABILITY = 1e-4  # smaller ones count as 0, which also keeps a map's file small


class _SparsePlane(NamedTuple):
    """One output's probabilities in a plane, without those that count as 0."""

    is_stored: NDArray[np.uint8]  # a bit for each pixel
    values: Floats


class SparseProbabilities:
    """The probabilities of the network's outputs from `first_output` on, plane by plane."""

    def __init__(self, first_output: int) -> None:
        self._first_output = first_output
        self._plane_shape: tuple[int, ...] = ()
        self._planes_by_output: dict[int, list[_SparsePlane]] = {}

    def add(self, plane: Floats) -> Floats:
        """Store the next plane (y, z, output) along x, and return it unchanged."""
        self._plane_shape = plane.shape[:2]
        for output in range(self._first_output, plane.shape[-1]):
            values = plane[..., output]
            is_stored = values >= _MIN_PROBABILITY
            sparse = _SparsePlane(np.packbits(is_stored), values[is_stored])
            self._planes_by_output.setdefault(output, []).append(sparse)
        return plane

    def _unpack_planes(self, output: int) -> Iterator[Floats]:
        """Yield one output's planes (y, z, 1)."""
        for sparse in self._planes_by_output[output]:
            plane = np.zeros((*self._plane_shape, 1), np.float32)
            is_stored = np.unpackbits(sparse.is_stored, count=plane.size).view(bool)
            plane.reshape(-1)[is_stored] = sparse.values
            yield plane

    def build_map(self, output: int, shape: Sequence[int]) -> Floats:
        """Return one output's probabilities, resampled to a scan of `shape` as the mask's are."""
        planes = resampling.restore_planes(
            self._unpack_planes(output),
            len(self._planes_by_output[output]),
            shape,
            is_wanted=lambda plane: plane[..., 0] > 0,
        )
        probabilities = np.zeros(shape, np.float32)
        for x, (box, plane) in enumerate(planes):
            probabilities[x][box] = plane[..., 0]
        return probabilities
