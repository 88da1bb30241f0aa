"""A task's cases, checked and held on the network's grid, and their training batches."""

import hashlib
import itertools
import math
import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from common import machine, watchdog
from common.data import digests, order
from common.errors import UsageError
from common.files import cache_folder
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import grid, itk_files, masks, profiles, task, volumes
from tensorflow_vnet.dataloading.profiles import Profile
from tensorflow_vnet.dataloading.task import Case, Rules, Task
from tensorflow_vnet.dataloading.volumes import BadFileError, Volume

Result = TypeVar("Result")
Batch = tuple[NDArray[np.float32], NDArray[np.uint8]]
NO_FOREGROUND = "no mask to train on holds a label: all are background. Check the masks."
_READERS = 4  # at most: each holds a whole scan


@dataclass(frozen=True)
class Cases:
    cases: list[Case]
    scans: NDArray[np.float32]  # case, x, y, z, channel
    masks: NDArray[np.uint8]  # indices into the labels
    shapes: list[tuple[int, ...]]
    packed_masks: list[bytes]  # on their own grids
    skipped: int = 0
    profiles: list[Profile] = field(default_factory=list)

    @property
    def has_foreground(self) -> bool:
        return any(self.own_mask(item).any() for item in range(len(self)))

    def __len__(self) -> int:
        return len(self.cases)

    def own_mask(self, item: int) -> NDArray[np.uint8]:
        values = np.frombuffer(zlib.decompress(self.packed_masks[item]), np.uint8)
        return values.reshape(self.shapes[item])


def fingerprint(cases: Iterable[Case], *more: object) -> str:
    """Hash the cases' names and order, but not their folder's location."""
    words = [*(case.name for case in cases), *map(str, more)]
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()


def _files(found: Task, case: Case) -> list[Path]:
    files: list[Path] = []
    scans = (
        (case.image, *case.channels)
        if case.channels
        else task.channel_files(case.image, len(found.modalities))
    )
    for place in (*scans, case.mask):
        files += filter(Path.is_file, sorted(place.rglob("[!.]*"))) if place.is_dir() else [place]
    return files + [data for header in files for data in itk_files.data_files(header)]


def hashed(found: Task) -> Task:
    """Give each case the digests of all its files, the scan's first."""
    files = [list(map(str, _files(found, case))) for case in found.cases]
    marks = iter(digests.of_files(found.cases[0].image.parent, list(itertools.chain(*files))))
    joined = ("".join(next(marks).partition(":")[2] for _ in own) for own in files)
    return replace(
        found, cases=[c._replace(digest=d) for c, d in zip(found.cases, joined, strict=True)]
    )


def skip_or_raise(config: Config, error: BadFileError, info: Callable[[str], None]) -> None:
    if not config.skip_bad_files:
        raise error
    info(f"Skipped {error.path}: {error.cause}")


def each(
    work: Callable[[Case], Result], cases: Sequence[Case], show: bool = False, most: int = _READERS
) -> Iterator[Result | BadFileError]:
    """Map a function over cases in threads, in order. A bad file's error replaces its result."""

    def attempt(case: Case) -> Result | BadFileError:
        try:
            return work(case)
        except BadFileError as error:
            return BadFileError(error.path, error.cause)  # the traceback would hold the voxels

    threads, hidden = min(machine.cores(), _READERS, most), None if show else True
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


def labels_in(cases: Sequence[Case]) -> dict[int, str]:
    """The labels that the masks name or, if they name none, the values that they hold."""
    origin = cases[0].mask.parent
    by_case = [masks.names_in(case.mask) for case in cases]
    if names := {masks.folded(name): name for own in by_case for name in own}:
        pairs = {(value, masks.folded(name)) for own in by_case for name, value in own.items()}
        if len(pairs) == len(names) == len({value for value, _ in pairs if value}):
            return task.checked_labels(((value, names[name]) for value, name in pairs), origin)
        if any(
            not own and not volumes.is_segmentation(c.mask)
            for c, own in zip(cases, by_case, strict=True)
        ):
            raise UsageError(
                "some masks name their labels, and others hold only values. Say which value each "
                f"name has, as in --labels 1={next(iter(names.values()))},2=NAME."
            )
        return task.checked_labels(enumerate(names.values(), start=1), origin)
    read = each(lambda case: masks.values_in(volumes.read(case.mask, True)), cases)
    values = {int(v) for own in read if not isinstance(own, BadFileError) for v in own}
    if values == {0}:
        raise UsageError(NO_FOREGROUND)
    return task.labels_found(values, origin)


