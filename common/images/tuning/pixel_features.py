"""Features of a small image that need no trained network: its colours, edges and small shapes."""

import functools

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

SIDE = 64  # of the images that `compute` takes
_DIRECTIONS = 8  # around the whole circle, so that an edge differs from its mirror image
_CELL_SIDES = (2, 4, 8)  # in pixels; a shape is a square of cells, so there are three sizes
_SHAPE_CELLS = 3
_SHAPES = 64  # of each size
_GRID = 3  # the rows and columns of regions that keep the layout
_COLOUR_LEVELS = 4  # of each channel

Floats = NDArray[np.float32]


def compute(pixels: NDArray[np.uint8]) -> Floats:
    """Return the features of an image of SIDE x SIDE x RGB."""
    colours = np.asarray(pixels / 255, np.float32)
    edges = _measure_edges(colours.mean(axis=2))
    parts = [
        _count_colours(pixels),
        _average_regions(colours),
        np.sqrt(_average_regions(edges)),
        *(_match_shapes(edges, cell_side) for cell_side in _CELL_SIDES),
    ]
    return np.concatenate([part.ravel() for part in parts], dtype=np.float32)


def _count_colours(pixels: NDArray[np.uint8]) -> Floats:
    """Return the square root of the share of pixels in each bin of a coarse RGB histogram.

    The root gives rare colours more weight.
    """
    levels = pixels.reshape(-1, 3) // (256 // _COLOUR_LEVELS)
    colours = np.ravel_multi_index(tuple(levels.T), (_COLOUR_LEVELS,) * 3)
    counts = np.bincount(colours, minlength=_COLOUR_LEVELS**3)
    return np.asarray(np.sqrt(counts / counts.sum()), np.float32)


def _measure_edges(grey: Floats) -> Floats:
    """Return the strength of each pixel's edge in each direction, as [height, width, directions].

    An edge counts only for the one or two directions nearest to that of its steepest rise.
    """
    down, right = np.asarray(np.gradient(grey))
    angles = np.linspace(0, 2 * np.pi, _DIRECTIONS, endpoint=False, dtype=np.float32)
    slopes = right[..., None] * np.cos(angles) + down[..., None] * np.sin(angles)
    steepest = np.hypot(down, right)[..., None]
    angle_between_directions = angles[1]
    # A direction that is a whole step or more from the steepest has at most the subtracted slope.
    return np.asarray(np.maximum(slopes - steepest * np.cos(angle_between_directions), 0))


def _average_regions(values: Floats) -> Floats:
    """Return the mean of [height, width, channels] in each region of a 3 x 3 grid."""
    bands = np.array_split(values, _GRID)
    regions = [region for band in bands for region in np.array_split(band, _GRID, axis=1)]
    return np.stack([region.mean(axis=(0, 1)) for region in regions])


def _match_shapes(edges: Floats, cell_side: int) -> Floats:
    """Return the best and the mean match of each template, wherever in the image it lies.

    `edges` is [SIDE, SIDE, directions]. It is summed in square cells of `cell_side` pixels, and
    each window of 3 x 3 cells is multiplied with each template, as in a convolution with a ReLU.
    """
    count = SIDE // cell_side
    rows = edges.reshape(count, cell_side, SIDE, _DIRECTIONS).sum(axis=1)
    cells = rows.reshape(count, count, cell_side, _DIRECTIONS).sum(axis=2)
    windows = sliding_window_view(cells, _SHAPE_CELLS, axis=0)
    windows = sliding_window_view(windows, _SHAPE_CELLS, axis=1)
    templates = _draw_templates()
    matches = np.maximum(windows.reshape(-1, len(templates)) @ templates, 0)
    return np.asarray(np.sqrt([matches.max(axis=0), matches.mean(axis=0)]))


@functools.cache
def _draw_templates() -> Floats:
    """Return random patterns of edges, one in each column, as an untrained convolution has."""
    shape = (_DIRECTIONS * _SHAPE_CELLS**2, _SHAPES)
    templates = np.random.default_rng(0).standard_normal(shape, np.float32)
    return np.asarray(templates - templates.mean(axis=0))
