"""Temporary folders that do not outlive a killed process."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_PREFIX = "reprise-"
_LOCK = ".scratch.lock"  # locked for as long as the folder's owner lives
# Ignores a scheduler's signals, waits for a line or the end of its input, and removes the folder.
_REMOVER_SCRIPT = 'trap "" TERM USR1; read -r _; rm -rf -- "$0"'


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Yield a private temporary folder, which is removed even if this process is killed.

    A shell waits on a pipe from this process, and removes the folder when that pipe closes.
    """
    _remove_abandoned()
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX)).absolute()
    remover = ["sh", "-c", _REMOVER_SCRIPT, str(folder)]
    with (
        subprocess.Popen(remover, stdin=subprocess.PIPE, start_new_session=True) as shell,
        open(folder / ".new", "w") as lock,
    ):
        with suppress(OSError):  # without locks, the folder is never taken for abandoned
            # The held lock tells `_remove_abandoned` in other processes that this one lives.
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.rename(lock.name, folder / _LOCK)  # only now, so that nobody sees it unlocked
        try:
            yield folder
        finally:
            shell.communicate(b"\n")  # a forked child may still hold the pipe open


def _remove_abandoned() -> None:
    """Clean up after processes that were killed together with their shell, as Slurm does."""
    for file in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*/{_LOCK}"):
        with suppress(OSError), file.open("r+") as lock:
            if file.parent.lstat().st_uid == os.getuid():
                # This raises if the owner lives and holds the lock, so its folder stays.
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(file.parent)
