"""Turning the closed contours of one slice into pixels. Coordinates count pixels' centres."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Pixels = NDArray[np.bool_]

_ROUNDING = 0.06  # of a pixel: how far the decimal digits of a file may move a point
_SAMPLES_PER_PIXEL = 2  # along an outline, to tell whether it lies inside another
_MIN_SAMPLES = 16
_MAX_SAMPLES = 128
_MAX_TOUCHING_SHARE = 0.1  # of a hole's outline, that may lie on the contour around it


def fill(corners: Floats, shape: tuple[int, ...]) -> Pixels:
    """Return which pixels of an image of `shape` have their centres inside a polygon.

    `corners` has a (row, column) for each corner. A pixel is inside if an odd number of edges cross
    its row before it.
    """
    start = corners
    end = np.roll(corners, -1, axis=0)
    rows = np.arange(shape[0])[:, None]
    # Find each pair of a row and an edge that crosses it, and then the column of that crossing.
    row, edge = np.nonzero((start[:, 0] <= rows) != (end[:, 0] <= rows))
    share = (row - start[edge, 0]) / (end[edge, 0] - start[edge, 0])
    column = np.ceil(start[edge, 1] + share * (end[edge, 1] - start[edge, 1]))
    crossings = np.zeros((shape[0], shape[1] + 1), bool)
    np.logical_xor.at(crossings, (row, column.clip(0, shape[1]).astype(np.intp)), np.True_)
    return np.asarray(np.logical_xor.accumulate(crossings, axis=1)[:, :-1])


@dataclass(frozen=True)
class Polygon:
    """A contour. It is `traced` if every corner is a pixel's centre.

    rt-utils, which TotalSegmentator writes with, traces a mask's border pixels in that way. So the
    pixels on such a contour belong to the structure, also where it runs around a hole.
    """

    corners: Floats
    is_traced: bool

    @classmethod
    def from_corners(cls, corners: Floats) -> "Polygon":
        centres = np.rint(corners)
        if np.abs(corners - centres).max() <= _ROUNDING:
            return cls(centres, is_traced=True)
        return cls(corners.round(4), is_traced=False)

    @cached_property
    def edges(self) -> Floats:
        """The vector from each corner to the next."""
        return np.roll(self.corners, -1, axis=0) - self.corners

    @cached_property
    def signed_area(self) -> float:
        """The area by the shoelace formula. Its sign tells in which direction the contour runs."""
        x, y = self.corners.T
        return float(x @ self.edges[:, 1] - y @ self.edges[:, 0]) / 2

    def draw_border(self, shape: tuple[int, ...]) -> Pixels:
        """Return an image of the pixels whose centres lie on the contour. Untraced, it is blank."""
        pixels = np.zeros(shape, bool)
        if not self.is_traced:
            return pixels
        # An edge that spans r rows and c columns meets gcd(r, c) evenly spaced pixel centres,
        # counting its start and not its end.
        counts = np.gcd(*self.edges.astype(np.intp).T).clip(min=1)
        # For each of those centres: its edge, and its number along that edge, from 0.
        edge = np.repeat(np.arange(len(counts)), counts)
        steps = np.arange(len(edge)) - (np.cumsum(counts) - counts)[edge]
        points = self.corners[edge] + self.edges[edge] / counts[edge, None] * steps[:, None]
        points = points[((points >= 0) & (points < shape)).all(1)]
        pixels[tuple(np.rint(points).astype(np.intp).T)] = True
        return pixels

    def fill_as_solid(self, shape: tuple[int, ...]) -> Pixels:
        """Return the pixels inside the contour, with those on it if it is traced."""
        return fill(self.corners, shape) | self.draw_border(shape)

    def fill_as_hole(self, shape: tuple[int, ...]) -> Pixels:
        """Return the pixels inside the contour, without those on it if it is traced."""
        return fill(self.corners, shape) & ~self.draw_border(shape)

    @cached_property
    def _outline_samples(self) -> Floats:
        """Points at equal distances along the outline, as rows of (row, column)."""
        closed = np.vstack([self.corners, self.corners[:1]])
        distances = np.append(0, np.linalg.norm(self.edges, axis=1).cumsum())
        count = np.clip(round(_SAMPLES_PER_PIXEL * distances[-1]), _MIN_SAMPLES, _MAX_SAMPLES)
        places = np.linspace(0, distances[-1], count, endpoint=False)
        return np.column_stack([np.interp(places, distances, axis) for axis in closed.T])

    def _locate(self, points: Floats) -> tuple[Pixels, Pixels]:
        """Return which of the `points` (row, column) lie inside the polygon, and which on it."""
        rows = points[:, :1]
        first_rows = self.corners[:, 0]
        last_rows = np.roll(first_rows, -1)
        # Only the edges that reach the points' rows matter.
        is_near = np.minimum(first_rows, last_rows) <= rows.max() + _ROUNDING
        is_near &= np.maximum(first_rows, last_rows) >= rows.min() - _ROUNDING
        down, across = self.edges[is_near].T
        # From here on, arrays are (point, edge). Offsets are from the edge's first corner.
        row_offsets = rows - first_rows[is_near]
        column_offsets = points[:, 1:] - self.corners[is_near, 1]

        squared_lengths = (down**2 + across**2).clip(min=1e-12)
        # The nearest place on each edge, as a share of its length.
        along = ((row_offsets * down + column_offsets * across) / squared_lengths).clip(0, 1)
        distances = np.hypot(row_offsets - along * down, column_offsets - along * across)
        # A point is inside if an odd number of edges cross its row before it.
        spans_row = (row_offsets >= 0) != (rows >= last_rows[is_near])
        is_behind = (column_offsets * down > row_offsets * across) == (down > 0)
        return (spans_row & is_behind).sum(1) % 2 == 1, (distances <= _ROUNDING).any(1)

    def surrounds(self, other: "Polygon") -> bool:
        """Return whether `other` lies inside this polygon, and neither repeats nor crosses it."""
        is_inside, is_touching = self._locate(other._outline_samples)
        if not (is_inside | is_touching).all():
            return False
        # Both sides of a thin wall are traced through the same pixels, in opposite directions.
        if self.is_traced and other.is_traced and self.signed_area * other.signed_area < 0:
            return True
        return bool(is_touching.mean() <= _MAX_TOUCHING_SHARE)


def _find_surrounding(by_area: Sequence[Polygon]) -> list[list[int]]:
    """Return for each polygon the indices of those that surround it. The largest must be first.

    Bounding boxes are compared first, since the exact test is slow.
    """
    box_starts = np.array([polygon.corners.min(0) for polygon in by_area])
    box_ends = np.array([polygon.corners.max(0) for polygon in by_area])
    surrounding = []
    for index, polygon in enumerate(by_area):
        starts_before = box_starts[:index] <= box_starts[index] + _ROUNDING
        ends_after = box_ends[:index] >= box_ends[index] - _ROUNDING
        candidates = np.flatnonzero((starts_before & ends_after).all(1)).tolist()
        surrounding.append([outer for outer in candidates if by_area[outer].surrounds(polygon)])
    return surrounding


def fill_union(polygons: Sequence[Polygon], shape: tuple[int, ...]) -> Pixels:
    """Return the pixels that the contours enclose, in an image of `shape`.

    A contour inside another is a hole, and a contour inside a hole is an island.
    """
    by_area = sorted(polygons, key=lambda polygon: -abs(polygon.signed_area))
    nesting_depths: list[int] = []  # 0 for an outermost contour, 1 for its holes, and so on
    solids: dict[int, Pixels] = {}  # by the index of their contour
    for index, outer_indices in enumerate(_find_surrounding(by_area)):
        depth = max((nesting_depths[outer] + 1 for outer in outer_indices), default=0)
        nesting_depths.append(depth)
        is_hole = depth % 2 == 1
        if is_hole:
            hole = by_area[index].fill_as_hole(shape)
            for outer in solids.keys() & outer_indices:
                solids[outer] &= ~hole
        else:
            solids[index] = by_area[index].fill_as_solid(shape)
    pixels = np.zeros(shape, bool)
    for solid in solids.values():
        pixels |= solid
    return pixels


def fill_xor(polygons: Sequence[Polygon], shape: tuple[int, ...]) -> Pixels:
    """Return the pixels inside an odd number of the contours, as CLOSEDPLANAR_XOR asks."""
    pixels = np.zeros(shape, bool)
    for polygon in polygons:
        pixels ^= fill(polygon.corners, shape)
    for polygon in polygons:
        pixels |= polygon.draw_border(shape)
    return pixels
