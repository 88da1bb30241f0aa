"""The doctor command's check of a folder of images."""

import itertools
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from common import checkpoints, machine
from common.errors import UsageError, show
from common.images import classification, decoding, inspection
from common.images.contents import ImageFile
from common.images.listing import layout, shards
from common.images.listing.image_folders import list_images, walk_images
from common.images.pixels import Reading
from common.images.protocols import ClassifierConfig


def check_images(config: ClassifierConfig) -> list[str]:
    """Check the layout of --data, and decode every image in it even if the layout is wrong."""
    assert config.data
    manifest = checkpoints.newest_manifest(config.checkpoint) if config.checkpoint else {}
    problems, reading = [], classification.reading_of(config, manifest)
    try:
        problems += _check_layout(config, config.data, reading)
    except UsageError as error:
        problems.append(str(error))
    if config.data.is_dir():
        paths = _all_images(config.data)
        with tqdm(total=len(paths), desc="decoding", disable=None, leave=False) as bar:
            unreadable = decoding.find_unreadable(paths, machine.cores(), bar.update, reading)
        remedy = "Replace or remove it, or pass --skip-bad-files."
        problems += [f"{problem}. {remedy}" for problem in unreadable.values()]
    return problems


def _all_images(root: Path) -> list[ImageFile]:
    files: list[ImageFile] = [root / file for file in walk_images(root, Counter())]
    with suppress(UsageError):  # the check of the layout reports it
        for shard in itertools.chain(*shards.find(root).values()):
            files += [row.member for row in shards.read_shard(root / shard).rows]
    return files


def _check_layout(config: ClassifierConfig, root: Path, reading: Reading) -> list[str]:
    options = classification.listing_options(config)
    has_tables = bool(options["train_labels"] or config.val_labels)
    folders = (shards.find(root) or layout.split_folders(root, has_tables)) if root.is_dir() else {}
    training = "train" in folders or not folders or bool(options["train_labels"])
    data = list_images(root, training=training, **options)
    sizes = f"{len(data.train)} training and {len(data.val)} validation images"
    show("\n".join([f"{root}: {sizes} of {len(data.classes)} classes", *data.notes]))
    splits = [replace(split, reading=reading) for split in (data.train, data.val)]
    findings = inspection.pixel_warnings(splits, limit=None) | inspection.overlap(*splits)
    findings |= inspection.imbalance(data.train, data.classes)
    findings |= inspection.conflicting_labels(splits, data.classes)
    for text in (text for text, is_grave in findings.items() if not is_grave):
        show(f"Warning: {text}")
    return [text for text, is_grave in findings.items() if is_grave]
