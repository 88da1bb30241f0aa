"""A segmentation task: its labels, channels and cases.

Label 0 is the background, so the labels from 1 on are the foreground.
"""

import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UsageError
from tensorflow_vnet.config import INDEX
from tensorflow_vnet.imaging.files import volumes
from tensorflow_vnet.imaging.files.image_masks import BLACK_COLOUR
from tensorflow_vnet.imaging.files.reading import FIRST_CHANNEL, Rules, Source
from tensorflow_vnet.imaging.labels import IGNORE, MAX_VALUE, Labels, fold_name

NO_MASK = Path(os.devnull)  # in place of the mask of a scan that is all background
_COLOUR = re.compile(r"#[0-9a-f]{6}")


class Case(NamedTuple):
    """The files of one scan and its mask."""

    name: str
    image: Path  # a file, the first channel's file, or a DICOM series
    mask: Path  # a file, a DICOM structure set, or a folder with a file for each organ
    channels: tuple[Path, ...] = ()  # the later channels' files, where a task lists them
    digest: str = ""  # of all its files, once they have been hashed
    slices: tuple[Path, ...] = ()  # a DICOM series' files, where a tree has been sorted out
    more_masks: tuple[Path, ...] = ()  # further structure sets of that series
    later_series: tuple[tuple[Path, ...], ...] = ()  # the files of each later channel's series
    drawn_on: tuple[tuple[Path, tuple[Path, ...]], ...] = ()  # as in `Source`

    @property
    def source(self) -> Source:
        return Source(self.image, self.channels, self.slices, self.later_series, self.drawn_on)

    @property
    def masks(self) -> tuple[Path, ...]:
        return () if self.mask == NO_MASK else (self.mask, *self.more_masks)


class Fold(NamedTuple):
    train: frozenset[str]  # the cases' plain names
    val: frozenset[str]


@dataclass(frozen=True)
class Task:
    name: str
    labels: Labels  # empty until the masks are read
    modalities: list[str]  # one for each channel; empty until a scan is read
    cases: list[Case]
    tests: list[Path] = field(default_factory=list)  # scans without masks
    notes: list[str] = field(default_factory=list)  # for the user, on what was left out
    folds: list[Fold] = field(default_factory=list)  # the task's own, if it lists any
    validation: list[Case] = field(default_factory=list)  # those of `cases` that it lists as such
    rules: Rules = field(default_factory=Rules)
    are_modalities_assumed: bool = False
    # By a channel's name, the words of --modality that chose its series or files.
    channel_words: Mapping[str, list[str]] = field(default_factory=dict)


def strip_case_name(name: str) -> str:
    """Return a case's name without a file's extension or nnU-Net's channel number."""
    return volumes.strip_extension(name.strip()).removesuffix(FIRST_CHANNEL)


def create_numbered_labels(values: Iterable[int], origin: object) -> Labels:
    """Return labels that are named after their values. Errors name `origin` as their source."""
    return Labels.from_pairs(((value, f"label {value}") for value in values if value), origin)


def _parse_coloured_labels(entries: list[str]) -> Labels:
    """Parse entries such as `#ff0000=road`. They count from 1, and the background is black."""
    colours = {0: BLACK_COLOUR}
    pairs = []
    for entry in entries:
        colour, _, name = entry.partition("=")
        colour = colour.strip().lower()
        if not _COLOUR.fullmatch(colour):
            raise UsageError(f"--labels: {entry} is not a colour and a name, as in #ff0000=road.")
        value = 0 if fold_name(name) == "background" else len(colours)
        colours[value] = colour
        pairs.append((value, name))
    if len(set(colours.values())) < len(colours):
        raise UsageError("--labels: each label needs a colour of its own, as does the background.")
    return replace(Labels.from_pairs(pairs, "--labels"), colours=tuple(colours.items()))


def parse_labels(text: str | None) -> Labels:
    """Parse --labels, such as `liver,tumour` or `1=liver,5=tumour`. Bare names count from 1."""
    if not text:
        return Labels()
    entries = text.split(",")
    if text.strip().startswith("#") and "=" in text:
        return _parse_coloured_labels(entries)
    first_value = 0 if entries[0].strip().lower() == "background" else 1
    pairs: list[tuple[object, str]] = []
    for position, entry in enumerate(entries, start=first_value):
        if "=" in entry:
            value, name = entry.split("=", 1)
            pairs.append((value, name))
        else:
            pairs.append((position, entry))
    return Labels.from_pairs(pairs, "--labels")


def _parse_regions(
    values_by_name: Mapping[str, list[Any]], painted_values: list[Any], path: Path
) -> Labels:
    """Return nnU-Net's regions, each of which covers several values of the masks.

    Regions are labels that may overlap. `painted_values` is nnU-Net's "regions_class_order": for
    each region, the value that shows it in a predicted mask. `path` is named in errors.
    """
    regions = {}
    ignored_values = []
    for name, values in values_by_name.items():
        if fold_name(name) == IGNORE:
            ignored_values.append(int(values[0]))
        elif values not in ([0], ["0"]):  # the background
            regions[name] = values
    has_value_for_each = len(painted_values) == len(regions)
    if not (has_value_for_each and all(0 < int(value) <= MAX_VALUE for value in painted_values)):
        raise UsageError(
            f'{path} has {len(regions)} regions, so "regions_class_order" must list the value that '
            "each of them is painted with."
        )
    # For each region, the mask values that it covers: checked, sorted and without the background.
    members = [
        create_numbered_labels(map(int, values), path).values[1:] for values in regions.values()
    ]
    return Labels(
        names=Labels.from_pairs(enumerate(regions, start=1), path).names,
        values=(0, *map(int, painted_values)),
        order=tuple(range(1, len(regions) + 1)),
        members=((0,), *members),
        ignore=ignored_values[0] if ignored_values else None,
    )


def parse_index_labels(index: Mapping[str, Any], path: Path) -> Labels:
    """Return the labels of the dataset.json at `path`, whose content is `index`.

    The Decathlon maps values to names. nnU-Net v2 maps names to a value, or to a region's values.
    """
    listed = index["labels"]
    if any(key.strip().isdecimal() for key in listed):
        return Labels.from_pairs(listed.items(), path)
    values_by_name = {
        name: values if isinstance(values, list) else [values] for name, values in listed.items()
    }
    if all(len(values) == 1 for values in values_by_name.values()):
        return Labels.from_pairs(
            ((values[0], name) for name, values in values_by_name.items()), path
        )
    return _parse_regions(values_by_name, index.get("regions_class_order") or [], path)


def require_tests(task: Task) -> list[Path]:
    """Return the task's test scans, and refuse a task that has none."""
    if not task.tests:
        raise UsageError(
            f'{task.name} lists no "test" scans. Add them to its {INDEX}, or name the files: '
            "predict FILES --checkpoint RUN."
        )
    return task.tests
