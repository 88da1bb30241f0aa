"""Working through many items in threads: ahead of their use, or under a progress bar."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar

from common import machine

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_THREADS = 8
_MIN_SECONDS_FOR_THREADS = 0.003  # on shorter tasks, threads only wait for each other
_ITEMS_PER_THREAD = 4  # in each chunk


def create_progress_bar(
    title: str, files: Iterable[Any] | None = None, total: int | None = None
) -> Any:
    """Return a bar that a terminal shows after two seconds, and a job's log once a minute.

    It counts the `files` as they are iterated, or else is advanced by hand up to `total`.
    """
    from tqdm import tqdm  # reprise-predict installs neither this nor filelock

    options: dict[str, Any] = {"file": sys.stdout, "delay": 2}
    if not sys.stdout.isatty():
        options = {"file": sys.stderr, "delay": 60, "mininterval": 60, "maxinterval": 60}
    return tqdm(files, title, total, unit="file", leave=False, **options)


@contextmanager
def open_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Give a generator a pool of threads, which it can leave without waiting for them.

    The garbage collector may close an abandoned generator in one of those very threads.
    """
    pool = ThreadPoolExecutor(threads)
    try:
        yield pool
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def map_ahead(
    work: Callable[[Item], Result], items: Iterable[Item], threads: int, *, ahead: int = 0
) -> Iterator[Result]:
    """Yield `work(item)` for each item, in order, while threads work on the next items.

    They run ahead by an item for each thread, or by `ahead` items if that is more.
    """
    pending: deque[Future[Result]] = deque()
    with open_pool(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > max(threads, ahead):
                yield pending.popleft().result()
        for future in pending:
            yield future.result()


def map_in_threads(
    title: str, items: Sequence[int], work: Callable[[int], Result], threads: int = MAX_THREADS
) -> Iterator[Result]:
    """Yield `work(item)` for each item, in order, under a progress bar if that takes long.

    The items go in chunks. A chunk is spread over threads only if the items of the one before were
    slow, since threads make quick work slower.
    """
    threads = min(threads, machine.count_cores())
    chunk_size = _ITEMS_PER_THREAD * threads
    use_threads = False
    with open_pool(threads) as pool, create_progress_bar(title, total=len(items)) as bar:
        for start in range(0, len(items), chunk_size):
            chunk = items[start : start + chunk_size]
            started = time.perf_counter()
            if use_threads:
                yield from pool.map(work, chunk)
            else:
                yield from map(work, chunk)
            seconds_per_item = (time.perf_counter() - started) / len(chunk)
            use_threads = seconds_per_item > _MIN_SECONDS_FOR_THREADS
            bar.update(len(chunk))
