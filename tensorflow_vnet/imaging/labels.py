"""A task's labels: the network's outputs, their nonlinearity, and the way back to a mask.

A label has an *index*, its place in the list with the background at 0, and a *value*, the number
that shows it in a mask file. Labels that may overlap, such as a tumour in its organ, are *regions*.

A `LabelMap` holds a code for each voxel: a row of its table, which gives each label's *state* there
as inside, outside or unknown.
"""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from tensorflow_vnet.imaging import lookalikes
from tensorflow_vnet.imaging.label_map import INSIDE, OUTSIDE, UNKNOWN, Box, LabelMap, look_up
from tensorflow_vnet.imaging.synonyms import BACKGROUND, WILDCARD, Synonyms
from tensorflow_vnet.imaging.synonyms import IGNORE as IGNORE
from tensorflow_vnet.imaging.synonyms import fold_name as fold_name

Floats = NDArray[np.float32]
MAX_LABELS = 256  # with the background, so that an index fits into a byte
MAX_VALUE = 65535  # in a mask file
_NUMBERED = re.compile(r"(label|segment|class)?[ _]?\d+", re.IGNORECASE)


def are_numbers(names: Iterable[str]) -> bool:
    """Return whether the names are only the numbers that this app, ITK-SNAP or Slicer gives."""
    return all(map(_NUMBERED.fullmatch, names))


