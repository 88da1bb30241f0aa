"""The operations on logits that depend on where those lie, and their form for the host.

Logits are NumPy arrays, or tensors on the GPU that computed them. Slicing and arithmetic are
written alike for both, so the code that averages networks and windows needs only these few more.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.labels import Labels

Floats = NDArray[np.float32]
Array = Any  # of float32, in NumPy or on a device


class Sums(Protocol):
    """The sums of a scan's weighted logits and of their weights, in the unfinished planes."""

    def add(self, box: Sequence[slice], weighted_logits: Array, weights: Array) -> None:
        """Add a window's logits (x, y, z, output) and weights (x, y, z) at its box in the scan."""

    def finish_planes(self, end_x: int) -> Iterator[Floats]:
        """Yield the mean logits of the open planes before `end_x`, and free their sums."""


class Arrays(Protocol):
    """A place for logits: the host or a device."""

    def convert(self, values: Any) -> Array:
        """Return the values as an array of this place."""

    def are_finite(self, logits: Array) -> bool: ...

    def select_outputs(self, logits: Array, outputs: NDArray[np.intp]) -> Array: ...

    def copy(self, logits: Array) -> Array:
        """Return logits that the caller may scale in place, in the layout that is quickest here."""

    def compute_foreground(self, labels: Labels, logits: Array) -> Array:
        """Return each voxel's probability of any label."""

    def create_sums(self, shape: Sequence[int]) -> Sums:
        """Return empty sums. `shape` holds all planes that are open at once."""


class _HostSums:
    """Has two arrays for each open plane, so that finishing a plane moves no other."""

    def __init__(self, plane_shape: Sequence[int]) -> None:
        self._plane_shape = plane_shape
        self._logits_by_x: dict[int, Floats] = {}  # output, y, z
        self._weights_by_x: dict[int, Floats] = {}  # y, z
        self._first_open_x = 0

    def add(self, box: Sequence[slice], weighted_logits: Floats, weights: Floats) -> None:
        xs, ys, zs = box
        by_output = np.moveaxis(weighted_logits, -1, 0)
        for offset, x in enumerate(range(xs.start, xs.stop)):
            if x not in self._logits_by_x:
                self._logits_by_x[x] = np.zeros((len(by_output), *self._plane_shape), np.float32)
                self._weights_by_x[x] = np.zeros(self._plane_shape, np.float32)
            self._logits_by_x[x][:, ys, zs] += by_output[:, offset]
            self._weights_by_x[x][ys, zs] += weights[offset]

    def finish_planes(self, end_x: int) -> Iterator[Floats]:
        for x in range(self._first_open_x, end_x):
            logits = self._logits_by_x.pop(x)
            logits /= self._weights_by_x.pop(x)
            yield np.moveaxis(logits, 0, -1)
        self._first_open_x = end_x


class _HostArrays:
    def convert(self, values: Any) -> Floats:
        return np.asarray(values)

    def are_finite(self, logits: Floats) -> bool:
        return bool(np.isfinite(logits).all())

    def select_outputs(self, logits: Floats, outputs: NDArray[np.intp]) -> Floats:
        return logits[..., outputs]

    def copy(self, logits: Floats) -> Floats:
        by_output = np.moveaxis(logits, -1, 0).copy()  # NumPy is slow along a short last axis
        return np.moveaxis(by_output, 0, -1)

    def compute_foreground(self, labels: Labels, logits: Floats) -> Floats:
        return labels.compute_foreground_probability(labels.to_probabilities(logits))

    def create_sums(self, shape: Sequence[int]) -> Sums:
        return _HostSums(shape[1:])


HOST: Arrays = _HostArrays()
