"""Checkpoints and exports: folders of a framework's files, with a manifest of their checksums.

A checkpoint's folder is named after its epoch, such as `3`. One that was saved inside an epoch also
names the steps that are done, such as `4-step-250`. A folder appears whole or not at all.
"""

import hashlib
import itertools
import json
import math
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import upgrade, watchdog
from common.errors import FREE_SPACE, UsageError, find_remedy
from common.files import compute_sha256, sync, write_text
from common.manifests import Manifest
from common.records import DamagedError
from common.upgrade import FORMAT_VERSION

MANIFEST = "manifest.json"
STAGING = ".partial"  # the hidden folder in which files are written before they get their place
_CHECKSUM_KEY = "manifest_sha256"
_FOLDER_NAME = re.compile(r"(?P<epoch>\d+)(?:-step-(?P<step>\d+))?")
_NEWEST_TO_KEEP = 2  # so that one is left if the newest is damaged
# What reading a manifest raises if the file is absent, is no JSON, or has another structure.
_READING_ERRORS = (
    FileNotFoundError,
    AttributeError,
    LookupError,
    RecursionError,
    TypeError,
    ValueError,
)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint or an export on disk."""

    folder: Path
    manifest: Manifest

    @property
    def details(self) -> dict[str, Any]:
        """The manifest's keys, without those that `seal` adds."""
        added = ("format_version", "kind", "files", _CHECKSUM_KEY)
        return {key: value for key, value in self.manifest.stored.items() if key not in added}

    def file(self, suffix: str) -> Path:
        """Return the first of its files whose name has that ending."""
        for name in self.manifest.files:
            if name.endswith(suffix):
                return self.folder / name
        raise DamagedError(f"{self.folder} is damaged: {MANIFEST} lists no {suffix} file.")


def _compute_checksum(stored: Mapping[str, Any]) -> str:
    """Return the digest of a manifest's content, whatever its order and layout."""
    content = {key: value for key, value in stored.items() if key != _CHECKSUM_KEY}
    as_read = json.loads(json.dumps(content))  # this makes all keys text, which changes their order
    return hashlib.sha256(json.dumps(as_read, sort_keys=True).encode()).hexdigest()


def _is_intact(stored: Mapping[str, Any]) -> bool:
    """Return whether a manifest's content matches its checksum.

    Release 0.1 wrote no checksum. Its manifests count as intact if they lack no key.
    """
    if _CHECKSUM_KEY in stored:
        return bool(stored[_CHECKSUM_KEY] == _compute_checksum(stored))
    return upgrade.is_whole_without_checksum(stored)


def _is_inside_folder(name: str) -> bool:
    """Return whether a file's name is a plain relative path, which cannot lead elsewhere."""
    return all(part not in ("", ".", "..") for part in name.split("/"))


def read_manifest(folder: Path) -> Manifest:
    """Return a folder's manifest in today's format. The files that it lists are not verified."""
    invalid = f"{folder} is damaged: {MANIFEST} is missing or invalid."
    try:
        stored = json.loads((folder / MANIFEST).read_bytes())
        version = stored["format_version"]
        if version > FORMAT_VERSION:
            raise UsageError(f"{folder} was written by a newer release. Upgrade to read it.")
        if not isinstance(stored["app"], str) or not isinstance(stored["kind"], str):
            raise DamagedError(invalid)
        if not all(_is_inside_folder(name) for name in stored["files"]):
            raise DamagedError(invalid)
        if not _is_intact(stored):
            raise DamagedError(f"{folder} is damaged: {MANIFEST} has been changed.")
        return Manifest.read(upgrade.upgrade_manifest(stored, version), folder / MANIFEST)
    except _READING_ERRORS as error:
        raise DamagedError(invalid) from error


@watchdog.suspend_timeout()
def verify(folder: Path, app: str) -> Checkpoint:
    """Open a checkpoint or an export of this app, and check each file against its checksum."""
    manifest = read_manifest(folder)
    if manifest.app != app:
        raise UsageError(f"{folder} belongs to {manifest.app}. Open it with that app.")
    checkpoint = Checkpoint(folder, manifest)
    for name in manifest.files:
        verify_file(checkpoint, name)
    return checkpoint


