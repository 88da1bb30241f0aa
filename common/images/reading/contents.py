"""Where an image's bytes are: in a file of its own, inside a shard, or in memory."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol


class Member(Protocol):
    """An image that is no file of its own. As text, it is the name that messages give it."""

    @property
    def size(self) -> int: ...

    def read_bytes(self) -> bytes: ...


ImageFile = Path | Member


@dataclass(frozen=True, slots=True)
class Extent:
    """An image whose bytes lie in one piece, in its shard or in an unpacked `copy` of that."""

    shard: Path
    name: str  # unique in its shard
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


@dataclass(frozen=True, slots=True)
class InMemory:
    content: bytes
    name: str

    def __str__(self) -> str:
        return self.name

    @property
    def size(self) -> int:
        return len(self.content)

    def read_bytes(self) -> bytes:
        return self.content
