"""Silencing the libraries that read scans, but not for a program that hosts us.

They remark on each odd field of a header, while what matters is checked by our own code. Python's
warning filters and a logger's level hold for a whole process, so even a brief change would reach
the host's other threads. Instead, the libraries' warnings and log records pass through wrappers,
which drop them inside `silence_libraries` and pass them on anywhere else.
"""

import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import SimpleITK

_is_quiet = ContextVar("is_quiet", default=False)


class _Warnings:
    """The warnings module as a wrapped library sees it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(warnings, name)

    def warn(self, message: Any, category: Any = None, stacklevel: int = 1, **options: Any) -> None:
        """Pass a warning on, unless this thread is inside `silence_libraries`."""
        if not _is_quiet.get():
            warnings.warn(message, category, stacklevel=stacklevel + 1, **options)


def _is_record_wanted(_record: logging.LogRecord) -> bool:
    return not _is_quiet.get()


_wrapped_packages: set[str] = set()


def wrap_library(package: str, logger: str | None = None) -> None:
    """Put the warnings of an imported package, and a logger of it, under `silence_libraries`."""
    if package in _wrapped_packages:
        return
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == package and vars(module).get("warnings") is warnings:
            vars(module)["warnings"] = _Warnings()
    if logger:
        logging.getLogger(logger).addFilter(_is_record_wanted)
    _wrapped_packages.add(package)


class _ItkSilencer:
    """Turns ITK's warnings off while any of our threads reads, and restores them afterwards.

    ITK has a single switch for the whole process, so the readers are counted.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._readers = 0
        self._was_on = False

    def __enter__(self) -> None:
        with self._lock:
            if self._readers == 0:
                self._was_on = SimpleITK.ProcessObject.GetGlobalWarningDisplay()
                SimpleITK.ProcessObject.GlobalWarningDisplayOff()
            self._readers += 1

    def __exit__(self, *_error: object) -> None:
        with self._lock:
            self._readers -= 1
            if self._readers == 0:
                SimpleITK.ProcessObject.SetGlobalWarningDisplay(self._was_on)


_itk_silencer = _ItkSilencer()


@contextmanager
def silence_libraries() -> Iterator[None]:
    """Drop the libraries' remarks in this thread, inside a block or a decorated function.

    pydicom parses a field when it is first used, so this must enclose each use of a header.
    """
    token = _is_quiet.set(True)
    try:
        with _itk_silencer:
            yield
    finally:
        _is_quiet.reset(token)
