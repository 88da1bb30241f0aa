"""The list of a folder's files, by which a damaged folder is told from a whole one."""

import json
import zlib
from pathlib import Path
from typing import NamedTuple

from common import files, watchdog

_BLOCK_BYTES = 1 << 20


class _File(NamedTuple):
    name: str
    size: int
    modified_ns: int
    checksum: int


def _compute_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def write(folder: Path, inventory: Path) -> int:
    """List a folder's files in the file `inventory`, and return their size in bytes."""
    listed = []
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            status = path.stat()
            name = str(path.relative_to(folder))
            listed.append(_File(name, status.st_size, status.st_mtime_ns, _compute_checksum(path)))
    files.write_text(inventory, json.dumps(listed))
    return sum(file.size for file in listed)


def _is_unchanged(folder: Path, file: _File) -> bool:
    """Return whether a listed file still has its content. It is read only if its time differs."""
    status = (folder / file.name).stat()
    if status.st_size != file.size:
        return False
    if status.st_mtime_ns == file.modified_ns:
        return True
    with watchdog.suspend_timeout():  # it was overwritten, or only copied
        return _compute_checksum(folder / file.name) == file.checksum


def is_whole(folder: Path, inventory: Path) -> bool:
    """Return whether a folder still has every listed file as it was written."""
    try:
        listed = [_File(*row) for row in json.loads(inventory.read_bytes())]
        return all(_is_unchanged(folder, file) for file in listed)
    except (OSError, TypeError, ValueError):
        return False
