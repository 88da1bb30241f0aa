"""A mask in memory, whose labels may overlap or be unknown."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

INSIDE, OUTSIDE, UNKNOWN = 1, 0, -1
Box = tuple[slice, ...]


def enclosing_box(boxes: Iterable[Box | None]) -> Box | None:
    """Return the smallest box that holds all of the boxes."""
    by_axis = zip(*filter(None, boxes), strict=True)
    return tuple(slice(min(s.start for s in a), max(s.stop for s in a)) for a in by_axis) or None


def histogram(codes: NDArray[Any], count: int) -> NDArray[np.intp]:
    """Count each code. Most are 0, and bincount would copy them to eight bytes each."""
    counts = np.bincount(codes[codes > 0], minlength=count)
    counts[0] = codes.size - counts.sum()
    return counts


@dataclass
class LabelMap:
    """Each voxel has a code, and each code a row of `table` with the state of every label.

    The first label is the background, and code 0 is in no other. A mask with neither overlaps nor
    unknown voxels has the identity as its table, so its codes are the labels' indices.
    """

    codes: NDArray[Any]
    table: NDArray[np.int8]

    @classmethod
    def of_indices(cls, indices: NDArray[Any], labels: int) -> "LabelMap":
        return cls(indices, np.eye(labels, dtype=np.int8))

    def pack(self) -> "PackedMap":
        content = zlib.compress(self.codes.tobytes(), 1)
        return PackedMap(content, self.codes.dtype, self.codes.shape, self.table)

    def inside(self, label: int, box: Box = ()) -> NDArray[np.bool_]:
        return np.asarray((self.table[:, label] == INSIDE)[self.codes[box]])

    def unknown(self, label: int, box: Box = ()) -> NDArray[np.bool_]:
        return np.asarray((self.table[:, label] == UNKNOWN)[self.codes[box]])

    def foreground(self) -> NDArray[np.bool_]:
        return np.asarray((self.table[:, 1:] == INSIDE).any(1)[self.codes])

    def counts(self) -> NDArray[np.intp]:
        """Return the number of voxels of each code."""
        return histogram(self.codes, len(self.table))

    def sizes(self) -> NDArray[np.intp]:
        """Return the number of voxels in each label."""
        return np.asarray(self.counts() @ (self.table == INSIDE))

    def presence(self) -> list[int]:
        """Return each label's state in the whole scan: INSIDE if it is there, OUTSIDE if absent."""
        counts = self.counts()
        used = self.table[counts > 0]
        states = np.where((used == INSIDE).any(0), INSIDE, used.min(0))
        return [INSIDE if counts[0] else OUTSIDE, *states[1:].tolist()]

    def boxes(self) -> list[Box | None]:
        """Return the box of each label but the background, or None where it is absent."""
        by_code = ndimage.find_objects(self.codes, len(self.table) - 1)
        columns = self.table[1:, 1:].T == INSIDE
        return [enclosing_box(by_code[code] for code in np.flatnonzero(own)) for own in columns]

    def set(self, where: NDArray[np.bool_], label: int, state: int, box: Box = ()) -> None:
        """Give some voxels of a box that state of a label, and leave their other labels."""
        old = self.codes[box][where]
        rows = {row.tobytes(): code for code, row in enumerate(self.table)}
        new = np.zeros(len(self.table), np.intp)
        for code in np.flatnonzero(histogram(old, len(self.table))):
            row = self.table[code].copy()
            row[label] = state
            row[0] = not (row[1:] == INSIDE).any()
            if (own := rows.get(row.tobytes())) is None:
                own = rows[row.tobytes()] = len(self.table)
                self.table = np.vstack([self.table, row])
            new[code] = own
        self.codes = self.codes.astype(np.min_scalar_type(len(self.table) - 1), copy=False)
        self.codes[box][where] = new.astype(self.codes.dtype)[old]

    def mark_unknown(self, label: int) -> None:
        """Say that nobody drew a label, so that it may lie wherever the background seems to."""
        self.table[:, label] = UNKNOWN
        self.table[self.table[:, 0] == INSIDE, 0] = UNKNOWN

    def topmost(self, order: Iterable[int]) -> NDArray[np.uint8]:
        """Return the index of the label that each voxel ends with, if they are painted in order."""
        top = np.zeros(len(self.table), np.uint8)
        for label in order:
            top[self.table[:, label] == INSIDE] = label
        return np.asarray(top[self.codes])

    def keep_largest_part(self, label: int = 0) -> None:
        """Erase the smaller 26-connected parts of a label or, for 0, of the whole foreground."""
        box = self.boxes()[label - 1] if label else enclosing_box(self.boxes())
        if box is None:
            return
        inside = self.inside(label, box) if label else self.codes[box] > 0
        parts = ndimage.label(inside, np.ones((3, 3, 3)))[0]
        smaller = inside & (parts != np.bincount(parts[inside]).argmax())
        if label:
            self.set(smaller, label, OUTSIDE, box)
        else:
            self.codes[box][smaller] = 0


class PackedMap(NamedTuple):
    """A compressed label map, for holding many."""

    content: bytes
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    table: NDArray[np.int8]

    def unpack(self) -> LabelMap:
        codes = np.frombuffer(zlib.decompress(self.content), self.dtype)
        return LabelMap(codes.reshape(self.shape), self.table)
