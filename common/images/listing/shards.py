"""A data set of shards: which of them hold which split, and the images and classes in them."""

import itertools
import posixpath
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from common.data.names import NameIndex
from common.errors import UsageError
from common.files import walk
from common.images.contents import Contents, Row
from common.images.decoding import EXTENSIONS
from common.images.listing import layout, tar
from common.images.listing.labels import distinct_classes
from common.images.splits import ImageData, Split

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".parquet")  # compressed ones, to say why they do not work
_LOOSE_IMAGES = 3  # beside the shards, such as the pictures of a README


def find(root: Path) -> dict[str, list[str]]:
    """Return the shards' names by split, or nothing for a data set that has folders of images."""
    images = list(itertools.islice(walk(root, tuple(EXTENSIONS), Counter(), []), _LOOSE_IMAGES + 1))
    if len(images) > _LOOSE_IMAGES or any("/" in name for name in images):
        return {}
    found: dict[str, list[str]] = {}
    for name in walk(root, _SUFFIXES, Counter(), []):
        split = next(filter(None, map(layout.split_named, reversed(name.split("/")))), "")
        found.setdefault(split, []).append(name)
    if "" in found and len(found) > 1:
        raise UsageError(
            f"{root / found[''][0]} is of no split, and other shards are. Put train, val or test "
            "in its name or its folder's, or move it away."
        )
    return {split or "train": names for split, names in found.items()}


def read_shard(shard: Path) -> Contents:
    if shard.suffix.lower() != ".parquet":
        return tar.read(shard)
    from common.images.listing import parquet  # V-Net does not install pyarrow

    return parquet.read(shard)


class Shards:
    """The labelled images of one split's shards."""

    def __init__(self, root: Path, names: Sequence[str]) -> None:
        self.root, self.stated = root, list[str]()
        self._rows: dict[str, Row] = {}
        self.unlabelled = 0
        for shard in names:
            rows, classes = read_shard(root / shard)
            self.stated = self.stated or list(classes)
            name_of = {str(index): name for index, name in enumerate(classes)}
            for row in rows:
                self.unlabelled += row.label is None
                if row.label is not None:
                    label = name_of.get(row.label, row.label)
                    self._rows[f"{shard}/{row.member.name}"] = row._replace(label=label)
        self._name_of = self._folder_names()

    def __len__(self) -> int:
        return len(self._rows)

    def _folder_names(self) -> Mapping[str | None, str]:
        """Name each index for the folder of its images, if every index has one of its own."""
        pairs = {(r.label, posixpath.dirname(r.original)) for r in self._rows.values()}
        names = {label: posixpath.basename(folder) for label, folder in pairs}
        is_one_to_one = len(pairs) == len(names) == len(set(names.values()) - {""}) > 1
        is_numbered = all(str(label).isdecimal() for label in names)
        return names if is_one_to_one and is_numbered else {}

    def classes(self) -> list[str]:
        labels = [str(row.label) for row in self._rows.values()]
        found = self.stated or [self._name_of.get(n, n) for n in distinct_classes(labels)]
        if not self.stated and len(found) > max(20, 0.9 * len(labels)):
            raise UsageError(
                f"nearly every image in {self.root} has a label of its own, such as "
                f"{labels[0][:60]!r}. A classifier needs classes, not captions."
            )
        return found

    def split(self, classes: list[str]) -> Split:
        """Order the images by class and name, as folders do, however they were packed."""
        index, indices = NameIndex(classes), dict[str | None, int]()
        for name, row in self._rows.items():
            if row.label not in indices:
                indices[row.label] = self._index_of(name, str(row.label), index, classes)
        rows = self._rows
        names = sorted(rows, key=lambda n: (indices[rows[n].label], rows[n].original.split("/")))
        labels = np.array([indices[rows[name].label] for name in names], np.int64)
        return Split(self.root, names, labels, members={n: row.member for n, row in rows.items()})

    def _index_of(self, name: str, label: str, index: NameIndex, classes: list[str]) -> int:
        for spelling in (self._name_of.get(label, label), label):
            if (found := index.find(spelling)) is not None:
                return found
        is_index = label.isdecimal() and not all(own.isdecimal() for own in classes)
        if is_index and int(label) < len(classes):
            return int(label)
        raise UsageError(
            f"{self.root / name} has the label {label!r}, which is not one of the {len(classes)} "
            f"classes ({', '.join(classes[:3])}, ...). Check --classes."
        )


def read(
    root: Path,
    shards: Mapping[str, Sequence[str]],
    classes: list[str] | None,
    needs_train: bool,
    split: str,
    holds_out: bool,
) -> ImageData:
    """List the splits. As with folders, a labelled test split stands in for an absent val."""
    if holds_out and "val" in shards:
        raise UsageError(f"--val-fraction has no effect beside {shards['val'][0]}. Leave it out.")
    for needed, is_needed in (("train", needs_train), ("test", split == "test")):
        if is_needed and needed not in shards:
            raise UsageError(f"{root} has no shard with {needed} in its name or its folder's.")
    scored = "test" if split == "test" or not ("val" in shards or holds_out) else "val"
    val = Shards(root, shards.get(scored, ()))
    train = Shards(root, shards.get("train", ()) if needs_train or not (val and classes) else ())
    for own, is_needed in ((train, needs_train or not val), (val, split in shards)):
        if is_needed and not own:
            raise UsageError(
                f"a split in {root} has no labelled image. In a tar file, KEY.jpg has its label in "
                "KEY.cls, KEY.json or KEY.txt, or lies in its class's folder."
            )
    classes = classes or (train or val).classes()
    notes = ["The test shards are the split that is scored"] if val and scored == "test" else []
    if unlabelled := train.unlabelled + (val.unlabelled if val else 0):
        notes.append(f"Left out {unlabelled} images in the shards that have no label")
    return ImageData(classes, train.split(classes), val.split(classes), notes)
