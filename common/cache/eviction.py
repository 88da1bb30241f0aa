"""Keeping the cache within its bound, and emptying it.

Only names that Reprise gives are ever removed. The cache's folder also holds interpreters,
environments and downloads, and REPRISE_CACHE may name a folder with anything else in it.
"""

import math
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from common.cache import locks
from common.errors import UsageError, show
from common.files import locate_cache

KIND = "[a-z][a-z-]*"
INVENTORY = ".inventory.json"
BOUND_VARIABLE = "REPRISE_CACHE_GB"
_DEFAULT_GB = 20
_GB = 2**30
_ENTRY = re.compile(rf"\.?(?P<name>{KIND}-[0-9a-f]{{32}})(?P<unfinished>\.[0-9a-f]{{8}}\.partial)?")
# What earlier releases left, by the folder that it is in.
_HEX16 = "[0-9a-f]{16}"
_EARLIER_ENTRIES = {
    ".": rf"\.?decoded-{_HEX16}(\.lock|\.partial)?",
    "volumes": r"\.?[0-9a-f]{32}(\.lock|\.partial)?|\.in-use",
    "parquet": _HEX16,
    "digests": rf"{_HEX16}\.(json|lock)",
    "index": rf"{_HEX16}(-{_HEX16})*\.(index|ranks|lock)",
    "tensorrt": rf"{_HEX16}-[a-z0-9]+-\d+",
}


class _Entry(NamedTuple):
    path: Path
    name: str  # under which a process holds it
    size: int
    last_used: float
    is_unfinished: bool


def locate_entries() -> Path:
    return locate_cache() / "derived"


def read_bound_in_bytes() -> float:
    """Return the cache's size limit, which the user may set in the environment."""
    try:
        gigabytes = float(os.environ.get(BOUND_VARIABLE) or _DEFAULT_GB)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:  # written so that NaN fails too
        raise UsageError(f"{BOUND_VARIABLE} is a number of gigabytes, such as {_DEFAULT_GB}.")
    return gigabytes * _GB


def remove(path: Path) -> None:
    """Remove a file or a folder, and never what a link points to."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _measure_size(path: Path) -> int:
    if path.is_symlink() or not path.is_dir():
        return path.lstat().st_size
    return sum(map(_measure_size, path.iterdir()))


def _list_children(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:
        return []


def _list_entry_paths(home: Path) -> Iterator[tuple[Path, str, bool]]:
    """Yield each entry's path, its name, and whether it is unfinished.

    Besides the entries in `home`, these are those that earlier releases left in folders beside it.
    """
    for path in _list_children(home):
        if match := _ENTRY.fullmatch(path.name):
            yield path, match["name"], bool(match["unfinished"])
    for folder, pattern in _EARLIER_ENTRIES.items():
        for path in _list_children(home.parent / folder):
            if re.fullmatch(pattern, path.name):
                yield path, path.name, False


def _list_entries(home: Path) -> list[_Entry]:
    """Return the entries in `home` and those of earlier releases, with their sizes and ages."""
    entries = []
    for path, name, is_unfinished in _list_entry_paths(home):
        with suppress(OSError):  # another process has just removed it
            entries.append(
                _Entry(path, name, _measure_size(path), path.lstat().st_mtime, is_unfinished)
            )
    return entries


def _remove_if_unused(home: Path, entry: _Entry) -> bool:
    """Remove an entry unless a live process holds it, and return whether it was removed."""
    with locks.get_for_folder(home).if_unused(entry.name) as is_unused:
        if is_unused:
            with suppress(FileNotFoundError):
                remove(entry.path)
        return is_unused


def trim(home: Path) -> list[str]:
    """Remove the least recently used entries until the rest fit, and return the removed names.

    Unfinished entries, which a killed process left, go first. Next go those that are larger than
    the whole bound. An entry that a live process uses always stays.
    """
    bound = read_bound_in_bytes()
    entries = _list_entries(home)
    # False sorts before True: unfinished entries, then oversized ones, then the oldest.
    entries.sort(key=lambda entry: (not entry.is_unfinished, entry.size <= bound, entry.last_used))
    total = sum(entry.size for entry in entries)
    removed = []
    for entry in entries:
        with suppress(OSError):  # it is another user's, or the cache is read-only
            if (entry.is_unfinished or total > bound) and _remove_if_unused(home, entry):
                total -= entry.size
                removed.append(entry.name)
    return removed


def release_and_trim(home: Path) -> None:
    """Release the entries that this process holds, and trim the cache. This runs at exit.

    If that removes an entry that this process used, tell the user that the bound is too low.
    """
    if not home.is_dir():
        return
    used = set(locks.get_for_folder(home).held)
    locks.get_for_folder(home).release_all()
    if used.intersection(trim(home)):
        bound_gb = read_bound_in_bytes() / _GB
        print(
            f"The cache is bounded at {bound_gb:g} GB, so the next run prepares some "
            f"of this data again. {BOUND_VARIABLE} raises the bound.",
            file=sys.stderr,
        )


def clear() -> None:
    """The clear-cache command: remove every entry that no live process uses."""
    home = locate_entries()
    entries = _list_entries(home)
    removed = [entry for entry in entries if _remove_if_unused(home, entry)]
    megabytes = sum(entry.size for entry in removed) / 2**20
    show(f"Removed {megabytes:,.1f} MB of prepared data from {home.parent}")
    if len(removed) < len(entries):
        raise UsageError(
            f"a run is using {len(entries) - len(removed)} entries of {home}, or its file system "
            "has no locks to tell. Let the run end, or stop it."
        )
    show("Downloads, generated samples and Python environments stay.")
