"""What the reader of a format finds in one shard, and the digests of such images."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from common.data import digests


@dataclass(frozen=True, init=False, match_args=False)
class Member(Protocol):
    """An image inside a shard. As text, it is the shard's path followed by its name."""

    shard: Path
    name: str  # unique in its shard
    size: int  # in bytes

    def read_bytes(self) -> bytes: ...


ImageFile = Path | Member


@dataclass(frozen=True, slots=True)
class Extent:
    """A member whose bytes lie in one piece, in its shard or in an unpacked `copy` of it."""

    shard: Path
    name: str
    offset: int  # negative if it could not be read
    size: int
    copy: Path | None = None

    def __str__(self) -> str:
        return f"{self.shard}/{self.name}"

    def read_bytes(self) -> bytes:
        if self.offset < 0:
            raise ValueError("its row holds no image, or its row group is damaged")
        with (self.copy or self.shard).open("rb", buffering=0) as file:
            return os.pread(file.fileno(), self.size, self.offset)


class Row(NamedTuple):
    member: Member
    original: str  # the name of the file that was packed, or empty
    label: str | None  # a class's name or its index
    columns: Mapping[str, str] = {}  # what else the shard says of it, by title


class Contents(NamedTuple):
    rows: list[Row]
    classes: Sequence[str] = ()  # where the shard names them, in the order of its indices


def marks_of(root: Path, members: Mapping[str, Member], names: Sequence[str]) -> list[str]:
    """Return each named member's size and digest. They are read in the order of their shards."""

    def mark(item: int) -> str:
        try:
            content = members[stored[item]].read_bytes()
        except (OSError, ValueError):
            return f"0:{digests.UNREADABLE}"
        return f"{len(content)}:{digests.of_bytes(content)}"

    stored = list(filter(set(names).__contains__, members))
    versions = {shard: digests.version_of(shard) for shard in {m.shard for m in members.values()}}
    keys = [(own := versions[members[name].shard]) and f"{own} {name}" for name in stored]
    marks = dict(zip(stored, digests.remembered("hashing", root, keys, mark), strict=True))
    return [marks[name] for name in names]
