"""Resuming a run whose files are the same as it began with, or of which some are gone."""

import itertools
from dataclasses import replace

import numpy as np

from common.data import fingerprints
from common.images.splits import ImageData
from common.manifests import Manifest


def restore_identity(
    data: ImageData, began_with: fingerprints.FileList, manifest: Manifest, *, skips: bool
) -> ImageData:
    """Return the data with the identity that its run has stored, so that the run may resume.

    The identity is the set of counts and digests that must match for a run to resume. `began_with`
    lists each split's files at the run's start, and `manifest` is its checkpoint's.

    The identity is restored if no file has changed or, where the run `skips` bad files, if the only
    change is that some were deleted. Other images then take the places of deleted training images,
    so that an epoch keeps its number of steps. In any other case the data is returned as it is, and
    the run compares the identities itself.
    """
    # `manifest.training.data` is the stored identity. It must contain the list's digests.
    stored_digests = fingerprints.hash_splits(began_with)
    is_list_of_this_run = stored_digests.items() <= manifest.training.data.items()
    if not (began_with and is_list_of_this_run):
        return data
    current_files = data.list_files()
    identity = data.identity()
    # How pixels are read is never restored, so that a change in it is still noticed.
    reading = {"reading": identity["reading"]}
    has_changes = any(
        fingerprints.find_changes(began_with[split], current_files[split]) for split in began_with
    )
    if not has_changes:
        is_same_order = list(current_files["train"]) == list(began_with["train"])
        if is_same_order and data.classes == manifest.classes:
            return replace(
                data, original_identity={**identity, **manifest.training.data, **reading}
            )
        return data
    # There is a warning only if deletions are the sole change.
    warning = fingerprints.describe_if_only_gone(began_with, current_files)
    is_any_split_empty = not all(current_files.values())
    if not skips or not warning or is_any_split_empty:
        return data
    positions = {name: position for position, name in enumerate(data.train.files)}
    stand_ins = itertools.cycle(positions.values())
    items = [
        positions[name] if name in positions else next(stand_ins) for name in began_with["train"]
    ]
    gone_count = sum(len(began_with[split]) - len(current_files[split]) for split in began_with)
    return replace(
        data,
        train=data.train.take(np.array(items, np.intp)),
        skipped=max(data.skipped, gone_count),
        warnings=(*data.warnings, warning),
        original_identity={**manifest.training.data, **reading},
    )
