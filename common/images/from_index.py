"""From an index's rows to the splits that a command uses, with the classes as output numbers.

An *index* is the table of a data set's images, with a row for each: its file, labels, split and
group, and in `left_out` the reason if it is not used. Its `facts` have a record for each row, on
what reading the file showed. `members` locates the images that lie in shards (tar or Parquet).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from common.data.names import NameIndex
from common.errors import UsageError
from common.images.index.record import UNREADABLE, Index, choose_scored_split
from common.images.reading import survey
from common.images.reading.pixels import Reading
from common.images.splits import ImageData, Split

_CLASSES_SHOWN = 3
_FILES_SHOWN = 5


def _number_classes(index: Index, items: Sequence[int], classes: list[str]) -> dict[str, int]:
    """Return the position in `classes` of each label that occurs in the rows at `items`."""
    known = NameIndex(classes)
    numbers: dict[str, int] = {}
    for row in (index.rows[item] for item in items):
        for label in row.labels:
            if label in numbers:
                continue
            number = known.find(label)
            if number is None:
                raise UsageError(
                    f"{index.root / row.file} has the label {label!r}, which is not one of the "
                    f"{len(classes)} classes ({', '.join(classes[:_CLASSES_SHOWN])}, ...). "
                    "Check --classes."
                )
            numbers[label] = number
    return numbers


def choose_rarest(label_sets: NDArray[np.bool_], class_sizes: Sequence[int]) -> NDArray[np.int64]:
    """Return each image's rarest label. An image without any gets the most common one.

    `label_sets` is [images, classes], and is true where an image has a label.
    """
    by_rarity = np.argsort(class_sizes, kind="stable")
    # With the columns sorted from rare to common, argmax finds a row's first true one.
    rarest = by_rarity[label_sets[:, by_rarity].argmax(1)]
    return np.asarray(np.where(label_sets.any(1), rarest, by_rarity[-1]), np.int64)


def _count_labels_in_folder(index: Index, split: str, classes: list[str]) -> list[int]:
    """Return the number of images of each class in the folder that holds `split`.

    Images of other splits count too, if they lie in the same folder.
    """
    folders = index.description.folders
    in_folder = (row for row in index.rows if folders.get(row.split) == folders.get(split))
    counts = Counter(label for row in in_folder for label in row.labels)
    return [counts[name] for name in classes]


def _make_split(index: Index, split: str, classes: list[str], reading: Reading) -> Split:
    """Return the index's images of one split, with their labels as class numbers.

    If all of them lie in the split's folder, that folder becomes the root of their paths.
    """
    # `is_listed` rows are those in use, and those left out only for repeating training data.
    items = [item for item, row in enumerate(index.rows) if row.split == split and row.is_listed]
    rows = [index.rows[item] for item in items]
    numbers = _number_classes(index, items, classes)
    label_sets = None
    if any(len(row.labels) != 1 for row in rows):
        label_sets = np.zeros((len(rows), len(classes)), bool)
        for label_set, row in zip(label_sets, rows, strict=True):
            label_set[[numbers[label] for label in row.labels]] = True
        labels = choose_rarest(label_sets, _count_labels_in_folder(index, split, classes))
    else:
        labels = np.array([numbers[row.labels[0]] for row in rows], np.int64)
    folder = index.description.folders.get(split, "")
    prefix = f"{folder}/"
    if not (folder and all(row.file.startswith(prefix) for row in rows)):
        prefix = ""
    return Split(
        index.root / prefix,
        [row.file.removeprefix(prefix) for row in rows],
        labels,
        reading=reading,
        members=index.members,
        label_sets=label_sets,
        facts=None if index.facts is None else index.facts[items],
        group_names=np.array([row.group for row in rows], object),
        repeats_training=np.array([bool(row.left_out) for row in rows], bool),
    )


def make_splits(
    index: Index, classes: list[str], reading: Reading, wanted: str, *, training: bool
) -> ImageData:
    """Return the training images, and as `val` the images to score.

    `wanted` names the split to score; the test split stands in for a missing val split. If the
    command is not `training`, the training images are included only where they are the ones to
    score: because they are `wanted`, or because there is no other split.
    """
    val = _make_split(index, choose_scored_split(index.splits(), wanted), classes, reading)
    if wanted == "test" and not len(val):
        raise UsageError(
            f"--split test needs a folder test/, test shards or test rows in {index.root}."
        )
    no_images = val.take(np.zeros(0, np.intp))
    train = no_images
    if training or wanted == "train" or not len(val):
        train = _make_split(index, "train", classes, reading)
    if wanted == "train" and not training:
        val = no_images
    unreadable = [row for row in index.rows if row.left_out.startswith(UNREADABLE)]
    return ImageData(
        classes,
        train,
        val,
        list(index.description.notes),
        skipped=len(unreadable),
        source=index,
    )


def drop_unreadable(data: ImageData, *, skips: bool, resumes: bool) -> ImageData:
    """Return the data without its unreadable files, or raise the error of the first one.

    `skips` (--skip-bad-files) allows leaving them out. If the run `resumes`, deleted files raise no
    error here either, since the run reports those itself.
    """
    notes = list(data.notes)
    splits = []
    for split in (data.train, data.val):
        is_bad = np.zeros(len(split), bool)
        if split.facts is not None:
            is_bad[:] = ~split.facts["is_readable"]
        names = [split.files[item] for item in np.flatnonzero(is_bad)]
        images = survey.Images(split.root, split.members, split.reading)
        for name in names:
            is_gone = not split.members and not (split.root / name).exists()
            if not (skips or (resumes and is_gone)):
                raise images.explain_failure(name)
        if names and is_bad.all():
            raise UsageError(f"no image in {split.root} can be read. The doctor command says why.")
        if names and skips:
            examples = ", ".join(names[:_FILES_SHOWN])
            notes.append(
                f"Skipped {len(names)} unreadable files in {split.root}, such as {examples}"
            )
        splits.append(split.subset(~is_bad) if names else split)
    train, val = splits
    skipped = data.skipped + len(data.train) + len(data.val) - len(train) - len(val)
    return replace(data, train=train, val=val, notes=notes, skipped=skipped)
