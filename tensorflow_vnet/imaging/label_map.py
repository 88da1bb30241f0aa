"""A mask in memory, whose labels may overlap or be unknown.

At each voxel, each label has a *state*: inside, outside or unknown. Few combinations of states
occur, so a table lists those, and each voxel holds only a *code*: the number of its row.

Label 0 is the background, so the labels from 1 on are the foreground.
"""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

INSIDE = 1
OUTSIDE = 0
UNKNOWN = -1  # nobody has drawn the label here, so the voxel neither trains nor scores it
FULL_CONNECTIVITY = np.ones((3, 3, 3))  # a voxel touches all 26 of its neighbours

Box = tuple[slice, ...]


def find_enclosing_box(boxes: Iterable[Box | None]) -> Box | None:
    """Return the smallest box that holds all of the boxes, or None if there is none."""
    present = [box for box in boxes if box]
    if not present:
        return None
    return tuple(
        slice(min(span.start for span in spans), max(span.stop for span in spans))
        for spans in zip(*present, strict=True)
    )


def count_codes(codes: NDArray[Any], count: int) -> NDArray[np.intp]:
    """Return how many voxels have each of the codes 0 to `count` - 1.

    Code 0 is counted by subtraction, since it is most voxels and bincount widens each to 8 bytes.
    """
    counts = np.bincount(codes[codes > 0], minlength=count)
    counts[0] = codes.size - counts.sum()
    return counts


def look_up(values: NDArray[Any], codes: NDArray[Any]) -> NDArray[Any]:
    """Return `values[codes]`. This way is quicker, since most voxels have the code 0."""
    result = np.full_like(codes, values[0], values.dtype)
    is_other = codes > 0
    result[is_other] = values[codes[is_other]]
    return result


def _find_smaller_parts(inside: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the voxels of a structure that are not in its largest connected part."""
    parts, _ = ndimage.label(inside, FULL_CONNECTIVITY)
    largest = np.bincount(parts[inside]).argmax()
    return np.asarray(inside & (parts != largest))


@dataclass
class LabelMap:
    """Each voxel has a code, and each code a row of `table` with the state of every label.

    The first label is the background, and code 0 is in no other. A mask with neither overlaps nor
    unknown voxels has the identity as its table, so its codes are the labels' indices.
    """

    codes: NDArray[Any]
    table: NDArray[np.int8]

    @classmethod
    def from_indices(cls, indices: NDArray[Any], labels: int) -> "LabelMap":
        """Return the mask in which each voxel has one label, whose index it holds.

        `labels` is the number of labels, with the background.
        """
        return cls(indices, np.eye(labels, dtype=np.int8))

    def pack(self) -> "PackedMap":
        """Return the mask with its codes compressed."""
        content = zlib.compress(self.codes.tobytes(), 1)
        return PackedMap(content, self.codes.dtype, self.codes.shape, self.table)

    def is_inside(self, label: int, box: Box = ()) -> NDArray[np.bool_]:
        """Return which voxels of a box, by default of the whole mask, are in a label."""
        return look_up(self.table[:, label] == INSIDE, self.codes[box])

    def is_unknown(self, label: int, box: Box = ()) -> NDArray[np.bool_]:
        """Return at which voxels of a box it is not known whether they are in a label."""
        return look_up(self.table[:, label] == UNKNOWN, self.codes[box])

    def is_foreground(self) -> NDArray[np.bool_]:
        """Return which voxels are in any label but the background."""
        return look_up((self.table[:, 1:] == INSIDE).any(1), self.codes)

    def count_voxels_by_code(self) -> NDArray[np.intp]:
        """Return the number of voxels of each code."""
        return count_codes(self.codes, len(self.table))

    def count_voxels_by_label(self) -> NDArray[np.intp]:
        """Return the number of voxels in each label."""
        return np.asarray(self.count_voxels_by_code() @ (self.table == INSIDE))

    def find_presence(self) -> list[int]:
        """Return each label's state in the whole scan.

        That is INSIDE if any voxel is in it, else UNKNOWN if any voxel may be, and else OUTSIDE.
        """
        counts = self.count_voxels_by_code()
        used_rows = self.table[counts > 0]
        # UNKNOWN is below OUTSIDE, so the minimum is UNKNOWN if any row has it.
        states = np.where((used_rows == INSIDE).any(0), INSIDE, used_rows.min(0))
        background_state = INSIDE if counts[0] else OUTSIDE
        return [background_state, *states[1:].tolist()]

    def find_boxes(self) -> list[Box | None]:
        """Return the box of each label but the background, or None where it is absent."""
        box_by_code = [None, *ndimage.find_objects(self.codes, len(self.table) - 1)]
        boxes = []
        for label in range(1, self.table.shape[1]):
            codes = np.flatnonzero(self.table[:, label] == INSIDE)
            boxes.append(find_enclosing_box(box_by_code[code] for code in codes))
        return boxes

    def set(self, where: NDArray[np.bool_], label: int, state: int, box: Box = ()) -> None:
        """Set one label's `state` at the voxels `where` of a box, and leave their other labels.

        The table gains a row for each combination of states that is new.
        """
        old_codes = self.codes[box][where]
        code_by_row = {row.tobytes(): code for code, row in enumerate(self.table)}
        new_code_by_old = np.zeros(len(self.table), np.intp)
        for old_code in np.flatnonzero(count_codes(old_codes, len(self.table))):
            row = self.table[old_code].copy()
            row[label] = state
            row[0] = OUTSIDE if (row[1:] == INSIDE).any() else INSIDE  # the background
            if row.tobytes() not in code_by_row:
                code_by_row[row.tobytes()] = len(self.table)
                self.table = np.vstack([self.table, row])
            new_code_by_old[old_code] = code_by_row[row.tobytes()]
        self.codes = self.codes.astype(np.min_scalar_type(len(self.table) - 1), copy=False)
        self.codes[box][where] = new_code_by_old.astype(self.codes.dtype)[old_codes]

    def mark_unknown(self, label: int) -> None:
        """Mark a label that nobody drew as unknown everywhere.

        The background becomes unknown too, since the label may lie anywhere in it.
        """
        self.table[:, label] = UNKNOWN
        self.table[self.table[:, 0] == INSIDE, 0] = UNKNOWN

    def find_topmost_by_code(self, order: Iterable[int]) -> NDArray[np.uint8]:
        """Return the index of the label that each code ends with, if they are painted in order."""
        top = np.zeros(len(self.table), np.uint8)
        for label in order:
            top[self.table[:, label] == INSIDE] = label
        return top

    def find_topmost_labels(self, order: Iterable[int]) -> NDArray[np.uint8]:
        """Return the index of the label that each voxel ends with, if they are painted in order."""
        return look_up(self.find_topmost_by_code(order), self.codes)

    def keep_largest_part(self, label: int = 0) -> None:
        """Erase the smaller 26-connected parts of a label or, for 0, of the whole foreground."""
        if label == 0:
            box = find_enclosing_box(self.find_boxes())
            if box is not None:
                self.codes[box][_find_smaller_parts(self.codes[box] > 0)] = 0
        else:
            box = self.find_boxes()[label - 1]
            if box is not None:
                self.set(_find_smaller_parts(self.is_inside(label, box)), label, OUTSIDE, box)


class PackedMap(NamedTuple):
    """A compressed label map, for holding many."""

    content: bytes
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    table: NDArray[np.int8]

    def unpack(self) -> LabelMap:
        codes = np.frombuffer(zlib.decompress(self.content), self.dtype)
        return LabelMap(codes.reshape(self.shape), self.table)
