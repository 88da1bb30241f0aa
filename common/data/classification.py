"""The images and class names that a classifier's commands work on."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from common import machine, watchdog
from common.data import images
from common.data.image_folders import ImageData, Split, list_images, walk_images
from common.data.labels import read_classes
from common.errors import UsageError
from common.files import describe_others, write_text
from common.protocols import ClassifierConfig, ProcessGroup


def load_images(
    config: ClassifierConfig,
    group: ProcessGroup,
    classes: list[str] | None = None,
    training: bool = True,
    scoring: bool = True,
) -> ImageData:
    """List --data, with the classes of --classes, else `classes`, else its own folders."""
    if config.data is None:
        raise UsageError("give --data DIR, a folder with the images.")
    data = list_images(
        config.data,
        classes=read_classes(config.classes) if config.classes else classes,
        val_labels=config.val_labels,
        val_fraction=config.val_fraction,
        seed=config.seed,
        training=training,
        scoring=scoring,
    )
    for note in data.notes:
        group.info(note)
    outputs = config.num_of_class or len(data.classes)
    if outputs < len(data.classes):
        raise UsageError(f"--num-of-class is {outputs}, but there are {len(data.classes)} classes.")
    unused = [f"(unused {index})" for index in range(len(data.classes), outputs)]
    train = _readable(config, group, data.train) if training else data.train
    val = _readable(config, group, data.val)
    skipped = len(data.train) + len(data.val) - len(train) - len(val)
    return ImageData(data.classes + unused, train, val, data.notes, data.held_out, skipped)


def _readable(config: ClassifierConfig, group: ProcessGroup, split: Split) -> Split:
    """Drop unreadable images up front with --skip-bad-files, so that the order is reproducible."""
    if not (config.skip_bad_files and len(split)):
        return split
    share = range(group.rank, len(split), group.size)
    paths = [split.path(item) for item in share]
    bad = np.zeros(len(split))
    for index in images.find_unreadable(paths, machine.cores(), lambda _: watchdog.heartbeat()):
        bad[share[index]] = 1
    bad = group.all_reduce_sum(bad)
    if bad.all():
        raise UsageError(f"no image in {split.root} can be read. The doctor command says why.")
    if bad.any():
        names = ", ".join(split.files[item] for item in np.flatnonzero(bad)[:5])
        group.info(f"Skipped {int(bad.sum())} unreadable files in {split.root}, such as {names}")
    return split.subset(bad == 0)


def output_names(
    config: ClassifierConfig, manifest: Mapping[str, Any], outputs: int
) -> list[str] | None:
    """Return the class names of a trained network's outputs, from --classes or its manifest."""
    names = read_classes(config.classes) if config.classes else manifest.get("classes")
    if names and len(names) != outputs:
        raise UsageError(f"{config.classes} lists {len(names)} classes; the network has {outputs}.")
    return names


def names_or_numbers(
    config: ClassifierConfig, manifest: Mapping[str, Any], outputs: int
) -> list[str]:
    return output_names(config, manifest, outputs) or [str(index) for index in range(outputs)]


def load_validation_images(
    config: ClassifierConfig, group: ProcessGroup, manifest: Mapping[str, Any], outputs: int
) -> ImageData:
    data = load_images(config, group, output_names(config, manifest, outputs), training=False)
    if len(data.classes) != outputs:
        raise UsageError(
            f"the network has {outputs} classes and {config.data} has {len(data.classes)}. "
            "Give --classes FILE, with the network's classes in order."
        )
    return data


def list_inputs(config: ClassifierConfig, group: ProcessGroup, places: Sequence[Path]) -> Split:
    """List the image files and folders that predict was given."""
    files: list[str] = []
    others: Counter[str] = Counter()
    for place in places:
        if not place.exists():
            raise UsageError(f"{place} does not exist. Give image files or folders of them.")
        is_folder = place.is_dir()
        files += [str(place / f) for f in walk_images(place, others)] if is_folder else [str(place)]
    for note in describe_others(others):
        group.info(note)
    if not files:
        raise UsageError("predict found no images. Give image files or folders of them.")
    return _readable(config, group, Split(Path(), files, np.zeros(len(files), dtype=np.int64)))


def write_predictions(out: Path | None, predictions: Sequence[Mapping[str, Any]]) -> None:
    path = (out or Path()) / "predictions.jsonl"
    write_text(path, "".join(json.dumps(p, ensure_ascii=False) + "\n" for p in predictions))
    for shown in predictions[:10]:
        print(f"{shown['file']}: {shown['classes'][0]} ({shown['scores'][0]:.2f})")
    print(f"Wrote {len(predictions)} predictions to {path}")
