"""What predict reads. reprise-predict needs no more of the classifiers' code."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common import machine
from common.data.folders import describe_others
from common.errors import UsageError
from common.images.class_lists import read_class_list
from common.images.index.plain_folders import walk_images
from common.images.protocols import ClassifierConfig
from common.images.reading import decoding, inspection
from common.images.reading.pixels import Reading, stored_reading
from common.images.splits import Split
from common.manifests import Manifest
from common.protocols import ProcessGroup


def choose_reading(config: ClassifierConfig, manifest: Manifest | None) -> Reading:
    """Return how to read pixels: as the flags say, else as the manifest's weights were trained."""
    stored = stored_reading(manifest)
    pixel_range = config.pixel_range or stored.pixel_range
    if pixel_range and pixel_range[0] >= pixel_range[1]:
        raise UsageError("--pixel-range is BLACK,WHITE, with the lower value first.")
    alpha = config.alpha or stored.alpha
    limits = (pixel_range[0], pixel_range[1]) if pixel_range else None
    return Reading(alpha, limits, stored.is_literal)


def without_unreadable(
    split: Split, is_bad: NDArray[np.bool_], info: Callable[[str], None]
) -> Split:
    """--skip-bad-files drops them up front, so that the order is reproducible."""
    if not is_bad.any():
        return split
    if is_bad.all():
        raise UsageError(f"no image in {split.root} can be read. The doctor command says why.")
    names = ", ".join(split.files[item] for item in np.flatnonzero(is_bad)[:5])
    info(f"Skipped {is_bad.sum()} unreadable files in {split.root}, such as {names}")
    return split.subset(~is_bad)


def find_output_names(
    config: ClassifierConfig, manifest: Manifest | None, outputs: int
) -> list[str] | None:
    """Return the class names of a trained network's outputs, from --classes or its manifest."""
    own = manifest.classes if manifest and manifest.classes else None
    names = read_class_list(config.classes, own or ()).names if config.classes else own
    if names and len(names) != outputs:
        raise UsageError(f"{config.classes} lists {len(names)} classes; the network has {outputs}.")
    return names


def name_outputs(config: ClassifierConfig, manifest: Manifest | None, outputs: int) -> list[str]:
    return find_output_names(config, manifest, outputs) or [str(index) for index in range(outputs)]


def list_inputs(
    config: ClassifierConfig,
    group: ProcessGroup,
    places: Sequence[Path],
    manifest: Manifest | None = None,
) -> Split:
    """List the image files and folders that predict was given, for the weights of `manifest`."""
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
    labels, reading = np.zeros(len(files), dtype=np.int64), choose_reading(config, manifest)
    split = Split(Path(), files, labels)
    if not config.pixel_range:
        inspection.check_range(reading, inspection.sample_deep_files(files, Path))
    split = replace(split, reading=reading)
    if config.skip_bad_files:
        bad = decoding.find_unreadable(
            list(map(Path, files)), machine.count_cores(), reading=reading
        )
        split = without_unreadable(split, np.isin(range(len(split)), list(bad)), group.info)
    for text in inspection.describe_more_pages(inspection.find_more_pages(map(Path, split.files))):
        group.info(f"Warning: {text}")
    return split
