"""Sliding-window inference, streamed along x so that a scan's logits are never held whole.

Windows of the training patch's shape are spread evenly over the scan. A voxel's logits are the mean
over the windows that hold it, weighted by a Gaussian around each window's centre.

Most of a scan is background, so not every window runs. The fewest windows that leave no gap, called
the cover, run first. Where they give any label a small probability, they leave a *hint*. The other
windows, and the mirror images, run only if they have some weight at a hint.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging import prefetching
from tensorflow_vnet.imaging.arrays import HOST, Array, Arrays

Floats = NDArray[np.float32]
Window = tuple[int, ...]  # along each axis, its index among the windows

_HINT_PROBABILITY = 0.02  # of any label, above which a voxel is worth a closer look
_MIN_WEIGHT = 0.02  # a window with a smaller share of a voxel's weight hardly changes it
_BLANK_TOLERANCE = 1e-3  # normalised values within this of each other count as one value
_SIGMAS_PER_WINDOW = 8  # a window's side over the standard deviation of its weights
_DENSE_STEP = 0.5  # between windows, as a share of their side
_SPARSE_STEP = 0.75  # takes a third of the time
_MAX_DENSE_WINDOWS = 256  # a scan that needs more takes the sparse step
_MAX_FLAT_SIDE = 1024


class Network(NamedTuple):
    forward: Callable[[Floats, bool], Array]  # a batch's logits; if True, by its mirror image
    foreground: Callable[[Array], Array]  # from logits to the probability of any label
    batch_size: int = 1
    mirror: bool = False
    arrays: Arrays = HOST  # where the logits lie, and are summed


class _Span(NamedTuple):
    """A window along one axis."""

    voxels: slice
    weights: Floats


def _spread_starts(size: int, side: int, step_share: float) -> list[int]:
    """Return the starts of windows of length `side`, spread evenly over an axis of `size`.

    Neighbours are at most `step_share` of a window apart.
    """
    last_start = max(0, size - side)
    max_step = max(1, int(side * step_share))
    window_count = math.ceil(last_start / max_step) + 1
    return [round(start) for start in np.linspace(0, last_start, window_count)]


def _find_starts(shape: Sequence[int], patch: Sequence[int]) -> list[list[int]]:
    """Return where the windows begin along each axis."""
    axes = list(zip(shape, patch, strict=True))
    dense = [_spread_starts(size, side, _DENSE_STEP) for size, side in axes]
    if math.prod(map(len, dense)) <= _MAX_DENSE_WINDOWS:
        return dense
    return [_spread_starts(size, side, _SPARSE_STEP) for size, side in axes]


def choose_shape(config: Config, shape: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of the windows for a prepared scan: the training's patch, unless it is flat.

    A flat network takes a whole slice at once, which spares the overlap. A side too long for that
    is cut into the fewest windows that overlap by half.
    """
    if not config.flat:
        return config.input_shape
    sides = []
    for size, patch_side, multiple in zip(
        shape[:2], config.input_shape, config.multiples, strict=False
    ):
        half_windows = max(2, math.ceil(2 * size / _MAX_FLAT_SIDE))
        side = math.ceil(2 * size / half_windows / multiple) * multiple
        sides.append(max(side, patch_side))
    return (*sides, 1)


def count(shape: Sequence[int], patch: Sequence[int]) -> int:
    """Return the number of windows on a scan of that shape, if all of them run."""
    return math.prod(map(len, _find_starts(shape, patch)))


def _bound_open_planes(shape: Sequence[int], patch: Sequence[int]) -> tuple[int, ...]:
    """Return a shape that holds the unfinished planes: those of two layers of the cover at most."""
    return (min(shape[0], 2 * patch[0]), *shape[1:3])


def count_sum_bytes(shape: Sequence[int], patch: Sequence[int], outputs: int) -> int:
    """Return the most memory that the sums of a scan's logits and weights take."""
    padded_shape = np.maximum(shape[:3], patch).tolist()
    voxels = math.prod(_bound_open_planes(padded_shape, patch))
    return voxels * (outputs + 1) * np.dtype(np.float32).itemsize


