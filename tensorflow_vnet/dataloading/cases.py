"""A task's cases, checked and held on the network's grid, and their training batches."""

import hashlib
import math
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from common import machine, watchdog
from common.data import order
from common.errors import UsageError
from common.files import cache_folder
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import grid, task, volumes
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.dataloading.volumes import BadFileError, Volume

Result = TypeVar("Result")
Batch = tuple[NDArray[np.float32], NDArray[np.uint8]]
_READERS = 4  # at most: each holds a whole scan


@dataclass(frozen=True)
class Cases:
    cases: list[Case]
    scans: NDArray[np.float32]  # case, x, y, z, channel
    masks: NDArray[np.uint8]  # indices into the labels
    shapes: list[tuple[int, ...]]
    packed_masks: list[bytes]  # on their own grids
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.cases)

    def own_mask(self, item: int) -> NDArray[np.uint8]:
        values = np.frombuffer(zlib.decompress(self.packed_masks[item]), np.uint8)
        return values.reshape(self.shapes[item])


def fingerprint(cases: Iterable[Case], *more: object) -> str:
    """Hash the cases' names and order, but not their folder's location."""
    words = [*(case.name for case in cases), *map(str, more)]
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()


def each(
    work: Callable[[Case], Result], cases: Sequence[Case], show: bool = False
) -> Iterator[Result | BadFileError]:
    """Map a function over cases in threads, in order. A bad file's error replaces its result."""

    def attempt(case: Case) -> Result | BadFileError:
        try:
            return work(case)
        except BadFileError as error:
            return BadFileError(error.path, error.cause)  # the traceback would hold the voxels

    threads, hidden = min(machine.cores(), _READERS), None if show else True
    style: dict[str, Any] = {"desc": "reading", "unit": "case", "leave": False, "delay": 1}
    with (
        ThreadPoolExecutor(threads) as pool,
        tqdm(total=len(cases), file=sys.stdout, disable=hidden, **style) as bar,
    ):
        for start in range(0, len(cases), 4 * threads):
            for result in pool.map(attempt, cases[start : start + 4 * threads]):
                watchdog.heartbeat()
                bar.update()
                yield result


def _mask_values(mask: Volume) -> NDArray[np.uint16]:
    if mask.voxels.shape[3] > 1:
        raise BadFileError(mask.path, f"a mask has one channel, not {mask.voxels.shape[3]}")
    values = np.rint(mask.voxels[..., 0])
    if not (np.abs(values - mask.voxels[..., 0]) < 0.01).all() or not (
        values.min() >= 0 and values.max() < 1 << 16
    ):
        raise BadFileError(mask.path, "its values are not all whole numbers from 0 to 65535")
    return np.asarray(values, np.uint16)


def completed(found: Task) -> Task:
    """Return the task with any missing labels and channels read from its files."""
    if not found.labels:
        read = each(lambda case: np.unique(_mask_values(volumes.read(case.mask))), found.cases)
        values = {int(v) for own in read if not isinstance(own, BadFileError) for v in own}
        found = replace(found, labels=task.labels_found(values, found.cases[0].mask.parent))
    if not found.modalities:
        counts = each(lambda case: volumes.read(case.image).voxels.shape[3], found.cases)
        count = next((count for count in counts if not isinstance(count, BadFileError)), 1)
        found = replace(found, modalities=["MRI"] * count)
    return found


def read_scan(path: Path, modalities: Sequence[str]) -> Volume:
    scan = volumes.read(path)
    if (count := scan.voxels.shape[3]) != len(modalities):
        expected = f"{len(modalities)} ({', '.join(modalities)})"
        raise BadFileError(path, f"it has {count} channels, not {expected}")
    return scan


def read_case(found: Task, case: Case) -> tuple[Volume, NDArray[np.uint8]]:
    """The scan, and its mask as indices into the labels."""
    scan, mask = read_scan(case.image, found.modalities), volumes.read(case.mask)
    if mask.shape != scan.shape:
        raise BadFileError(case.mask, f"its shape is {mask.shape}, and its scan's {scan.shape}")
    if apart := volumes.distance(scan, mask):
        raise BadFileError(case.mask, f"its geometry is up to {apart:.3g} mm from its scan's")
    values, index_of = _mask_values(mask), np.full(1 << 16, -1, np.int16)
    index_of[list(found.labels)] = range(len(found.labels))
    indices = index_of[values]
    if indices.min() < 0:
        strangers = ", ".join(map(str, np.unique(values[indices < 0])[:5]))
        raise BadFileError(case.mask, f"it holds {strangers}, which no label declares")
    return scan, indices.astype(np.uint8)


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


@watchdog.busy()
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
    named = [zip(split.cases, split.shapes, strict=True) for split in loaded]
    grid.check_fit(config, {case.name: shape for pairs in named for case, shape in pairs})
    return loaded


def _load(
    config: Config, found: Task, chosen: Sequence[Case], info: Callable[[str], None], show: bool
) -> Cases:
    sides = (len(chosen), *config.input_shape)
    scans, masks = _storage((*sides, len(found.modalities)), np.float32), _storage(sides, np.uint8)

    def prepare(case: Case) -> tuple[tuple[int, ...], bytes, Batch | None]:
        scan, mask = read_case(found, case)
        if not grid.fits(config, scan.shape):
            return scan.shape, b"", None
        on_grid = grid.scan_to_grid(config, scan.voxels, found.modalities)
        return (
            scan.shape,
            zlib.compress(mask.tobytes(), 1),
            (on_grid, grid.mask_to_grid(config, mask)),
        )

    kept: list[Case] = []
    shapes, packed = [], []
    for case, result in zip(chosen, each(prepare, chosen, show), strict=True):
        if isinstance(result, BadFileError):
            if not config.skip_bad_files:
                raise result
            info(f"Skipped {result.path}: {result.cause}")
            continue
        if result[2]:
            scans[len(kept)], masks[len(kept)] = result[2]
        kept.append(case)
        shapes.append(result[0])
        packed.append(result[1])
    if chosen and not kept:
        raise UsageError(f"none of {len(chosen)} cases can be used. The doctor command says why.")
    count = len(kept)
    return Cases(kept, scans[:count], masks[:count], shapes, packed, len(chosen) - count)


def training_batches(
    config: Config, cases: Cases, epoch: int, rank: int, world: int
) -> Iterator[Batch]:
    axes = np.array(sorted({"xyz".index(axis) for axis in config.flip_axes}), np.intp)
    plan = order.training_batches(
        len(cases), config.batch_size, world, config.seed, epoch, rank, world
    )
    for samples in plan:
        scans, masks = [], []
        for sample in samples:
            drawn = sample.generator().random(3)[axes] < 0.5
            flipped = tuple(axes[drawn]) if config.augment else ()
            scans.append(np.flip(cases.scans[sample.item], flipped))
            masks.append(np.flip(cases.masks[sample.item], flipped))
        yield np.stack(scans), np.stack(masks)
