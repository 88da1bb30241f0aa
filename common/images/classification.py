"""The images and class names that a classifier's commands work on."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from common import checkpoints, machine, settings
from common.data import digests, fingerprints, groups
from common.data.seen import NO_RECORD, Seen
from common.errors import UsageError
from common.images import index, inspection, sides
from common.images.listing import layout
from common.images.listing.image_folders import list_images
from common.images.listing.labels import read_numbered, several_labels
from common.images.predicting import output_names, reading_of, without_unreadable
from common.images.protocols import ClassifierConfig
from common.images.reading.decoding import BadImageError
from common.images.reading.pixels import stored_reading
from common.images.splits import ImageData, Split, as_begun, without_unused
from common.protocols import ProcessGroup
from common.run.weights import record_of

# The settings that decide what becomes of the listed images.
_RULES = (*sides.DIVISION, "data", "group_by", "eval_split", "skip_bad_files", "num_of_class")


def listing_options(
    config: ClassifierConfig, classes: list[str] | None = None, earlier: Sequence[str] = ()
) -> dict[str, Any]:
    """Return the arguments of `list_images` that the flags give."""
    assert config.data
    first = None
    if config.classes:
        is_there = config.data.is_dir()
        parent = layout.split_folders(config.data).get("train", config.data) if is_there else None
        folders = layout.subfolders(parent) if parent else ()
        classes, first = read_numbered(config.classes, {*(classes or earlier), *folders})
    return {
        "classes": classes,
        "earlier": earlier,
        "train_labels": config.train_labels,
        "val_labels": config.val_labels,
        "val_fraction": config.val_fraction,
        "first_index": first,
        "label_column": config.label_column,
        "folder_rules": config.folder_rules,
        "split": config.eval_split,
    }


def load_images(
    config: ClassifierConfig,
    group: ProcessGroup,
    classes: list[str] | None = None,
    training: bool = True,
    scoring: bool = True,
    manifest: Mapping[str, Any] | None = None,
    takes_several: bool = False,
) -> ImageData:
    """List --data, with the classes of --classes, else `classes`, else its own.

    Images are read as for the weights of `manifest` or, if a training resumes, as for its own.
    """
    if config.data is None:
        raise UsageError("give --data DIR, a folder with the images.")
    own = checkpoints.newest_manifest(config.out) if config.out and training else {}
    manifest = own or manifest or {}

    def make() -> ImageData:
        data = _listed(config, classes, manifest, bool(own), training)
        if not takes_several:
            require_one_label(data)
        pages = inspection.pages([data.train, data.val])
        for text in pages:  # now, since blank first pages would pass for copies
            group.info(f"Warning: {text}")
        data = _indexed(config, data, manifest, training, scoring, bool(own))
        if config.out and own and data.identity() != own["data"]:
            data = as_begun(data, fingerprints.read_index(config.out), own, config.skip_bad_files)
        warnings = (f"Warning: {text}" for text in (*data.warnings, *data.overlap.warnings()))
        for line in (*data.notes, *warnings):
            group.info(line)
        return replace(data, warnings=(*data.warnings, *pages)) if pages else data

    return index.shared(group, make)


def _listed(
    config: ClassifierConfig,
    classes: list[str] | None,
    manifest: Mapping[str, Any],
    resumes: bool,
    training: bool,
) -> ImageData:
    assert config.data
    options = listing_options(config, classes, manifest.get("classes") or ())
    if resumes and config.classes and config.folder_rules == "basic":  # a header is a class there
        options["classes"] = without_unused(manifest["classes"])
    data = list_images(config.data, training=training, **options)
    reading = reading_of(config, manifest)
    if not resumes:
        splits = [data.train] if training else [data.train, data.val]
        reading = inspection.with_range(reading, splits, training, bool(config.pixel_range))
    if reading.pixel_range and not config.pixel_range and training:
        data.notes.append(f"Deep pixels are read with {reading.range_flag()}")
    return data.read_as(reading)


def _indexed(
    config: ClassifierConfig,
    listed: ImageData,
    manifest: Mapping[str, Any],
    training: bool,
    scoring: bool,
    resumes: bool,
) -> ImageData:
    """Divide and check the listed images, unless an earlier start has."""

    def make() -> ImageData:
        data = divided(config, listed, manifest, training, scoring, resumes)
        return _completed(config, data, training)

    record = record_of(config, resumes)
    if not (scoring or config.out) or groups.is_table(
        config.group_by or (record or Seen()).group_by
    ):
        return make()
    rules = [getattr(config, name) for name in _RULES]
    rules += [config.expected and config.expected.examples, training, scoring]
    return index.kept(listed, record, [*rules, None if record else manifest.get("held_out")], make)


def require_one_label(data: ImageData) -> None:
    for split in (data.train, data.val):
        if split.label_sets is not None:
            most = np.flatnonzero(split.label_sets[split.label_sets.sum(1).argmax()])
            raise several_labels("the table", " ".join(data.classes[label] for label in most))


def divided(
    config: ClassifierConfig,
    data: ImageData,
    manifest: Mapping[str, Any],
    training: bool,
    scoring: bool = True,
    resumes: bool = False,
) -> ImageData:
    """Divide listed images in the light of what the weights of `manifest` have seen."""
    if not (scoring or config.out):  # a benchmark keeps no weights
        return data
    record = record_of(config, resumes)
    if record is None and not resumes and manifest.get("held_out"):
        earlier = as_divided(config, manifest)
        record = earlier.record if earlier else None
        data = data if earlier else replace(data, warnings=(NO_RECORD,))
    return sides.divide(config, data, record or Seen(), training, scoring)


def as_divided(config: ClassifierConfig, manifest: Mapping[str, Any]) -> ImageData | None:
    """Return the splits of the weights' run, if --data holds the very images that it divided."""
    assert config.data
    held_out, classes = manifest["held_out"], without_unused(manifest["classes"])
    changes: dict[str, Any] = {"eval_split": "val", "classes": None, "val_labels": None}
    stored = replace(config, **settings.pick(held_out, sides.DIVISION) | changes)
    try:
        data = list_images(config.data, training=False, **listing_options(stored, classes))
        data = sides.divide(stored, data.read_as(stored_reading(manifest)), Seen(), False)
    except UsageError:
        return None
    return data if data.held_out == held_out else None


