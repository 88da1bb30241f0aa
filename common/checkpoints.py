"""Folders of a framework's files, with a manifest of their checksums."""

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
_CHECKSUM = "manifest_sha256"
_NAME = re.compile(r"(\d+)(?:-step-(\d+))?")  # an epoch, and the steps done if it has not ended


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    manifest: Manifest

    @property
    def details(self) -> dict[str, Any]:
        """The manifest without the keys that saving adds."""
        added = ("format_version", "kind", "files", _CHECKSUM)
        return {key: value for key, value in self.manifest.stored.items() if key not in added}

    def file(self, suffix: str) -> Path:
        for name in self.manifest.files:
            if name.endswith(suffix):
                return self.folder / str(name)
        raise DamagedError(f"{self.folder} is damaged: {MANIFEST} lists no {suffix} file.")


def _checksum(manifest: Mapping[str, Any]) -> str:
    rest = {key: value for key, value in manifest.items() if key != _CHECKSUM}
    text = json.dumps(json.loads(json.dumps(rest)), sort_keys=True)  # keys as a reader finds them
    return hashlib.sha256(text.encode()).hexdigest()


def _is_intact(manifest: Mapping[str, Any]) -> bool:
    if _CHECKSUM in manifest:
        return bool(manifest[_CHECKSUM] == _checksum(manifest))
    return upgrade.is_whole_without_checksum(manifest)


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{folder} was written by a newer release. Upgrade to read it.")
        if not all(isinstance(manifest[key], str) for key in ("app", "kind")):
            raise TypeError
        if any({"", ".", ".."} & set(name.split("/")) for name in dict(manifest["files"])):
            raise ValueError
        if not _is_intact(manifest):
            raise DamagedError(f"{folder} is damaged: {MANIFEST} has been changed.")
        return Manifest.read(
            upgrade.upgrade_manifest(manifest, manifest["format_version"]), folder / MANIFEST
        )
    except (
        FileNotFoundError,
        AttributeError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise DamagedError(f"{folder} is damaged: {MANIFEST} is missing or invalid.") from error


@watchdog.suspend_timeout()
def verify(folder: Path, app: str) -> Checkpoint:
    manifest = read_manifest(folder)
    if manifest.app != app:
        raise UsageError(f"{folder} belongs to {manifest.app}. Open it with that app.")
    stored = Checkpoint(folder, manifest)
    for name in manifest.files:
        verify_file(stored, name)
    return stored


def verify_file(stored: Checkpoint, name: str) -> Path:
    path = stored.folder / name
    if not path.is_file() or compute_sha256(path) != stored.manifest.files[name]:
        raise DamagedError(f"{stored.folder} is damaged: {name} is missing or fails its checksum.")
    return path


def open_export(path: Path) -> Checkpoint:
    """Open any app's export, given its folder, its run or one of its files. None is verified."""
    for folder in (path.parent,) if path.is_file() else (path / "export", path):
        if (folder / MANIFEST).exists() and (found := read_manifest(folder)).is_export:
            return Checkpoint(folder, found)
    raise UsageError(f"{path} holds no export. Give a finished run, or use its app's export.")


def list_newest_first(parent: Path) -> list[Path]:
    """Return the folders in `parent` that are named as checkpoints are."""
    names = {path: _NAME.fullmatch(path.name) for path in parent.glob("*") if path.is_dir()}
    places = {path: (int(m[1]), float(m[2] or math.inf)) for path, m in names.items() if m}
    return sorted(places, key=places.__getitem__, reverse=True)


def _checkpoint_folders(run: Path) -> list[Path]:
    groups = (
        list_newest_first(parent) for parent in (run, *sorted(run.glob("*"))) if parent.is_dir()
    )
    return next((g for g in groups if any((f / MANIFEST).exists() for f in g)), [])


def _newest(path: Path) -> Iterator[Checkpoint]:
    folder = path.resolve().parent if path.is_file() else path
    for place in [folder] if (folder / MANIFEST).exists() else _checkpoint_folders(path):
        with suppress(DamagedError):
            yield Checkpoint(place, read_manifest(place))


def find_manifest(path: Path) -> Manifest | None:
    """Return the manifest of a run, a checkpoint or an export, or None. No weights are read."""
    return next((stored.manifest for stored in _newest(path)), None)


def find_file(path: Path, name: str) -> Path | None:
    """Return the newest sound file of that name in a run, a checkpoint or an export."""
    for stored in _newest(path):
        with suppress(DamagedError):
            return verify_file(stored, name)
    return None


def find_latest(run: Path, app: str, warn: Callable[[str], None]) -> Checkpoint | None:
    """Return a run's newest undamaged checkpoint, or None if it never wrote one."""
    folders = _checkpoint_folders(run)
    for folder in folders:
        try:
            return verify(folder, app)
        except DamagedError as error:
            warn(f"{error} Trying the checkpoint before it.")
    if folders:
        raise UsageError(f"every checkpoint in {run} is damaged. Restore one, or start a new run.")
    return None


def find(path: Path, app: str, warn: Callable[[str], None]) -> Checkpoint | None:
    """Open a path that names a run, a checkpoint, an export, or a file in one of the last two."""
    if not path.exists():
        raise UsageError(f"{path} does not exist. Give a run folder or one checkpoint.")
    folder = path.parent if path.is_file() else path
    if (folder / MANIFEST).exists():
        stored = verify(folder, app)
        return stored if path.name in (folder.name, MANIFEST, *stored.manifest.files) else None
    return find_latest(path, app, warn) if path.is_dir() else None


@contextmanager
def staging_folder(staging: Path, what: Path) -> Iterator[Path]:
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir(parents=True)
        with watchdog.suspend_timeout():
            yield staging
    except OSError as error:
        raise UsageError(
            f"cannot write {what}: {error.strerror or error}. Earlier checkpoints are kept. "
            f"{find_remedy(error) or FREE_SPACE}, then run the same command again."
        ) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def seal(staging: Path, kind: str, details: Mapping[str, Any]) -> Manifest:
    files = sorted(path for path in staging.rglob("*") if path.is_file())
    for file in files:
        sync(file)
    checksums = {str(file.relative_to(staging)): compute_sha256(file) for file in files}
    manifest = {"format_version": FORMAT_VERSION, "kind": kind, "files": checksums, **details}
    manifest[_CHECKSUM] = _checksum(manifest)
    write_text(staging / MANIFEST, json.dumps(manifest, indent=2, allow_nan=False) + "\n")
    return Manifest.read(manifest, staging / MANIFEST)


def choose_place_for_damaged(path: Path) -> Path:
    names = (path.with_name(f"{path.name}.damaged-{n}") for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def save(folder: Path, write: Callable[[Path], None], details: Mapping[str, Any]) -> Checkpoint:
    """Write a checkpoint atomically: `write` fills a hidden folder, which is then renamed."""
    with staging_folder(folder.with_name(".partial"), folder) as staging:
        write(staging)
        manifest = seal(staging, "checkpoint", details)
        if folder.exists():  # it was found damaged; someone may want to look at it
            folder.rename(choose_place_for_damaged(folder))
        staging.rename(folder)
        sync(folder.parent)
    return Checkpoint(folder, Manifest.read(manifest.stored, folder / MANIFEST))


def prune(parent: Path, keep: Callable[[int], bool]) -> None:
    """Remove old checkpoints, unless they are kept or hold other files.

    The last two sound ones of whole epochs stay, and so do the last two inside the next epoch.
    """
    epochs = steps = 0
    for folder in list_newest_first(parent):
        is_whole = folder.name.isdecimal()
        if is_whole and epochs < 2:
            epochs += _is_sound(folder)
            continue
        if not epochs and steps < 2:
            steps += _is_sound(folder)
            continue
        if is_whole and keep(int(folder.name)):
            continue
        own = list_saved_files(folder)
        if own and all(path.name in own for path in folder.iterdir()):
            with staging_folder(parent / ".partial", folder) as trash:
                folder.rename(trash / folder.name)


def _is_sound(folder: Path) -> bool:
    try:
        return verify(folder, read_manifest(folder).app).manifest.is_checkpoint
    except DamagedError:
        return False


def list_saved_files(folder: Path, kind: str = "checkpoint") -> set[str]:
    try:
        manifest = read_manifest(folder)
    except DamagedError:
        return set()
    return {MANIFEST, *manifest.files} if manifest.kind == kind else set()
