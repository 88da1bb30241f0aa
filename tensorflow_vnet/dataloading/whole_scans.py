"""Cases held whole on the network's grid, and their training batches.

The *grid* is the network's input shape. A mask holds a *code* for each voxel: a row of the mask's
`table`, which has a column for each label, the background first, and says whether the voxel is
inside that label, outside it, or unknown.
"""

import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import machine, watchdog
from common.data import order
from common.errors import UsageError
from common.files import locate_cache
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.cases import Batch, map_cases, read_case
from tensorflow_vnet.dataloading.targets import Targets
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.imaging import grid
from tensorflow_vnet.imaging.files import profiles
from tensorflow_vnet.imaging.files.profiles import Profile
from tensorflow_vnet.imaging.files.volumes import BadFileError, skip_or_raise
from tensorflow_vnet.imaging.label_map import PackedMap

_MAX_MEMORY_SHARE = 1 / 16  # a larger array goes into a file
_WRITE_BYTES = 16 << 20  # at once


@dataclass(frozen=True)
class Cases:
    """The cases of a split, all fitted to the network's input shape."""

    cases: list[Case]
    scans: NDArray[np.float32]  # case, x, y, z, channel
    masks: NDArray[Any]  # their codes
    original_masks: list[PackedMap]  # on their scans' grids
    profiles: list[Profile]
    targets: Targets
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.cases)

    @cached_property
    def presence(self) -> list[list[int]]:
        """For each case, whether each label is inside its mask, absent or not drawn."""
        return [mask.unpack().find_presence() for mask in self.original_masks]


def _allocate(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    """Allocate an array in memory or, if it is large, in a temporary file."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < machine.read_memory_bytes() * _MAX_MEMORY_SHARE:
        return np.zeros(shape, dtype)
    locate_cache().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=locate_cache(), buffering=0) as file:
        try:
            _reserve(file, size)
        except OSError as error:
            raise UsageError(
                f"cannot keep {size / 2**30:.1f} GB of cases in {locate_cache()}: "
                f"{error.strerror}. Free some space, or set REPRISE_CACHE to a larger disk."
            ) from error
        return np.memmap(file, dtype, "r+", shape=shape)


@watchdog.suspend_timeout()
def _reserve(file: Any, size: int) -> None:
    """Give a file `size` bytes on the disk now.

    A memory-mapped file that finds the disk full later would end the process with a bus error.
    """
    if sys.platform == "linux":
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        while file.tell() < size:
            file.write(bytes(min(_WRITE_BYTES, size - file.tell())))


def load_splits(
    config: Config,
    task: Task,
    splits: Sequence[Sequence[Case]],
    info: Callable[[str], None],
    *,
    show_progress: bool = False,
) -> list[Cases]:
    """Read every case now, so that a bad one stops the run before it starts.

    The result has an entry for each of `splits`. `info` prints a line for each skipped case.
    """
    loaded = [_load(config, task, chosen, info, show_progress=show_progress) for chosen in splits]
    shapes: dict[str, grid.Shape] = {}
    for split in loaded:
        for case, mask in zip(split.cases, split.original_masks, strict=True):
            shapes[case.name] = mask.shape
    grid.check_fit(config, shapes)
    return loaded


class _LoadedCase(NamedTuple):
    original_mask: PackedMap
    profile: Profile
    on_grid: Batch | None  # its scan and its mask; None if it is too large for the grid


def _load_case(config: Config, task: Task, case: Case) -> _LoadedCase:
    """Read a case, and fit its scan and its mask to the grid unless it is too large."""
    scan, mask = read_case(task, case)
    on_grid = None
    if grid.fits(config, scan.shape):
        scan_on_grid = grid.fit_scan_to_grid(config, scan.voxels, task.modalities)
        on_grid = (scan_on_grid, grid.fit_mask_to_grid(config, mask.codes))
    return _LoadedCase(mask.pack(), profiles.measure_scan(scan), on_grid)


def _load(
    config: Config,
    task: Task,
    chosen: Sequence[Case],
    info: Callable[[str], None],
    *,
    show_progress: bool,
) -> Cases:
    """Load one split. A case that is too large stays blank, so that one error can name all such."""
    shape = (len(chosen), *config.input_shape)
    scans = _allocate((*shape, len(task.modalities)), np.float32)
    masks = _allocate(shape, np.uint16)
    usable: list[Case] = []
    original_masks = []
    case_profiles = []
    results = map_cases(partial(_load_case, config, task), chosen, show_progress=show_progress)
    for case, result in zip(chosen, results, strict=True):
        if isinstance(result, BadFileError):
            skip_or_raise(config, result, info)
            continue
        if result.on_grid:
            item = len(usable)
            scans[item], masks[item] = result.on_grid
        usable.append(case)
        original_masks.append(result.original_mask)
        case_profiles.append(result.profile)
    if chosen and not usable:
        raise UsageError(f"none of {len(chosen)} cases can be used. The doctor command says why.")
    return Cases(
        cases=usable,
        scans=scans[: len(usable)],
        masks=masks[: len(usable)],
        original_masks=original_masks,
        profiles=case_profiles,
        targets=Targets(task.labels, [mask.table for mask in original_masks]),
        skipped=len(chosen) - len(usable),
    )


def load_training_batches(
    config: Config, cases: Cases, epoch: int, rank: int, world: int, first: int = 0
) -> Iterator[Batch]:
    """Yield one rank's batches of an epoch from its step `first` on, with random flips.

    `world` is the number of ranks.
    """
    flippable_axes = config.flipped_axes if config.augment else []
    # `world` is given twice: as the number of the network's replicas, and as that of the ranks.
    batches = order.draw_training_batches(
        len(cases), config.batch_size, world, config.seed, epoch, rank, world, first=first
    )
    for samples in batches:
        scans = []
        masks = []
        for sample in samples:
            # A sample has its case's index, `item`, and random numbers of its own. Each axis gets a
            # coin toss.
            is_flipped = sample.generator().random(3) < 0.5
            axes = tuple(axis for axis in flippable_axes if is_flipped[axis])
            codes = cases.targets.translate_codes(sample.item, cases.masks[sample.item])
            scans.append(np.flip(cases.scans[sample.item], axes))
            masks.append(np.flip(codes, axes))
        yield np.stack(scans), np.stack(masks)
