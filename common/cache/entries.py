"""Making, checking and reading the cache's entries.

An entry is a folder of derived data. Its *kind* says what it holds, such as "digests", and its
*key* has the values that the content depends on. A process *holds* an entry to keep it from being
evicted, and takes its *turn*, an exclusive lock, to make one.
"""

import atexit
import errno
import hashlib
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from common import files, watchdog
from common.cache import eviction, inventory, locks
from common.errors import UsageError

_CONTENT = "content"  # the one file of an entry of `write`
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_TRIM_AFTER_SHARE = 0.05  # of the bound; a trim looks at every entry, so not each new one starts it
_bytes_since_trim: dict[Path, float] = {}  # for each cache that this process has used


class CacheError(UsageError):
    """The cache cannot be written. Whoever can do without it catches this."""


def _name_entry(kind: str, key: Sequence[object]) -> str:
    """Return the name of an entry's folder: its kind, and a digest of its key."""
    if not re.fullmatch(eviction.KIND, kind):
        raise ValueError(f"a kind is made of small letters and hyphens, unlike {kind!r}")
    digest = hashlib.sha256()
    for part in key:
        digest.update(str(part).encode(errors="backslashreplace") + b"\0")
    return f"{kind}-{digest.hexdigest()[:32]}"


def _open_cache() -> Path:
    """Return the folder of the entries, which is trimmed when this process ends."""
    home = eviction.locate_entries()
    if home not in _bytes_since_trim:
        eviction.read_bound_in_bytes()  # a wrong value is refused now, and not at the end
        _bytes_since_trim[home] = float("inf")  # so that the first new entry starts a trim
        atexit.register(eviction.release_and_trim, home)
    return home


def _trim_if_due(home: Path) -> None:
    """Evict old entries from the cache in `home`, if enough was written since the last time."""
    if _bytes_since_trim.get(home, 0) > _TRIM_AFTER_SHARE * eviction.read_bound_in_bytes():
        _bytes_since_trim[home] = 0
        eviction.trim(home)


def _use_if_whole(folder: Path) -> bool:
    """Return whether an entry exists and is undamaged. If so, mark it as used just now."""
    if not inventory.is_whole(folder, folder / eviction.INVENTORY):
        return False
    with suppress(OSError):
        os.utime(folder)  # the time of its last use
    return True


def _cannot_write(home: Path, error: OSError) -> CacheError:
    """Build the error for a failed write in the cache's folder `home`, with a remedy."""
    is_default = home == eviction.locate_entries()
    remedy = "set REPRISE_CACHE to another folder" if is_default else "choose another folder"
    cause = error.strerror or error
    first_aid = "Free some space" if error.errno in _NO_ROOM else "Check its permissions"
    return CacheError(f"cannot write the cache in {home}: {cause}. {first_aid}, or {remedy}.")


def _make(folder: Path, make: Callable[[Path], object]) -> None:
    """Have `make` fill a hidden folder, which then takes the place of `folder`.

    The files are made private, flushed and listed in an inventory first, so an entry appears whole
    or not at all.
    """
    home = folder.parent
    partial = home / f".{folder.name}.{secrets.token_hex(4)}.partial"
    try:
        home.mkdir(0o700, parents=True, exist_ok=True)
        partial.mkdir(0o700)
    except OSError as error:
        raise _cannot_write(home, error) from error
    try:
        with watchdog.suspend_timeout():
            _trim_if_due(home)
            make(partial)
            for path in partial.rglob("*"):
                path.chmod(0o700 if path.is_dir() else 0o600)
                files.sync(path)
            size = inventory.write(partial, partial / eviction.INVENTORY)
            (partial / eviction.INVENTORY).chmod(0o600)
            eviction.remove(folder)
            partial.rename(folder)
    except OSError as error:
        # NumPy reports a full disk without a code. Other errors are about the data that was read.
        if error.errno in _NO_ROOM or re.search(r"requested and \d+ written", str(error)):
            raise _cannot_write(home, error) from error
        raise
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if home in _bytes_since_trim:
        # A folder that the user chose is not in this table, since it is never trimmed.
        _bytes_since_trim[home] += size


def open_entry(
    kind: str, key: Sequence[object], make: Callable[[Path], object], home: Path | None = None
) -> Path:
    """Return an entry's folder, which is not evicted while this process lives.

    If it is absent or damaged, one process has `make` fill an empty folder, while others wait.
    `key` has every value that affects the content; each is compared by its `str`. `home` is a
    folder that the user chose in place of the cache. Its entries are checked for damage too, but do
    not count towards the cache's size limit.
    """
    home = home or _open_cache()
    folder = home / _name_entry(kind, key)
    locks.get_for_folder(home).hold(folder.name)
    if not _use_if_whole(folder):
        with locks.get_for_folder(home).turn(folder.name):
            if not _use_if_whole(folder):
                _make(folder, make)
    return folder


def hold(folder: Path) -> None:
    """Protect an entry that another process has made from eviction, while this process lives."""
    _open_cache()
    locks.get_for_folder(folder.parent).hold(folder.name)


def read(kind: str, key: Sequence[object]) -> bytes | None:
    """Return what `write` has stored, or None if that is absent or damaged."""
    folder = _open_cache() / _name_entry(kind, key)
    locks.get_for_folder(folder.parent).hold(folder.name)
    with suppress(OSError):
        if _use_if_whole(folder):
            return (folder / _CONTENT).read_bytes()
    return None


def write(kind: str, key: Sequence[object], content: bytes) -> None:
    """Store or replace a value, or do nothing if the cache cannot be written.

    So use it only for values that can be computed again.
    """
    folder = _open_cache() / _name_entry(kind, key)
    locks.get_for_folder(folder.parent).hold(folder.name)
    with suppress(CacheError, OSError), locks.get_for_folder(folder.parent).turn(folder.name):
        _make(folder, lambda partial: (partial / _CONTENT).write_bytes(content))


@contextmanager
def lock_value(kind: str, key: Sequence[object]) -> Iterator[None]:
    """Let one thread of one process at a time `read`, compute and `write` a value."""
    with locks.get_for_folder(_open_cache()).turn(f"update {_name_entry(kind, key)}"):
        yield
