"""What weights have seen: digests of the examples and groups that trained them or their ancestors.

Each checkpoint holds this record, and splits, `eval` and warm starts consult it. An export holds
only the part about whole examples. A patient's id has few possible values, so anybody could try
them all against its digest.
"""

import hashlib
import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import checkpoints, upgrade
from common.data import fingerprints, perceptual_hashes
from common.data.perceptual_hashes import Hashes

FILE = "seen.npz"
NO_RECORD = "these weights have no record of their training data, so some of it may be scored."

Digests = NDArray[np.uint64]
Mask = NDArray[np.bool_]

_RELATIVES = "training data, its copies or its groups"
# A record has no pixels to compare, so a hash must be very near to count as a resemblance.
_RESEMBLING_BITS = 12
_RUN_DEPTH = 2  # an export or a checkpoint lies at most this many folders below its run
_DIGEST_BYTES = 8
# The positions of the splits in a run's list of data files.
_TRAINING_SPLIT = 0
_VALIDATION_SPLIT = 1


class Overlap(NamedTuple):
    """The number of validation examples that the weights have seen, by what became of them."""

    left_out: int = 0
    scored: int = 0

    def notes(self) -> list[str]:
        if not self.left_out:
            return []
        return [f"Left out of the score: {self.left_out} of the examples, as {_RELATIVES}"]

    def warnings(self) -> list[str]:
        if not self.scored:
            return []
        return [f"The score is too high: {self.scored} of the examples belong to {_RELATIVES}."]


def digest_each(texts: Iterable[str]) -> Digests:
    """Return 64 bits of each text's SHA-256, and 0 for an empty text."""
    parts = []
    for text in texts:
        if text:
            parts.append(hashlib.sha256(os.fsencode(text)).digest()[:_DIGEST_BYTES])
        else:
            parts.append(bytes(_DIGEST_BYTES))
    return np.frombuffer(b"".join(parts), "<u8")


def _digest_groups(group_ids: Iterable[str]) -> Digests:
    """Digest the ids of groups, with a prefix so that none equals an example's digest."""
    return digest_each(f"group {group_id.casefold()}" if group_id else "" for group_id in group_ids)


def _make_empty_digests() -> Digests:
    return digest_each(())


def _is_among(digests: Digests, recorded: Digests) -> Mask:
    """Return for each digest whether it is in `recorded`. A 0, for an empty text, never is."""
    return np.asarray(np.isin(digests, recorded) & (digests != 0))


@dataclass(frozen=True)
class Seen:
    """The record of what weights have seen. The field names are those of the stored file.

    The methods take `contents`: a digest of each whole example, as text.
    """

    # The digests of the training files, and of their decoded values.
    trained: Digests = field(default_factory=_make_empty_digests)
    held_out: Digests = field(default_factory=_make_empty_digests)  # of the files that were scored
    # The perceptual hashes of the training examples.
    signatures: Hashes = field(default_factory=perceptual_hashes.create_blank_hashes)
    group_by: str = ""  # the user's --group-by
    # The digests of the ids of the groups, such as patients, that were in the training split.
    groups: Digests = field(default_factory=_make_empty_digests)

    def has_trained_on(self, contents: Sequence[str]) -> Mask:
        """Return for each example whether the weights were trained on it."""
        # An old record mixes digests of examples and of groups, and `_read` puts those that it
        # cannot tell apart into `groups`. So both fields are searched.
        return _is_among(digest_each(contents), np.concatenate([self.trained, self.groups]))

    def has_trained_on_groups(self, group_ids: Sequence[str]) -> Mask:
        return _is_among(_digest_groups(group_ids), self.groups)

    def has_held_out(self, contents: Sequence[str]) -> Mask:
        """Return for each example whether it was in the validation split of the weights' run."""
        return _is_among(digest_each(contents), self.held_out)

    def has_held_out_exactly(self, contents: Sequence[str]) -> bool:
        """Return whether these are the very examples that the weights' run scored."""
        return np.array_equal(np.unique(digest_each(contents)), np.unique(self.held_out))

    def resembles(self, hashes: Hashes) -> Mask:
        """Return for each perceptual hash whether it is near that of a training example.

        That is a hint that the example is a copy, and no proof.
        """
        is_alike = np.zeros(len(hashes), bool)
        if len(hashes) and len(self.signatures):
            both = np.concatenate([hashes, self.signatures])
            first, second, _ = perceptual_hashes.find_near_pairs(both, _RESEMBLING_BITS).T
            # Only pairs of a given hash and a recorded one count. A pair's lower index is first.
            is_across = (first < len(hashes)) & (second >= len(hashes))
            is_alike[first[is_across]] = True
        return is_alike

    def extend(
        self,
        *,
        trained: Iterable[str],
        held_out: Iterable[str],
        group_ids: Iterable[str],
        hashes: Hashes,
        group_by: str,
    ) -> "Seen":
        """Return the record of weights that start from these and train on more examples.

        `trained`, `group_ids` and `hashes` describe the new training examples, and are added to
        this record's. `held_out` and `group_by` replace this record's.
        """
        return Seen(
            trained=np.union1d(self.trained, digest_each(trained)),
            held_out=np.unique(digest_each(held_out)),
            signatures=np.unique(np.concatenate([self.signatures, hashes]), axis=0),
            group_by=group_by,
            groups=np.union1d(self.groups, _digest_groups(group_ids)),
        )

    def to_bytes(self) -> bytes:
        content = io.BytesIO()
        np.savez(content, **vars(self))
        return content.getvalue()


