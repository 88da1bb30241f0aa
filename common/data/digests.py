"""Digests of files, and other facts that take a read to learn. Each is computed once and cached.

A digest is the start of a SHA-256. A sized digest has the file's size before it: "512:9f86d0...".
A version is a text that changes with every write to a file, and so is a key for the cache.
"""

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
_DIGEST_LENGTH = 16  # in hexadecimal digits
_CACHE_KIND = "digests"


def hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


def hash_text(*values: object) -> str:
    """Return one digest of the values, each taken as text."""
    text = "\0".join(map(str, values))
    return hash_bytes(os.fsencode(text))


def hash_file(path: str | Path) -> str:
    """Return a file's sized digest."""
    try:
        with open(path, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
            return f"{file.tell()}:{digest}"
    except OSError:
        return f"0:{UNREADABLE}"


def read_version(path: str | Path) -> str:
    """Return a file's version: its path, size and times, which a write changes.

    It is "" if the file is missing, or was written so recently that a second write could get the
    same times.
    """
    try:
        status = os.stat(path)
    except OSError:
        return ""
    is_recent = abs(time.time_ns() - status.st_ctime_ns) < _SETTLED_NS
    if is_recent:
        return ""
    return f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


@watchdog.suspend_timeout()
def read_versions(root: Path, names: Sequence[str]) -> list[str]:
    """Return the version of each of the named files below `root`."""
    paths = [os.path.join(root, name) for name in names]
    return list(
        map_in_threads("checking", range(len(paths)), lambda item: read_version(paths[item]))
    )


def hash_files(
    root: Path, names: Sequence[str], versions: Sequence[str] | None = None
) -> list[str]:
    """Return the sized digest of each of the named files below `root`.

    A digest is cached under its file's version. A caller that has the result of `read_versions`
    already can pass it as `versions`.
    """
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
    """Return `work(i)` for each position i in `keys`, from the cache where it is there.

    Result i is cached under `keys[i]`, unless that key is empty or the file was unreadable. The
    progress bar's `title` and the data's folder `place` together name the cache's entry. One
    process works, while the others that share its cache wait and then read the results.
    """
    entry = (title, place.resolve())
    hashed_keys = [hash_text(key) if key else "" for key in keys]  # the cache holds no names
    with cache.lock_value(_CACHE_KIND, entry):
        cached: dict[str, str] = json.loads(cache.read(_CACHE_KIND, entry) or "{}")
        count_before = len(cached)
        results = [cached.get(key, "") for key in hashed_keys]
        missing = [item for item, result in enumerate(results) if not result]
        new_results = map_in_threads(title, missing, work, threads)
        try:
            for item, result in zip(missing, new_results, strict=True):
                results[item] = result
                if hashed_keys[item] and not result.endswith(UNREADABLE):
                    cached[hashed_keys[item]] = result
        finally:  # interrupted work need not begin again
            if len(cached) > count_before:
                cache.write(_CACHE_KIND, entry, json.dumps(cached).encode())
    return results
