"""The one migration of earlier releases' data: it turns a run without an index into one.

Most such runs list their files, and the others get the list that the first release would make. No
other code knows how a release has found or divided images.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from common.data import fingerprints, folders
from common.data.names import NameIndex
from common.images.class_lists import without_unused
from common.images.index import plain_folders
from common.images.index.record import Description, Index, Row
from common.images.reading.decoding import EXTENSIONS, HEIF_EXTENSIONS
from common.manifests import Manifest

_SAMPLED_FILES = 20  # by which a split's folder is recognised


def _find_folder(root: Path, entries: Mapping[str, str]) -> str:
    """Return the folder that a list's names are relative to: `root`, or one or two below it.

    Splits may have files of the same names, so the sizes that the list gives must agree too.
    """
    sample = list(entries.items())[:: 1 + len(entries) // _SAMPLED_FILES]

    def count_matches(folder: str) -> tuple[int, int, int]:
        paths = ((root / folder / name, entry.split(":")) for name, entry in sample)
        present = [(path, parts) for path, parts in paths if path.is_file()]
        same_size = [
            (path, parts) for path, parts in present if parts[1] == str(path.stat().st_size)
        ]
        same_content = sum(
            hashlib.sha256(path.read_bytes()).hexdigest().startswith(parts[2])
            for path, parts in same_size
        )
        return same_content, len(same_size), len(present)

    names = [entry.name for entry in folders.list_entries(root) if entry.is_dir()]
    wrapped = [f"{name}/{name}" for name in names if (root / name / name).is_dir()]
    return max(["", *names, *wrapped], key=count_matches)


def _decode_labels(code: str, classes: Sequence[str]) -> tuple[str, ...]:
    """A list gives a class's index or, for several labels, a bit for each class in hexadecimal."""
    if len(code) != 2 * -(-len(classes) // 8):
        return (classes[int(code)],)
    bits = np.unpackbits(np.frombuffer(bytes.fromhex(code), np.uint8))
    return tuple(classes[label] for label in np.flatnonzero(bits).tolist())


def from_list_of_files(run: Path, root: Path, manifest: Manifest) -> Index | None:
    """Return the index of a run that lists its files, or None for one of the first release."""
    listed = fingerprints.read_file_list(run)
    if not listed:
        return None
    classes = without_unused(manifest.classes)
    rows = []
    split_folders = {}
    is_multi_label = bool(manifest.network.get("multi_label"))
    for split, entries in listed.items():
        folder = split_folders[split] = _find_folder(root, entries)
        for name, entry in entries.items():
            labels = _decode_labels(entry.partition(":")[0], classes)
            rows.append(Row(os.path.join(folder, name), labels, split))
    description = Description(classes, classes, is_multi_label, split_folders)
    return Index(root, rows, description)


def _list_as_first_release(root: Path, folder: str, split: str, classes: list[str]) -> list[Row]:
    """That release passed over HEIF files, and took all else that is not hidden."""
    suffixes = tuple(EXTENSIONS - HEIF_EXTENSIONS)
    known = NameIndex(classes)
    rows = []
    for file in folders.walk(root / folder, suffixes, Counter(), skips=folders.is_hidden):
        label = known.find(file.partition("/")[0]) if "/" in file else None
        if label is not None:
            rows.append(Row(os.path.join(folder, file), (classes[label],), split))
    return rows


def from_folders(root: Path, manifest: Manifest) -> Index:
    """Return the class folders as the first release listed them, before it held any images out."""
    classes = without_unused(manifest.classes)
    split_folders = {"train": ""} | plain_folders.find_split_folders(root)
    rows = []
    for split, folder in split_folders.items():
        rows += _list_as_first_release(root, folder, split, classes)
    return Index(root, rows, Description(classes, classes, folders=split_folders))


def was_divided_by_file(manifest: Manifest) -> bool:
    """Return whether the weights' run held out single files, whatever their groups."""
    return bool((manifest.held_out or {}).get("score_seen"))


def repeat_hold_out(index: Index, manifest: Manifest) -> list[Row] | None:
    """Divide the rows as the weights' run did, or return None if they are not that run's."""
    held_out = manifest.held_out
    assert held_out
    classes = without_unused(manifest.classes)
    known = NameIndex(classes)
    pool = [
        item for item, row in enumerate(index.rows) if row.split == "train" and not row.left_out
    ]
    positions = [known.find("|".join(index.rows[item].labels)) for item in pool]
    if None in positions:
        return None
    labels = np.array(positions, np.int64)
    is_held = np.zeros(len(pool), bool)
    for label in np.unique(labels).tolist():
        members = np.flatnonzero(labels == label)
        count = min(max(round(len(members) * held_out["val_fraction"]), 1), len(members) - 1)
        is_held[np.random.default_rng([held_out["seed"], label]).permutation(members)[:count]] = (
            True
        )
    held = np.array(pool, np.intp)[is_held].tolist()
    folder = index.description.folders.get("train") or "."
    names = [os.path.relpath(index.rows[item].file, folder) for item in held]
    if fingerprints.hash_listing(names, labels[is_held], classes) != held_out["sha256"]:
        return None
    rows = list(index.rows)
    for item in held:
        rows[item] = rows[item]._replace(split="val")
    return rows
