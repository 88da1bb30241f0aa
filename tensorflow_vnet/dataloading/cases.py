"""Reading a task's cases, and their digests."""

import hashlib
import itertools
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from common import machine, watchdog
from common.data import digests
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.imaging.files import itk_files, masks, reading
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume
from tensorflow_vnet.imaging.label_map import LabelMap

Result = TypeVar("Result")
Batch = tuple[NDArray[np.float32], NDArray[Any]]  # scans, and the codes of their masks
NO_FOREGROUND = "no mask to train on holds a label: all are background. Check the masks."
_READERS = 4  # at most: each holds a whole scan


def digest_names(cases: Iterable[Case], *more: object) -> str:
    """Hash the cases' names and order, but not their folder's location."""
    words = [*(case.name for case in cases), *map(str, more)]
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()


def _files(found: Task, case: Case) -> list[Path]:
    files: list[Path] = []
    scans = reading.channel_files(case.image, len(found.modalities))
    if case.channels or case.slices:
        scans = [*(case.slices or [case.image]), *case.channels]
    for place in (*scans, *case.masks):
        files += filter(Path.is_file, sorted(place.rglob("[!.]*"))) if place.is_dir() else [place]
    return files + [data for header in files for data in itk_files.data_files(header)]


def add_digests(found: Task) -> Task:
    """Give each case the digests of all its files, the scan's first."""
    files = [list(map(str, _files(found, case))) for case in found.cases]
    marks = iter(digests.hash_files(found.cases[0].image.parent, list(itertools.chain(*files))))
    joined = ("".join(next(marks).partition(":")[2] for _ in own) for own in files)
    return replace(
        found, cases=[c._replace(digest=d) for c, d in zip(found.cases, joined, strict=True)]
    )


def map_cases(
    work: Callable[[Case], Result],
    cases: Sequence[Case],
    *,
    show_progress: bool = False,
    max_threads: int = _READERS,
) -> Iterator[Result | BadFileError]:
    """Map a function over cases in threads, in order. A bad file's error replaces its result."""

    def attempt(case: Case) -> Result | BadFileError:
        try:
            return work(case)
        except BadFileError as error:
            return BadFileError(error.path, error.cause)  # the traceback would hold the voxels

    threads, hidden = (
        min(machine.count_cores(), _READERS, max_threads),
        None if show_progress else True,
    )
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


def read_case(found: Task, case: Case) -> tuple[Volume, LabelMap]:
    scan = reading.read_scan(case.source, found.modalities, found.rules)
    mask, mended = masks.read(case.masks, scan, found.labels, found.rules)
    return replace(scan, mended={**scan.mended, **mended}), mask
