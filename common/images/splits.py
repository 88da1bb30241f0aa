"""The splits of a data set of images, and what identifies them."""

import hashlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from common.data import digests, fingerprints
from common.data.fingerprints import Index
from common.data.seen import Overlap, Seen
from common.images.reading.contents import ImageFile, Member, marks_of
from common.images.reading.decoding import decode
from common.images.reading.pixels import Reading

_PREVIEW_SIDE = 256


@dataclass(frozen=True)
class Split:
    root: Path
    files: list[str]  # relative to the root: text is a fifth of a Path's size
    labels: NDArray[np.int64]
    reading: Reading = field(default=Reading(), kw_only=True)
    members: Mapping[str, Member] | None = field(default=None, kw_only=True)  # if in shards
    # Each of these has an entry for each image: a table's or a shard's other columns, by title
    # (under "", the names of the files that were packed),
    columns: Mapping[str, Sequence[str]] = field(default_factory=dict, kw_only=True)
    # where an image may have several labels, a row of all classes (`labels` then has its rarest),
    label_sets: NDArray[np.bool_] | None = field(default=None, kw_only=True)
    # a number that is the same for copies and within a group,
    units: NDArray[np.intp] | None = field(default=None, kw_only=True)
    # and the starting weights' features.
    features: NDArray[Any] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.files)

    def path(self, index: int) -> Path:
        return self.root / self.files[index]

    def file(self, index: int) -> ImageFile:
        return self.members[self.files[index]] if self.members else self.path(index)

    def image(self, index: int) -> Image:
        return decode(self.file(index), self.reading)

    def preview(self, index: int) -> Image:
        return decode(self.file(index), self.reading, _PREVIEW_SIDE)

    def targets(self, classes: int) -> NDArray[np.bool_]:
        """Return a row for each image, with its labels set."""
        if self.label_sets is None:
            return np.asarray(self.labels[:, None] == np.arange(classes))
        return np.pad(self.label_sets, [(0, 0), (0, classes - self.label_sets.shape[1])])

    def counts(self, classes: int) -> NDArray[np.int64]:
        if self.label_sets is None:
            return np.bincount(self.labels, minlength=classes)
        return np.asarray(self.targets(classes).sum(0))

    def unit_of_each(self) -> NDArray[np.intp]:
        return np.arange(len(self)) if self.units is None else self.units

    def changed(self, **fields: Any) -> Self:
        """Return the same files with other fields. They need not be hashed again."""
        other = replace(self, **fields)
        if "marks" in vars(self):
            vars(other)["marks"] = self.marks
        return other

    def take(self, items: NDArray[np.intp]) -> Self:
        def of(values: Any) -> Any:
            return values[items] if isinstance(values, np.ndarray) else [values[i] for i in items]

        arrays = {name: of(v) for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        columns = {title: of(cells) for title, cells in self.columns.items()}
        some = replace(self, files=of(self.files), columns=columns, **arrays)
        if "marks" in vars(self):
            vars(some)["marks"] = of(self.marks)
        return some

    def subset(self, keep: NDArray[np.bool_]) -> Self:
        return self.take(np.flatnonzero(keep))

    def fingerprint(self, classes: Sequence[str]) -> str:
        """Hash the file names, labels and classes, but not the folder's location."""
        digest = hashlib.sha256(self.labels.astype("<i8").tobytes())
        digest.update(os.fsencode("\0".join([*classes, *self.files])))
        return digest.hexdigest()

    @cached_property
    def versions(self) -> list[str]:
        """What a write to each file, or to each shard, would change."""
        shards = sorted({str(member.shard) for member in (self.members or {}).values()})
        return digests.versions_of(Path() if shards else self.root, shards or self.files)

    @cached_property
    def marks(self) -> list[str]:
        """Each image's size and digest."""
        if self.members:
            return marks_of(self.root, self.members, self.files)
        return digests.of_files(self.root, self.files, self.versions) if self.files else []

    def contents(self) -> list[str]:
        """Return each image's digest, or "" if it cannot be read."""
        return [mark.partition(":")[2].removesuffix(digests.UNREADABLE) for mark in self.marks]

    def index(self) -> dict[str, str]:
        """Return each file's label and fingerprint, by its name."""
        labels = self.labels.tolist()
        if self.label_sets is not None:
            labels = [np.packbits(row).tobytes().hex() for row in self.label_sets]
        rows = zip(self.files, labels, self.marks, strict=True)
        return {name: f"{label}:{mark}" for name, label, mark in rows}


@dataclass(frozen=True)
class ImageData:
    classes: list[str]
    train: Split
    val: Split
    notes: list[str] = field(default_factory=list)
    held_out: dict[str, Any] | None = None  # how one folder was divided, if it was
    skipped: int = 0  # unreadable files that were left out
    warnings: tuple[str, ...] = ()
    began_as: Mapping[str, Any] | None = None  # the run's identity, if files have gone since
    record: Seen = field(default_factory=Seen)  # of weights that have trained on this
    overlap: Overlap = Overlap()
    is_checked: NDArray[np.bool_] | None = None  # the training images that fine-tuning leaves out

    @cached_property
    def tuned(self) -> Split:
        """The images that take gradient steps."""
        return self.train if self.is_checked is None else self.train.subset(~self.is_checked)

    @cached_property
    def checked(self) -> Split | None:
        return None if self.is_checked is None else self.train.subset(self.is_checked)

    @property
    def used_classes(self) -> list[str]:
        return without_unused(self.classes)

    def read_as(self, reading: Reading) -> Self:
        train, val = (replace(split, reading=reading) for split in (self.train, self.val))
        return replace(self, train=train, val=val)

    def index(self) -> Index:
        return self._index

    @cached_property
    def _index(self) -> Index:
        return {"train": self.train.index(), "val": self.val.index()}

    def to_manifest(self) -> dict[str, Any]:
        """Return how the images were divided and read, so that eval and predict do the same."""
        return {"held_out": self.held_out, "reading": asdict(self.train.reading)}

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same about the data for a run to resume."""
        return dict(self.began_as or self._identity)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        reading = self.train.reading
        names = {"train": len(self.train), "sha256": self.train.fingerprint(self.classes)}
        names["reading"] = f"--alpha {reading.alpha} {reading.range_flag()}".strip()
        return names | fingerprints.by_split(self.index())


def without_unused(classes: Sequence[str]) -> list[str]:
    """Return the classes without those that only fill the network's outputs."""
    return [name for name in classes if not re.fullmatch(r"\(unused \d+\)", name)]


def as_begun(
    data: ImageData, index: Index, manifest: Mapping[str, Any], passes_over: bool
) -> ImageData:
    """Give a run its own identity if no file has changed, or if it `passes_over` those now gone.

    Other images take the places of gone training images, so the schedule keeps its steps.
    """
    if not index or fingerprints.by_split(index).items() - manifest["data"].items():
        return data
    now, identity = data.index(), data.identity()
    if not any(fingerprints.differences(index[split], now[split]) for split in index):
        return replace(data, began_as=identity | fingerprints.by_split(index))
    if data.train.label_sets is not None:  # the index cannot give those back
        return data
    if data.held_out:  # without a file, the same seed divides the rest in another way
        pool = {**now["train"], **now["val"]}
        now = {s: {n: pool[n] for n in marks if n in pool} for s, marks in index.items()}
        if sum(map(len, now.values())) < len(pool):
            return data
    if not (
        passes_over and all(now.values()) and (warning := fingerprints.if_only_gone(index, now))
    ):
        return data

    def rebuilt(split: Split, names: list[str], marks: Mapping[str, str]) -> Split:
        labels = np.array([int(marks[name].partition(":")[0]) for name in names], np.int64)
        return Split(split.root, names, labels, reading=split.reading, members=split.members)

    spare = itertools.cycle(now["train"])
    names = [name if name in now["train"] else next(spare) for name in index["train"]]
    gone = sum(len(index[split]) - len(now[split]) for split in index)
    return replace(
        data,
        train=rebuilt(data.train, names, now["train"]),
        val=rebuilt(data.val, list(now["val"]), now["val"]),
        held_out=manifest["held_out"],
        skipped=max(data.skipped, gone),
        warnings=(*data.warnings, warning),
        began_as={**manifest["data"], "reading": identity["reading"]},
    )
