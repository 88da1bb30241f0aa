"""What a task's listing leaves open, read from its files: labels, their overlaps, and channels.

*Regions* are labels that may overlap. Names are compared *folded*: without letter case and
separators. *Literal* reading is that of early releases, which take each file as it is, without
today's checks and corrections.

A mask holds a *code* for each voxel: a row of the mask's `table`, which has a column for each
label, the background first, and says whether the voxel is inside that label, outside it, or
unknown.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from tensorflow_vnet.dataloading import image_tasks
from tensorflow_vnet.dataloading.cases import NO_FOREGROUND, map_cases, sample_evenly
from tensorflow_vnet.dataloading.task import Case, Task, create_numbered_labels
from tensorflow_vnet.imaging.files import masks, volumes
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.label_map import INSIDE, OUTSIDE
from tensorflow_vnet.imaging.labels import Labels, fold_name

_MAX_SEARCHED_CASES = 16  # for overlaps
_MIN_OVERLAP_SHARE = 0.02  # of a structure: contours that only touch overlap by less
_USUAL_SHARE = 0.99  # of the cases, which a usual label is in; a large set has a slip or two

Structures = dict[str, int | None]  # the names in a case's masks, with their values if any


def read_structures(case: Case) -> Structures:
    """Return the structures that a case's masks name, or none if they cannot be read."""
    try:
        return masks.read_structure_names(*case.masks)
    except BadFileError:
        return {}  # it is reported where it is used


def _name_labels(cases: Sequence[Case], structures_by_case: Sequence[Structures]) -> Labels:
    """Return a label for each structure that any mask names.

    If all masks give each name the same value, and no two names share one, the labels keep these
    values. Otherwise they are numbered from 1.
    """
    origin = cases[0].mask.parent
    spellings = {}  # by the folded name
    value_name_pairs = set()
    for structures in structures_by_case:
        for name, value in structures.items():
            spellings[fold_name(name)] = name
            value_name_pairs.add((value, fold_name(name)))
    values = {value for value, _ in value_name_pairs if value}
    # The three counts agree only if names and values pair up one to one.
    if len(value_name_pairs) == len(spellings) == len(values):
        pairs = [(value, spellings[name]) for value, name in value_name_pairs]
        return Labels.from_pairs(pairs, origin)

    names = list(spellings.values())
    for case, structures in zip(cases, structures_by_case, strict=True):
        if not structures and case.mask.is_file() and not volumes.is_segmentation(case.mask):
            raise UsageError(
                "some masks name their labels, and others hold only values. Say which value each "
                f"name has, as in --labels 1={names[0]},2=NAME."
            )
    if not any(volumes.is_segmentation(case.mask) for case in cases):  # Slicer's have an order
        names.sort(key=lambda name: f"{name}.")  # as files of these names are listed
    return Labels.from_pairs(enumerate(names, start=1), origin)


def find_labels(cases: Sequence[Case]) -> Labels:
    """Return the labels that the masks name or, if they name none, the values that they hold."""
    if image_tasks.has_image_masks(cases):
        return image_tasks.complete_labels(cases, Labels())
    cases = [case for case in cases if case.masks] or cases
    structures_by_case = [read_structures(case) for case in cases]
    if any(structures_by_case):
        return _name_labels(cases, structures_by_case)

    def read_values(case: Case) -> list[int]:
        return masks.list_values(volumes.read(case.mask, is_literal=True))

    values: set[int] = set()
    for result in map_cases(read_values, cases):
        if not isinstance(result, BadFileError):
            values.update(result)
    if values == {0}:
        raise UsageError(NO_FOREGROUND)
    return create_numbered_labels(values, origin=cases[0].mask.parent)


def describe_labels(task: Task) -> list[str]:
    """Say which structures no label stands for, and which labels some cases have not drawn."""
    labels = task.labels
    unlabelled: set[str] = set()
    undrawn: Counter[str] = Counter()
    joined: dict[str, set[str]] = defaultdict(set)  # the other names that each label was read from
    for case in task.cases:
        structures = read_structures(case)
        unlabelled.update(name for name in structures if not labels.knows(name))
        drawn = set(map(labels.synonyms.fold, structures))
        if any(map(labels.knows, structures)):  # else the mask is read by its values
            undrawn.update(name for name in labels.names[1:] if fold_name(name) not in drawn)
        for name in structures:
            label = labels.synonyms.find_label(name)
            if label and fold_name(label) != fold_name(name):
                joined[label].add(name)

    lines = [f"Read as {label}: {', '.join(sorted(joined[label]))}" for label in sorted(joined)]
    lines += image_tasks.describe_masks(task)
    if unlabelled:
        lines.append(f"Structures with no label of their name: {', '.join(sorted(unlabelled))}")
    if undrawn and not task.rules.is_literal:
        counts = ", ".join(f"{name} in {count}" for name, count in undrawn.items())
        lines.append(f"Not drawn in some cases, where they neither train nor score: {counts}")
    if labels.are_regions:
        lines.append("The labels are regions, which may overlap. Each has its own sigmoid.")
    return lines


def _may_overlap(case: Case) -> bool:
    """Return whether a mask's format can hold overlaps: named structures, or several channels."""
    if read_structures(case):
        return True
    if image_tasks.has_image_masks([case]):
        return False
    try:
        return bool(volumes.read(case.mask, is_literal=True).voxels.shape[3] > 1)
    except BadFileError:
        return False