def _completed(config: ClassifierConfig, data: ImageData, training: bool) -> ImageData:
    """Add the classes of unused outputs, and leave out what cannot be read."""
    notes = list(data.notes)
    outputs = config.num_of_class or len(data.classes)
    if outputs < len(data.classes):
        raise UsageError(f"--num-of-class is {outputs}, but there are {len(data.classes)} classes.")
    unused = [f"(unused {index})" for index in range(len(data.classes), outputs)]
    train, val = data.train, data.val
    if config.skip_bad_files:
        train = _readable(train, notes) if training else train
        val = _readable(val, notes)
    skipped = len(data.train) + len(data.val) - len(train) - len(val)
    classes = data.classes + unused
    return replace(data, classes=classes, train=train, val=val, skipped=skipped, notes=notes)


def _readable(split: Split, notes: list[str]) -> Split:
    """A file that has been decoded once is known by its content."""

    def check(item: int) -> str:
        try:
            split.image(item)
        except BadImageError:
            return digests.UNREADABLE
        return "sound"

    reading = repr(split.reading)
    keys = [content and content + reading for content in split.contents()]
    found = digests.remembered("decoding", split.root, keys, check, machine.cores())
    return without_unreadable(split, np.array(found) == digests.UNREADABLE, notes.append)


def load_validation_images(
    config: ClassifierConfig, group: ProcessGroup, manifest: Mapping[str, Any], outputs: int
) -> ImageData:
    names = output_names(config, manifest, outputs)
    is_multi = bool(manifest.get("network", {}).get("multi_label"))
    data = load_images(config, group, names, False, manifest=manifest, takes_several=is_multi)
    if len(data.classes) != outputs:
        raise UsageError(
            f"the network has {outputs} classes and {config.data} has {len(data.classes)}. "
            "Give --classes FILE, with the network's classes in order."
        )
    return data
