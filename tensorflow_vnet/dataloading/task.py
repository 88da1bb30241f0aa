"""A segmentation task: its labels, channels and cases."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UsageError
from tensorflow_vnet.config import INDEX
from tensorflow_vnet.imaging.files import volumes
from tensorflow_vnet.imaging.files.reading import FIRST_CHANNEL, Rules, Source
from tensorflow_vnet.imaging.labels import IGNORE, Labels, fold_name


class Case(NamedTuple):
    name: str
    image: Path  # a file, the first channel's file, or a DICOM series
    mask: Path  # a file, a DICOM structure set, or a folder with a file for each organ
    channels: tuple[Path, ...] = ()  # the later channels' files, where a task lists them
    digest: str = ""  # of all its files, once they have been hashed
    slices: tuple[Path, ...] = ()  # a DICOM series' files, where a tree has been sorted out
    more_masks: tuple[Path, ...] = ()  # further structure sets of that series

    @property
    def source(self) -> Source:
        return Source(self.image, self.channels, self.slices)

    @property
    def masks(self) -> tuple[Path, ...]:
        return (self.mask, *self.more_masks)


class Fold(NamedTuple):
    train: frozenset[str]  # the cases' plain names
    val: frozenset[str]


@dataclass(frozen=True)
class Task:
    name: str
    labels: Labels  # empty until the masks are read
    modalities: list[str]  # one for each channel; empty until a scan is read
    cases: list[Case]
    tests: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    folds: list[Fold] = field(
        default_factory=list
    )  # of splits_final.json, or of the cases' entries
    validation: list[Case] = field(default_factory=list)  # those of `cases` that it lists as such
    rules: Rules = field(default_factory=Rules)
    are_modalities_assumed: bool = False


def plain_name(name: str) -> str:
    return volumes.stem(name.strip()).removesuffix(FIRST_CHANNEL)


def numbered_labels(values: Iterable[int], origin: object) -> Labels:
    return Labels.of_pairs(((value, f"label {value}") for value in values if value), origin)


def parse_labels(text: str | None) -> Labels:
    if not text:
        return Labels()
    names = text.split(",")
    first = 0 if names[0].strip().lower() == "background" else 1
    pairs = [n.split("=", 1) if "=" in n else (v, n) for v, n in enumerate(names, start=first)]
    return Labels.of_pairs(((value, name) for value, name in pairs), "--labels")


def labels_of_index(index: Mapping[str, Any], path: Path) -> Labels:
    """The Decathlon maps values to names. nnU-Net v2 maps names to a value, or to a region's."""
    given = index["labels"]
    if any(key.strip().isdecimal() for key in given):
        return Labels.of_pairs(given.items(), path)
    members = {name: own if isinstance(own, list) else [own] for name, own in given.items()}
    if all(len(own) == 1 for own in members.values()):
        return Labels.of_pairs(((own[0], name) for name, own in members.items()), path)
    regions = {
        n: own for n, own in members.items() if fold_name(n) != IGNORE and own not in ([0], ["0"])
    }
    order = index.get("regions_class_order") or []
    if len(order) != len(regions) or not all(0 < int(value) < 1 << 16 for value in order):
        raise UsageError(
            f'{path} has {len(regions)} regions, so "regions_class_order" must list the value that '
            "each of them is painted with."
        )
    covered = [numbered_labels(map(int, own), path).values[1:] for own in regions.values()]
    ignored = [int(own[0]) for name, own in members.items() if fold_name(name) == IGNORE]
    return Labels(
        Labels.of_pairs(enumerate(regions, start=1), path).names,
        values=(0, *map(int, order)),
        order=tuple(range(1, len(regions) + 1)),
        members=((0,), *covered),
        ignore=ignored[0] if ignored else None,
    )


def require_tests(found: Task) -> list[Path]:
    if not found.tests:
        raise UsageError(
            f'{found.name} lists no "test" scans. Add them to its {INDEX}, or name the files: '
            "predict FILES --checkpoint RUN."
        )
    return found.tests