def _measure_overlaps(task: Task) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return each label's size in voxels, and how many of them lie in another label too.

    Both arrays have the shape (case, foreground label), for a sample of the cases.
    """
    foreground_count = len(task.labels) - 1
    # Labels with an `order` are regions, so reading keeps their overlaps.
    as_regions = replace(task.labels, order=tuple(range(1, len(task.labels))))

    def count_voxels(case: Case) -> tuple[NDArray[Any], NDArray[Any]]:
        scan = case.source.read(is_literal=task.rules.is_literal)
        mask, _ = masks.read(case.masks, scan, as_regions, task.rules)
        is_inside = mask.table[:, 1:] == INSIDE  # by code and label
        code_sizes = mask.count_voxels_by_code()
        shared_code_sizes = np.where(is_inside.sum(1) > 1, code_sizes, 0)
        return code_sizes @ is_inside, shared_code_sizes @ is_inside

    sample = sample_evenly(task.cases, _MAX_SEARCHED_CASES)
    results = map_cases(count_voxels, sample, max_threads=2)
    counts = [result for result in results if not isinstance(result, BadFileError)]
    # By case, by the two counts (all voxels, shared voxels), and by label.
    table = np.reshape(counts, (-1, 2, foreground_count))
    return table[:, 0], table[:, 1]


def _decide_on_regions(task: Task, *, wanted: bool | None) -> Labels:
    """Return the task's labels, turned into regions if they should be.

    Regions are painted into one mask from the largest to the smallest, so that each stays visible.

    `wanted` is the value of --regions. If it is None, the labels become regions if they overlap in
    a sample of the masks.
    """
    labels = task.labels
    if labels.are_regions:
        if wanted is False:
            raise UsageError("the task's dataset.json lists regions. Leave out --regions false.")
        return labels
    if wanted is False:
        return labels
    if wanted is None and not _may_overlap(max(task.cases, key=lambda case: bool(case.masks))):
        return labels
    sizes, shared_sizes = _measure_overlaps(task)
    do_overlap = (shared_sizes.sum(0) > _MIN_OVERLAP_SHARE * sizes.sum(0)).any()
    if not (wanted or do_overlap):
        return labels
    mean_sizes = sizes.sum(0) / np.maximum(np.count_nonzero(sizes, axis=0), 1)
    # The 1 turns a column into its label's index, since the background has no column.
    largest_first = np.argsort(-mean_sizes, kind="stable") + 1
    return replace(labels, order=tuple(largest_first.tolist()))


def _count_channels(cases: Sequence[Case]) -> int:
    """Return the number of channels of the first scan that can be read, or else 1."""

    def count_in_case(case: Case) -> int:
        scan = case.source.read(is_literal=True)  # its voxels are (x, y, z, channel)
        later_channel_files = case.channels
        return int(scan.voxels.shape[3]) + len(later_channel_files)

    for result in map_cases(count_in_case, cases, max_threads=1):
        if not isinstance(result, BadFileError):
            return result
    return 1


def complete_task(task: Task, *, regions: bool | None = None) -> Task:
    """Return the task with its labels and channels, read from its files where it lists none.

    `regions` is the value of --regions, where None lets the masks decide.
    """
    if not task.labels:
        labels = find_labels(task.cases)
        # A label called "ignore" marks unlabelled voxels, and is taken out of the list.
        task = replace(
            task, labels=labels if task.rules.is_literal else labels.separate_ignore_label()
        )
    elif image_tasks.has_image_masks(task.cases):
        task = replace(task, labels=image_tasks.complete_labels(task.cases, task.labels))
    task = image_tasks.complete_channels(task)
    if not task.modalities:
        modalities = ["MRI"] * _count_channels(task.cases)
        task = replace(task, modalities=modalities, are_modalities_assumed=True)
    if task.rules.is_literal:
        return task
    return replace(task, labels=_decide_on_regions(task, wanted=regions))


def check_presence(labels: Labels, presence: Sequence[Sequence[int]]) -> list[str]:
    """Refuse training masks that nothing can be learned from, and warn of labels that they lack.

    `presence` has a row for each case and a column for each label, the background first. An entry
    is INSIDE if the mask has the label.
    """
    is_present = (np.array(presence) == INSIDE).any(0)
    if not is_present[1:].any():
        raise UsageError(NO_FOREGROUND)
    # With an "ignore" value, unlabelled voxels are not background, so there may be none at all.
    if labels.ignore is not None and not is_present[0]:
        raise UsageError(
            "no mask to train on labels any background, so the network would find structures "
            "everywhere. Mark some voxels around them with 0."
        )
    lacking = [labels.names[label] for label in range(1, len(labels)) if not is_present[label]]
    if not lacking:
        return []
    return [f"No training case has {', '.join(lacking)}, so the network cannot learn that."]


def find_usual_labels(presence: Sequence[Sequence[int]]) -> list[int]:
    """Return the indices of the foreground labels that nearly every case has.

    `presence` has a row for each case and a column for each label, the background first. An entry
    is INSIDE if the mask has the label, OUTSIDE if it lacks it, and UNKNOWN if nobody has drawn it.
    A case does not count for a label that is unknown in it.
    """
    states = np.array(presence)  # by case and label
    present_counts = (states == INSIDE).sum(0)
    known_counts = present_counts + (states == OUTSIDE).sum(0)
    is_usual = present_counts > _USUAL_SHARE * known_counts
    foreground_labels = range(1, len(is_usual))
    return [label for label in foreground_labels if is_usual[label]]
