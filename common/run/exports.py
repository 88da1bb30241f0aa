"""Writing an export: it is checked first, and replaces nothing but an earlier export."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import checkpoints
from common.checkpoints import MANIFEST
from common.errors import RunError, UsageError
from common.records import DamagedError


def _of_damaged_export(folder: Path, names: list[str]) -> list[Path]:
    """Return an export's files and its manifest, if that is there but cannot be read."""
    files = [folder / name for name in names if (folder / name).exists()]
    try:
        checkpoints.read_manifest(folder)
    except DamagedError:
        return [*files, folder / MANIFEST] if files and (folder / MANIFEST).exists() else []
    return []


def check_folder(folder: Path, names: list[str]) -> None:
    """Refuse a place where an export would replace files that no export wrote."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Export somewhere else.")
    if _of_damaged_export(folder, names):
        return  # `save` moves them aside
    for name in {*names, MANIFEST} - checkpoints.list_saved_files(folder, "export"):
        if (folder / name).exists():
            raise UsageError(f"an export would replace {folder / name}. Export somewhere else.")


def save(folder: Path, write: Callable[[Path], None], details: Mapping[str, Any]) -> None:
    """Write and check in a hidden folder, then replace an earlier export's files and no others."""
    with checkpoints.staging_folder(folder / ".partial", folder) as staging:
        write(staging)
        names = list(checkpoints.seal(staging, "export", details).files)
        aside = checkpoints.choose_place_for_damaged(folder / "export")
        for file in _of_damaged_export(folder, names):
            moved = aside / file.relative_to(folder)
            moved.parent.mkdir(parents=True, exist_ok=True)
            file.rename(moved)
        check_folder(folder, names)
        for name in checkpoints.list_saved_files(folder, "export") - {MANIFEST, *names}:
            (folder / name).unlink(missing_ok=True)
        # The manifest goes first: it claims the names, and its checksums expose a half-done move.
        for name in (MANIFEST, *names):
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(folder / name)


def is_export_of(folder: Path, app: str, weights_sha256: str) -> bool:
    try:
        return checkpoints.verify(folder, app).manifest.weights_sha256 == weights_sha256
    except DamagedError:
        return False


def check_outputs(name: str, logits: Any, expected: NDArray[Any], tolerance: float) -> None:
    """Raise unless an exported file's logits are the network's, within a share of the largest."""
    error = float(np.abs(logits - expected).max())
    if not error <= tolerance * max(1.0, np.abs(expected).max()):
        raise RunError(f"{name} is {error:.2g} from the network, so the export was not kept.")
