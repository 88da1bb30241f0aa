"""One table of label states for all training cases, so that a batch carries only codes.

In a mask, a voxel's code is a row of that mask's table, which says of each label whether the voxel
is inside it, outside it or not known to be either. Here the tables of all cases are merged.

Label 0 is the background, so the labels from 1 on are the foreground.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.label_map import INSIDE, OUTSIDE, UNKNOWN
from tensorflow_vnet.imaging.labels import Labels


class Targets:
    """The merged table, and the translation of each case's codes into its rows.

    `table` is None if each voxel has exactly one known label, whose index is then its code.
    """

    def __init__(
        self,
        labels: Labels,
        tables: Sequence[Any],
        twins: Sequence[int] = (),
        empty_patches: Sequence[float] = (),
    ) -> None:
        """Merge the `tables` of all cases.

        `twins` lists pairs of label values that swap in a mirror image, such as the two kidneys.
        A flat network's loss needs `empty_patches`: for each foreground label, how many patches of
        a case lack it for each that has it.
        """
        self.empty_patches = empty_patches
        one_hot_rows = np.eye(len(labels), dtype=int).tolist()
        code_by_row = {tuple(row): code for code, row in enumerate(one_hot_rows)}

        def merge(table: NDArray[Any]) -> list[int]:
            """Return the shared code of each row. A new row gets the next code."""
            return [code_by_row.setdefault(tuple(row), len(code_by_row)) for row in table.tolist()]

        mirrored_labels = labels.swap_twins(twins)
        self._shared_codes = []  # for each case, by its own codes
        self._mirrored_codes = []
        is_never_drawn = np.ones(len(labels), bool)
        for table in map(np.array, tables):
            self._shared_codes.append(merge(table))
            self._mirrored_codes.append(merge(table[:, mirrored_labels]))
            is_never_drawn &= (table == UNKNOWN).all(0)
        # A label also counts as drawn if its twin is, since mirror images then train it.
        self._is_never_drawn = is_never_drawn & is_never_drawn[mirrored_labels]

        self._dtype = np.uint8 if len(code_by_row) <= 256 else np.int32
        self.are_regions = labels.are_regions
        is_one_hot = len(code_by_row) == len(labels) and not labels.are_regions
        self.table = None if is_one_hot else np.array(list(code_by_row), np.int8)

    def build_training_table(self) -> NDArray[np.int8] | None:
        """Return the table for the loss, in which a label that no case has drawn is absent.

        Otherwise nothing would train that label's output, and it could be anything.
        """
        if self.table is None:
            return None
        table = self.table.copy()
        is_labelled_row = (table != UNKNOWN).any(1)
        table[is_labelled_row[:, None] & self._is_never_drawn] = OUTSIDE
        is_background_row = (table[:, 1:] == OUTSIDE).all(1)
        table[is_background_row, 0] = INSIDE
        return table

    def translate_codes(
        self, item: int, case_codes: NDArray[Any], *, is_mirrored: bool = False
    ) -> NDArray[Any]:
        """Turn the codes of the case `item` into rows of `table`. In a mirror image, twins swap."""
        lookup = self._mirrored_codes[item] if is_mirrored else self._shared_codes[item]
        return np.asarray(np.array(lookup, self._dtype)[case_codes])
