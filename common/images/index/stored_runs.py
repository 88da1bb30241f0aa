"""The one migration of earlier releases' data: it turns a run without an index into one.

Most such runs list their files, and the others get the list that release 0.1 would make. No
other code knows how a release has found or divided images.
"""

import hashlib
import math
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common.data import fingerprints, folders
from common.data.names import NameIndex
from common.images.class_lists import drop_unused
from common.images.index import plain_folders
from common.images.index.record import Description, Index, Row
from common.images.reading.decoding import EXTENSIONS, HEIF_EXTENSIONS
from common.manifests import Manifest

_SAMPLED_FILES = 20  # by which a split's folder is recognised
_BITS_PER_BYTE = 8
_HEX_DIGITS_PER_BYTE = 2


class _Matches(NamedTuple):
    """How many of a list's files a folder has. The strongest evidence comes first."""

    same_content: int
    same_size: int
    same_name: int


def _count_matches(folder: Path, entries: Sequence[tuple[str, str]]) -> _Matches:
    """Compare a folder with listed files, each a name and a text LABEL:SIZE:DIGEST."""
    same_content = 0
    same_size = 0
    same_name = 0
    for name, entry in entries:
        path = folder / name
        if not path.is_file():
            continue
        same_name += 1
        size, digest = entry.split(":")[1:3]
        if size != str(path.stat().st_size):
            continue
        same_size += 1
        if hashlib.sha256(path.read_bytes()).hexdigest().startswith(digest):
            same_content += 1
    return _Matches(same_content, same_size, same_name)


def _find_folder(root: Path, entries: Mapping[str, str]) -> str:
    """Return the folder that a list's names are relative to: "" for `root`, NAME or NAME/NAME.

    `entries` is a run's list of one split's files, as LABEL:SIZE:DIGEST by name. The folder that
    matches a sample of them best wins. Splits may have files of the same names, so the sizes and
    digests count too.
    """
    step = 1 + len(entries) // _SAMPLED_FILES
    sample = list(entries.items())[::step]
    names = [entry.name for entry in folders.list_entries(root) if entry.is_dir()]
    wrapped = [f"{name}/{name}" for name in names if (root / name / name).is_dir()]
    return max(["", *names, *wrapped], key=lambda folder: _count_matches(root / folder, sample))


def _decode_labels(code: str, classes: Sequence[str]) -> tuple[str, ...]:
    """Return the labels of a listed file.

    The code is a class's index or, for several labels, a bit for each class in hexadecimal.
    """
    bit_mask_length = _HEX_DIGITS_PER_BYTE * math.ceil(len(classes) / _BITS_PER_BYTE)
    if len(code) != bit_mask_length:
        return (classes[int(code)],)
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(code), np.uint8))
    return tuple(classes[label] for label in np.flatnonzero(bits).tolist())


def rebuild_from_file_list(run: Path, root: Path, manifest: Manifest) -> Index | None:
    """Return the index of a run that lists its files, or None for one of release 0.1."""
    listed = fingerprints.read_file_list(run)
    if not listed:
        return None
    classes = drop_unused(manifest.classes)
    rows = []
    split_folders = {}
    is_multi_label = bool(manifest.network.get("multi_label"))
    for split, entries in listed.items():
        folder = _find_folder(root, entries)
        split_folders[split] = folder
        for name, entry in entries.items():
            labels = _decode_labels(entry.partition(":")[0], classes)
            rows.append(Row(os.path.join(folder, name), labels, split))
    description = Description(
        classes, empty_classes=classes, is_multi_label=is_multi_label, folders=split_folders
    )
    return Index(root, rows, description)


def _list_as_first_release(root: Path, folder: str, split: str, classes: list[str]) -> list[Row]:
    """List a split's class folders as release 0.1 did: without HEIF or hidden files."""
    suffixes = tuple(EXTENSIONS - HEIF_EXTENSIONS)
    known = NameIndex(classes)
    rows = []
    for file in folders.walk(root / folder, suffixes, others=Counter(), skips=folders.is_hidden):
        label = known.find(file.partition("/")[0]) if "/" in file else None
        if label is not None:
            rows.append(Row(os.path.join(folder, file), (classes[label],), split))
    return rows


def rebuild_from_folders(root: Path, manifest: Manifest) -> Index:
    """Return the class folders as release 0.1 listed them, before it held any images out."""
    classes = drop_unused(manifest.classes)
    # Without a folder train/, the class folders lie in the root itself.
    split_folders = {"train": ""} | plain_folders.find_split_folders(root)
    rows = []
    for split, folder in split_folders.items():
        rows += _list_as_first_release(root, folder, split, classes)
    return Index(root, rows, Description(classes, empty_classes=classes, folders=split_folders))


def was_divided_by_file(manifest: Manifest) -> bool:
    """Return whether the weights' run held out single files, whatever their groups."""
    # `held_out` has the options of that division. Under `score_seen`, groups were ignored.
    return bool((manifest.held_out or {}).get("score_seen"))


def repeat_hold_out(index: Index, manifest: Manifest) -> list[Row] | None:
    """Divide the rows as the weights' run did, or return None if they are not that run's.

    That run drew a seeded share of each class for validation. The draw is repeated here, and
    checked against the digest that the manifest stores of the held-out files.
    """
    held_out = manifest.held_out
    assert held_out
    classes = drop_unused(manifest.classes)
    known = NameIndex(classes)
    pool = [
        item for item, row in enumerate(index.rows) if row.split == "train" and not row.left_out
    ]
    # Each image's class number. An image with several labels matches no class, and gives None.
    positions = [known.find("|".join(index.rows[item].labels)) for item in pool]
    if None in positions:
        return None
    labels = np.array(positions, np.int64)
    is_held = np.zeros(len(pool), bool)
    for label in np.unique(labels).tolist():
        members = np.flatnonzero(labels == label)
        count = max(round(len(members) * held_out["val_fraction"]), 1)
        count = min(count, len(members) - 1)  # one image must be left for training
        random = np.random.default_rng([held_out["seed"], label])
        is_held[random.permutation(members)[:count]] = True
    held = np.array(pool, np.intp)[is_held].tolist()
    folder = index.description.folders.get("train") or "."
    names = [os.path.relpath(index.rows[item].file, folder) for item in held]
    if fingerprints.hash_listing(names, labels[is_held], classes) != held_out["sha256"]:
        return None
    rows = list(index.rows)
    for item in held:
        rows[item] = rows[item]._replace(split="val")
    return rows
