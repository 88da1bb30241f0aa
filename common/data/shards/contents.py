"""What the reader of a format finds in one shard."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol


@dataclass(frozen=True, init=False, match_args=False)
class Member(Protocol):
    """An image inside a shard. As text, it is the shard's path followed by its name."""

    shard: Path
    name: str  # unique in its shard
    size: int  # in bytes; a mean where only reading would tell

    @property
    def block(self) -> str:
        """Names the part of the shard that is read with it."""

    def read_bytes(self) -> bytes: ...


ImageFile = Path | Member


class Row(NamedTuple):
    member: Member
    original: str  # the name of the file that was packed, or empty
    label: str | None  # a class's name or its index


class Contents(NamedTuple):
    rows: list[Row]
    classes: Sequence[str] = ()  # where the shard names them, in the order of its indices
