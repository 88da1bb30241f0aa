"""The splits of a data set of images, and what identifies them.

An *index* is the table of a data set's images. A file's *facts* are a NumPy record of what reading
it showed, such as its size and digests. A *shard* is a tar or Parquet file of many images.
"""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from common.data import digests, fingerprints
from common.data.seen import Overlap, Seen
from common.images.class_lists import drop_unused
from common.images.index import storage
from common.images.index.record import Index
from common.images.reading import survey
from common.images.reading.contents import ImageFile
from common.images.reading.decoding import decode
from common.images.reading.pixels import Reading

_PREVIEW_SIDE = 256


@dataclass(frozen=True)
class Split:
    """Images with their labels. Each array has an entry for each image."""

    root: Path
    files: list[str]  # relative to the root: text is a fifth of a Path's size
    labels: NDArray[np.int64]
    reading: Reading = field(default=Reading(), kw_only=True)
    members: Mapping[str, Any] | None = field(default=None, kw_only=True)  # if in shards
    # Where an image may have several labels, a row of all classes. `labels` then has its rarest.
    label_sets: NDArray[np.bool_] | None = field(default=None, kw_only=True)
    # What the survey has found, if the images come from an index.
    facts: survey.Facts | None = field(default=None, kw_only=True)
    # The index's name for each image's group, or "".
    group_names: NDArray[np.object_] | None = field(default=None, kw_only=True)
    # Whether the index has the image for a copy of a training image, or for one of its group.
    repeats_training: NDArray[np.bool_] | None = field(default=None, kw_only=True)
    # A number for each image that is the same for its copies and within its group.
    group_ids: NDArray[np.intp] | None = field(default=None, kw_only=True)
    # The starting weights' features.
    features: NDArray[Any] | None = field(default=None, kw_only=True)

    def __len__(self) -> int:
        return len(self.files)

    def path(self, index: int) -> Path:
        return self.root / self.files[index]

    def locate(self, name: str) -> ImageFile:
        """Return the file of that name: a member of a shard, or else a path."""
        return (self.members or {}).get(name) or self.root / name

    def file(self, index: int) -> ImageFile:
        return self.locate(self.files[index])

    def image(self, index: int) -> Image:
        return decode(self.file(index), self.reading)

    def preview(self, index: int) -> Image:
        """Return a small version of an image, which is quicker to decode."""
        return decode(self.file(index), self.reading, _PREVIEW_SIDE)

    def targets(self, classes: int) -> NDArray[np.bool_]:
        """Return [images, classes], which is true where an image has a label.

        `classes` is the number of the network's outputs, of which the last may be unused.
        """
        if self.label_sets is None:
            return np.asarray(self.labels[:, None] == np.arange(classes))
        unused_outputs = classes - self.label_sets.shape[1]
        return np.pad(self.label_sets, [(0, 0), (0, unused_outputs)])

    def counts(self, classes: int) -> NDArray[np.int64]:
        """Return the number of images of each class."""
        if self.label_sets is None:
            return np.bincount(self.labels, minlength=classes)
        return np.asarray(self.targets(classes).sum(0))

    def get_group_ids(self) -> NDArray[np.intp]:
        """Return `group_ids`. Without those, each image is a group of its own."""
        return np.arange(len(self)) if self.group_ids is None else self.group_ids

    def take(self, items: NDArray[np.intp]) -> Self:
        """Return the images at these positions, in that order."""
        arrays: dict[str, Any] = {}
        for name in self.__dataclass_fields__:
            value = getattr(self, name)
            if isinstance(value, np.ndarray):
                arrays[name] = value[items]
        return replace(self, files=[self.files[item] for item in items], **arrays)

    def subset(self, keep: NDArray[np.bool_]) -> Self:
        """Return the images for which `keep` is true."""
        return self.take(np.flatnonzero(keep))

    def fingerprint(self, classes: Sequence[str]) -> str:
        """Hash the file names, labels and classes, but not the folder's location."""
        return fingerprints.hash_listing(self.files, self.labels, classes)

    @cached_property
    def file_facts(self) -> survey.Facts:
        """The facts of the files. They are read now, unless the index has brought them."""
        if self.facts is not None:
            return self.facts
        return survey.survey(survey.Images(self.root, self.members, self.reading), self.files)

    def file_digests(self) -> list[str]:
        """Return each image's digest, or "" if it cannot be opened."""
        return list(self.file_facts["digest"].astype(str).tolist())

    def pixel_digests(self) -> list[str]:
        """Return digests that are the same for equal pixels, in whichever format."""
        return list(self.file_facts["pixel_digest"].astype(str).tolist())

    @cached_property
    def sized_digests(self) -> list[str]:
        """Each image's "SIZE:DIGEST", with the size in bytes."""
        pairs = zip(self.file_facts["size"].tolist(), self.file_digests(), strict=True)
        return [f"{size}:{digest or digests.UNREADABLE}" for size, digest in pairs]

    def list_files(self) -> dict[str, str]:
        """Return each file's label, size and digest, by its name."""
        labels = self.labels.tolist()
        if self.label_sets is not None:  # a bit for each class, in hexadecimal
            labels = [np.packbits(row).tobytes().hex() for row in self.label_sets]
        rows = zip(self.files, labels, self.sized_digests, strict=True)
        return {name: f"{label}:{digest}" for name, label, digest in rows}


