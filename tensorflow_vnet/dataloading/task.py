"""A segmentation task: its labels, channels and cases."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import volumes

INDEX = "dataset.json"
MAX_LABELS = 256
FIRST_CHANNEL = "_0000"  # nnU-Net keeps each channel in a numbered file
_NUMBERED = re.compile(r"(label|segment|class)?[ _]?\d+", re.IGNORECASE)


class Case(NamedTuple):
    name: str
    image: Path  # a file, the first channel's file, or a DICOM series
    mask: Path  # a file, or a folder with one for each organ
    channels: tuple[Path, ...] = ()  # the later channels' files, where a task lists them
    digest: str = ""  # of all its files, once they have been hashed


class Fold(NamedTuple):
    train: frozenset[str]  # the cases' plain names
    val: frozenset[str]


class Rules(NamedTuple):
    """The settings by which cases are read."""

    mask_geometry: str = "own"
    is_literal: bool = False
    correct_ct: bool = True

    @classmethod
    def of(cls, config: Config) -> "Rules":
        return cls(config.mask_geometry, config.case_rules == "literal", config.correct_ct)


@dataclass(frozen=True)
class Task:
    name: str
    labels: dict[int, str]  # by rising value in the masks, from 0; empty until those are read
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


def checked_labels(pairs: Iterable[tuple[Any, Any]], origin: object) -> dict[int, str]:
    labels: dict[int, str] = {}
    for value, name in pairs:
        if not (str(value).strip().isdecimal() and int(value) < 1 << 16 and str(name).strip()):
            raise UsageError(f"{origin}: {value}={name} is not a value up to 65535 and a name.")
        if int(value) in labels:
            raise UsageError(f"{origin}: the value {value} has two names. Keep one.")
        labels[int(value)] = str(name).strip()
    labels = dict(sorted(({0: "background"} | labels).items()))
    name, count = Counter(name.casefold() for name in labels.values()).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{origin}: {count} values are called {name!r}. Give each its own name.")
    if not 2 <= len(labels) <= MAX_LABELS:
        raise UsageError(f"{origin}: give 1 to {MAX_LABELS - 1} labels besides the background.")
    return labels


def labels_found(values: Iterable[int], origin: object) -> dict[int, str]:
    return checked_labels(((value, f"label {value}") for value in values if value), origin)


def is_unnamed(labels: Mapping[int, str]) -> bool:
    """Whether the labels have only the numbers that this app, ITK-SNAP or Slicer gives them."""
    return all(_NUMBERED.fullmatch(name) for value, name in labels.items() if value)


def named_labels(text: str | None) -> dict[int, str]:
    if not text:
        return {}
    names = text.split(",")
    first = 0 if names[0].strip().lower() == "background" else 1
    pairs = [n.split("=", 1) if "=" in n else (v, n) for v, n in enumerate(names, start=first)]
    return checked_labels(((value, name) for value, name in pairs), "--labels")


def relative_names(paths: Sequence[Path]) -> list[str]:
    """Files' names, below the deepest folder that holds them all."""
    plain = [Path(os.path.abspath(path)) for path in paths]
    top = os.path.commonpath([path.parent for path in plain] or [Path()])
    return [str(path.relative_to(top)) for path in plain]


def channel_files(first: Path, channels: int) -> list[Path]:
    """A scan's files: those numbered from `first` on or, if there are none, `first` alone."""
    stem = volumes.stem(first.name)
    start, suffix = stem.removesuffix(FIRST_CHANNEL), first.name[len(stem) :]
    later = [first.with_name(f"{start}_{number:04}{suffix}") for number in range(1, channels)]
    return [first, *later] if start != stem and any(map(Path.exists, later)) else [first]


def require_tests(found: Task) -> list[Path]:
    if not found.tests:
        raise UsageError(
            f'{found.name} lists no "test" scans. Add them to its {INDEX}, or name the files: '
            "predict FILES --checkpoint RUN."
        )
    return found.tests
