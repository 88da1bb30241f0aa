"""Cases held whole on the network's grid, and their training batches."""

import math
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import machine, watchdog
from common.data import order
from common.errors import UsageError
from common.files import cache_folder
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.cases import Batch, map_cases, read_case
from tensorflow_vnet.dataloading.targets import Targets
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.imaging import grid
from tensorflow_vnet.imaging.files import profiles
from tensorflow_vnet.imaging.files.profiles import Profile
from tensorflow_vnet.imaging.files.volumes import BadFileError, skip_or_raise
from tensorflow_vnet.imaging.label_map import PackedMap


@dataclass(frozen=True)
class Cases:
    cases: list[Case]
    scans: NDArray[np.float32]  # case, x, y, z, channel
    masks: NDArray[Any]  # their codes
    original_masks: list[PackedMap]  # on their own grids
    profiles: list[Profile]
    targets: Targets
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.cases)

    @cached_property
    def presence(self) -> list[list[int]]:
        return [own.unpack().presence() for own in self.original_masks]


def _storage(shape: tuple[int, ...], dtype: type) -> NDArray[Any]:
    """Allocate an array in memory or, if it is large, in a temporary file."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < machine.memory_bytes() / 16:
        return np.zeros(shape, dtype)
    cache_folder().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=cache_folder(), buffering=0) as file:
        try:
            _reserve(file, size)
        except OSError as error:
            raise UsageError(
                f"cannot keep {size / 2**30:.1f} GB of cases in {cache_folder()}: "
                f"{error.strerror}. Free some space, or set REPRISE_CACHE to a larger disk."
            ) from error
        return np.memmap(file, dtype, "r+", shape=shape)


@watchdog.suspend_timeout()
def _reserve(file: Any, size: int) -> None:
    """Take the disk's blocks now: a mapped file that runs out of them ends in a bus error."""
    if sys.platform == "linux":
        os.posix_fallocate(file.fileno(), 0, size)
    else:
        while file.tell() < size:
            file.write(bytes(min(1 << 24, size - file.tell())))


def load_splits(
    config: Config,
    found: Task,
    splits: Sequence[Sequence[Case]],
    info: Callable[[str], None],
    show: bool = False,
) -> list[Cases]:
    """Read every case now, so that a bad one stops the run before it starts."""
    loaded = [_load(config, found, chosen, info, show) for chosen in splits]
    named = [zip(split.cases, split.original_masks, strict=True) for split in loaded]
    grid.check_fit(config, {case.name: own.shape for pairs in named for case, own in pairs})
    return loaded


def _load(
    config: Config, found: Task, chosen: Sequence[Case], info: Callable[[str], None], show: bool
) -> Cases:
    sides = (len(chosen), *config.input_shape)
    scans = _storage((*sides, len(found.modalities)), np.float32)
    truths = _storage(sides, np.uint16)

    def prepare(case: Case) -> tuple[PackedMap, Profile, Batch | None]:
        scan, mask = read_case(found, case)
        facts = mask.pack(), profiles.of_scan(scan)
        if not grid.fits(config, scan.shape):
            return *facts, None
        on_grid = grid.scan_to_grid(config, scan.voxels, found.modalities)
        return *facts, (on_grid, grid.mask_to_grid(config, mask.codes))

    kept: list[Case] = []
    packed, seen = [], []
    for case, result in zip(chosen, map_cases(prepare, chosen, show_progress=show), strict=True):
        if isinstance(result, BadFileError):
            skip_or_raise(config, result, info)
            continue
        if result[2]:
            scans[len(kept)], truths[len(kept)] = result[2]
        kept.append(case)
        packed.append(result[0])
        seen.append(result[1])
    if chosen and not kept:
        raise UsageError(f"none of {len(chosen)} cases can be used. The doctor command says why.")
    count, targets = len(kept), Targets(found.labels, [own.table for own in packed])
    return Cases(kept, scans[:count], truths[:count], packed, seen, targets, len(chosen) - count)


def training_batches(
    config: Config, cases: Cases, epoch: int, rank: int, world: int, first: int = 0
) -> Iterator[Batch]:
    axes = np.array(config.flipped_axes, np.intp)
    plan = order.training_batches(
        len(cases), config.batch_size, world, config.seed, epoch, rank, world, first=first
    )
    for samples in plan:
        scans, truths = [], []
        for sample in samples:
            drawn = sample.generator().random(3)[axes] < 0.5
            flipped = tuple(axes[drawn]) if config.augment else ()
            scans.append(np.flip(cases.scans[sample.item], flipped))
            truths.append(
                np.flip(cases.targets.codes(sample.item, cases.masks[sample.item]), flipped)
            )
        yield np.stack(scans), np.stack(truths)
