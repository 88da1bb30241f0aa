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
    """Give a run its own identity if no file has changed, or if it `skips` those that are gone.

    Other images take the places of gone training images, so the schedule keeps its steps.
    """
    stored_digests = fingerprints.hash_splits(began_with)
    if not began_with or stored_digests.items() - manifest.training.data.items():
        return data
    now = data.list_files()
    identity = data.identity()
    reading = {"reading": identity["reading"]}
    if not any(fingerprints.find_changes(began_with[split], now[split]) for split in began_with):
        is_same_order = list(now["train"]) == list(began_with["train"])
        if is_same_order and data.classes == manifest.classes:
            return replace(
                data, original_identity={**identity, **manifest.training.data, **reading}
            )
        return data
    warning = fingerprints.describe_if_only_gone(began_with, now)
    if not (skips and warning and all(now.values())):
        return data
    positions = {name: position for position, name in enumerate(data.train.files)}
    stand_ins = itertools.cycle(positions.values())
    items = [
        positions[name] if name in positions else next(stand_ins) for name in began_with["train"]
    ]
    gone = sum(len(began_with[split]) - len(now[split]) for split in began_with)
    return replace(
        data,
        train=data.train.take(np.array(items, np.intp)),
        skipped=max(data.skipped, gone),
        warnings=(*data.warnings, warning),
        original_identity={**manifest.training.data, **reading},
    )
