"""Sliding-window inference, streamed along x so that a scan's logits are never held whole."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from common import watchdog

Floats = NDArray[np.float32]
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


def _padded_planes(
    forward: Callable[[Floats], Floats], scan: Floats, patch: Sequence[int], batch_size: int
) -> Iterator[Floats]:
    along_x, *others = map(_windows, _starts(scan.shape[:3], patch), patch)
    across, band = list(itertools.product(*others)), None
    ends = [x.start for x, _ in along_x[1:]] + [len(scan)]
    for (x, x_weights), end in zip(along_x, ends, strict=True):
        for first in range(0, len(across), batch_size):
            chosen = across[first : first + batch_size]
            logits = forward(np.stack([scan[x, y, z] for (y, _), (z, _) in chosen]))
            if band is None:
                band = np.zeros((patch[0], *scan.shape[1:3], logits.shape[-1]), np.float32)
            for ((y, y_weights), (z, z_weights)), own in zip(chosen, logits, strict=True):
                weights = x_weights[:, None, None] * y_weights[:, None] * z_weights
                band[:, y, z] += own * weights[..., None]
            watchdog.heartbeat()
        assert band is not None
        done = end - x.start  # no later window reaches these planes
        yield from (plane.copy() for plane in band[:done])
        band[:-done] = band[done:]
        band[-done:] = 0


def logit_planes(
    forward: Callable[[Floats], Floats], scan: Floats, patch: Sequence[int], batch_size: int
) -> Iterator[Floats]:
    """Yield the logits (y, z, label) of each plane of a prepared scan (x, y, z, channel)."""
    lacking = np.maximum(np.subtract(patch, scan.shape[:3]), 0)
    x, y, z = map(slice, lacking // 2, lacking // 2 + scan.shape[:3])
    if lacking.any():
        scan = np.pad(scan, [*((n // 2, n - n // 2) for n in lacking), (0, 0)])
    planes = _padded_planes(forward, scan, patch, batch_size)
    return (plane[y, z] for plane in itertools.islice(planes, x.start, x.stop))
