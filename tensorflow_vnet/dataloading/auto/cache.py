"""Cases on disk as a plan prepares them, each in a folder named by all that shaped it."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from common.data import datasets
from common.errors import UsageError
from common.files import cache_folder
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.auto import resampling

_VERSION = 1  # of what is stored here, and of how it is computed
_POINTS = 1000  # of each label in a case, for patches to centre on
_FILES = ("scan.npy", "mask.npy", "points.npy")


def entry(make: Callable[[Path], None], *key: object) -> Path:
    """Return the folder for `key`, which `make` fills if no process has yet."""
    name = hashlib.sha256(json.dumps([_VERSION, *key]).encode()).hexdigest()[:32]

    def fill(folder: Path) -> None:
        folder.mkdir()
        make(folder)

    try:
        return datasets.create_once(cache_folder() / "volumes" / name, fill)
    except OSError as error:
        raise UsageError(
            f"cannot keep prepared cases in {cache_folder()}: {error.strerror or error}. "
            "Free some space, or set REPRISE_CACHE to a larger disk."
        ) from error


def damaged(folder: Path, error: Exception) -> UsageError:
    return UsageError(f"the cache cannot be read ({error}). Remove {folder}, and run this again.")


def _points(mask: NDArray[np.uint8]) -> NDArray[np.int32]:
    """Rows of a label and the x, y and z of one of its voxels."""
    rows, random = [np.zeros((0, 4))], np.random.default_rng(0)
    for label, box in enumerate(ndimage.find_objects(mask), start=1):
        if box is not None:
            own = mask[box] == label
            chosen = np.unravel_index(random.choice(np.flatnonzero(own), _POINTS), own.shape)
            places = [index + side.start for index, side in zip(chosen, box, strict=True)]
            rows.append(np.stack([np.full(_POINTS, label), *places], axis=1))
    return np.concatenate(rows).astype(np.int32)


def write_case(
    config: Config, voxels: NDArray[np.float32], spacing: Any, mask: NDArray[np.uint8], folder: Path
) -> None:
    scan = resampling.prepare_scan(config, voxels, spacing).astype(np.float16)
    mask = resampling.prepare_mask(mask, scan.shape[:3])
    for name, values in zip(_FILES, (scan, mask, _points(mask)), strict=True):
        np.save(folder / name, np.ascontiguousarray(values))


def open_case(folder: Path) -> list[NDArray[Any]]:
    """Map the scan, the mask and the points. Only what is sliced from them is read."""
    try:
        return [np.load(folder / name, mmap_mode="r") for name in _FILES]
    except (EOFError, OSError, ValueError) as error:
        raise damaged(folder, error) from error
