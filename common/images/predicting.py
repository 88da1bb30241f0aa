"""What predict reads. reprise-predict needs no more of the classifiers' code."""

from collections import Counter
from collections.abc import Callable, Sequence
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
from common.images.reading.pixels import Reading, get_stored_reading
from common.images.results import overlay_files
from common.images.splits import Split
from common.manifests import Manifest
from common.protocols import ProcessGroup

_FILES_SHOWN = 5


def choose_reading(config: ClassifierConfig, manifest: Manifest | None) -> Reading:
    """Return how to read pixels: as the flags say, else as the manifest's weights were trained."""
    # A `Reading` has --alpha, --pixel-range, and whether an early release's rules apply.
    stored = get_stored_reading(manifest)
    pixel_range = config.pixel_range or stored.pixel_range
    if pixel_range and pixel_range[0] >= pixel_range[1]:
        raise UsageError("--pixel-range is BLACK,WHITE, with the lower value first.")
    alpha = config.alpha or stored.alpha
    limits = (pixel_range[0], pixel_range[1]) if pixel_range else None
    return Reading(alpha, limits, stored.is_literal)


def _drop_unreadable(split: Split, is_bad: NDArray[np.bool_], info: Callable[[str], None]) -> Split:
    """Return the split without the files that `is_bad` marks, and report them through `info`."""
    if not is_bad.any():
        return split
    if is_bad.all():
        raise UsageError(f"no image in {split.root} can be read. The doctor command says why.")
    names = ", ".join(split.files[item] for item in np.flatnonzero(is_bad)[:_FILES_SHOWN])
    info(f"Skipped {is_bad.sum()} unreadable files in {split.root}, such as {names}")
    return split.subset(~is_bad)


def find_output_names(
    config: ClassifierConfig, manifest: Manifest | None, outputs: int
) -> list[str] | None:
    """Return the class names of a trained network's outputs, from --classes or its manifest."""
    stored_names = manifest.classes if manifest and manifest.classes else None
    names = (
        read_class_list(config.classes, stored_names or ()).names
        if config.classes
        else stored_names
    )
    if names and len(names) != outputs:
        raise UsageError(f"{config.classes} lists {len(names)} classes; the network has {outputs}.")
    return names


def name_outputs(config: ClassifierConfig, manifest: Manifest | None, outputs: int) -> list[str]:
    """Return a name for each of the network's outputs: its class, or else its number."""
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
        if place.is_dir():
            images = [place / name for name in walk_images(place, others)]
            files += map(str, overlay_files.drop_overlays(images, config.out))
        else:
            files.append(str(place))
    for note in describe_others(others):
        group.info(note)
    if not files:
        raise UsageError("predict found no images. Give image files or folders of them.")
    reading = choose_reading(config, manifest)
    # Refuse files of over 8 bits whose values are far from the range that the weights know.
    if not config.pixel_range:
        inspection.check_range(reading, inspection.sample_deep_files(files, Path))
    no_labels = np.zeros(len(files), dtype=np.int64)
    split = Split(Path(), files, no_labels, reading=reading)
    if config.skip_bad_files:
        bad = decoding.find_unreadable(
            list(map(Path, files)), machine.count_cores(), reading=reading
        )
        split = _drop_unreadable(split, np.isin(range(len(split)), list(bad)), group.info)
    for text in inspection.describe_more_pages(inspection.find_more_pages(map(Path, split.files))):
        group.info(f"Warning: {text}")
    return split
