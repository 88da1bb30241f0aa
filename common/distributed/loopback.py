"""Keeping the ranks of one machine off the network.

Paddle's store, horovodrun and TensorFlow's gRPC listen on all interfaces, and have no setting for
that. Linux lets a socket that is listening already be bound to one interface.
"""

import ctypes
import os
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from common import watchdog

VARIABLE = "REPRISE_ONE_MACHINE"
_PIDFD_GETFD = 438  # the system call's number, on every architecture
_LISTENING = "0A"


def _open_listeners() -> set[str]:
    """Return the sockets that listen on every address, named as their links in /proc are."""
    tables = filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6")))
    rows = (line.split() for table in tables for line in table.read_text().splitlines()[1:])
    return {f"socket:[{r[9]}]" for r in rows if r[3] == _LISTENING and not int(r[1][:-5], 16)}


def _copy_of(pid: int, descriptor: int) -> int:
    if pid == os.getpid():
        return os.dup(descriptor)
    handle = os.pidfd_open(pid)
    copy = int(ctypes.CDLL(None).syscall(_PIDFD_GETFD, handle, descriptor, 0))
    os.close(handle)
    if copy < 0:
        raise PermissionError  # as in a container; the rank then does it for itself
    return copy


def _confine(pid: int, listeners: set[str]) -> None:
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):  # it has been closed since
            if os.readlink(link) in listeners:
                with socket.socket(fileno=_copy_of(pid, int(link.name))) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def confine_this_process() -> None:
    """A rank calls this once it has joined the others."""
    if sys.platform == "linux" and os.environ.get(VARIABLE):
        _confine(os.getpid(), _open_listeners())
    watchdog.report_joined()


@contextmanager
def confine_launcher(launcher: int, have_joined: Callable[[], bool]) -> Iterator[None]:
    """Confine each listener of a launcher and its descendants as it appears.

    This runs in the supervisor, since TensorFlow blocks a rank's threads during the rendezvous.
    """
    import psutil

    def watch() -> None:
        known = set[str]()
        # The kernel takes 10 ms to list its sockets, which the ranks would miss in their steps.
        while not is_over.wait(1 if have_joined() else 0.02):
            if new := _open_listeners() - known:
                known |= new
                with suppress(psutil.Error):
                    for process in (first := psutil.Process(launcher), *first.children(True)):
                        with suppress(OSError):  # it has ended since
                            _confine(process.pid, new)

    is_over = threading.Event()
    if sys.platform == "linux":
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
