"""What the reader of a format finds in one shard, and the fingerprints of such images."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from common import watchdog
from common.data import fingerprints
from common.data.fingerprints import Fingerprints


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


@watchdog.busy()
def fingerprints_of(members: Mapping[str, Member], names: Sequence[str]) -> Fingerprints:
    wanted = set(names)
    stored = {name: member for name, member in members.items() if name in wanted}  # in their order
    is_read = fingerprints.sample(
        [m.block for m in stored.values()], [m.size for m in stored.values()]
    )
    marks = {
        name: mark_of(member) if read else f"{member.size}:"
        for (name, member), read in zip(stored.items(), is_read, strict=True)
    }
    return Fingerprints([marks[name] for name in names], [0] * len(names))


def mark_of(file: ImageFile) -> str:
    if isinstance(file, Path):
        return f"{file.stat().st_size}:{fingerprints.hash_file(file)}"
    try:
        content = file.read_bytes()
    except (OSError, ValueError):
        return "0:unreadable"
    return f"{len(content)}:{hashlib.sha256(content).hexdigest()[:16]}"
