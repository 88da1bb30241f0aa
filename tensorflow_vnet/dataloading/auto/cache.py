"""Cases on disk as a plan prepares them, each in a folder named by all that shaped it.

They are copies of people's scans, so only their owner can read them, and the oldest are removed.
"""

import atexit
import fcntl
import functools
import hashlib
import json
import os
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.data import datasets
from common.errors import UsageError, show
from common.files import cache_folder, private_cache
from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging import resampling
from tensorflow_vnet.imaging.label_map import UNKNOWN, LabelMap

_VERSION = 4  # of what is stored here, and of how it is computed
_POINTS = 1000  # of each label in a case, for patches to centre on
_FILES = ("scan.npy", "mask.npy", "points.npy")
_FIRST_USE = threading.Lock()
_LIMIT, _DEFAULT_GB = "REPRISE_CACHE_GB", 20


def _trim(folder: Path, limit: float) -> None:
    """Remove the entries that were used longest ago, until the rest fit."""
    entries = [path for path in folder.iterdir() if path.is_dir()]
    for path in sorted(entries, key=lambda path: -path.stat().st_mtime):
        limit -= sum(file.stat().st_size for file in path.iterdir())
        if limit < 0 or path.name.startswith("."):
            shutil.rmtree(path)
    for lock in folder.glob(".*.lock"):
        lock.unlink()


def _trim_if_alone(folder: Path, lock: int, limit: float) -> bool:
    with suppress(OSError):  # another run is using the cache, and trims it when it ends
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        _trim(folder, limit)
        return True
    return False


def _lock(folder: Path) -> int:
    return os.open(folder / ".in-use", os.O_RDWR | os.O_CREAT, 0o600)


@functools.cache
def _hold(folder: Path) -> None:
    """Keep other processes from removing entries until this one ends, and trim the cache then."""
    try:
        limit, lock = float(os.environ.get(_LIMIT) or _DEFAULT_GB) * 2**30, _lock(folder)
    except ValueError:
        raise UsageError(f"{_LIMIT} is a number of gigabytes, such as {_DEFAULT_GB}.") from None
    _trim_if_alone(folder, lock, limit)
    with suppress(OSError):  # a file system without locks is never trimmed
        fcntl.flock(lock, fcntl.LOCK_SH)
    atexit.register(_trim_if_alone, folder, lock, limit)


def clear() -> None:
    folder = private_cache("volumes")
    with os.fdopen(_lock(folder)) as lock:
        if not _trim_if_alone(folder, lock.fileno(), -1):
            raise UsageError(f"a run is using {folder}. Let it end, or stop it.")
    shutil.rmtree(private_cache("digests"))
    show(f"Removed all prepared scans and digests from {cache_folder()}")


def entry(make: Callable[[Path], None], *key: object) -> Path:
    """Return the folder for `key`, which `make` fills if no process has yet."""
    name = hashlib.sha256(json.dumps([_VERSION, *key]).encode()).hexdigest()[:32]

    def fill(folder: Path) -> None:
        folder.mkdir(0o700)
        make(folder)
        for file in folder.iterdir():
            file.chmod(0o600)

    try:
        with _FIRST_USE:
            _hold(home := private_cache("volumes"))
        os.utime(folder := datasets.create_once(home / name, fill))
        return folder
    except OSError as error:
        raise UsageError(
            f"cannot keep prepared cases in {cache_folder()}: {error.strerror or error}. "
            "Free some space, or set REPRISE_CACHE to a larger disk."
        ) from error


def damaged(folder: Path, error: Exception) -> UsageError:
    return UsageError(f"the cache cannot be read ({error}). Remove {folder}, and run this again.")


def _points(mask: LabelMap) -> NDArray[np.int32]:
    """Rows of a label and the x, y and z of one of its voxels.

    The background has points only if some voxels are unlabelled, since a patch of those is wasted.
    """
    rows, random = [np.zeros((0, 4))], np.random.default_rng(0)
    is_sparse = mask.counts()[(mask.table == UNKNOWN).all(1)].any()
    whole = tuple(slice(0, side) for side in mask.codes.shape) if is_sparse else None
    for label, box in enumerate([whole, *mask.boxes()]):
        if box is not None and (own := mask.inside(label, box) if label else mask.codes == 0).any():
            chosen = np.unravel_index(random.choice(np.flatnonzero(own), _POINTS), own.shape)
            places = [index + side.start for index, side in zip(chosen, box, strict=True)]
            rows.append(np.stack([np.full(_POINTS, label), *places], axis=1))
    return np.concatenate(rows).astype(np.int32)


def write_case(
    config: Config, voxels: NDArray[np.float32], spacing: Any, mask: LabelMap, folder: Path
) -> None:
    scan = resampling.prepare_scan(config, voxels, spacing).astype(np.float16)
    mask = resampling.prepare_mask(mask, scan.shape[:3])
    for name, values in zip(_FILES, (scan, mask.codes, _points(mask)), strict=True):
        np.save(folder / name, np.ascontiguousarray(values))


def open_case(folder: Path) -> list[NDArray[Any]]:
    """Map the scan, the mask and the points. Only what is sliced from them is read."""
    try:
        return [np.load(folder / name, mmap_mode="r") for name in _FILES]
    except (EOFError, OSError, ValueError) as error:
        raise damaged(folder, error) from error
