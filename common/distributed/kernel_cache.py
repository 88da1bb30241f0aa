"""The cache of the kernels that NVIDIA's driver compiles for a GPU that a library has no code for.

Compiling a framework's kernels takes many minutes, in which a rank can send no heartbeat.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from common.files import locate_cache

_MAX_BYTES = 4_000_000_000  # near the most that the driver allows; its default is too small
_KERNEL_FILES = "[0-9a-f]/[0-9a-f]/*"  # a user's CUDA_CACHE_PATH may hold other files too


def locate() -> Path:
    return Path(os.environ.get("CUDA_CACHE_PATH") or locate_cache() / "cuda-kernels")


def configure() -> None:
    """Have the driver keep its kernels in Reprise's cache. Call this before CUDA starts.

    The driver's own place is in the home folder, which a container loses and a job may not write.
    """
    os.environ["CUDA_CACHE_PATH"] = str(locate())
    os.environ.setdefault("CUDA_CACHE_MAXSIZE", str(_MAX_BYTES))


def _measure_size() -> int:
    size = 0
    for file in locate().glob(_KERNEL_FILES):
        with suppress(OSError):  # the driver has just removed it
            size += file.stat().st_size
    return size


class CompilationWatch:
    """Tells ranks whose driver is compiling from ranks that hang, by the changes in the cache."""

    def __init__(self, interval_seconds: float) -> None:
        self._interval_seconds = interval_seconds
        self._next_look = time.monotonic() + interval_seconds
        self._size = _measure_size()

    def has_progress(self) -> bool:
        """Return whether kernels were stored since the last look, once in each interval."""
        if time.monotonic() < self._next_look:
            return False
        self._next_look = time.monotonic() + self._interval_seconds
        size_before = self._size
        self._size = _measure_size()
        return self._size != size_before
