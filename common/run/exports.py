"""Writing an export: it is checked first, and replaces nothing but an earlier export."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import checkpoints
from common.checkpoints import MANIFEST, STAGING
from common.errors import RunError, UsageError
from common.records import DamagedError


def _list_damaged_export(folder: Path, names: list[str]) -> list[Path]:
    """Return the files of an export in `folder` if its manifest is damaged, and else [].

    A damaged manifest cannot tell the export's files. So they are taken to be the manifest itself
    and those that exist of `names`, the files that a new export would write.
    """
    files = [folder / name for name in names if (folder / name).exists()]
    if not files or not (folder / MANIFEST).exists():
        return []
    try:
        checkpoints.read_manifest(folder)
    except DamagedError:
        return [*files, folder / MANIFEST]
    return []


def _move_damaged_export_aside(folder: Path, names: list[str]) -> None:
    """Move the files of a damaged export, if there is one, into a subfolder export.damaged-N."""
    aside = checkpoints.choose_place_for_damaged(folder / "export")
    for file in _list_damaged_export(folder, names):
        destination = aside / file.relative_to(folder)
        destination.parent.mkdir(parents=True, exist_ok=True)
        file.rename(destination)


def check_folder(folder: Path, names: list[str]) -> None:
    """Refuse to export files with these `names` into `folder` if that would replace other files.

    Only the files of an earlier export may be replaced.
    """
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file. Export somewhere else.")
    if _list_damaged_export(folder, names):
        return  # `save` moves them aside
    # These are the names to be written that no earlier export's manifest lists.
    for name in {*names, MANIFEST} - checkpoints.list_saved_files(folder, "export"):
        if (folder / name).exists():
            raise UsageError(f"an export would replace {folder / name}. Export somewhere else.")


def save(folder: Path, write: Callable[[Path], None], details: Mapping[str, Any]) -> None:
    """Write an export, whose manifest gets the `details`.

    `write` fills a hidden folder and checks what it wrote. Those files then replace an earlier
    export's. Other files in `folder` stay.
    """
    with checkpoints.open_staging_folder(folder / STAGING, folder) as staging:
        write(staging)
        names = list(checkpoints.seal(staging, "export", details).files)
        _move_damaged_export_aside(folder, names)
        check_folder(folder, names)
        outdated = checkpoints.list_saved_files(folder, "export") - {MANIFEST, *names}
        for name in outdated:
            (folder / name).unlink(missing_ok=True)
        # The manifest goes first: it claims the names, and its checksums expose a half-done move.
        for name in (MANIFEST, *names):
            (folder / name).parent.mkdir(exist_ok=True)
            (staging / name).replace(folder / name)


def is_export_of(folder: Path, app: str, weights_sha256: str) -> bool:
    """Return whether a folder holds an undamaged export of these weights."""
    try:
        return checkpoints.verify(folder, app).manifest.weights_sha256 == weights_sha256
    except DamagedError:
        return False


def check_outputs(name: str, logits: Any, expected: NDArray[Any], tolerance: float) -> None:
    """Raise unless an exported file's logits are close to the `expected` ones of the network.

    `tolerance` is a share of the largest logit, or of 1 if all are smaller.
    """
    error = float(np.abs(logits - expected).max())
    allowed_error = tolerance * max(1.0, np.abs(expected).max())
    if not error <= allowed_error:  # written so that NaN fails too
        raise RunError(f"{name} is {error:.2g} from the network, so the export was not kept.")
