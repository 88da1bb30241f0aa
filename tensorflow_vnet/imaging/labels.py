"""A task's labels: the network's outputs, their nonlinearity, and the way back to a mask."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from tensorflow_vnet.imaging.label_map import INSIDE, UNKNOWN, Box, LabelMap

Floats = NDArray[np.float32]
MAX_LABELS = 256
IGNORE = "ignore"
_NUMBERED = re.compile(r"(label|segment|class)?[ _]?\d+", re.IGNORECASE)


def fold_name(name: str) -> str:
    """A name without its letter case and separators. Those between digits tell 1.2 from 12."""
    spaced = re.sub(r"[\s_.-]+", " ", name.casefold())
    return re.sub(r"(?<!\d) | (?!\d)", "", spaced)


def are_numbers(names: Iterable[str]) -> bool:
    """Whether the names are only the numbers that this app, ITK-SNAP or Slicer gives labels."""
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

    @classmethod
    def of_pairs(cls, pairs: Iterable[tuple[Any, Any]], origin: object) -> "Labels":
        """Check values and their names. `origin` says where they were given."""
        named: dict[int, str] = {}
        for value, name in pairs:
            if not (str(value).strip().isdecimal() and int(value) < 1 << 16 and str(name).strip()):
                raise UsageError(f"{origin}: {value}={name} is not a value up to 65535 and a name.")
            if int(value) in named:
                raise UsageError(f"{origin}: the value {value} has two names. Keep one.")
            named[int(value)] = str(name).strip()
        named = dict(sorted(({0: "background"} | named).items()))
        name, count = Counter(name.casefold() for name in named.values()).most_common(1)[0]
        if count > 1:
            raise UsageError(
                f"{origin}: {count} values are called {name!r}. Give each its own name."
            )
        if not 2 <= len(named) <= MAX_LABELS:
            raise UsageError(f"{origin}: give 1 to {MAX_LABELS - 1} labels besides the background.")
        return cls(tuple(named.values()), tuple(named))

    @classmethod
    def of_manifest(cls, manifest: Mapping[str, Any]) -> "Labels":
        regions = manifest.get("regions", {"order": (), "members": ()})
        members = tuple(map(tuple, regions["members"]))
        names, values = tuple(manifest["classes"]), tuple(manifest["label_values"])
        return cls(names, values, tuple(regions["order"]), members)

    def to_manifest(self) -> dict[str, Any]:
        stored: dict[str, Any] = {"classes": list(self.names), "label_values": list(self.values)}
        if self.are_regions:
            stored["regions"] = {"order": self.order, "members": self.members}
        return stored

    def __len__(self) -> int:
        return len(self.names)

    def __str__(self) -> str:
        """A run's identity holds this text, so it must stay the same for the same labels."""
        if self.members:
            return str(dict(zip(self.names, self.members, strict=True)))
        text = str(dict(zip(self.values, self.names, strict=True)))
        return f"{text} as regions" if self.are_regions else text

    @property
    def are_regions(self) -> bool:
        return bool(self.order)

    @property
    def outputs(self) -> int:
        return len(self) - self.are_regions

    @property
    def are_unnamed(self) -> bool:
        return are_numbers(self.names[1:])

    def with_ignore(self) -> "Labels":
        """Take a label that is called `ignore` for the voxels that nobody has labelled."""
        kept = [n for n, name in enumerate(self.names) if not n or fold_name(name) != IGNORE]
        if len(kept) in (len(self), 1):
            return self
        (ignore,) = set(self.values) - {self.values[n] for n in kept}
        names, values = (tuple(own[n] for n in kept) for own in (self.names, self.values))
        return replace(self, names=names, values=values, ignore=ignore)  # type: ignore[arg-type]

    def conflicts_with(self, other: "Labels") -> bool:
        """Whether the two differ in their values, or in names that both have."""
        if (self.values, self.members) != (other.values, other.members):
            return True
        if self.are_unnamed or other.are_unnamed:
            return False
        return list(map(fold_name, self.names[1:])) != list(map(fold_name, other.names[1:]))

    def swap_twins(self, twins: Sequence[int]) -> list[int]:
        """Return the index that each label has in a mirror image. `twins` has pairs of values."""
        indices = list(range(len(self)))
        if len(twins) % 2 or len(set(twins) & set(self.values[1:])) != len(twins):
            known = ", ".join(map(str, self.values[1:]))
            raise UsageError(f"--twins takes pairs of the labels' values ({known}), each once.")
        for pair in zip(twins[::2], twins[1::2], strict=True):
            first, second = map(self.values.index, pair)
            indices[first], indices[second] = second, first
        return indices

    def table(self) -> tuple[list[int], NDArray[np.int8]]:
        """Return the values that a mask file may hold, and the labels' states at each."""
        members = self.members or [(value,) for value in self.values]
        values = sorted({*self.values, *(value for own in members for value in own)})
        table = np.array([[value in own for own in members] for value in values], np.int8)
        if self.ignore is None:
            return values, table
        return [*values, self.ignore], np.vstack([table, np.full(len(self), UNKNOWN, np.int8)])

    def to_probabilities(self, logits: Floats) -> Floats:
        """Return the probability of each output, along the last axis."""
        if self.are_regions:
            return np.asarray((1 + np.tanh(logits / 2)) / 2)
        first = np.moveaxis(logits, -1, 0).copy()  # NumPy is slow along a short last axis
        powers = np.exp(first - first.max(0))
        return np.asarray(np.moveaxis(powers / powers.sum(0), 0, -1))

    def foreground(self, chances: Floats) -> Floats:
        """Return the chance of any label. Below a half, a voxel is background."""
        return np.asarray(chances.max(-1) if self.are_regions else 1 - chances[..., 0])

    def decode(self, parts: Iterable[tuple[Box, Floats]], shape: Sequence[int]) -> LabelMap:
        """Return the mask of `shape`, given a box and its probabilities for each plane along x."""
        mask = LabelMap.of_indices(np.zeros(shape, np.uint8), len(self))
        for x, (box, chances) in enumerate(parts):
            if not self.are_regions:
                mask.codes[x][box] = chances.argmax(-1)
                continue
            inside = chances[None] > 0.5
            for output in np.flatnonzero(inside.any((0, 1, 2))).tolist():
                mask.set(inside[..., output], output + 1, INSIDE, (slice(x, x + 1), *box))
        if not self.members:
            return mask
        # As in nnU-Net, such regions are what their painted mask says.
        values, table = self.table()
        return LabelMap(mask.topmost(self.order), table[[values.index(v) for v in self.values]])

    def paint(self, mask: LabelMap) -> NDArray[Any]:
        """Return one mask of the labels' values. A region covers those before it in `order`."""
        values = np.array(self.values, np.min_scalar_type(max(self.values)))
        return np.asarray(values[mask.topmost(self.order or range(len(self)))])
