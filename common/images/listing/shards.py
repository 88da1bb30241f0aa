"""A data set of shards: which of them hold which split, and the images and classes in them."""

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from common.data.digests import progress_bar
from common.data.folders import walk
from common.data.names import NameIndex
from common.errors import UsageError
from common.images.listing import labels, layout, tar
from common.images.listing.tables import Options
from common.images.reading.contents import Contents, Row
from common.images.reading.decoding import EXTENSIONS
from common.images.splits import ImageData, Split

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".parquet")  # compressed ones, to say why they do not work
_LOOSE_IMAGES = 3  # beside the shards, such as the pictures of a README
_PART = re.compile(r"(.*?)(\d+)-of-(\d+)\b.*")
_NUMBERED = re.compile(r"(\D*)(\d{3,})\.\w+")


def _split_of(name: str) -> str:
    return next(filter(None, map(layout.split_named, reversed(name.split("/")))), "")


def _require_one_whole_set(root: Path, names: Sequence[str]) -> None:
    """Refuse shards whose numbers show that some are missing, or left over from another export."""
    series: dict[str, list[tuple[int, int, str]]] = {}
    numbers: dict[str, set[int]] = {}
    for name in names:
        if part := _PART.fullmatch(posixpath.basename(name)):
            series.setdefault(_split_of(name) + part[1], []).append(
                (int(part[3]), int(part[2]), name)
            )
        elif numbered := _NUMBERED.fullmatch(posixpath.basename(name)):
            numbers.setdefault(numbered[1], set()).add(int(numbered[2]))
    for parts in map(sorted, series.values()):
        for before, after in itertools.pairwise(parts):
            if before[0] != after[0] or before[1] == after[1]:
                raise UsageError(
                    f"{root} has both {before[2]} and {after[2]}, which are of two exports. Remove "
                    "the stale shards, or give --data the folder of one export."
                )
        if len(parts) < parts[0][0]:
            raise UsageError(
                f"{root} has {len(parts)} of the {parts[0][0]} shards such as {parts[0][2]}. "
                "Fetch the missing ones or, to use these alone, take the -of- out of their names."
            )
    for start, own in numbers.items():
        if len(own) <= max(own) - min(own) < 2 * len(own):
            lost = min(set(range(min(own), max(own))) - own)
            raise UsageError(
                f"{root} has shards {start}{min(own)} to {max(own)}, and number {lost} is missing. "
                "Fetch it, or number the others without a gap."
            )


def find(root: Path, is_literal: bool = False) -> dict[str, list[str]]:
    """Return the shards' names by split, or nothing for a data set that has folders of images."""
    images = list(itertools.islice(walk(root, tuple(EXTENSIONS), Counter(), []), _LOOSE_IMAGES + 1))
    if len(images) > _LOOSE_IMAGES or any("/" in name for name in images):
        return {}
    found: dict[str, list[str]] = {}
    names = list(walk(root, _SUFFIXES, Counter(), []))
    tars = {name.removesuffix(".tar") for name in names if name.endswith(".tar")}
    names = [name for name in names if name.removesuffix(".parquet") not in tars]  # img2dataset's
    if not is_literal:
        _require_one_whole_set(root, names)
    for name in names:
        found.setdefault(_split_of(name), []).append(name)
    if "" in found and len(found) > 1:
        raise UsageError(
            f"{root / found[''][0]} is of no split, and other shards are. Put train, val or test "
            "in its name or its folder's, or move it away."
        )
    return {split or "train": names for split, names in found.items()}


def read_shard(shard: Path, options: Options = Options()) -> Contents:
    if shard.suffix.lower() != ".parquet":
        return tar.read(shard, options)
    from common.images.listing import parquet  # pyarrow is slow to import

    return parquet.read(shard, options.label_column)


class Shards:
    """The labelled images of one split's shards."""

    def __init__(self, root: Path, names: Sequence[str], options: Options) -> None:
        self.root, self.stated, self._options = root, list[str](), options
        self._rows: dict[str, Row] = {}
        self.unlabelled = 0
        for shard in progress_bar("listing", names):
            rows, classes = read_shard(root / shard, options)
            self.stated = self.stated or list(classes)
            name_of = {str(index): name for index, name in enumerate(classes)}
            for row in rows:
                self.unlabelled += row.label is None
                if row.label is not None:
                    label = name_of.get(row.label, row.label)
                    self._rows[f"{shard}/{row.member.name}"] = row._replace(label=label)
        self._name_of = self._folder_names()
        if not options.is_literal:
            self._require_one_copy()

    def _require_one_copy(self) -> None:
        by_folder: dict[Path, set[object]] = {}
        for row in self._rows.values():
            if row.original:
                by_folder.setdefault(row.member.shard.parent, set()).add((row.original, row.label))
        for (first, own), (second, others) in itertools.pairwise(by_folder.items()):
            if len(own & others) > 0.9 * len(own | others):
                raise UsageError(
                    f"{first} and {second} hold images of the same names and labels, as one set at "
                    "two sizes does. Give --data one of them."
                )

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
        names = [str(row.label) for row in self._rows.values()]
        found = self.stated or [self._name_of.get(n, n) for n in labels.distinct_classes(names)]
        if not self.stated and len(found) > max(20, 0.9 * len(names)):
            raise UsageError(
                f"nearly every image in {self.root} has a label of its own, such as "
                f"{names[0][:60]!r}. A classifier needs classes, not captions."
            )
        if not (self.stated or self._options.is_literal):
            labels.require_single(self.root, names)
        return found

    def split(self, classes: list[str]) -> Split:
        """Order the images by class and name, as folders do, however they were packed."""
        index, indices = NameIndex(classes), dict[str | None, int]()
        stated = None if self._options.is_literal else self._options.first_index
        first = labels.first_index(
            {str(r.label) for r in self._rows.values()}, len(classes), stated
        )
        for name, row in self._rows.items():
            if row.label not in indices:
                indices[row.label] = self._index_of(name, str(row.label), index, classes, first)
        rows = self._rows
        names = sorted(rows, key=lambda n: (indices[rows[n].label], rows[n].original.split("/")))
        values = np.array([indices[rows[name].label] for name in names], np.int64)
        titles = (
            {}
            if self._options.is_literal
            else dict.fromkeys(t for row in rows.values() for t in row.columns)
        )
        columns = {title: [rows[name].columns.get(title, "") for name in names] for title in titles}
        columns[""] = [rows[name].original for name in names]
        members = {name: row.member for name, row in rows.items()}
        return Split(self.root, names, values, members=members, columns=columns)

    def _index_of(
        self, name: str, label: str, index: NameIndex, classes: list[str], first: int
    ) -> int:
        for spelling in (self._name_of.get(label, label), label):
            if (found := index.find(spelling)) is not None:
                return found
        is_index = label.isdecimal() and not all(own.isdecimal() for own in classes)
        if is_index and int(label) - first < len(classes):
            return int(label) - first
        labels.require_single(self.root / name, [label])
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
    options: Options,
) -> ImageData:
    """List the splits. As with folders, a labelled test split stands in for an absent val."""
    if holds_out and "val" in shards:
        raise UsageError(f"--val-fraction has no effect beside {shards['val'][0]}. Leave it out.")
    if needs_train and "train" not in shards:
        raise UsageError(f"{root} has no shard with train in its name or its folder's.")
    scored = layout.scored_split(split, "val" in shards or holds_out)
    val = Shards(root, shards.get(scored, ()), options)
    train = Shards(
        root, shards.get("train", ()) if needs_train or not (val and classes) else (), options
    )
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
