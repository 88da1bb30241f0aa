"""Which entries are in use, and who may make one.

Each name stands for bytes of one lock file. So a process holds thousands of entries with one
descriptor, and the system frees them all when it ends, however it ends.
"""

import errno
import fcntl
import hashlib
import os
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common import watchdog

_FILE = ".locks"
_POLL_SECONDS = 0.05
_OFFSET_HEX_DIGITS = 15  # 60 bits, which fit a signed 64-bit file offset
_TAKEN = (errno.EACCES, errno.EAGAIN)


def _compute_offset(purpose: str, name: str) -> int:
    """Return the byte of the lock file that stands for a name's "use" lock or its "turn" lock."""
    digest = hashlib.sha256(os.fsencode(f"{purpose} {name}")).hexdigest()
    return int(digest[:_OFFSET_HEX_DIGITS], 16)


class Locks:
    """This process's locks in one folder.

    A file lock only excludes other processes, so mutexes exclude the threads of this one.
    """

    def __init__(self, folder: Path) -> None:
        self.held: set[str] = set()
        self._mutex = threading.Lock()
        self._turns: dict[str, threading.Lock] = defaultdict(threading.Lock)
        self._descriptor: int | None = None
        with suppress(OSError):  # a read-only cache can still be read
            folder.mkdir(0o700, parents=True, exist_ok=True)
            self._descriptor = os.open(folder / _FILE, os.O_RDWR | os.O_CREAT, 0o600)

    def _lock(self, mode: int, offset: int) -> None:
        """Apply the `fcntl.lockf` operation `mode` to one byte of the lock file."""
        if self._descriptor is None:
            raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))
        fcntl.lockf(self._descriptor, mode, 1, offset)

    def _unlock(self, offset: int) -> None:
        with suppress(OSError):
            self._lock(fcntl.LOCK_UN, offset)

    def _wait_for(self, mode: int, offset: int) -> None:
        """Wait for the lock on one byte. On a file system without locks, go on without it.

        `mode` is `fcntl.LOCK_SH` for a shared lock, or `fcntl.LOCK_EX` for an exclusive one.
        """
        while True:
            try:
                return self._lock(mode | fcntl.LOCK_NB, offset)
            except OSError as error:
                if error.errno not in _TAKEN:
                    return
            watchdog.heartbeat()
            time.sleep(_POLL_SECONDS)

    def hold(self, name: str) -> None:
        """Keep an entry from being removed, until this process ends."""
        with self._mutex:
            if name not in self.held:
                self._wait_for(fcntl.LOCK_SH, _compute_offset("use", name))
                self.held.add(name)

    def release_all(self) -> None:
        with self._mutex:
            while self.held:
                self._unlock(_compute_offset("use", self.held.pop()))

    @contextmanager
    def turn(self, name: str) -> Iterator[None]:
        """Hold a name's exclusive lock during the block, after waiting for any other holder.

        It excludes both other threads and other processes.
        """
        with self._mutex:
            among_threads = self._turns[name]
        with among_threads:
            self._wait_for(fcntl.LOCK_EX, _compute_offset("turn", name))
            try:
                yield
            finally:
                self._unlock(_compute_offset("turn", name))

    @contextmanager
    def if_unused(self, name: str) -> Iterator[bool]:
        """Yield whether no process holds an entry. If none does, none can during the block.

        If the file system has no locks to tell, the entry counts as used.
        """
        with self._mutex:
            is_unused = name not in self.held
            try:
                if is_unused:
                    self._lock(fcntl.LOCK_EX | fcntl.LOCK_NB, _compute_offset("use", name))
            except OSError:
                is_unused = False
            try:
                yield is_unused
            finally:
                if is_unused:
                    self._unlock(_compute_offset("use", name))


_by_folder: dict[Path, Locks] = {}
os.register_at_fork(after_in_child=_by_folder.clear)  # a child inherits no lock


def get_for_folder(folder: Path) -> Locks:
    """Return this process's one `Locks` for a folder, which is created on first use.

    Its lock file is never closed, since closing it would release all of the process's locks.
    """
    folder = folder.resolve()
    # With `setdefault`, two threads that come at once still get the same object.
    return _by_folder.get(folder) or _by_folder.setdefault(folder, Locks(folder))
