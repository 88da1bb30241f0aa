"""The list of a run's files, by which it notices that one is new, changed or gone."""

import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import upgrade, watchdog
from common.files import write_bytes

FILE_LIST = ".data-index.json.gz"  # in a run's folder: the files that the run began with

# By split, then by file name: an entry that changes with the file's content or its label.
FileList = Mapping[str, Mapping[str, str]]

_SHORT_HASH_LENGTH = 16  # in hexadecimal digits


class Changes(NamedTuple):
    """The names of a split's files that differ from those in an earlier list."""

    gone: list[str]
    new: list[str]
    changed: list[str]

    def __bool__(self) -> bool:
        return bool(self.gone or self.new or self.changed)


def _hash_texts(texts: Sequence[str]) -> str:
    return hashlib.sha256(os.fsencode("\0".join(texts))).hexdigest()


def hash_listing(files: Sequence[str], labels: NDArray[np.int64], classes: Sequence[str]) -> str:
    """Hash a split's file names, labels and classes, but not its folder's location."""
    digest = hashlib.sha256(labels.astype("<i8").tobytes())
    digest.update(os.fsencode("\0".join([*classes, *files])))
    return digest.hexdigest()


def hash_splits(file_list: FileList) -> dict[str, str]:
    """Return a hash of each split's file names and entries, under keys like "train_contents"."""
    return {
        f"{split}_contents": _hash_texts([*entries.keys(), *entries.values()])
        for split, entries in file_list.items()
    }


def compute_identity(file_list: FileList, classes: Sequence[str] = ()) -> dict[str, str]:
    """Return the hashes that identify a data set: one for each split, and one for the classes.

    A split's hash covers its files' contents and labels. It does not depend on their names or their
    order, nor on whether they are in folders or in shards.
    """
    parts = {split: sorted(entries.values()) for split, entries in file_list.items()}
    if classes:
        parts["classes"] = list(classes)
    return {name: _hash_texts(texts)[:_SHORT_HASH_LENGTH] for name, texts in parts.items()}


@watchdog.suspend_timeout()
def write_file_list(out: Path, file_list: FileList) -> None:
    content = gzip.compress(json.dumps(file_list).encode(), compresslevel=1, mtime=0)
    write_bytes(out / FILE_LIST, content)


@watchdog.suspend_timeout()
def read_file_list(out: Path) -> FileList:
    """Return the list of files that the run in `out` began with, or {} if none can be read.

    Without it, the hashes in a checkpoint still tell that the data has changed, but not how.
    """
    try:
        return dict(json.loads(gzip.decompress((out / FILE_LIST).read_bytes())))
    except (FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error):
        return {}


def find_changes(before: Mapping[str, str], now: Mapping[str, str]) -> Changes:
    """Compare two lists of one split's files.

    Each maps a file's name to an entry that changes with the file's content or label. Earlier
    releases wrote shorter entries, so the two are not simply tested for equality.
    """
    in_both = [name for name in before if name in now]
    return Changes(
        gone=[name for name in before if name not in now],
        new=[name for name in now if name not in before],
        changed=[
            name for name in in_both if not upgrade.is_same_file(name, before[name], now[name])
        ],
    )


def describe_changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    """Say how a split's files have changed, or return "" if they have not.

    An example is "2 gone, such as a.jpg and 1 new, such as b.jpg".
    """
    changes = find_changes(before, now)
    text = " and ".join(
        f"{len(names)} {kind}, such as {names[0]}"
        # `kind` is "gone", "new" or "changed".
        for kind, names in changes._asdict().items()
        if names
    )
    if changes.gone and not (changes.new or changes.changed):
        text += ", which --skip-bad-files passes over"
    return text


def describe_if_only_gone(before: FileList, now: FileList) -> str | None:
    """Return a warning if files have gone, and none is new or changed.

    Under --skip-bad-files, a run then resumes as if it still had the data that it began with.
    """
    gone = []
    for split in before:
        changes = find_changes(before[split], now[split])
        if changes.new or changes.changed:
            return None
        gone += changes.gone
    if not gone:
        return None
    return (
        f"{len(gone)} files that the run began with are gone or unreadable, such as {gone[0]}, "
        "and were passed over."
    )
