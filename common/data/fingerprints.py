"""Telling whether files have changed, from what survives a copy: names, sizes and contents."""

import gzip
import hashlib
import json
import os
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from common import watchdog
from common.files import write_bytes

# A split is read whole up to these limits. Of a larger one, a sample of about that size is read.
MAX_FILES, MAX_BYTES = 20_000, 1 << 30
INDEX_FILE = ".data-index.json.gz"  # in a run's folder: the files that the run began with

Index = Mapping[str, Mapping[str, str]]  # by split, then by file name: its label and its mark


class Fingerprints(NamedTuple):
    marks: list[str]  # each file's size, a colon and, if it was read, its hash
    inodes: list[int]  # equal for links to one file, and never stored


def hash_file(path: str | Path) -> str:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return "unreadable"  # whoever decodes it reports why


@watchdog.busy()
def of_files(root: Path, names: Sequence[str]) -> Fingerprints:
    sizes, inodes, prefix = [], [], f"{root}/"
    for name in names:
        try:
            status = os.stat(prefix + name)
            size, inode = status.st_size, status.st_ino << 32 ^ status.st_dev
        except OSError:
            size, inode = 0, 0
        sizes.append(size)
        inodes.append(inode)
    is_read = sample(names, sizes)
    hashes = (hash_file(prefix + n) if read else "" for n, read in zip(names, is_read, strict=True))
    return Fingerprints([f"{s}:{h}" for s, h in zip(sizes, hashes, strict=True)], inodes)


def sample(names: Sequence[str], sizes: Sequence[int]) -> list[bool]:
    """Choose what to read by name, so that the sample stays the same when another file goes."""
    stride = 1
    while len(names) > stride * MAX_FILES or sum(sizes) > stride * MAX_BYTES:
        stride *= 2
    return [zlib.crc32(os.fsencode(name)) % stride == 0 for name in names]


def by_split(index: Index) -> dict[str, str]:
    """Return a hash of each split, under the keys of a manifest's `data`."""
    texts = {split: "\0".join([*marks, *marks.values()]) for split, marks in index.items()}
    return {f"{s}_contents": hashlib.sha256(os.fsencode(t)).hexdigest() for s, t in texts.items()}


def identity(index: Index, classes: Sequence[str] = ()) -> dict[str, str]:
    """Return what tells a data set from another: each split's contents and labels, and the classes.

    Neither the files' names and order count, nor whether they are in folders or in shards.
    """
    parts = {split: sorted(marks.values()) for split, marks in index.items()}
    parts |= {"classes": list(classes)} if classes else {}
    return {n: hashlib.sha256(os.fsencode("\0".join(t))).hexdigest()[:16] for n, t in parts.items()}


def shared(first: Fingerprints, second: Fingerprints) -> Iterable[int]:
    """Yield the indices of the files in `second` that are links to or copies of some in `first`."""
    inodes = set(first.inodes) - {0}
    contents = {mark for mark in first.marks if not mark.endswith((":", "unreadable"))}
    for index, (mark, inode) in enumerate(zip(*second, strict=True)):
        if inode in inodes or mark in contents:
            yield index


@watchdog.busy()
def write_index(out: Path, index: Index) -> None:
    write_bytes(out / INDEX_FILE, gzip.compress(json.dumps(index).encode(), 1, mtime=0))


@watchdog.busy()
def read_index(out: Path) -> Index:
    """Return the index of a run, or {} where it has none: the manifest's hashes then decide."""
    try:
        return dict(json.loads(gzip.decompress((out / INDEX_FILE).read_bytes())))
    except (FileNotFoundError, EOFError, gzip.BadGzipFile, zlib.error):
        return {}


def differences(before: Mapping[str, str], now: Mapping[str, str]) -> dict[str, list[str]]:
    """Return the names of the files that are gone, new and changed, where there are any."""
    # One mark lacks the hash if the file was in only one of the two samples that were read.
    pairs = ((name, mark, now[name]) for name, mark in before.items() if name in now)
    found = {
        "gone": [name for name in before if name not in now],
        "new": [name for name in now if name not in before],
        "changed": [name for name, a, b in pairs if not (a.startswith(b) or b.startswith(a))],
    }
    return {kind: names for kind, names in found.items() if names}


def describe(before: Mapping[str, str], now: Mapping[str, str]) -> str:
    found = differences(before, now)
    parts = [f"{len(names)} {kind}, such as {names[0]}" for kind, names in found.items()]
    remedy = ", which --skip-bad-files passes over" if list(found) == ["gone"] else ""
    return " and ".join(parts) + remedy


def if_only_gone(before: Index, now: Index) -> str | None:
    """Return a warning if files have gone, and none is new or changed."""
    changes = [differences(before[split], now[split]) for split in before]
    if {kind for found in changes for kind in found} != {"gone"}:
        return None
    gone = [name for found in changes for name in found.get("gone", ())]
    return (
        f"{len(gone)} files that the run began with are gone or unreadable, such as {gone[0]}, "
        "and were passed over."
    )
