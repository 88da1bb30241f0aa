"""What a task's listing leaves open, read from its files: labels, their overlaps, and channels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from tensorflow_vnet.dataloading import task
from tensorflow_vnet.dataloading.cases import NO_FOREGROUND, map_cases
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.imaging.files import masks, volumes
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.label_map import INSIDE, OUTSIDE
from tensorflow_vnet.imaging.labels import IGNORE, Labels, fold_name

_SAMPLED = 16  # cases that are searched for overlaps
_NEARLY_ALL = 0.9
_SLIVER = 0.02  # of a structure: contours that only touch overlap by less


def _names(case: Case) -> dict[str, int | None]:
    try:
        return masks.names_in(*case.masks)
    except BadFileError:
        return {}  # it is reported where it is used


def labels_in(cases: Sequence[Case]) -> Labels:
    """The labels that the masks name or, if they name none, the values that they hold."""
    origin, by_case = cases[0].mask.parent, list(map(_names, cases))
    if names := {fold_name(name): name for own in by_case for name in own}:
        pairs = {(value, fold_name(name)) for own in by_case for name, value in own.items()}
        if len(pairs) == len(names) == len({value for value, _ in pairs if value}):
            return Labels.of_pairs(((value, names[name]) for value, name in pairs), origin)
        files = [case.mask for case, own in zip(cases, by_case, strict=True) if not own]
        if any(file.is_file() and not volumes.is_segmentation(file) for file in files):
            raise UsageError(
                "some masks name their labels, and others hold only values. Say which value each "
                f"name has, as in --labels 1={next(iter(names.values()))},2=NAME."
            )
        ordered = list(names.values())
        if not any(volumes.is_segmentation(case.mask) for case in cases):
            ordered.sort(key=lambda name: f"{name}.")  # as files of these names are listed
        return Labels.of_pairs(enumerate(ordered, start=1), origin)
    read = map_cases(lambda case: masks.values_in(volumes.read(case.mask, True)), cases)
    values = {int(v) for own in read if not isinstance(own, BadFileError) for v in own}
    if values == {0}:
        raise UsageError(NO_FOREGROUND)
    return task.numbered_labels(values, origin)


def describe_labels(found: Task) -> list[str]:
    """Say which structures no label stands for, and which labels some cases have not drawn."""
    labels, by_case = found.labels, [own for own in map(_names, found.cases) if own]
    known, lines = {*map(fold_name, labels.names), IGNORE}, []
    if lost := sorted({name for own in by_case for name in own if fold_name(name) not in known}):
        lines.append(f"Structures with no label of their name: {', '.join(lost)}")
    named = [own for own in ({*map(fold_name, own)} for own in by_case) if own & known]
    undrawn = Counter(
        name for own in named for name in labels.names[1:] if fold_name(name) not in own
    )
    if undrawn and not found.rules.is_literal:
        counts = ", ".join(f"{name} in {count}" for name, count in undrawn.items())
        lines.append(f"Not drawn in some cases, where they neither train nor score: {counts}")
    if labels.are_regions:
        lines.append("The labels are regions, which may overlap. Each has its own sigmoid.")
    return lines


def _may_overlap(case: Case) -> bool:
    try:
        return bool(_names(case)) or volumes.read(case.mask, True).voxels.shape[3] > 1
    except BadFileError:
        return False


def _with_regions(found: Task, wanted: bool | None) -> Labels:
    """Take the labels for regions if that is wanted or, by default, if they overlap."""
    labels = found.labels
    if labels.are_regions and wanted is False:
        raise UsageError("the task's dataset.json lists regions. Leave out --regions false.")
    if labels.are_regions or not (wanted or (wanted is None and _may_overlap(found.cases[0]))):
        return labels
    regions = replace(labels, order=tuple(range(1, len(labels))))

    def sizes(case: Case) -> NDArray[np.intp]:
        """Each label's voxels, and those that it shares."""
        scan = case.source.read(found.rules.is_literal)
        mask = masks.read(case.masks, scan, regions, found.rules)[0]
        inside, counts = mask.table[:, 1:] == INSIDE, mask.counts()
        return np.stack([counts @ inside, (counts * (inside.sum(1) > 1)) @ inside])

    sampled = found.cases[:: -(-len(found.cases) // _SAMPLED)]
    read = [
        own for own in map_cases(sizes, sampled, max_threads=2) if not isinstance(own, BadFileError)
    ]
    voxels, shared = np.reshape(read, (-1, 2, len(labels) - 1)).swapaxes(0, 1)
    if not (wanted or (shared.sum(0) > _SLIVER * voxels.sum(0)).any()):
        return labels
    mean = voxels.sum(0) / np.maximum((voxels > 0).sum(0), 1)
    return replace(labels, order=tuple((np.argsort(-mean, kind="stable") + 1).tolist()))


def complete_task(found: Task, regions: bool | None = None) -> Task:
    """Return the task with all that its listing left open. `regions` is the setting."""
    if not found.labels:
        labels = labels_in(found.cases)
        found = replace(found, labels=labels if found.rules.is_literal else labels.with_ignore())
    if not found.modalities:
        counts = map_cases(
            lambda case: case.source.read(True).voxels.shape[3] + len(case.channels),
            found.cases,
            max_threads=1,
        )
        count = next((count for count in counts if not isinstance(count, BadFileError)), 1)
        found = replace(found, modalities=["MRI"] * count, are_modalities_assumed=True)
    return found if found.rules.is_literal else replace(found, labels=_with_regions(found, regions))


def check_presence(labels: Labels, presence: Sequence[Sequence[int]]) -> list[str]:
    """Refuse training masks that nothing can be learned from, and warn of labels that they lack."""
    is_there = (np.array(presence) == INSIDE).any(0)
    if not is_there[1:].any():
        raise UsageError(NO_FOREGROUND)
    if labels.ignore is not None and not is_there[0]:
        raise UsageError(
            "no mask to train on labels any background, so the network would find structures "
            "everywhere. Mark some voxels around them with 0."
        )
    lacking = ", ".join(
        name for name, own in zip(labels.names[1:], is_there[1:], strict=True) if not own
    )
    return [f"No training case has {lacking}, so the network cannot learn that."] if lacking else []


def usual_labels(presence: Sequence[Sequence[int]]) -> list[int]:
    """Return the indices of the labels that nearly every case has, as far as that is known."""
    there, absent = ((np.array(presence) == state).sum(0) for state in (INSIDE, OUTSIDE))
    return [n for n in range(1, len(there)) if there[n] > _NEARLY_ALL * (there[n] + absent[n])]
