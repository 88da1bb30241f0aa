"""One table of label states for all training cases, so that a batch carries only codes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.label_map import INSIDE, OUTSIDE, UNKNOWN
from tensorflow_vnet.imaging.labels import Labels


class Targets:
    """`table` is None if each voxel has one known label, whose index is then its code."""

    def __init__(self, labels: Labels, tables: Sequence[Any], twins: Sequence[int] = ()) -> None:
        rows = {
            tuple(row): code for code, row in enumerate(np.eye(len(labels), dtype=int).tolist())
        }

        def codes_of(table: NDArray[Any]) -> list[int]:
            return [rows.setdefault(tuple(row), len(rows)) for row in table.tolist()]

        swapped = labels.swap_twins(twins)
        self._codes = [(codes_of(own), codes_of(own[:, swapped])) for own in map(np.array, tables)]
        self._type = np.uint8 if len(rows) <= 256 else np.int32
        self.are_regions = labels.are_regions
        is_plain = len(rows) == len(labels) and not labels.are_regions
        self.table = None if is_plain else np.array(list(rows), np.int8)
        undrawn = [(np.array(own) == UNKNOWN).all(0) for own in tables]
        never = np.asarray(np.reshape(undrawn, (-1, len(labels))).all(0))
        self._never_drawn = never & never[swapped]

    def training_table(self) -> NDArray[np.int8] | None:
        """A label that no case has drawn trains as absent, or its output could be anything."""
        if self.table is None:
            return None
        table = self.table.copy()
        table[(table != UNKNOWN).any(1)[:, None] & self._never_drawn] = OUTSIDE
        table[(table[:, 1:] == OUTSIDE).all(1), 0] = INSIDE
        return table

    def codes(self, item: int, own: NDArray[Any], is_mirrored: bool = False) -> NDArray[Any]:
        """Turn the codes of one case into rows of `table`. In a mirror image, twins swap."""
        return np.asarray(np.array(self._codes[item][is_mirrored], self._type)[own])