@dataclass(frozen=True)
class ImageData:
    """A run's training and validation images.

    A part of the training images may be the calibration split, which takes no gradient steps. It
    decides whether to keep the linear probe, and serves to calibrate the scores.
    """

    classes: list[str]
    train: Split
    val: Split
    notes: list[str] = field(default_factory=list)
    skipped: int = 0  # unreadable files that were left out
    warnings: tuple[str, ...] = ()
    source: Index | None = None  # the index that the splits come from
    is_in_run: bool = False  # whether --data names the index in the run's own folder
    # What a resuming run has stored as `identity`, where that still stands for these files.
    original_identity: Mapping[str, Any] | None = None
    held_out: Mapping[str, Any] | None = None  # how a run of an earlier release divided one folder
    record: Seen = field(default_factory=Seen)  # of weights that have trained on this
    overlap: Overlap = Overlap()
    is_calibration: NDArray[np.bool_] | None = None  # for each training image

    @cached_property
    def finetune_split(self) -> Split:
        """The images that take gradient steps."""
        if self.is_calibration is None:
            return self.train
        return self.train.subset(~self.is_calibration)

    @cached_property
    def calibration_split(self) -> Split | None:
        return None if self.is_calibration is None else self.train.subset(self.is_calibration)

    @property
    def used_classes(self) -> list[str]:
        """The class names, without placeholders such as "(unused 7)"."""
        return drop_unused(self.classes)

    def read_as(self, reading: Reading) -> Self:
        """Return the same data, with its pixels read in another way."""
        train = replace(self.train, reading=reading)
        return replace(self, train=train, val=replace(self.val, reading=reading))

    def list_files(self) -> fingerprints.FileList:
        return self._file_list

    @cached_property
    def _file_list(self) -> fingerprints.FileList:
        return {"train": self.train.list_files(), "val": self.val.list_files()}

    def keep_in(self, run: Path, *, is_new: bool) -> None:
        """Write the index of these images into the folder of a `run`.

        `is_new` says that the run is starting. One that resumes keeps the index that it has.
        """
        if self.source is None or self.is_in_run:
            return
        if is_new or not (run / storage.TABLE).exists():
            storage.write(run, self.source)

    def to_manifest(self) -> dict[str, Any]:
        """Return the manifest's entries on how the images were split and read.

        With them, eval and predict treat images as the training did.
        """
        return {"held_out": self.held_out, "reading": asdict(self.train.reading)}

    def identity(self) -> dict[str, Any]:
        """Return what must stay the same about the data for a run to resume."""
        return dict(self.original_identity or self._identity)

    @cached_property
    def _identity(self) -> dict[str, Any]:
        """The number of training images, the flags that pixels are read with, and the digests."""
        reading = self.train.reading
        identity = {"train": len(self.train), "sha256": self.train.fingerprint(self.classes)}
        identity["reading"] = f"--alpha {reading.alpha} {reading.range_flag()}".strip()
        return identity | fingerprints.hash_splits(self.list_files())
