"""The doctor command's check of a set of images."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from common import checkpoints
from common.data.seen import Seen
from common.errors import UsageError, show
from common.images import classification, unseen
from common.images.index import opening, plain_folders
from common.images.index.record import UNREADABLE, Index
from common.images.index.request import CHECK, SCORE
from common.images.protocols import ClassifierConfig
from common.images.reading import inspection, survey
from common.images.reading.pixels import Reading
from common.images.splits import ImageData
from common.run.weights import find_seen_record

_LISTED_CLASSES = 30


def check_images(config: ClassifierConfig, *, takes_several: bool = False) -> list[str]:
    """Show how --data is understood, and return its problems: of the layout, and of each file.

    Images with several labels are a problem, unless `takes_several` is set.
    """
    assert config.data
    manifest = checkpoints.find_manifest(config.checkpoint) if config.checkpoint else None
    tolerant = replace(config, skip_bad_files=True, out=None)
    request = replace(classification.build_training_request(tolerant, manifest), purpose=CHECK)
    try:
        index = opening.open_index(request)
    except UsageError as error:
        return [str(error), *_check_every_file(config.data, request.reading)]
    problems = []
    try:
        if not takes_several:
            classification.require_one_label(index)
        # Data without training images is judged as eval would read it.
        has_training_rows = any(row.split == "train" for row in index.rows)
        request = request if has_training_rows else replace(request, purpose=SCORE)
        data = classification.read_splits(request, index, manifest)
        # The record says which images the weights of --checkpoint have trained on.
        record = find_seen_record(config, resumes=False) or Seen()
        _describe(
            config, index, unseen.exclude_seen_from_validation(config, data, record, resumes=False)
        )
    except UsageError as error:
        problems.append(str(error))
    return problems + _describe_unreadable(index, request.reading)


def _describe_unreadable(index: Index, reading: Reading) -> list[str]:
    """Return an error message for each image of the index that cannot be read."""
    assert index.facts is not None
    # Use the --alpha and --pixel-range with which the index was made, if it has stored them.
    if index.description.reading:
        reading = Reading.from_stored(index.description.reading)
    images = survey.Images(index.root, index.members, reading)
    # A file that was never opened has no digest, and so has not failed.
    failures = (index.facts["digest"] != b"") & ~index.facts["is_readable"]
    return [
        str(images.explain_failure(row.file))
        for row, has_failed in zip(index.rows, failures, strict=True)
        if has_failed or row.left_out.startswith(UNREADABLE)
    ]


def _check_every_file(root: Path, reading: Reading) -> list[str]:
    """Return an error message for each unreadable image below `root`.

    This is for a folder whose layout is not understood, and which therefore has no index. Files
    with several pages get a printed warning.
    """
    if not root.is_dir():
        return []
    names = list(plain_folders.walk_images(root))
    # Files of more than 8 bits need a range of values, which is measured on a few of them.
    sample = inspection.sample_deep_files(names, root.joinpath)
    reading = reading if reading.pixel_range else inspection.fit_range(reading, sample)
    images = survey.Images(root, None, reading)
    # This reads every file, and returns a record for each.
    facts = survey.survey(images, names)
    paged = [root / names[item] for item in np.flatnonzero(facts["has_more_pages"])]
    for text in inspection.describe_more_pages(paged):
        show(f"Warning: {text}")
    return [str(images.explain_failure(names[i])) for i in np.flatnonzero(~facts["is_readable"])]


def _describe(config: ClassifierConfig, index: Index, data: ImageData) -> None:
    """Print the sizes of the splits, a table of the images in each class, and the warnings."""
    sizes = f"{len(data.train)} training and {len(data.val)} validation images"
    lines = [f"{config.data}: {sizes} of {len(data.classes)} classes", *data.notes]
    train_counts = data.train.counts(len(data.classes))
    val_counts = data.val.counts(len(data.classes))
    rows = [("train", "val", "class"), *zip(train_counts, val_counts, data.classes, strict=True)]
    lines += [f"{train:>9}{val:>7}  {name}" for train, val, name in rows[: 1 + _LISTED_CLASSES]]
    if len(data.classes) > _LISTED_CLASSES:
        lines.append(f"{'':18}and {len(data.classes) - _LISTED_CLASSES} more")
    warnings = [*data.warnings, *data.overlap.warnings(), *index.description.advice]
    show("\n".join([*lines, *(f"Warning: {text}" for text in warnings)]))