@dataclass(frozen=True)
class Labels:
    """Labels that exclude each other share a softmax. Regions may overlap, with a sigmoid each.

    The fields list the background first. It is an output too, unless the labels are regions.
    """

    names: tuple[str, ...] = ()  # empty until they are known
    values: tuple[int, ...] = ()  # that a mask shows them with
    order: tuple[int, ...] = ()  # for regions: their indices, as they are painted into one mask
    members: tuple[tuple[int, ...], ...] = ()  # for nnU-Net's regions: the values that each covers
    ignore: int | None = None  # the value of voxels that nobody has labelled
    synonyms: Synonyms = Synonyms()  # what else stands for each label in a user's masks
    colours: tuple[tuple[int, str], ...] = ()  # for masks in colour: each value, and its #rrggbb

    @classmethod
    def from_pairs(cls, pairs: Iterable[tuple[Any, Any]], origin: object) -> "Labels":
        """Return the labels for pairs of a value and a name, with a background added if need be.

        Pairs that are invalid or repeated are refused. `origin` says in errors where they were
        given.
        """
        name_by_value: dict[int, str] = {}
        for value, name in pairs:
            is_valid_value = str(value).strip().isdecimal() and int(value) <= MAX_VALUE
            if not (is_valid_value and str(name).strip()):
                raise UsageError(
                    f"{origin}: {value}={name} is not a value up to {MAX_VALUE} and a name."
                )
            if int(value) in name_by_value:
                raise UsageError(f"{origin}: the value {value} has two names. Keep one.")
            name_by_value[int(value)] = str(name).strip()
        name_by_value.setdefault(0, BACKGROUND)
        values = tuple(sorted(name_by_value))
        names = tuple(name_by_value[value] for value in values)

        commonest, count = Counter(name.casefold() for name in names).most_common(1)[0]
        if count > 1:
            raise UsageError(
                f"{origin}: {count} values are called {commonest!r}. Give each its own name."
            )
        if not 2 <= len(names) <= MAX_LABELS:
            raise UsageError(f"{origin}: give 1 to {MAX_LABELS - 1} labels besides the background.")
        return cls(names, values)

    def to_manifest(self) -> dict[str, Any]:
        """Return the keys under which a checkpoint's manifest stores the labels."""
        stored: dict[str, Any] = {"classes": list(self.names), "label_values": list(self.values)}
        if self.are_regions:
            stored["regions"] = {"order": self.order, "members": self.members}
        if self.colours:
            stored["label_colours"] = {str(value): colour for value, colour in self.colours}
        return stored

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        """Describe the labels. A run's identity holds this text, so it must never change."""
        if self.members:
            return str(dict(zip(self.names, self.members, strict=True)))
        text = str(dict(zip(self.values, self.names, strict=True)))
        return f"{text} as regions" if self.are_regions else text

    @property
    def are_regions(self) -> bool:
        return bool(self.order)

    @property
    def outputs(self) -> int:
        """The number of the network's output channels."""
        return len(self) - 1 if self.are_regions else len(self)

    @property
    def first_foreground_output(self) -> int:
        """The network's output for label 1. Regions have none for the background."""
        return 0 if self.are_regions else 1

    @property
    def are_unnamed(self) -> bool:
        """Whether the foreground labels have only numbers for names, such as "label 1"."""
        return are_numbers(self.names[1:])

    def knows(self, structure: str) -> bool:
        """Return whether a structure's name stands for a label, the background or "ignore"."""
        return self.synonyms.fold(structure) in {*map(fold_name, self.names), BACKGROUND, IGNORE}

    def find_lookalikes(self, structure: str) -> list[str]:
        """Return the labels with a name or synonym that `structure` looks like a spelling of."""
        without_dose = lookalikes.remove_dose(structure)
        alike = {
            label
            for entry, label in self.synonyms.entries
            if WILDCARD not in entry and lookalikes.look_alike(structure, entry)
        }
        return [
            label
            for label in self.names[1:]
            if label in alike
            or lookalikes.look_alike(structure, label)
            or lookalikes.look_alike(without_dose, label)
        ]

    def separate_ignore_label(self) -> "Labels":
        """Return the labels with one called "ignore" taken out, and its value put into `ignore`.

        If it is the only label besides the background, it stays a label.
        """
        ignored = [index for index in range(1, len(self)) if fold_name(self.names[index]) == IGNORE]
        if not ignored or len(ignored) == len(self) - 1:
            return self
        (index,) = ignored
        return replace(
            self,
            names=self.names[:index] + self.names[index + 1 :],
            values=self.values[:index] + self.values[index + 1 :],
            ignore=self.values[index],
        )

    def conflicts_with(self, other: "Labels") -> bool:
        """Return whether the two differ in their values or, if both have names, in those."""
        if (self.values, self.members) != (other.values, other.members):
            return True
        if self.are_unnamed or other.are_unnamed:
            return False
        return list(map(fold_name, self.names[1:])) != list(map(fold_name, other.names[1:]))

    def swap_twins(self, twins: Sequence[int]) -> list[int]:
        """Return the index that each label has in a mirror image.

        `twins` lists pairs of the values of labels that swap, such as a left and a right kidney.
        """
        valid_twins = set(twins) & set(self.values[1:])
        if len(twins) % 2 or len(valid_twins) != len(twins):
            known = ", ".join(map(str, self.values[1:]))
            raise UsageError(f"--twins takes pairs of the labels' values ({known}), each once.")
        indices = list(range(len(self)))
        for pair in zip(twins[::2], twins[1::2], strict=True):
            first, second = map(self.values.index, pair)
            indices[first] = second
            indices[second] = first
        return indices

    def list_declared_values(self) -> list[int]:
        """Return the values that a user's mask may hold, with those that are merged into labels."""
        values, _ = self.build_table()
        return sorted({*values, *self.synonyms.label_by_value})

    def build_table(self) -> tuple[list[int], NDArray[np.int8]]:
        """Return the values that a mask file may hold, and for each a row of the labels' states."""
        values_by_label = self.members or [(value,) for value in self.values]
        values = sorted(set(self.values).union(*values_by_label))
        rows = []
        for value in values:
            rows.append([INSIDE if value in covered else OUTSIDE for covered in values_by_label])
        if self.ignore is not None:
            values.append(self.ignore)
            rows.append([UNKNOWN] * len(self))
        return values, np.array(rows, np.int8)

    def to_probabilities(self, logits: Floats) -> Floats:
        """Apply the softmax along the last axis or, for regions, the sigmoid."""
        if self.are_regions:
            return np.asarray((1 + np.tanh(logits / 2)) / 2)  # a sigmoid that cannot overflow
        values = np.moveaxis(logits, -1, 0).copy()  # NumPy is slow along a short last axis
        values -= values.max(0)
        np.exp(values, out=values)
        values /= values.sum(0)
        return np.moveaxis(values, 0, -1)

    def compute_foreground_probability(self, probabilities: Floats) -> Floats:
        """Return the probability of any label. Below a half, a voxel is background."""
        if self.are_regions:
            return np.asarray(probabilities.max(-1))
        return np.asarray(1 - probabilities[..., 0])

    def decode(self, planes: Iterable[tuple[Box, Floats]], shape: Sequence[int]) -> LabelMap:
        """Return the mask of `shape`, given a box and its probabilities for each plane along x.

        A voxel takes its most probable label, or every region whose probability is over a half.
        Outside the boxes, it is background.
        """
        mask = LabelMap.from_indices(np.zeros(shape, np.uint8), len(self))
        for x, (box, probabilities) in enumerate(planes):
            if self.are_regions:
                inside = probabilities[None] > 0.5
                box_in_volume = (slice(x, x + 1), *box)
                for output in np.flatnonzero(inside.any((0, 1, 2))).tolist():
                    mask.set(inside[..., output], output + 1, INSIDE, box_in_volume)
            else:
                mask.codes[x][box] = probabilities.argmax(-1)
        if not self.members:
            return mask
        # As in nnU-Net, a voxel is in those regions that cover the value it is painted with.
        file_values, table = self.build_table()
        rows = [file_values.index(value) for value in self.values]
        return LabelMap(mask.find_topmost_labels(self.order), table[rows])

    def paint(self, mask: LabelMap) -> NDArray[Any]:
        """Return one array of the labels' values. A region covers those before it in `order`."""
        order = self.order if self.are_regions else range(len(self))
        values = np.array(self.values, np.min_scalar_type(max(self.values)))
        return look_up(values[mask.find_topmost_by_code(order)], mask.codes)


NO_LABELS = Labels()  # of a task whose labels are not known yet
