"""Resuming a run whose images are no longer all there."""

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from common.data import fingerprints
from common.data.fingerprints import Index
from common.images.splits import ImageData, Split


def as_begun(
    data: ImageData, index: Index, manifest: Mapping[str, Any], passes_over: bool
) -> ImageData:
    """Give a run its own identity if no file has changed, or if it `passes_over` those now gone.

    Other images take the places of gone training images, so the schedule keeps its steps.
    """
    if not index or fingerprints.by_split(index).items() - manifest["data"].items():
        return data
    now, identity = data.index(), data.identity()
    if not any(fingerprints.differences(index[split], now[split]) for split in index):
        return replace(data, began_as=identity | fingerprints.by_split(index))
    if data.train.label_sets is not None:  # the index cannot give those back
        return data
    if data.held_out:  # without a file, the same seed divides the rest in another way
        pool = {**now["train"], **now["val"]}
        now = {s: {n: pool[n] for n in marks if n in pool} for s, marks in index.items()}
        if sum(map(len, now.values())) < len(pool):
            return data
    if not (
        passes_over and all(now.values()) and (warning := fingerprints.if_only_gone(index, now))
    ):
        return data

    def rebuilt(split: Split, names: list[str], marks: Mapping[str, str]) -> Split:
        labels = np.array([int(marks[name].partition(":")[0]) for name in names], np.int64)
        return Split(split.root, names, labels, reading=split.reading, members=split.members)

    spare = itertools.cycle(now["train"])
    names = [name if name in now["train"] else next(spare) for name in index["train"]]
    gone = sum(len(index[split]) - len(now[split]) for split in index)
    return replace(
        data,
        train=rebuilt(data.train, names, now["train"]),
        val=rebuilt(data.val, list(now["val"]), now["val"]),
        held_out=manifest["held_out"],
        skipped=max(data.skipped, gone),
        warnings=(*data.warnings, warning),
        began_as={**manifest["data"], "reading": identity["reading"]},
    )