def verify_file(checkpoint: Checkpoint, name: str) -> Path:
    """Return the path of a checkpoint's file. Raise DamagedError if it fails its checksum."""
    path = checkpoint.folder / name
    if not path.is_file() or compute_sha256(path) != checkpoint.manifest.files[name]:
        raise DamagedError(
            f"{checkpoint.folder} is damaged: {name} is missing or fails its checksum."
        )
    return path


def open_export(path: Path) -> Checkpoint:
    """Open any app's export, given its folder, its run or one of its files.

    The files are not checked against their checksums.
    """
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give a finished run, or its export.")
    candidates = [path.parent] if path.is_file() else [path / "export", path]
    for folder in candidates:
        if not (folder / MANIFEST).exists():
            continue
        manifest = read_manifest(folder)
        if manifest.is_export:
            return Checkpoint(folder, manifest)
    raise UsageError(f"{path} holds no export. Give a finished run, or use its app's export.")


def list_newest_first(parent: Path) -> list[Path]:
    """Return the folders in `parent` that are named as checkpoints are, the newest first."""
    positions: dict[Path, tuple[int, float]] = {}
    for path in parent.glob("*"):
        match = _FOLDER_NAME.fullmatch(path.name)
        if match and path.is_dir():
            # The end of an epoch comes after each of its steps.
            step = int(match["step"]) if match["step"] else math.inf
            positions[path] = (int(match["epoch"]), step)
    return sorted(positions, key=lambda path: positions[path], reverse=True)


def _list_checkpoints_of_run(run: Path) -> list[Path]:
    """Return a run's checkpoints, the newest first. They lie in the run or in one subfolder."""
    for parent in (run, *sorted(run.glob("*"))):
        if not parent.is_dir():
            continue
        folders = list_newest_first(parent)
        if any((folder / MANIFEST).exists() for folder in folders):
            return folders
    return []


def _open_newest_first(path: Path) -> Iterator[Checkpoint]:
    """Yield the checkpoint or export at `path` or, if that is a run, each of its checkpoints.

    Their files are not verified. A folder whose manifest is damaged is passed over.
    """
    named_folder = path.resolve().parent if path.is_file() else path
    has_manifest = (named_folder / MANIFEST).exists()
    folders = [named_folder] if has_manifest else _list_checkpoints_of_run(path)
    for folder in folders:
        with suppress(DamagedError):
            yield Checkpoint(folder, read_manifest(folder))


def find_manifest(path: Path) -> Manifest | None:
    """Return the manifest of a checkpoint, an export or a run's newest checkpoint, or None.

    No weights are read.
    """
    newest = next(_open_newest_first(path), None)
    return newest.manifest if newest else None


def find_file(path: Path, name: str) -> Path | None:
    """Return the newest undamaged file of that name in a run, a checkpoint or an export."""
    for checkpoint in _open_newest_first(path):
        with suppress(DamagedError):
            return verify_file(checkpoint, name)
    return None


def find_latest(run: Path, app: str, warn: Callable[[str], None]) -> Checkpoint | None:
    """Return a run's newest undamaged checkpoint, or None if it never wrote one.

    `app` names the app that must have written it. `warn` gets a message for each damaged checkpoint
    that is passed over.
    """
    folders = _list_checkpoints_of_run(run)
    for folder in folders:
        try:
            return verify(folder, app)
        except DamagedError as error:
            warn(f"{error} Trying the checkpoint before it.")
    if folders:
        raise UsageError(f"every checkpoint in {run} is damaged. Restore one, or start a new run.")
    return None


def require_existing(path: Path) -> None:
    """Refuse a path to weights that leads nowhere. TensorFlow names its files by their prefix."""
    if not (path.exists() or Path(f"{path}.index").exists()):
        raise UsageError(f"{path} does not exist. Give a run folder or one checkpoint.")


def find(path: Path, app: str, warn: Callable[[str], None]) -> Checkpoint | None:
    """Open and verify the checkpoint or export that a path names.

    The path may be its folder, one of its files, or a run, which stands for its newest undamaged
    checkpoint. Return None for any other path, which may hold weights from elsewhere. `warn` gets a
    message for each damaged checkpoint that is passed over.
    """
    require_existing(path)
    folder = path.parent if path.is_file() else path
    if (folder / MANIFEST).exists():
        checkpoint = verify(folder, app)
        # Any other file in that folder was put there later, and is no part of the checkpoint.
        is_part_of_it = path.name in (folder.name, MANIFEST, *checkpoint.manifest.files)
        return checkpoint if is_part_of_it else None
    if path.is_dir():
        return find_latest(path, app, warn)
    return None


