"""A case as files that patches are cut from: its resampled scan and mask, and points in it.

A mask holds a *code* for each voxel: a row of the mask's `table`, which has a column for each
label, the background first, and says whether the voxel is inside that label, outside it, or
unknown.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import RunError
from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging import resampling
from tensorflow_vnet.imaging.label_map import UNKNOWN, LabelMap

_POINTS_PER_LABEL = 1000  # in a case, for patches to centre on
_FILES = ("scan.npy", "mask.npy", "points.npy")


def _sample_points(mask: LabelMap) -> NDArray[np.int32]:
    """Return random voxels of each label to centre patches on, as rows (label, x, y, z).

    The background gets points only if some voxels are unlabelled. There, a patch that is placed
    anywhere might hold nothing to learn from.
    """
    is_unlabelled_code = (mask.table == UNKNOWN).all(1)
    background_box = None
    if mask.count_voxels_by_code()[is_unlabelled_code].any():
        background_box = tuple(slice(0, size) for size in mask.codes.shape)

    random = np.random.default_rng(0)
    rows = [np.zeros((0, 4))]
    # A box is the slices around a label's voxels, or None where no points are to be drawn.
    for label, box in enumerate([background_box, *mask.find_boxes()]):
        if box is None:
            continue
        inside = mask.is_inside(label, box) if label else mask.codes == 0
        if not inside.any():
            continue
        flat_indices = random.choice(np.flatnonzero(inside), _POINTS_PER_LABEL)
        in_box = np.column_stack(np.unravel_index(flat_indices, inside.shape))
        voxels = in_box + np.array([span.start for span in box])
        rows.append(np.column_stack([np.full(_POINTS_PER_LABEL, label), voxels]))
    return np.concatenate(rows).astype(np.int32)


def write_case(
    config: Config, voxels: NDArray[np.float32], spacing: Any, mask: LabelMap, folder: Path
) -> None:
    """Normalise a case, resample it to `config.spacing`, and save it into `folder`.

    `voxels` is the scan as (x, y, z, channel), and `spacing` the size of its voxels in mm.
    """
    scan = resampling.prepare_scan(config, voxels, spacing).astype(np.float16)
    mask = resampling.prepare_mask(mask, scan.shape[:3])
    for name, values in zip(_FILES, (scan, mask.codes, _sample_points(mask)), strict=True):
        np.save(folder / name, np.ascontiguousarray(values))


@contextmanager
def _report_damage(folder: Path) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError, ValueError) as error:
        raise RunError(
            f"the cache was damaged during this run ({error}). Run the command again to go on."
        ) from error


@functools.cache
def read_headers(folder: Path) -> list[dict[str, Any]]:
    """Return the type, the shape and the offset of each of a saved case's arrays.

    Call this before threads open the case. NumPy parses a header with `ast`, which can crash in
    Python 3.11 while another thread parses too, as TensorFlow does when it traces.
    """
    with _report_damage(folder):
        arrays = [np.load(folder / name, mmap_mode="r") for name in _FILES]
    return [
        {"dtype": array.dtype, "shape": array.shape, "offset": array.offset} for array in arrays
    ]


def open_case(folder: Path) -> list[NDArray[Any]]:
    """Return a saved case's scan, mask and points as memory-mapped arrays."""
    headers = zip(_FILES, read_headers(folder), strict=True)
    with _report_damage(folder):
        # Given a Path and not a string, NumPy takes as long again to resolve its links.
        return [np.memmap(str(folder / name), mode="r", **header) for name, header in headers]


def count_empty_patches(
    folders: Sequence[Path], patch: Sequence[int], label_count: int
) -> list[float]:
    """Return for each foreground label how many patches of a case lack it for each that has it.

    That is the mean over the cases with the label, each of which is cut into a grid of patches.
    """
    ratios: list[list[float]] = [[] for _ in range(label_count)]
    for folder in folders:
        _, codes, points = open_case(folder)
        grid = np.ceil(np.divide(codes.shape, patch)).astype(int)
        cells = np.ravel_multi_index((points[:, 1:] // patch).T, grid)
        for label in np.unique(points[:, 0]):
            filled_count = len(np.unique(cells[points[:, 0] == label]))
            ratios[label].append(grid.prod() / filled_count - 1)
    return [float(np.mean(by_case)) if by_case else 0.0 for by_case in ratios[1:]]