def _make_spans(starts: list[int], side: int) -> list[_Span]:
    """Return the windows along one axis, with Gaussian weights that sum to 1 at every voxel."""
    offsets = np.arange(side) - (side - 1) / 2
    gaussian = np.exp(-0.5 * (offsets / (side / _SIGMAS_PER_WINDOW)) ** 2)
    ranges = [slice(start, start + side) for start in starts]
    total = np.zeros(starts[-1] + side)
    for voxels in ranges:
        total[voxels] += gaussian
    return [_Span(voxels, (gaussian / total[voxels]).astype(np.float32)) for voxels in ranges]


def _find_cover(starts: list[int], side: int) -> list[int]:
    """Return the indices of the fewest windows that leave no gap along an axis."""
    cover = [0]
    while cover[-1] + 1 < len(starts):
        covered_end = starts[cover[-1]] + side
        last_without_gap = bisect.bisect_right(starts, covered_end) - 1
        cover.append(last_without_gap)
    return cover


def _is_blank(values: Floats) -> bool:
    """Return whether a window has one value throughout, as in the air around a patient."""
    return bool(np.abs(values - values[0, 0, 0]).max() <= _BLANK_TOLERANCE)


class _Accumulator:
    """Runs windows, and sums their logits for the planes along x that are not yet finished."""

    def __init__(self, scan: Floats, patch: Sequence[int], network: Network) -> None:
        self._scan = scan
        self._network = network
        self._spans_by_axis = list(map(_make_spans, _find_starts(scan.shape[:3], patch), patch))
        self._has_hint = np.zeros(scan.shape[:3], bool)
        self._blank_logits: dict[bytes, Array] = {}  # of the last blank window, by its value
        self.sums = network.arrays.create_sums(_bound_open_planes(scan.shape, patch))

    def _get_spans(self, window: Window) -> list[_Span]:
        return [spans[index] for spans, index in zip(self._spans_by_axis, window, strict=True)]

    def _get_box(self, window: Window) -> tuple[slice, ...]:
        return tuple(span.voxels for span in self._get_spans(window))

    def _compute_weights(self, window: Window, arrays: Arrays) -> Array:
        x, y, z = (arrays.convert(span.weights) for span in self._get_spans(window))
        return x[:, None, None] * y[:, None] * z

    def _run_blank(self, values: Floats) -> Array:
        """Return the logits of a window of one value, such as air.

        The last result is kept, and is used again for the next window of the same value.
        """
        # Any voxel stands for the whole window. Its channels are rounded to `_BLANK_TOLERANCE`.
        key = values[0, 0, 0].round(3).tobytes()
        if key not in self._blank_logits:
            is_mirrored = False
            self._blank_logits = {key: self._network.forward(values[None], is_mirrored)[0]}
        return self._blank_logits[key]

    def _run(self, windows: Sequence[Window], *, mirrored: bool) -> Iterator[tuple[Window, Array]]:
        """Yield each window with its logits: the blank ones first, then the others in batches.

        With `mirrored`, the logits are predicted from the mirror images, and no window counts as
        blank.
        """
        remaining = []
        for window in windows:
            values = self._scan[self._get_box(window)]
            if mirrored or not _is_blank(values):
                remaining.append(window)
            else:
                yield window, self._run_blank(values)

        def run_batch(batch_windows: Sequence[Window]) -> Array:
            batch = np.stack([self._scan[self._get_box(window)] for window in batch_windows])
            return self._network.forward(batch, mirrored)

        size = self._network.batch_size
        batches = [remaining[first : first + size] for first in range(0, len(remaining), size)]
        # The network runs the next batch while this one is summed.
        results = prefetching.map_ahead(run_batch, batches)
        for batch_windows, logits in zip(batches, results, strict=True):
            yield from zip(batch_windows, logits, strict=True)
            watchdog.heartbeat()

    def add(
        self, windows: Sequence[Window], *, mirrored: bool = False, leave_hints: bool = False
    ) -> None:
        """Run the windows, and add their weighted logits to the sums.

        `mirrored` predicts from their mirror images. `leave_hints` records where they see any
        label.
        """
        arrays = self._network.arrays
        for window, window_logits in self._run(windows, mirrored=mirrored):
            box = self._get_box(window)
            logits = arrays.copy(window_logits)
            if leave_hints:
                hints = self._network.foreground(logits) > _HINT_PROBABILITY
                self._has_hint[box] |= np.asarray(hints)
            weights = self._compute_weights(window, arrays)
            logits *= weights[..., None]
            self.sums.add(box, logits, weights)

    def has_weight_at_hint(self, window: Window) -> bool:
        """Return whether a window has enough weight at any hint to be worth running."""
        hints = self._has_hint[self._get_box(window)]
        return bool(hints.any() and self._compute_weights(window, HOST)[hints].max() > _MIN_WEIGHT)


