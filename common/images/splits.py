"""The splits of a data set of images, and what identifies them."""

import hashlib
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from common.data import fingerprints
from common.data.fingerprints import Fingerprints, Index
from common.images.contents import ImageFile, Member, fingerprints_of
from common.images.decoding import decode
from common.images.pixels import Reading


@dataclass(frozen=True)
class Split:
    root: Path
    files: list[str]  # relative to the root: text is a fifth of a Path's size
    labels: NDArray[np.int64]
    reading: Reading = field(default=Reading(), kw_only=True)
    members: Mapping[str, Member] | None = field(default=None, kw_only=True)  # if in shards

    def __len__(self) -> int:
        return len(self.files)

    def path(self, index: int) -> Path:
        return self.root / self.files[index]

    def file(self, index: int) -> ImageFile:
        return self.members[self.files[index]] if self.members else self.path(index)

    def image(self, index: int) -> Image:
        return decode(self.file(index), self.reading)

    def subset(self, keep: NDArray[np.bool_]) -> "Split":
        files = [self.files[index] for index in np.flatnonzero(keep)]
        return Split(
            self.root, files, self.labels[keep], reading=self.reading, members=self.members
        )

    def fingerprint(self, classes: Sequence[str]) -> str:
        """Hash the file names, labels and classes, but not the folder's location."""
        digest = hashlib.sha256(self.labels.astype("<i8").tobytes())
        digest.update(os.fsencode("\0".join([*classes, *self.files])))
        return digest.hexdigest()

    @cached_property
    def fingerprints(self) -> Fingerprints:
        if self.members:
            return fingerprints_of(self.members, self.files)
        return fingerprints.of_files(self.root, self.files)

    def index(self) -> dict[str, str]:
        """Return each file's label and fingerprint, by its name."""
        rows = zip(self.files, self.labels.tolist(), self.fingerprints.marks, strict=True)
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

    @property
    def used_classes(self) -> list[str]:
        return without_unused(self.classes)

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
        scale = (
            " --pixel-range {:g},{:g}".format(*reading.pixel_range) if reading.pixel_range else ""
        )
        names = {"train": len(self.train), "sha256": self.train.fingerprint(self.classes)}
        names["reading"] = f"--alpha {reading.alpha}{scale}"
        return names | fingerprints.by_split(self.index())


def without_unused(classes: Sequence[str]) -> list[str]:
    """Return the classes without those that only fill the network's outputs."""
    return [name for name in classes if not re.fullmatch(r"\(unused \d+\)", name)]


def as_begun(data: ImageData, index: Index, manifest: Mapping[str, Any]) -> ImageData:
    """Restore a run's own splits if some of its files have gone and nothing else has changed.

    Other images take the places of gone training images, so the schedule keeps its steps.
    """
    if not index or fingerprints.by_split(index).items() - manifest["data"].items():
        return data
    now = data.index()
    if data.held_out:  # without a file, the same seed divides the rest in another way
        pool = {**now["train"], **now["val"]}
        now = {s: {n: pool[n] for n in marks if n in pool} for s, marks in index.items()}
        if sum(map(len, now.values())) < len(pool):
            return data
    if not (all(now.values()) and (warning := fingerprints.if_only_gone(index, now))):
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
        began_as={**manifest["data"], "reading": data.identity()["reading"]},
    )
