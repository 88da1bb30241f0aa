"""The doctor command's checks. Each prints what it found and returns the problems."""

import itertools
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from tqdm import tqdm

from common import checkpoints, machine
from common.data import classification, images, inspection, layout
from common.data.image_folders import list_images, walk_images
from common.data.pixels import Reading
from common.data.shards import listing
from common.data.shards.contents import ImageFile
from common.errors import UsageError, show
from common.protocols import ClassifierConfig


def check_packages(files: list[Path], also_called: Mapping[str, str] | None = None) -> list[str]:
    """Check installed versions.

    Later files override earlier ones; `also_called` names other builds.
    """
    print("\n".join(machine.describe()))
    print(f"python {machine.versions(())['python']} (tested: 3.11)")
    problems = []
    pins = {name: pin for file in files for name, pin in machine.pinned(file).items()}
    for package, needed in pins.items():
        other = (also_called or {}).get(package, package)
        found = machine.installed(package) or machine.installed(other)
        print(f"{package} {found or 'is missing'} (needed: {needed})")
        if needed not in (found, (found or "").partition("+")[0]):
            problems.append(f"{package} is {found or 'missing'}: pip install {package}=={needed}")
    return problems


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
            unreadable = images.find_unreadable(paths, machine.cores(), bar.update, reading)
        remedy = "Replace or remove it, or pass --skip-bad-files."
        problems += [f"{problem}. {remedy}" for problem in unreadable.values()]
    return problems


def _all_images(root: Path) -> list[ImageFile]:
    files: list[ImageFile] = [root / file for file in walk_images(root, Counter())]
    with suppress(UsageError):  # the check of the layout reports it
        for shard in itertools.chain(*listing.find(root).values()):
            files += [row.member for row in listing.read_shard(root / shard).rows]
    return files


def _check_layout(config: ClassifierConfig, root: Path, reading: Reading) -> list[str]:
    options = classification.listing_options(config)
    has_tables = bool(options["train_labels"] or config.val_labels)
    folders = (
        (listing.find(root) or layout.split_folders(root, has_tables)) if root.is_dir() else {}
    )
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


def conclude(problems: list[str]) -> None:
    if problems:
        count = "1 problem" if len(problems) == 1 else f"{len(problems)} problems"
        raise UsageError("\n- ".join([f"{count}:", *problems]))
    print("No problems found.")
