"""A rank's side of the supervisor's socket: heartbeats, warnings, its log and its exit status."""

import ctypes
import faulthandler
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, suppress
from typing import Any, NoReturn

from common.errors import (
    RunError,
    escape_control_characters,
    escape_unprintable,
    run_for_exit_status,
)
from common.signals import FROM_A_SCHEDULER, Stopped, defer_signals

ADDRESS_VARIABLE = "REPRISE_SUPERVISOR"
# For the frameworks' own time limits under a supervisor, which alone can tell busy from hung.
PATIENCE_SECONDS = 24 * 3600
SAVING_NOTICE = "\nSaving a checkpoint first. A second Ctrl-C stops at once.\n"
# The supervisor sends one of these before it ends its ranks, to tell them why.
RUN_STOPPED = b"s"
RUN_FAILED = b"f"
_REASON_SECONDS = 1  # a scheduler's signal may reach a rank before it reaches the supervisor
_PR_SET_PDEATHSIG = 1  # from linux/prctl.h

_supervisor: socket.socket | None = None
_log: int | None = None  # the descriptor of this rank's log file
_timeout_suspensions = 0


def die_with_parent() -> None:
    """Have Linux kill this process when its parent dies, so that `kill -9` leaves no orphan."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def shield_launcher() -> None:
    """Block a scheduler's signals in a launcher's process, and tie it to its parent's life.

    A launcher that got such a signal would kill its ranks while they save.
    """
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_BLOCK, FROM_A_SCHEDULER)


def run_as_rank(command: Callable[[], object], rank: int) -> int:
    """Run a command, under the supervisor if there is one, and return its exit status."""
    address = os.environ.pop(ADDRESS_VARIABLE, None)
    if not address:
        return run_for_exit_status(command)
    die_with_parent()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, FROM_A_SCHEDULER)  # undoes `shield_launcher`
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # after the command, it would cut the exit short
    # Reconfiguring stdout seeks in it, so that must happen before `_connect` may make it a pipe.
    escape_unprintable()
    _connect(address)
    _send(rank=rank, pid=os.getpid())
    try:
        status = run_for_exit_status(command, _report_ending)
    except Exception:
        status = 1
        _send(error=f"rank {rank} failed:\n{traceback.format_exc()}", status=status)
    if status == 0:
        _send(status=0)
        _wait_for_other_ranks()
    return status


def _connect(address: str) -> None:
    """Connect to the supervisor, and take from it this rank's stdout, stderr and log file."""
    global _supervisor, _log
    _supervisor = socket.socket(socket.AF_UNIX)
    with chdir(os.path.dirname(address)):  # a socket's path is limited to about 100 bytes
        _supervisor.connect(os.path.basename(address))
    _, descriptors, _, _ = socket.recv_fds(_supervisor, bufsize=1, maxfds=3)
    *streams, _log = descriptors
    for target, descriptor in enumerate(streams, start=1):  # 1 is stdout, and 2 is stderr
        os.dup2(descriptor, target)
        os.close(descriptor)
    faulthandler.enable(_log)  # a crash in native code then leaves its traceback there


def _wait_for_other_ranks() -> None:
    """Wait until all ranks here have finished, since this one's exit could make them fail.

    The supervisor then shuts its end of the socket, which ends the read.
    """
    assert _supervisor
    with suppress(OSError):
        _supervisor.recv(1)


def is_requested(stop: Stopped) -> bool:
    """Return whether a stop came from a request to stop the whole run.

    The other cause is that a rank has failed, after which the supervisor signals the rest. It sends
    its reason first, which is read here.
    """
    if stop.is_saved or not _supervisor:
        return True
    with suppress(OSError):
        _supervisor.settimeout(_REASON_SECONDS)
        # The byte is only peeked at, so that a later call finds it too.
        return _supervisor.recv(1, socket.MSG_PEEK) == RUN_STOPPED
    return False


def _report_ending(ending: RunError | Stopped) -> None:
    """Tell the supervisor whether this rank was stopped on request or has failed."""
    if isinstance(ending, Stopped) and is_requested(ending):
        _send(stopped_by=ending.number, status=ending.status)
        _wait_for_other_ranks()
    else:
        _send(error=str(ending), status=ending.status)


def exit_at_once(status: int) -> NoReturn:
    """End a failed rank without Python's clean-up.

    An orderly exit would wait for the other ranks, which are waiting for this one.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def heartbeat() -> None:
    """Tell the supervisor that this rank is making progress."""
    _send()


def report_joined() -> None:
    """Tell the supervisor that this rank has met the others in the rendezvous."""
    _send(joined=True)


@contextmanager
def suspend_timeout() -> Iterator[None]:
    """Suspend the rank timeout for long local work. The block must not wait for another rank."""
    global _timeout_suspensions
    _timeout_suspensions += 1
    _send(busy=True)
    try:
        yield
    finally:
        _timeout_suspensions -= 1
        _send(busy=_timeout_suspensions > 0)


@contextmanager
def defer_stop_until_saved() -> Iterator[list[int]]:
    """Hold back a signal to stop, so that the block can save a checkpoint first.

    The signal's number appears in the yielded list. Under a supervisor, SIGINT is not held back,
    since that is how the supervisor ends its ranks at once.
    """

    def should_defer(number: int) -> bool:
        """Return whether to hold this signal back. If it is a Ctrl-C, tell the user so."""
        if number != signal.SIGINT:
            return True
        if _supervisor:
            return False
        os.write(2, SAVING_NOTICE.encode())
        return True

    with defer_signals(should_defer) as pending:
        _send(saves=True)  # the supervisor may now pass signals on, instead of ending this rank
        yield pending
    _send(saves=False)


def warn(warnings: Sequence[str]) -> None:
    """Show warnings once on each machine, even if all of its ranks have them."""
    if _supervisor:
        _send(warnings=list(warnings))
    else:
        print_warnings(warnings)


def print_warnings(warnings: Sequence[str]) -> None:
    for text in warnings:
        print(f"warning: {escape_control_characters(text)}", file=sys.stderr, flush=True)


def is_supervised() -> bool:
    return _supervisor is not None


def open_log() -> int:
    """Return a new descriptor of the rank's log file or, without a supervisor, of /dev/null."""
    return os.open(os.devnull, os.O_WRONLY) if _log is None else os.dup(_log)


def _send(**message: Any) -> None:
    """Send a line of JSON to the supervisor, if there is one. Any line counts as progress."""
    if _supervisor:
        _supervisor.sendall(json.dumps(message).encode() + b"\n")