@contextmanager
def open_staging_folder(staging: Path, destination: Path) -> Iterator[Path]:
    """Make an empty folder for the block, and delete it afterwards.

    A failure to write, such as on a full disk, becomes an error that names the `destination`.
    """
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        with watchdog.suspend_timeout():
            yield staging
    except OSError as error:
        raise UsageError(
            f"cannot write {destination}: {error.strerror or error}. Earlier checkpoints are kept. "
            f"{find_remedy(error) or FREE_SPACE}, then run the same command again."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def seal(staging: Path, kind: str, details: Mapping[str, Any]) -> Manifest:
    """Flush a folder's files to disk, and write its manifest: their checksums and the `details`.

    `kind` is "checkpoint" or "export".
    """
    files = sorted(path for path in staging.rglob("*") if path.is_file())
    for file in files:
        sync(file)
    checksums = {str(file.relative_to(staging)): compute_sha256(file) for file in files}
    stored = {"format_version": FORMAT_VERSION, "kind": kind, "files": checksums, **details}
    stored[_CHECKSUM_KEY] = _compute_checksum(stored)
    write_text(staging / MANIFEST, json.dumps(stored, indent=2, allow_nan=False) + "\n")
    return Manifest.read(stored, staging / MANIFEST)


def choose_place_for_damaged(path: Path) -> Path:
    """Return the first of PATH.damaged-1, PATH.damaged-2 and so on that does not exist."""
    candidates = (path.with_name(f"{path.name}.damaged-{number}") for number in itertools.count(1))
    return next(candidate for candidate in candidates if not candidate.exists())


def save(folder: Path, write: Callable[[Path], None], details: Mapping[str, Any]) -> Checkpoint:
    """Write a checkpoint atomically: `write` fills a hidden folder, which is then renamed."""
    with open_staging_folder(folder.with_name(STAGING), folder) as staging:
        write(staging)
        manifest = seal(staging, "checkpoint", details)
        if folder.exists():  # it was found damaged; someone may want to look at it
            folder.rename(choose_place_for_damaged(folder))
        staging.rename(folder)
        sync(folder.parent)
    return Checkpoint(folder, Manifest.read(manifest.stored, folder / MANIFEST))


def prune(parent: Path, keep: Callable[[int], bool]) -> None:
    """Delete the old checkpoints in `parent`, except those of the epochs that `keep` accepts.

    The two newest undamaged checkpoints of whole epochs always stay. So do the two newest that were
    saved inside an epoch, as long as no checkpoint of a whole epoch is newer.
    """
    whole_epochs_kept = 0
    partial_epochs_kept = 0
    for folder in list_newest_first(parent):
        is_whole_epoch = folder.name.isdecimal()
        if is_whole_epoch and whole_epochs_kept < _NEWEST_TO_KEEP:
            if _is_undamaged_checkpoint(folder):
                whole_epochs_kept += 1
        elif whole_epochs_kept == 0 and partial_epochs_kept < _NEWEST_TO_KEEP:
            if _is_undamaged_checkpoint(folder):
                partial_epochs_kept += 1
        elif not is_whole_epoch or not keep(int(folder.name)):
            _delete_checkpoint(folder)


def _delete_checkpoint(folder: Path) -> None:
    """Delete a checkpoint, unless its folder holds anything that was not saved with it."""
    saved_files = list_saved_files(folder)
    if saved_files and all(path.name in saved_files for path in folder.iterdir()):
        # It is moved first, so that a crash leaves no half of a checkpoint.
        with open_staging_folder(folder.with_name(STAGING), folder) as trash:
            folder.rename(trash / folder.name)


def _is_undamaged_checkpoint(folder: Path) -> bool:
    try:
        return verify(folder, read_manifest(folder).app).manifest.is_checkpoint
    except DamagedError:
        return False


def list_saved_files(folder: Path, kind: str = "checkpoint") -> set[str]:
    """Return the names of a folder's manifest and of the files that it lists.

    The set is empty if the manifest is missing, damaged or of another `kind`.
    """
    try:
        manifest = read_manifest(folder)
    except DamagedError:
        return set()
    return {MANIFEST, *manifest.files} if manifest.kind == kind else set()
