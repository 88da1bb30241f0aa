"""Making an index once for a command, however many ranks it has."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from common.data import datasets
from common.images.index import storage
from common.images.index.record import Index
from common.scratch import scratch_folder

_FOLDER_VARIABLE = "REPRISE_INDEXES"  # ranks inherit it from their launcher
_latest: dict[Path, Index] = {}  # by its folder, so that it need not be read again


def _remember(folder: Path, index: Index) -> None:
    """Hold this index in memory, in place of any earlier one."""
    _latest.clear()
    _latest[folder] = index


@contextmanager
def share_indexes() -> Iterator[Path]:
    """Yield the scratch folder in which this process and all that it starts share indexes.

    The outermost block creates and removes the folder. Inner blocks and child processes reuse it.
    """
    if _FOLDER_VARIABLE in os.environ:
        yield Path(os.environ[_FOLDER_VARIABLE])
        return
    with scratch_folder() as scratch:
        os.environ[_FOLDER_VARIABLE] = str(scratch)
        try:
            yield scratch
        finally:
            del os.environ[_FOLDER_VARIABLE]
            _latest.clear()


def make_once(name: str, make: Callable[[Path], Index]) -> Index:
    """Return the index called `name`, which only one of the command's processes makes.

    That process calls `make`, which writes the index into the empty folder that it is given and
    returns it. The others wait, and then read the folder.
    """
    with share_indexes() as scratch:
        folder = scratch / name

        def make_and_remember(unfinished: Path) -> None:
            unfinished.mkdir()
            _remember(folder, make(unfinished))

        datasets.create_once(folder, make_and_remember)
        if folder not in _latest:
            _remember(folder, storage.read(folder / storage.TABLE))
        return _latest[folder]
