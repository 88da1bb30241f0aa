"""The doctor command's check of a folder of images."""

import itertools
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tqdm import tqdm

from common import checkpoints, machine
from common.data.seen import Seen
from common.errors import UsageError, show
from common.images import classification, inspection, predicting, sides
from common.images.listing import layout, shards
from common.images.listing.image_folders import list_images
from common.images.listing.lister import walk_images
from common.images.protocols import ClassifierConfig
from common.images.reading import decoding
from common.images.reading.contents import ImageFile
from common.images.reading.pixels import Reading
from common.images.splits import ImageData

_LISTED_CLASSES = 30


def check_images(config: ClassifierConfig, takes_several: bool = False) -> list[str]:
    """Check the layout of --data, and decode every image in it even if the layout is wrong."""
    assert config.data
    manifest = checkpoints.newest_manifest(config.checkpoint) if config.checkpoint else {}
    problems, reading = [], predicting.reading_of(config, manifest)
    try:
        data, training = _listed(config, config.data, reading)
        reading = data.train.reading
        if not takes_several:
            classification.require_one_label(data)
        for text in inspection.pages([data.train, data.val], limit=None):
            show(f"Warning: {text}")
        _describe(config, data, training)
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


def _listed(config: ClassifierConfig, root: Path, reading: Reading) -> tuple[ImageData, bool]:
    """Return the images, and whether they can be trained on."""
    has_tables = bool(config.train_labels or config.val_labels)
    folders = (shards.find(root) or layout.split_folders(root, has_tables)) if root.is_dir() else {}
    training = "train" in folders or not folders or bool(config.train_labels)
    data = list_images(root, training=training, **classification.listing_options(config))
    splits = [data.train if training else data.val]
    reading = inspection.with_range(
        reading, splits, not config.checkpoint, bool(config.pixel_range)
    )
    return data.read_as(reading), training


def _describe(config: ClassifierConfig, listed: ImageData, training: bool) -> None:
    data, splits = classification.divided(config, listed, {}, training), [listed.train, listed.val]
    sizes = f"{len(data.train)} training and {len(data.val)} validation images"
    lines = [f"{config.data}: {sizes} of {len(data.classes)} classes", *data.notes]
    if flag := data.train.reading.range_flag():
        lines.append(f"Deep pixels are read with {flag}")
    train, val = (split.counts(len(data.classes)) for split in (data.train, data.val))
    rows = [("train", "val", "class"), *zip(train, val, data.classes, strict=True)]
    lines += [f"{a:>9}{b:>7}  {name}" for a, b, name in rows[: 1 + _LISTED_CLASSES]]
    if len(data.classes) > _LISTED_CLASSES:
        lines.append(f"{'':18}and {len(data.classes) - _LISTED_CLASSES} more")
    originals = sides.examine(config, listed, Seen()).originals.tolist()
    warnings = data.overlap.warnings()
    warnings += inspection.imbalance(data.train, data.classes)
    warnings += inspection.conflicting_labels(splits, originals, data.classes)
    show("\n".join([*lines, *(f"Warning: {text}" for text in warnings)]))