def _slide(network: Network, scan: Floats, patch: Sequence[int]) -> Iterator[Floats]:
    """Yield the logits of each plane of a scan that is at least as large as a window."""
    accumulator = _Accumulator(scan, patch, network)
    starts = _find_starts(scan.shape[:3], patch)
    x_cover, y_cover, z_cover = map(_find_cover, starts, patch)
    y_indices = range(len(starts[1]))
    z_indices = range(len(starts[2]))
    next_x_starts = [*starts[0][1:], len(scan)]  # no later window reaches the planes before these

    # Go through the cover's layers along x. The -1 stands before the first window.
    for previous_x_index, x_index in itertools.pairwise([-1, *x_cover]):
        cover = list(itertools.product([x_index], y_cover, z_cover))
        accumulator.add(cover, leave_hints=True)

        # All hints are now known for the windows up to this layer of the cover.
        x_indices = range(previous_x_index + 1, x_index + 1)
        candidates = itertools.product(x_indices, y_indices, z_indices)
        near_hints = list(filter(accumulator.has_weight_at_hint, candidates))
        accumulator.add([window for window in near_hints if window not in cover])
        if network.mirror:
            accumulator.add(near_hints, mirrored=True)
        yield from accumulator.sums.finish_planes(next_x_starts[x_index])


def _pad_to_window(scan: Floats, patch: Sequence[int]) -> tuple[Floats, tuple[slice, ...]]:
    """Centre a scan among zeros where it is smaller than a window. Also return its box in those."""
    padding = np.maximum(np.subtract(patch, scan.shape[:3]), 0)
    before = padding // 2
    after = padding - before
    box = tuple(map(slice, before, before + scan.shape[:3]))
    if padding.any():
        scan = np.pad(scan, [*zip(before, after, strict=True), (0, 0)])
    return scan, box


def sample(scan: Floats, patch: Sequence[int], size: int) -> list[Floats]:
    """Return `size` windows of a prepared scan, blank ones only if there are too few others."""
    scan, _ = _pad_to_window(scan, patch)
    corners = np.array(list(itertools.product(*_find_starts(scan.shape[:3], patch))))
    np.random.default_rng(0).shuffle(corners)
    candidates = [scan[tuple(map(slice, corner, corner + patch))] for corner in corners]
    filled = itertools.filterfalse(_is_blank, candidates)
    return list(itertools.islice(itertools.chain(filled, candidates), size))


def predict_logit_planes(network: Network, scan: Floats, patch: Sequence[int]) -> Iterator[Floats]:
    """Yield the logits (y, z, output) of each plane of a prepared scan (x, y, z, channel).

    A scan that is smaller than a window is centred among zeros, which are cut off again.
    """
    scan, (xs, ys, zs) = _pad_to_window(scan, patch)
    planes = _slide(network, scan, patch)
    return (plane[ys, zs] for plane in itertools.islice(planes, xs.start, xs.stop))
