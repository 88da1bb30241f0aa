"""WebDataset's shards: tar files in which `KEY.jpg` has its label in `KEY.cls`."""

import json
import posixpath
import tarfile
from dataclasses import dataclass
from pathlib import Path

from common.errors import UsageError
from common.files import is_hidden
from common.images.contents import Contents, Row
from common.images.decoding import EXTENSIONS
from common.images.listing.labels import CLASS_TITLE

_LABEL_SUFFIXES = (".cls", ".class", ".label", ".json", ".txt")  # the first that is there counts
_MAX_LABEL_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class TarMember:
    shard: Path
    name: str
    offset: int
    size: int

    def __str__(self) -> str:
        return f"{self.shard}/{self.name}"

    @property
    def block(self) -> str:
        return self.name

    def read_bytes(self) -> bytes:
        with self.shard.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.size)


def _members(shard: Path) -> dict[str, TarMember]:
    try:
        with tarfile.open(shard, "r:") as archive:
            entries = {posixpath.normpath(e.name): e for e in archive if e.isfile()}
            end = TarMember(shard, "", archive.offset, tarfile.BLOCKSIZE)
    except tarfile.TarError as error:
        raise UsageError(
            f"cannot read {shard}: {error}. A shard is a whole, uncompressed tar file; unpack a "
            "compressed one with gunzip."
        ) from error
    if end.read_bytes() != bytes(end.size):  # tarfile takes a damaged header for the end too
        raise UsageError(f"{shard} is damaged or cut short. Copy or download it again.")
    return {
        name: TarMember(shard, name, entry.offset_data, entry.size)
        for name, entry in entries.items()
        if not any(map(is_hidden, name.split("/")))
    }


def _label_in(member: TarMember) -> str | None:
    if member.size > _MAX_LABEL_BYTES:
        raise UsageError(f"{member} is over the limit of {_MAX_LABEL_BYTES >> 20} MB for a label.")
    try:
        text = member.read_bytes().decode("utf-8-sig").strip()
        value = json.loads(text) if member.name.endswith(".json") else text
    except ValueError as error:
        raise UsageError(f"cannot read the label {member}: {error}.") from error
    if isinstance(value, dict):
        keys = [key for key in value if key == "cls" or CLASS_TITLE.fullmatch(key)]
        value = value.get("label", value[keys[0]] if keys else None)
    return str(value) if isinstance(value, int | str) and value != "" else None


def read(shard: Path) -> Contents:
    """List a shard. An image with no label file has the name of its folder for a label."""
    members, rows, labelled = _members(shard), [], dict[TarMember, TarMember]()
    for name, image in members.items():
        stem, suffix = posixpath.splitext(name)
        if suffix.lower() not in EXTENSIONS:
            continue
        folder, base = posixpath.split(name)
        key = posixpath.join(folder, base.partition(".")[0])  # WebDataset's ends at the first dot
        names = [start + end for start in (stem, key) for end in _LABEL_SUFFIXES]
        label = posixpath.basename(folder) or None
        if file := next(filter(None, map(members.get, names)), None):
            if (first := labelled.setdefault(file, image)) != image:
                raise UsageError(f"{first} and {name} share one label file. Keep one image.")
            label = _label_in(file)
        rows.append(Row(image, name, label))
    return Contents(rows)
