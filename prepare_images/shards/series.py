"""Finding a data set's shards, and checking that they are one whole series."""

import itertools
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common.data.folders import walk
from common.errors import UsageError
from common.images.index.plain_folders import walk_images
from common.images.reading.contents import Extent
from prepare_images.shards import tar
from prepare_images.shards.packed import Shard
from prepare_images.split_names import find_split_in_name

_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".parquet")  # compressed ones, to say why they do not work
_LOOSE_IMAGES = 3  # may lie beside the shards, such as those of a README
_PART = re.compile(r"(?P<series>.*?)(?P<number>\d+)-of-(?P<total>\d+)\b.*")
_NUMBERED = re.compile(r"(?P<series>\D*)(?P<number>\d{3,})\.\w+")


class _Part(NamedTuple):
    total: int
    number: int
    name: str


def _find_split(name: str) -> str:
    """Return the split that a shard's name mentions, or else its nearest folder's, or ""."""
    splits = map(find_split_in_name, reversed(name.split("/")))
    return next(filter(None, splits), "")


def _require_all_parts(root: Path, names: Sequence[str]) -> None:
    """Refuse shards such as 3-of-8 if some are missing, or are left over from another export."""
    parts_by_series: dict[str, list[_Part]] = defaultdict(list)
    for name in names:
        if match := _PART.fullmatch(posixpath.basename(name)):
            part = _Part(int(match["total"]), int(match["number"]), name)
            parts_by_series[_find_split(name) + match["series"]].append(part)
    for parts in map(sorted, parts_by_series.values()):
        for before, after in itertools.pairwise(parts):
            if before.total != after.total or before.number == after.number:
                raise UsageError(
                    f"{root} has both {before.name} and {after.name}, which are of two exports. "
                    "Remove the stale shards, or give --data the folder of one export."
                )
        if len(parts) < parts[0].total:
            raise UsageError(
                f"{root} has {len(parts)} of the {parts[0].total} shards such as {parts[0].name}. "
                "Fetch the missing ones or, to use these alone, take the -of- out of their names."
            )


def _require_no_gap(root: Path, names: Sequence[str]) -> None:
    """Refuse numbered shards with a gap. Numbers with wide gaps, such as dates, are no series."""
    numbers_by_series: dict[str, set[int]] = defaultdict(set)
    for name in names:
        if match := _NUMBERED.fullmatch(posixpath.basename(name)):
            numbers_by_series[match["series"]].add(int(match["number"]))
    for series, numbers in numbers_by_series.items():
        first = min(numbers)
        last = max(numbers)
        missing_count = last - first + 1 - len(numbers)
        # If more numbers are missing than present, they are no series.
        if 0 < missing_count <= len(numbers):
            missing = min(set(range(first, last)) - numbers)
            raise UsageError(
                f"{root} has shards {series}{first} to {last}, and number {missing} is missing. "
                "Fetch it, or number the others without a gap."
            )


def walk_shards(root: Path) -> list[str]:
    """Return the shards below a folder, without the table that img2dataset puts beside each tar."""
    names = list(walk(root, _SUFFIXES, others=Counter(), loops=[]))
    tars = {name.removesuffix(".tar") for name in names if name.endswith(".tar")}
    return [name for name in names if name.removesuffix(".parquet") not in tars]


def find_shards(root: Path) -> dict[str, list[str]]:
    """Return the shards' names by split, or nothing for a data set that has folders of images."""
    images = list(itertools.islice(walk_images(root), _LOOSE_IMAGES + 1))
    if len(images) > _LOOSE_IMAGES or any("/" in name for name in images):
        return {}
    names = walk_shards(root)
    _require_all_parts(root, names)
    _require_no_gap(root, names)
    by_split: dict[str, list[str]] = defaultdict(list)
    for name in names:
        by_split[_find_split(name)].append(name)
    if "" in by_split and len(by_split) > 1:
        raise UsageError(
            f"{root / by_split[''][0]} is of no split, and other shards are. Put train, val or "
            "test in its name or its folder's, or move it away."
        )
    return {split or "train": shards for split, shards in by_split.items()}


def read_shard(shard: Path, label_column: str | None) -> Shard:
    """Return a tar or Parquet file's images with their labels.

    `label_column` names the labels' column in Parquet, or their key in a tar's JSON files.
    """
    if shard.suffix.lower() != ".parquet":
        return tar.read(shard, label_column)
    from prepare_images.shards import parquet  # pyarrow is slow to import

    return parquet.read(shard, label_column)


def locate_images(shard: Path) -> list[Extent]:
    """Return where each image lies in a tar or Parquet file, without reading labels."""
    if shard.suffix.lower() != ".parquet":
        return tar.locate_images(shard)
    from prepare_images.shards import parquet  # pyarrow is slow to import

    return parquet.locate_images(shard)