def unmatched_names(found: Task) -> list[str]:
    """A note on organs and segments that no label stands for: a choice, or a misspelling."""
    known = {masks.folded(name) for name in found.labels.values()}
    names = {name for case in found.cases for name in masks.names_in(case.mask)}
    lost = ", ".join(sorted(name for name in names if masks.folded(name) not in known))
    return [f"Organs or segments with no label of their name: {lost}"] if lost else []


def completed(found: Task) -> Task:
    """Return the task with any missing labels and channels read from its files."""
    if not found.labels:
        found = replace(found, labels=labels_in(found.cases))
    if not found.modalities:
        counts = each(
            lambda case: volumes.read(case.image, True).voxels.shape[3] + len(case.channels),
            found.cases,
            most=1,
        )
        count = next((count for count in counts if not isinstance(count, BadFileError)), 1)
        found = replace(found, modalities=["MRI"] * count, are_modalities_assumed=True)
    return found


def read_scan(
    path: Path, modalities: Sequence[str], rules: Rules = Rules(), channels: Sequence[Path] = ()
) -> Volume:
    """Read a scan whose channels lie on a fourth axis, in listed files or in numbered ones."""
    scan, files = (
        volumes.read(path, rules.is_literal),
        channels or task.channel_files(path, len(modalities))[1:],
    )
    if scan.voxels.shape[3] == 1 and files:
        others = [masks.on_grid(volumes.read(f, rules.is_literal), scan).voxels for f in files]
        scan = replace(scan, voxels=np.concatenate([scan.voxels, *others], axis=3))
    if (count := scan.voxels.shape[3]) != len(modalities):
        expected = f"{len(modalities)} ({', '.join(modalities)})"
        raise BadFileError(path, f"it has {count} channels, not {expected}")
    is_ct = [rules.correct_ct and profiles.is_ct(modality) for modality in modalities]
    offsets = [own and profiles.has_offset(scan.voxels[..., n]) for n, own in enumerate(is_ct)]
    if any(offsets):
        voxels = scan.voxels - np.array(offsets, np.float32) * profiles.OFFSET
        scan = replace(scan, voxels=voxels, mended={"offset": 1})
    return scan


def read_case(found: Task, case: Case) -> tuple[Volume, NDArray[np.uint8]]:
    """The scan, and its mask as indices into the labels."""
    scan = read_scan(case.image, found.modalities, found.rules, case.channels)
    mask, overlap = masks.read(case.mask, scan, found.labels, found.rules)
    return replace(scan, mended={**scan.mended, "overlap": overlap}), mask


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
    scans, truths = _storage((*sides, len(found.modalities)), np.float32), _storage(sides, np.uint8)

    def prepare(case: Case) -> tuple[tuple[int, ...], bytes, Profile, Batch | None]:
        scan, mask = read_case(found, case)
        facts = scan.shape, zlib.compress(mask.tobytes(), 1), profiles.of_scan(scan)
        if not grid.fits(config, scan.shape):
            return *facts, None
        on_grid = grid.scan_to_grid(config, scan.voxels, found.modalities)
        return *facts, (on_grid, grid.mask_to_grid(config, mask))

    kept: list[Case] = []
    shapes, packed, seen = [], [], []
    for case, result in zip(chosen, each(prepare, chosen, show), strict=True):
        if isinstance(result, BadFileError):
            skip_or_raise(config, result, info)
            continue
        if result[3]:
            scans[len(kept)], truths[len(kept)] = result[3]
        kept.append(case)
        shapes.append(result[0])
        packed.append(result[1])
        seen.append(result[2])
    if chosen and not kept:
        raise UsageError(f"none of {len(chosen)} cases can be used. The doctor command says why.")
    count = len(kept)
    return Cases(kept, scans[:count], truths[:count], shapes, packed, len(chosen) - count, seen)


def training_batches(
    config: Config, cases: Cases, epoch: int, rank: int, world: int
) -> Iterator[Batch]:
    axes = np.array(config.flipped_axes, np.intp)
    plan = order.training_batches(
        len(cases), config.batch_size, world, config.seed, epoch, rank, world
    )
    for samples in plan:
        scans, truths = [], []
        for sample in samples:
            drawn = sample.generator().random(3)[axes] < 0.5
            flipped = tuple(axes[drawn]) if config.augment else ()
            scans.append(np.flip(cases.scans[sample.item], flipped))
            truths.append(np.flip(cases.masks[sample.item], flipped))
        yield np.stack(scans), np.stack(truths)
