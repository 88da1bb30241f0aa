"""Sliding-window inference, streamed along x so that a scan's logits are never held whole.

A few windows cover the scan first. Those that overlap them, and the mirror images, only run where
these show any sign of a label.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import watchdog

Floats = NDArray[np.float32]
Window = tuple[int, ...]  # its index along each axis
_HINT = 0.02  # the chance of a label that is worth a closer look
_SAY = 0.02  # the share of a voxel's weight below which a window hardly changes it
_FLAT = 1e-3  # normalised values within this of each other are one value
_MANY = 256  # windows; a scan that needs more overlaps them by a quarter, in a third of the time


def _spread(size: int, side: int, share: float) -> list[int]:
    """Evenly from end to end, at most that share of a window apart."""
    room = max(0, size - side)
    count = math.ceil(room / max(1, int(side * share))) + 1
    return [round(start) for start in np.linspace(0, room, count)]


def _starts(shape: Sequence[int], patch: Sequence[int]) -> list[list[int]]:
    """Where windows begin along each axis."""
    close, wide = (
        [_spread(*s, share) for s in zip(shape, patch, strict=True)] for share in (0.5, 0.75)
    )
    return wide if math.prod(map(len, close)) > _MANY else close


def count(shape: Sequence[int], patch: Sequence[int]) -> int:
    return math.prod(map(len, _starts(shape, patch)))


def _windows(starts: list[int], side: int) -> list[tuple[slice, Floats]]:
    """Each window along one axis, with Gaussian weights that sum to 1 at every voxel."""
    bell = np.exp(-0.5 * ((np.arange(side) - (side - 1) / 2) / (side / 8)) ** 2)
    places, total = [slice(start, start + side) for start in starts], np.zeros(starts[-1] + side)
    for place in places:
        total[place] += bell
    return [(place, (bell / total[place]).astype(np.float32)) for place in places]


def _cover(starts: list[int], side: int) -> list[int]:
    """Return the indices of the fewest windows that leave no gap along an axis."""
    chosen = [0]
    while chosen[-1] + 1 < len(starts):
        chosen.append(bisect.bisect_right(starts, starts[chosen[-1]] + side) - 1)
    return chosen


class Network(NamedTuple):
    forward: Callable[[Floats, bool], Floats]  # the logits of a batch, or of its mirror image
    foreground: Callable[[Floats], Floats]  # from logits to the chance of any label
    batch_size: int = 1
    mirror: bool = False


class _Band:
    """The weighted sums of logits for the planes that windows can still reach."""

    def __init__(self, scan: Floats, patch: Sequence[int], network: Network) -> None:
        self.scan, self.network, self.start = scan, network, 0
        self.by_axis = list(map(_windows, _starts(scan.shape[:3], patch), patch))
        self.has_hint = np.zeros(scan.shape[:3], bool)
        self.planes: dict[int, tuple[Floats, Floats]] = {}  # the sums, and the weights' sums
        self.blanks: dict[bytes, Floats] = {}  # the logits of windows that hold only air or zeros

    def _box(self, window: Window) -> tuple[slice, ...]:
        return tuple(own[index][0] for own, index in zip(self.by_axis, window, strict=True))

    def _weights(self, window: Window) -> Floats:
        x, y, z = (own[index][1] for own, index in zip(self.by_axis, window, strict=True))
        return np.asarray(x[:, None, None] * y[:, None] * z)

    def _logits(self, windows: list[Window], mirrored: bool) -> Iterator[tuple[Window, Floats]]:
        rest = []
        for window in windows:
            values = self.scan[self._box(window)]
            if mirrored or np.abs(values - values[0, 0, 0]).max() > _FLAT:
                rest.append(window)
                continue
            if (key := values[0, 0, 0].round(3).tobytes()) not in self.blanks:
                self.blanks = {key: self.network.forward(values[None], False)[0]}
            yield window, self.blanks[key]
        for first in range(0, len(rest), self.network.batch_size):
            chosen = rest[first : first + self.network.batch_size]
            batch = np.stack([self.scan[self._box(window)] for window in chosen])
            yield from zip(chosen, self.network.forward(batch, mirrored), strict=True)
            watchdog.heartbeat()

    def add(self, windows: list[Window], mirrored: bool = False, looks: bool = False) -> None:
        """Run the windows. If this `looks`, note where they show any sign of a label."""
        for window, logits in self._logits(windows, mirrored):
            (xs, y, z), weights = self._box(window), self._weights(window)
            if looks:
                self.has_hint[xs, y, z] |= self.network.foreground(logits) > _HINT
            weighted = logits * weights[..., None]
            for offset, x in enumerate(range(xs.start, xs.stop)):
                if x not in self.planes:
                    sums = np.zeros((*self.scan.shape[1:3], logits.shape[-1]), np.float32)
                    self.planes[x] = sums, np.zeros(sums.shape[:2], np.float32)
                self.planes[x][0][y, z] += weighted[offset]
                self.planes[x][1][y, z] += weights[offset]

    def matters(self, window: Window) -> bool:
        hints = self.has_hint[self._box(window)]
        return bool(hints.any() and self._weights(window)[hints].max() > _SAY)

    def pop(self, end: int) -> Iterator[Floats]:
        for x in range(self.start, end):
            sums, weights = self.planes.pop(x)
            yield sums / weights[..., None]
        self.start = end


def _padded_planes(network: Network, scan: Floats, patch: Sequence[int]) -> Iterator[Floats]:
    band, starts = _Band(scan, patch, network), _starts(scan.shape[:3], patch)
    slabs, *others = map(_cover, starts, patch)
    ends, across = [*starts[0][1:], len(scan)], [range(len(own)) for own in starts[1:]]
    for before, slab in itertools.pairwise([-1, *slabs]):
        cover = list(itertools.product([slab], *others))
        band.add(cover, looks=True)
        wanted = list(filter(band.matters, itertools.product(range(before + 1, slab + 1), *across)))
        band.add([window for window in wanted if window not in cover])
        band.add(wanted if network.mirror else [], mirrored=True)
        yield from band.pop(ends[slab])


def logit_planes(network: Network, scan: Floats, patch: Sequence[int]) -> Iterator[Floats]:
    """Yield the logits (y, z, label) of each plane of a prepared scan (x, y, z, channel)."""
    lacking = np.maximum(np.subtract(patch, scan.shape[:3]), 0)
    x, y, z = map(slice, lacking // 2, lacking // 2 + scan.shape[:3])
    if lacking.any():
        scan = np.pad(scan, [*((n // 2, n - n // 2) for n in lacking), (0, 0)])
    planes = _padded_planes(network, scan, patch)
    return (plane[y, z] for plane in itertools.islice(planes, x.start, x.stop))
