"""Digests of files, and other facts that take a read to learn. Each is computed once, and kept."""

import hashlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from common import cache, machine, watchdog

Result = TypeVar("Result")

UNREADABLE = "unreadable"  # in place of a digest; whoever decodes the file reports why
_SETTLED_NS = 2 * 10**9  # the step of the coarsest file systems' clocks
_WORTH_A_THREAD = 0.003  # seconds; on shorter tasks, threads only wait for each other
_MOST_THREADS = 8
_CACHE_KIND = "digests"


def of_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def of_text(*words: object) -> str:
    return of_bytes(os.fsencode("\0".join(map(str, words))))


def mark_of(path: str | Path) -> str:
    """Return a file's size, a colon and its digest."""
    try:
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
            return f"{file.tell()}:{digest}"
    except OSError:
        return f"0:{UNREADABLE}"


def version_of(path: str | Path) -> str:
    """Return what any write to a file changes, or "" if the next one might leave it as it is."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    is_recent = abs(time.time_ns() - status.st_ctime_ns) < _SETTLED_NS
    return "" if is_recent else f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@watchdog.busy()
def versions_of(root: Path, names: Sequence[str]) -> list[str]:
    paths = [os.path.join(root, name) for name in names]
    return list(in_threads("checking", range(len(paths)), lambda item: version_of(paths[item])))


def of_files(root: Path, names: Sequence[str], versions: Sequence[str] | None = None) -> list[str]:
    """Return the mark of each file."""
    keys = versions or versions_of(root, names)
    return remembered("hashing", root, keys, lambda item: mark_of(os.path.join(root, names[item])))


def progress_bar(title: str, files: Iterable[Any] | None = None, total: int | None = None) -> Any:
    """A terminal shows it after two seconds, and a job's log gets a line each minute."""
    from tqdm import tqdm  # reprise-predict installs neither this nor filelock

    options: dict[str, Any] = {"file": sys.stdout, "delay": 2}
    if not sys.stdout.isatty():
        options = {"file": sys.stderr, "delay": 60, "mininterval": 60, "maxinterval": 60}
    return tqdm(files, title, total, unit="file", leave=False, **options)


def in_threads(
    title: str, items: Sequence[int], work: Callable[[int], Result], threads: int = _MOST_THREADS
) -> Iterator[Result]:
    """Yield each item's result, in order, under a progress bar if that takes long."""
    threads, is_slow = min(threads, machine.cores()), False
    with ThreadPoolExecutor(threads) as pool, progress_bar(title, total=len(items)) as bar:
        for start in range(0, len(items), 4 * threads):
            some, started = items[start : start + 4 * threads], time.perf_counter()
            yield from (pool.map if is_slow else map)(work, some)
            is_slow = (time.perf_counter() - started) / len(some) > _WORTH_A_THREAD
            bar.update(len(some))


@watchdog.busy()
def remembered(
    title: str,
    place: Path,
    keys: Sequence[str],
    work: Callable[[int], str],
    threads: int = _MOST_THREADS,
) -> list[str]:
    """Return `work(i)` for each key. It is kept under that key, unless the key is empty.

    One process works, while the others that share its cache wait and then read the results.
    """
    key = (title, place.resolve())
    digests = [text and of_text(text) for text in keys]  # the cache holds no names
    with cache.exclusive(_CACHE_KIND, key):
        known: dict[str, str] = json.loads(cache.read(_CACHE_KIND, key) or "{}")
        known_before = len(known)
        results = [known.get(digest, "") for digest in digests]
        missing = [item for item, result in enumerate(results) if not result]
        new_results = in_threads(title, missing, work, threads)
        try:
            for item, result in zip(missing, new_results, strict=True):
                results[item] = result
                if digests[item] and not result.endswith(UNREADABLE):
                    known[digests[item]] = result
        finally:  # interrupted work need not begin again
            if len(known) > known_before:
                cache.write(_CACHE_KIND, key, json.dumps(known).encode())
    return results
