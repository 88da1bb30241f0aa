"""The index in memory."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from common.data.names import fold_name
from common.images.reading.contents import Extent
from common.images.reading.survey import Facts

SPLITS = ("train", "val", "test")
GUESSED = "~"  # starts the name of a group that is a guess; any other name is an id
# How the reasons for leaving an image out begin, where the apps act on them.
UNREADABLE = "unreadable"
REPEATS_TRAINING = ("copy of ", "same group as ")

_NO_ID = {"", "-", "-1", "?", "na", "n/a", "nan", "none", "null", "unknown", "anonymous"}


class Row(NamedTuple):
    """A row of index.csv, which is about one image."""

    file: str  # below the data's folder; inside a shard, that is followed by the image's name
    labels: tuple[str, ...]
    split: str
    group: str = ""
    left_out: str = ""  # the reason, for an image that is not used

    @property
    def is_listed(self) -> bool:
        """Whether an app loads the image.

        An image that is left out only because it repeats training data is loaded too, since the app
        decides itself whether to score it.
        """
        return not self.left_out or self.left_out.startswith(REPEATS_TRAINING)


@dataclass(frozen=True)
class Description:
    """What index.json says about the rows as a whole."""

    classes: list[str] = field(default_factory=list)
    empty_classes: list[str] = field(default_factory=list)  # those that never had a row
    is_multi_label: bool = False
    folders: dict[str, str] = field(default_factory=dict)  # below the data's, for each split
    reading: dict[str, Any] = field(default_factory=dict)  # with which the files were surveyed
    hold_out: dict[str, Any] | None = None  # the options that made the split, unless it was given
    label_sources: str = ""  # in a run, a digest of the tables and flags that gave the labels
    notes: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)  # about the data, for doctor


@dataclass(frozen=True)
class Index:
    """A data set's rows, with all that is stored beside them."""

    root: Path  # the data's folder
    rows: list[Row]
    description: Description
    facts: Facts | None = None  # a record for each row; all zero for a file that was not read
    members: Mapping[str, Extent] | None = None  # where the images lie, if in shards
    page: bytes = b""  # index.html

    def splits(self) -> set[str]:
        """Return the splits that have rows which an app takes."""
        return {row.split for row in self.rows if row.is_listed}


def normalise_id(cell: str) -> str:
    """Return one spelling of a group's id, or "" for a cell that says that it is not known."""
    key = fold_name(cell)
    return "" if key in _NO_ID else key


def choose_scored_split(splits: Collection[str], wanted: str) -> str:
    """Return which of the `splits` to evaluate on. Test stands in where there is no val."""
    return "val" if wanted != "test" and "val" in splits else "test"
