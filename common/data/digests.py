"""Digests of files, and other facts that take a read to learn. Each is computed once, and kept."""

import hashlib
import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from common import cache, watchdog
from common.data.threads import MAX_THREADS, map_in_threads

UNREADABLE = "unreadable"  # in place of a digest; whoever decodes the file reports why
_SETTLED_NS = 2 * 10**9  # the step of the coarsest file systems' clocks
_CACHE_KIND = "digests"


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def hash_text(*words: object) -> str:
    return hash_bytes(os.fsencode("\0".join(map(str, words))))


def hash_file(path: str | Path) -> str:
    """Return a file's size, a colon and its digest."""
    try:
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
            return f"{file.tell()}:{digest}"
    except OSError:
        return f"0:{UNREADABLE}"


def read_version(path: str | Path) -> str:
    """Return what any write to a file changes, or "" if the next one might leave it as it is."""
    try:
        status = os.stat(path)
    except OSError:
        return ""
    is_recent = abs(time.time_ns() - status.st_ctime_ns) < _SETTLED_NS
    return "" if is_recent else f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@watchdog.suspend_timeout()
def read_versions(root: Path, names: Sequence[str]) -> list[str]:
    paths = [os.path.join(root, name) for name in names]
    return list(
        map_in_threads("checking", range(len(paths)), lambda item: read_version(paths[item]))
    )


def hash_files(
    root: Path, names: Sequence[str], versions: Sequence[str] | None = None
) -> list[str]:
    """Return the mark of each file."""
    keys = versions or read_versions(root, names)
    return compute_cached(
        "hashing", root, keys, lambda item: hash_file(os.path.join(root, names[item]))
    )


@watchdog.suspend_timeout()
def compute_cached(
    title: str,
    place: Path,
    keys: Sequence[str],
    work: Callable[[int], str],
    threads: int = MAX_THREADS,
) -> list[str]:
    """Return `work(i)` for each key. It is kept under that key, unless the key is empty.

    One process works, while the others that share its cache wait and then read the results.
    """
    key = (title, place.resolve())
    digests = [text and hash_text(text) for text in keys]  # the cache holds no names
    with cache.exclusive(_CACHE_KIND, key):
        known: dict[str, str] = json.loads(cache.read(_CACHE_KIND, key) or "{}")
        known_before = len(known)
        results = [known.get(digest, "") for digest in digests]
        missing = [item for item, result in enumerate(results) if not result]
        new_results = map_in_threads(title, missing, work, threads)
        try:
            for item, result in zip(missing, new_results, strict=True):
                results[item] = result
                if digests[item] and not result.endswith(UNREADABLE):
                    known[digests[item]] = result
        finally:  # interrupted work need not begin again
            if len(known) > known_before:
                cache.write(_CACHE_KIND, key, json.dumps(known).encode())
    return results
