"""Data sets that a recipe can name, which are made or downloaded once."""

import shutil
import sys
import tarfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from filelock import FileLock, Timeout

from common import watchdog
from common.cache import inventory
from common.errors import UsageError
from common.files import locate_cache

SAMPLE = "sample"  # the name of an app's generated data


class Archive(NamedTuple):
    url: str
    md5: str
    folder: str  # the data's folder inside it


def download(archive: Archive, parent: Path | None = None) -> Path:
    """Return the archive's folder in `parent` or the cache, fetching it on first use."""
    folder = (parent or locate_cache()) / archive.folder
    return create_once(folder, lambda into: _unpack(archive, into))


def create_subset(name: str, archive: Archive, listing: Path, *, divides: bool = False) -> Path:
    """Return the cache's folder `name`, with those files of the archive that `listing` names.

    The file `listing` has one relative path on each line. `divides` says that it also divides the
    files into splits: each path then begins with a folder such as train/, which the archive lacks.
    """

    def copy(into: Path) -> None:
        whole = download(archive)
        for line in listing.read_text(encoding="utf-8").splitlines():
            (into / line).parent.mkdir(parents=True, exist_ok=True)
            name_in_archive = line.partition("/")[2] if divides else line
            shutil.copyfile(whole / name_in_archive, into / line)

    return create_once(locate_cache() / name, copy)


def create_once(folder: Path, make: Callable[[Path], None]) -> Path:
    """Return `folder`, which is first created if it is not there.

    One process calls `make`, which creates and fills the path that it is given, while any others
    wait. The folder appears atomically. In the cache, files that have since been deleted or cut
    short are made again.
    """
    if _is_ready(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_name(f".{folder.name}.lock"))
    while True:  # wait for the lock a second at a time, so that this rank does not seem to hang
        watchdog.heartbeat()
        with suppress(Timeout), lock.acquire(timeout=1), watchdog.suspend_timeout():
            if not _is_ready(folder):
                _create_or_repair(folder, make)
            return folder


def _locate_inventory(folder: Path) -> Path:
    """Return the file that lists what the folder held when it was made."""
    return folder.with_name(f".{folder.name}.inventory.json")


def _is_ready(folder: Path) -> bool:
    """Return whether a folder exists and is undamaged.

    A link, or a folder without an inventory, may be the user's, and is taken as it is.
    """
    if not folder.is_dir():
        return False
    if folder.is_symlink() or not _locate_inventory(folder).exists():
        return True
    return inventory.is_whole(folder, _locate_inventory(folder))


def _create_or_repair(folder: Path, make: Callable[[Path], None]) -> None:
    """Make a fresh copy beside `folder`. It becomes the folder, or mends one that exists."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        make(partial)
        if folder.is_dir():
            _restore_lost_files(folder, partial)
            inventory.write(folder, _locate_inventory(folder))
            return
        # An inventory lists the files, so that later damage is noticed. Only the cache gets one.
        if folder.parent == locate_cache():
            inventory.write(partial, _locate_inventory(folder))
        partial.rename(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _restore_lost_files(folder: Path, fresh: Path) -> None:
    """Move from the `fresh` copy into `folder` each file that is gone or cut short there.

    A file that someone has edited stays.
    """
    for source in list(fresh.rglob("*")):
        target = folder / source.relative_to(fresh)
        if source.is_file() and (not target.exists() or _is_cut_short(target, source)):
            target.parent.mkdir(parents=True, exist_ok=True)
            source.replace(target)


def _is_cut_short(file: Path, whole: Path) -> bool:
    """Return whether `file` holds only the beginning of the file `whole`."""
    is_shorter = file.stat().st_size < whole.stat().st_size
    return is_shorter and whole.read_bytes().startswith(file.read_bytes())


def _fetch(archive: Archive) -> Path:
    """Return the archive's file in the cache, with its checksum verified. Download it if absent."""
    import pooch  # slow to import, and rarely needed

    file = locate_cache() / archive.url.rpartition("/")[2]
    if file.exists():  # someone may have put it there, so it is never replaced
        if pooch.file_hash(file, "md5") != archive.md5:
            raise UsageError(f"{file} fails its checksum. Remove it, or replace it: {archive.url}")
        return file
    logger = pooch.get_logger()
    level = logger.level
    logger.setLevel("WARNING")
    print(f"Downloading {archive.url}", file=sys.stderr)
    try:
        checksum = f"md5:{archive.md5}"
        pooch.retrieve(
            archive.url, checksum, file.name, file.parent, progressbar=sys.stderr.isatty()
        )
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if isinstance(error, ValueError) else str(error)[-200:]
        raise UsageError(
            f"cannot download {archive.url} ({cause}). Save that file as {file}, or give --data."
        ) from error
    finally:
        logger.setLevel(level)
    return file


def _unpack(archive: Archive, into: Path) -> None:
    """Extract the archive's folder of data. Only plain files are written, so no link leads out."""
    file = _fetch(archive)
    with tarfile.open(file) as tar:
        for member in tar:
            name = PurePosixPath(member.name)
            if name.is_absolute() or ".." in name.parts:
                raise UsageError(f"{file} has a member outside its folder: {name}. Give --data.")
            is_data = member.isfile() and name.is_relative_to(archive.folder)
            content = tar.extractfile(member) if is_data else None
            if content:
                path = into / name.relative_to(archive.folder)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content.read())
