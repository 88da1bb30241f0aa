"""A case as files that patches are cut from: its resampled scan and mask, and points in it."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import RunError
from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging import resampling
from tensorflow_vnet.imaging.label_map import UNKNOWN, LabelMap

_POINTS = 1000  # of each label in a case, for patches to centre on
_FILES = ("scan.npy", "mask.npy", "points.npy")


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
        raise RunError(
            f"the cache was damaged during this run ({error}). Run the command again to go on."
        ) from error
