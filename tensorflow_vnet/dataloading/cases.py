"""Reading a task's cases, and their digests.

A *case* is one scan with its mask.
"""

import hashlib
import itertools
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from tqdm import tqdm

from common import machine, watchdog
from common.data import digests
from common.data.threads import open_pool
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.imaging.files import itk_files, masks, reading, tiff_stacks
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume
from tensorflow_vnet.imaging.label_map import LabelMap

Result = TypeVar("Result")
Batch = tuple[NDArray[np.float32], NDArray[Any]]  # scans, and the codes of their masks
NO_FOREGROUND = "no mask to train on holds a label: all are background. Check the masks."
_MAX_THREADS = 4  # each holds a whole scan
_QUEUED_PER_THREAD = 4  # cases; this bounds the results that wait in memory


def digest_names(cases: Iterable[Case], *more: object) -> str:
    """Return a SHA-256 of the cases' names in order, followed by the text of each of `more`.

    Paths are left out, so that the digest stays the same when the data's folder is moved.
    """
    words = [*(case.name for case in cases), *map(str, more)]
    return hashlib.sha256(os.fsencode("\0".join(words))).hexdigest()


def _list_files(task: Task, case: Case) -> list[Path]:
    """Return every file that a case is read from, the scan's first."""
    # A scan is DICOM slices, a listed file for each channel, or nnU-Net's numbered files.
    if case.slices:
        other_series = dict.fromkeys([*case.later_series, *dict(case.drawn_on).values()])
        scan_places = [*case.slices, *case.channels, *itertools.chain(*other_series)]
    elif case.channels:
        scan_places = [case.image, *case.channels]
    else:
        scan_places = reading.find_channel_files(case.image, len(task.modalities))
    files: list[Path] = []
    for place in (*scan_places, *case.masks):
        if place.is_dir():
            # All files below the folder, but for those whose names start with a dot.
            files += filter(Path.is_file, sorted(place.rglob("[!.]*")))
        else:
            files.append(place)
    # An .mhd or .nhdr file is only a header, and names another file that has the voxels.
    detached_data = [data for header in files for data in itk_files.find_data_files(header)]
    return files + detached_data + tiff_stacks.find_json_files(case.image)


def add_digests(task: Task) -> Task:
    """Return the task with a digest of each case's content.

    A case's digest is the digests of its files joined together, with the scan's first.
    """
    files_by_case = [_list_files(task, case) for case in task.cases]
    all_files = [str(file) for file in itertools.chain(*files_by_case)]
    file_digests = iter(digests.hash_files(task.cases[0].image.parent, all_files))
    hashed_cases = []
    for case, files in zip(task.cases, files_by_case, strict=True):
        case_digests = itertools.islice(file_digests, len(files))
        # A file's digest has the form PREFIX:HEX.
        without_prefixes = [digest.partition(":")[2] for digest in case_digests]
        hashed_cases.append(case._replace(digest="".join(without_prefixes)))
    return replace(task, cases=hashed_cases)


def sample_evenly(cases: Sequence[Case], max_count: int) -> Sequence[Case]:
    """Return at most `max_count` of the cases, evenly spread over the list."""
    return cases[:: math.ceil(len(cases) / max_count)]


def map_cases(
    work: Callable[[Case], Result],
    cases: Sequence[Case],
    *,
    show_progress: bool = False,
    max_threads: int = _MAX_THREADS,
) -> Iterator[Result | BadFileError]:
    """Map a function over cases in threads, in order. A bad file's error replaces its result."""

    def attempt(case: Case) -> Result | BadFileError:
        try:
            return work(case)
        except BadFileError as error:
            return BadFileError(error.path, error.cause)  # the traceback would hold the voxels

    threads = min(machine.count_cores(), _MAX_THREADS, max_threads)
    chunk_size = _QUEUED_PER_THREAD * threads
    bar = tqdm(
        total=len(cases),
        desc="reading",
        unit="case",
        file=sys.stdout,
        disable=None if show_progress else True,  # None shows it on a terminal only
        leave=False,
        delay=1,
    )
    with open_pool(threads) as pool, bar:
        for start in range(0, len(cases), chunk_size):
            for result in pool.map(attempt, cases[start : start + chunk_size]):
                watchdog.heartbeat()
                bar.update()
                yield result


def read_case(task: Task, case: Case) -> tuple[Volume, LabelMap]:
    """Return a case's scan and mask.

    The scan's `mended` counts, by kind, the faults that reading has repaired in either.
    """
    scan = reading.read_scan(case.source, task.modalities, task.rules)
    mask, mended = masks.read(case.masks, scan, task.labels, task.rules)
    return replace(scan, mended={**scan.mended, **mended}), mask
