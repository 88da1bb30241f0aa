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

VARIABLE = "REPRISE_ONE_MACHINE"  # the supervisor sets it if all ranks are on this machine
_PIDFD_GETFD = 438  # the system call's number, on every architecture
_LISTENING = "0A"  # a socket's state in /proc/net/tcp
# The kernel takes 10 ms to list its sockets, so polling slows down once the ranks take steps.
_POLL_SECONDS_AT_START = 0.02
_POLL_SECONDS_LATER = 1


def _list_public_listeners() -> set[str]:
    """Return the sockets that listen on every address, named as their links in /proc are."""
    listeners = set()
    for table in (Path("/proc/net/tcp"), Path("/proc/net/tcp6")):
        if not table.exists():
            continue
        for line in table.read_text().splitlines()[1:]:
            _, local_address, _, state, _, _, _, _, _, inode, *_ = line.split()
            host = local_address.partition(":")[0]  # in hexadecimal; zero is every address
            if state == _LISTENING and int(host, 16) == 0:
                listeners.add(f"socket:[{inode}]")
    return listeners


def _copy_descriptor(pid: int, descriptor: int) -> int:
    """Return a descriptor in this process for a file that process `pid` has open."""
    if pid == os.getpid():
        return os.dup(descriptor)
    handle = os.pidfd_open(pid)
    copy = int(ctypes.CDLL(None).syscall(_PIDFD_GETFD, handle, descriptor, 0))
    os.close(handle)
    if copy < 0:
        raise PermissionError  # as in a container; the rank then does it for itself
    return copy


def _confine(pid: int, listeners: set[str]) -> None:
    """Bind those of the `listeners` that a process holds to the loopback interface."""
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(OSError):  # it has been closed since
            if os.readlink(link) in listeners:
                with socket.socket(fileno=_copy_descriptor(pid, int(link.name))) as listener:
                    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")


def confine_this_process() -> None:
    """After the rendezvous, confine this rank's listeners and report that it has joined."""
    if sys.platform == "linux" and os.environ.get(VARIABLE):
        _confine(os.getpid(), _list_public_listeners())
    watchdog.report_joined()


@contextmanager
def confine_launcher(launcher: int, have_joined: Callable[[], bool]) -> Iterator[None]:
    """During the block, bind to loopback each public socket that a launcher or its ranks open.

    `launcher` is the launcher's process id. `have_joined` says whether all ranks are past the
    rendezvous, after which a thread looks for new sockets less often.

    This runs in the supervisor, since TensorFlow blocks a rank's threads during the rendezvous.
    """
    import psutil

    is_over = threading.Event()

    def confine_all_processes(listeners: set[str]) -> None:
        with suppress(psutil.Error):
            root = psutil.Process(launcher)
            for process in (root, *root.children(recursive=True)):
                with suppress(OSError):  # it has ended since
                    _confine(process.pid, listeners)

    def watch() -> None:
        known: set[str] = set()
        while not is_over.wait(_POLL_SECONDS_LATER if have_joined() else _POLL_SECONDS_AT_START):
            if new := _list_public_listeners() - known:
                known |= new
                confine_all_processes(new)

    if sys.platform == "linux":
        threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
