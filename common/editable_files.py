"""Files that a user may edit, such as tables and masks. Only an untouched one is ever replaced.

Each folder has a hidden list with a digest of every file that was written there. A digest is added
before its file appears, so after a kill at any moment the file is still known as untouched.
"""

import hashlib
import itertools
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from common import files, watchdog
from common.errors import UsageError

DIGESTS = ".reprise-written"
_NAMES_SHOWN = 3


def _digest(path: Path, content_sha256: str) -> bytes:
    """Return one digest of name and content, so that the list itself names no patient."""
    return hashlib.sha256(os.fsencode(f"{path.name}/{content_sha256}")).hexdigest().encode()


def _read_digests(folder: Path) -> bytes:
    try:
        return (folder / DIGESTS).read_bytes()
    except OSError:  # then nothing in the folder counts as untouched
        return b""


def _add_digest(path: Path, content_sha256: str) -> None:
    """Note in the folder's hidden list that `path` is being written with this content."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with (path.parent / DIGESTS).open("ab") as file:
        file.write(b"\n" + _digest(path, content_sha256))  # the last line may have been cut short
        file.flush()
        os.fsync(file.fileno())


def find_edited(paths: Iterable[Path]) -> list[Path]:
    """Return the paths that exist and hold anything but what `write` put there."""
    existing: dict[Path, list[Path]] = defaultdict(list)
    for path in paths:
        if os.path.lexists(path):
            existing[path.parent].append(path)
    edited = []
    for folder, members in existing.items():
        digests = _read_digests(folder)
        # `in` works on both. For a single file, searching the bytes is quicker than building a set.
        written = digests if len(members) == 1 else set(digests.split())
        for path in members:
            if not path.is_file() or _digest(path, files.compute_sha256(path)) not in written:
                edited.append(path)
    return edited


def _build_refusal(edited: list[Path], flag: str) -> UsageError:
    """Return the error for files that must not be replaced. `flag` is what chose their place."""
    names = ", ".join(map(str, edited[:_NAMES_SHOWN]))
    if len(edited) > _NAMES_SHOWN:
        names += f" and {len(edited) - _NAMES_SHOWN} more files"
    if len(edited) == 1:
        return UsageError(
            f"{names} may hold your work: it was edited, or was written by another program or an "
            f"earlier release. Move or delete it, or choose another {flag}."
        )
    return UsageError(
        f"{names} may hold your work: they were edited, or were written by another program or an "
        f"earlier release. Move or delete them, or choose another {flag}."
    )


def check(paths: Iterable[Path], flag: str = "--out") -> None:
    """Raise now if `write` would later refuse any of these files, so that no work is wasted.

    Nothing is created. `flag` is the option that chose their place, for the message.
    """
    paths = list(paths)
    one_path_by_folder = {path.parent: path for path in paths}
    for path in one_path_by_folder.values():
        files.require_writable(path, flag)
        digests = path.parent / DIGESTS
        if digests.exists() and not os.access(digests, os.W_OK):
            raise UsageError(f"cannot write {digests}: Permission denied. Choose another {flag}.")
    with watchdog.suspend_timeout():
        edited = find_edited(paths)
    if edited:
        raise _build_refusal(edited, flag)


def _try_to_write(path: Path, content: bytes) -> bool:
    """Write a file unless that would lose an edit, and return whether it now has the content."""
    content_sha256 = hashlib.sha256(content).hexdigest()
    is_edited = bool(find_edited([path]))
    is_same = path.is_file() and files.compute_sha256(path) == content_sha256
    if is_edited and not is_same:
        return False
    if is_edited or not is_same:  # the list may not know this content yet
        _add_digest(path, content_sha256)
    if not is_same:
        files.write_bytes(path, content)
    return True


def write(path: Path, content: bytes, flag: str = "--out") -> None:
    """Write a file atomically, or refuse if that would replace an edited one.

    `flag` is the option that chose the file's place, for the message.
    """
    if not _try_to_write(path, content):
        raise _build_refusal([path], flag)


def _propose_names_beside(path: Path, label: str = "") -> Iterator[Path]:
    """Yield `path` with `label` added to its stem, and then with -2, -3 and so on after that.

    For a.csv and the label "-earlier", these are a-earlier.csv, a-earlier-2.csv and so on.
    """
    stem, dot, suffixes = path.name.partition(".")
    yield path.with_name(f"{stem}{label}{dot}{suffixes}")
    for number in itertools.count(2):
        yield path.with_name(f"{stem}{label}-{number}{dot}{suffixes}")


def write_or_divert(path: Path, content: bytes) -> Path:
    """Write a file, or NAME-2 beside it if it was edited. Return the path that was written.

    This is for the end of long work, which a refusal would lose.
    """
    places = _propose_names_beside(path)  # endless, and `path` itself comes first
    written = next(places)
    while not _try_to_write(written, content):
        written = next(places)
    if written != path:
        watchdog.warn([f"{path} may hold your work, so the new one is {written.name}."])
    return written


def write_keeping_edits(path: Path, content: bytes) -> None:
    """Write a file under exactly this name. If it was edited, first copy it to NAME-earlier.

    This is for files that programs look for by their name.
    """
    if _try_to_write(path, content):
        return
    aside = next(
        place for place in _propose_names_beside(path, "-earlier") if not os.path.lexists(place)
    )
    files.write_bytes(aside, path.read_bytes())  # a copy, so that a kill leaves `path` in place
    _add_digest(path, hashlib.sha256(content).hexdigest())
    files.write_bytes(path, content)
    watchdog.warn([f"{path} may have held your work, which is now in {aside.name}."])
