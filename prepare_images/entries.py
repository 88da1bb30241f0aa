"""What is known of a data set while it is being prepared."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from common.images.index.record import Row
from common.images.reading.contents import Extent

_NO_COLUMNS: Mapping[str, str] = MappingProxyType({})


@dataclass(slots=True)
class Entry:
    """One image, which becomes a row of the index."""

    file: str  # below the data's folder
    name: str  # below its split's folder or, in a shard, the name of the file that was packed
    labels: tuple[str, ...]
    split: str
    columns: Mapping[str, str] = field(default_factory=lambda: _NO_COLUMNS)  # a table's other cells
    group: str = ""
    left_out: str = ""

    def to_row(self) -> Row:
        return Row(self.file, self.labels, self.split, self.group, self.left_out)


class Finding(NamedTuple):
    """Something that the program has understood or guessed, for the user to check."""

    text: str
    override: str = ""  # the flag that decides it otherwise

    def __str__(self) -> str:
        return f"{self.text} (to change that: {self.override})" if self.override else self.text


@dataclass
class Listing:
    """A data set's images and classes, with the findings that the user will be shown."""

    root: Path
    classes: list[str] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    folders: dict[str, str] = field(default_factory=dict)  # below `root`, for each split
    members: dict[str, Extent] | None = None  # where the images lie, if in shards
    is_multi_label: bool = False
    findings: list[Finding] = field(default_factory=list)

    def note(self, text: str, override: str = "") -> None:
        """Add a finding for the user, once. `override` is the flag that would change it."""
        if Finding(text, override) not in self.findings:
            self.findings.append(Finding(text, override))

    def select(self, *splits: str) -> list[Entry]:
        """Return the entries of these splits that are not left out."""
        return [entry for entry in self.entries if entry.split in splits and not entry.left_out]