def _list_possible_runs(folder: Path) -> list[Path]:
    """Return `folder` and the folders above it, any of which may be the run that it belongs to."""
    return [folder, *folder.parents[:_RUN_DEPTH]]


def _rebuild_from_file_list(folder: Path) -> Seen | None:
    """Make a record for the weights in `folder`, from their run's list of data files.

    Return None if no such list is found, or if it lacks the training files' digests.
    """
    for run in _list_possible_runs(folder):
        splits = fingerprints.read_file_list(run).values()
        digests_by_split = [upgrade.extract_digests(entries.values()) for entries in splits]
        if digests_by_split and digests_by_split[_TRAINING_SPLIT]:
            return Seen(
                trained=digest_each(digests_by_split[_TRAINING_SPLIT]),
                held_out=digest_each(digests_by_split[_VALIDATION_SPLIT]),
            )
    return None


def _read(file: Path) -> Seen:
    """Read a stored record, of today's form or of the older one that has no `groups`."""
    with np.load(file) as stored:
        # NumPy has stored the text `group_by` as an array.
        record = replace(Seen(**stored), group_by=str(stored["group_by"]))
        if "groups" in stored:
            return record
    # An old record's `trained` mixes the digests of files and of group ids. Those in the run's list
    # of files are surely of files. The rest are taken for groups, so that no export shows them.
    listed = _rebuild_from_file_list(file.parent) or Seen()
    file_digests = np.intersect1d(record.trained, listed.trained)
    return replace(record, trained=file_digests, groups=np.setdiff1d(record.trained, file_digests))


def find_checkpoint_of_export(export: Path) -> Path | None:
    """Return the run or the checkpoint above an export that has the same weights."""
    exported = checkpoints.find_manifest(export)
    if exported is None or not exported.is_export:
        return None
    for place in export.absolute().parents[:_RUN_DEPTH]:
        manifest = checkpoints.find_manifest(place)
        if manifest is None or not manifest.is_checkpoint:
            continue
        if manifest.weights_sha256 == exported.weights_sha256:
            return place
    return None


def read_for_weights(place: Path) -> Seen | None:
    """Return the record of a run, a checkpoint, an export or a file in one, if it has one.

    An export that still lies in its run gets the run's record, which also knows the groups.
    """
    folder = place if place.is_dir() else place.resolve().parent
    if not (place.is_dir() or (folder / checkpoints.MANIFEST).exists()):
        return None
    folder_with_record = find_checkpoint_of_export(folder) or folder
    if file := checkpoints.find_file(folder_with_record, FILE):
        return _read(file)
    if checkpoints.find_manifest(folder):
        # Weights of an earlier release have a manifest, but no record.
        return _rebuild_from_file_list(folder)
    return None


def carry(weights: Path, export: Path) -> None:
    """Copy the record of `weights` into the folder `export`, without the groups and --group-by.

    An export may be shared, and a patient's id could be guessed from its digest.
    """
    if record := read_for_weights(weights):
        # The fields that are not passed, `group_by` and `groups`, stay empty.
        public = Seen(record.trained, record.held_out, record.signatures)
        (export / FILE).write_bytes(public.to_bytes())
