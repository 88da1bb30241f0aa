"""Working through many files in threads, under a progress bar."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from common import machine

Result = TypeVar("Result")

MAX_THREADS = 8
_WORTH_A_THREAD = 0.003  # seconds; on shorter tasks, threads only wait for each other


def progress_bar(title: str, files: Iterable[Any] | None = None, total: int | None = None) -> Any:
    """A terminal shows it after two seconds, and a job's log gets a line each minute."""
    from tqdm import tqdm  # reprise-predict installs neither this nor filelock

    options: dict[str, Any] = {"file": sys.stdout, "delay": 2}
    if not sys.stdout.isatty():
        options = {"file": sys.stderr, "delay": 60, "mininterval": 60, "maxinterval": 60}
    return tqdm(files, title, total, unit="file", leave=False, **options)


def map_in_threads(
    title: str, items: Sequence[int], work: Callable[[int], Result], threads: int = MAX_THREADS
) -> Iterator[Result]:
    """Yield each item's result, in order, under a progress bar if that takes long."""
    threads, is_slow = min(threads, machine.count_cores()), False
    with ThreadPoolExecutor(threads) as pool, progress_bar(title, total=len(items)) as bar:
        for start in range(0, len(items), 4 * threads):
            some, started = items[start : start + 4 * threads], time.perf_counter()
            yield from (pool.map if is_slow else map)(work, some)
            is_slow = (time.perf_counter() - started) / len(some) > _WORTH_A_THREAD
            bar.update(len(some))
