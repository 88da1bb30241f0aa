"""The list of a run's files, by which it notices that one is new, changed or gone."""

import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common import upgrade, watchdog
from common.files import write_bytes

FILE_LIST = ".data-index.json.gz"  # in a run's folder: the files that the run began with

FileList = Mapping[str, Mapping[str, str]]  # by split, then by file name: its label and its mark


def hash_listing(files: Sequence[str], labels: NDArray[np.int64], classes: Sequence[str]) -> str:
    """Hash a split's file names, labels and classes, but not its folder's location."""
    digest = hashlib.sha256(labels.astype("<i8").tobytes())
    digest.update(os.fsencode("\0".join([*classes, *files])))
    return digest.hexdigest()


def hash_splits(index: FileList) -> dict[str, str]:
    """Return a hash of each split, under the keys of a manifest's `data`."""
    texts = {split: "\0".join([*marks, *marks.values()]) for split, marks in index.items()}
    return {f"{s}_contents": hashlib.sha256(os.fsencode(t)).hexdigest() for s, t in texts.items()}


def compute_identity(index: FileList, classes: Sequence[str] = ()) -> dict[str, str]:
    """Return what tells a data set from another: each split's contents and labels, and the classes.

    Neither the files' names and order count, nor whether they are in folders or in shards.
    """
    parts = {split: sorted(marks.values()) for split, marks in index.items()}
    parts |= {"classes": list(classes)} if classes else {}
    return {n: hashlib.sha256(os.fsencode("\0".join(t))).hexdigest()[:16] for n, t in parts.items()}


@watchdog.suspend_timeout()
def write_file_list(out: Path, index: FileList) -> None:
    write_bytes(out / FILE_LIST, gzip.compress(json.dumps(index).encode(), 1, mtime=0))


@watchdog.suspend_timeout()
def read_file_list(out: Path) -> FileList:
    """Return the index of a run, or {} where it has none: the manifest's hashes then decide."""
    try:
        return dict(json.loads(gzip.decompress((out / FILE_LIST).read_bytes())))
    except (FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error):
        return {}


def find_changes(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the names of the files that are gone, new and changed, where there are any."""
    pairs = ((name, mark, now[name]) for name, mark in before.items() if name in now)
    found = {
        "gone": [name for name in before if name not in now],
        "new": [name for name in now if name not in before],
        "changed": [name for name, a, b in pairs if not upgrade.is_same_file(name, a, b)],
    }
    return {kind: names for kind, names in found.items() if names}


def describe_changes(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    found = find_changes(before, now)
    parts = [f"{len(names)} {kind}, such as {names[0]}" for kind, names in found.items()]
    remedy = ", which --skip-bad-files passes over" if list(found) == ["gone"] else ""
    return " and ".join(parts) + remedy


def describe_if_only_gone(before: FileList, now: FileList) -> str | None:
    """Return a warning if files have gone, and none is new or changed."""
    changes = [find_changes(before[split], now[split]) for split in before]
    if {kind for found in changes for kind in found} != {"gone"}:
        return None
    gone = [name for found in changes for name in found.get("gone", ())]
    return (
        f"{len(gone)} files that the run began with are gone or unreadable, such as {gone[0]}, "
        "and were passed over."
    )
