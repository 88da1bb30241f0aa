"""What weights have seen: digests of the examples and groups that trained them or their ancestors.

Each checkpoint and each export holds this record. Splits, `eval` and warm starts consult it.
"""

import hashlib
import io
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common import checkpoints, upgrade
from common.data import fingerprints, groups
from common.data.copies import Signatures

FILE = "seen.npz"
Marks = NDArray[np.uint64]


def marks_of(texts: Iterable[str]) -> Marks:
    """Return 64 bits for each text, and 0 for an empty one."""
    sums = (hashlib.sha256(os.fsencode(t)).digest()[:8] if t else bytes(8) for t in texts)
    return np.frombuffer(b"".join(sums), "<u8")


@dataclass(frozen=True)
class Seen:
    trained: Marks = field(default_factory=lambda: marks_of(()))  # contents, values and groups
    held_out: Marks = field(default_factory=lambda: marks_of(()))  # the contents that were scored
    signatures: Signatures = field(default_factory=lambda: np.zeros((0, 4), np.uint64))
    group_by: str = ""

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez(content, **vars(self))
        return content.getvalue()


def _in_index(run: Path) -> Seen | None:
    """A run that has no record still lists its files."""
    listed = [upgrade.digests_in(marks.values()) for marks in fingerprints.read_index(run).values()]
    return Seen(marks_of(listed[0]), marks_of(listed[1])) if listed and listed[0] else None


def of_weights(place: Path) -> Seen | None:
    """Return the record of a run, a checkpoint, an export or a file in one, if it has one."""
    folder = place if place.is_dir() else place.resolve().parent
    if not (place.is_dir() or (folder / checkpoints.MANIFEST).exists()):
        return None
    file = checkpoints.newest_file(folder, FILE)
    if file is None:
        runs = (_in_index(run) for run in (folder, *folder.parents[:2]))
        return next(filter(None, runs), None) if checkpoints.newest_manifest(folder) else None
    with np.load(file) as stored:
        return replace(Seen(**stored), group_by=str(stored["group_by"]))


def carry(weights: Path, export: Path) -> None:
    """Give an export the record of its weights, without the path of a table of groups."""
    if record := of_weights(weights):
        rule = "" if groups.is_table(record.group_by) else record.group_by
        (export / FILE).write_bytes(replace(record, group_by=rule).to_bytes())
