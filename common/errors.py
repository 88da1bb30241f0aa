"""How a command ends: 0 done, 2 wrong flags, data or environment, otherwise a failure."""

import errno
import io
import os
import re
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

# What a terminal would obey: control characters besides tab and line feed, and bidi overrides.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
FREE_SPACE = "Free some space, or raise the quota"
_REMEDIES = {
    (errno.ENOSPC, errno.EDQUOT, errno.EFBIG): FREE_SPACE,
    (errno.EACCES, errno.EPERM, errno.EROFS): "Check the permissions, or choose another folder",
    (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ELOOP): "Check the path",
    (errno.ENAMETOOLONG,): "Choose a shorter path",
    (errno.EMFILE, errno.ENFILE): "Raise the limit on open files (ulimit -n)",
    (errno.ENOMEM,): "Lower --batch-size or --nproc",
    (errno.EADDRINUSE,): "Choose another port",
    (errno.EIO, errno.ESTALE): "Check the disk or its network mount",
}


class RunError(Exception):
    """A failure whose message says all that a user needs, so it is shown without a traceback."""

    def __init__(self, message: str, status: int = 1) -> None:
        super().__init__(message)
        self.status = status


class UsageError(RunError):
    """Wrong flags, data or environment. The message names the cause and the remedy."""

    def __init__(self, message: str) -> None:
        super().__init__(message, status=2)


class Stopped(BaseException):
    """A signal ended the command. Not an `Exception`, so that no library's handler swallows it."""

    def __init__(self, number: int, is_saved: bool = False) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}; the same command resumes")
        self.status, self.is_saved = 128 + number, is_saved


# Slurm sends these to every process of a job: before a time limit, and to end it.
FROM_A_SCHEDULER = (signal.SIGUSR1, signal.SIGTERM)
_SIGNALS = (signal.SIGINT, *FROM_A_SCHEDULER)


def _ignore_signals() -> None:
    """Launchers repeat a signal, which would cut the clean-up or the message short."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def stop(number: int, is_saved: bool = False) -> NoReturn:
    _ignore_signals()
    raise Stopped(number, is_saved)


def stop_on_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, lambda received, _: stop(received))


@contextmanager
def deferring_signals(accepts: Callable[[int], bool]) -> Iterator[list[int]]:
    """Put the first signal into the yielded list, if it `accepts` that. A second Ctrl-C stops."""
    pending: list[int] = []

    def note(number: int, _frame: FrameType | None) -> None:
        # While MindSpore runs a graph, it turns Ctrl-C into SIGTERM.
        is_typed = number == signal.SIGINT or (number == signal.SIGTERM and os.isatty(0))
        if is_typed if pending else not accepts(number):
            stop(number)
        pending[:] = pending or [number]

    is_main = threading.current_thread() is threading.main_thread()
    usual = {number: signal.signal(number, note) for number in _SIGNALS if is_main}
    for number in usual.keys() & FROM_A_SCHEDULER:  # the frameworks do not all retry a system call
        signal.siginterrupt(number, False)
    try:
        yield pending
    finally:
        for number, handler in usual.items():
            if signal.getsignal(number) is note:
                signal.signal(number, handler)


@contextmanager
def _stoppable() -> Iterator[None]:
    """Signals raise `Stopped` inside the block, and are ignored after it."""
    usual_hook, repeats = sys.unraisablehook, []

    def repeat_signal(dropped: Any) -> None:
        # Python drops what is raised inside a finaliser, and the command would go on.
        if not isinstance(dropped.exc_value, Stopped):
            usual_hook(dropped)
            return
        again = (threading.get_ident(), dropped.exc_value.status - 128)
        repeats.append(threading.Timer(0.05, signal.pthread_kill, again))
        repeats[-1].start()
        stop_on_signals()

    sys.unraisablehook = repeat_signal
    stop_on_signals()
    try:
        yield
    finally:
        _ignore_signals()
        sys.unraisablehook = usual_hook
        for timer in repeats:
            timer.cancel()
            timer.join()


def printable(text: str) -> str:
    """Spell out the control characters that a file's or a class's name may hold."""
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


def show(text: str) -> None:
    """Print a line that may hold users' names."""
    print(printable(text))


def print_error(message: str, _status: int) -> None:
    print(f"error: {printable(message)}", file=sys.stderr)


def remedy_for(error: OSError) -> str | None:
    return next((text for codes, text in _REMEDIES.items() if error.errno in codes), None)


def escape_unprintable() -> None:
    """Names may hold what the locale cannot show."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")


def exit_status(
    command: Callable[[], object], report: Callable[[str, int], None] = print_error
) -> int:
    """Run a command and return its exit status. An unforeseen error keeps its traceback."""
    handlers = {number: signal.getsignal(number) for number in _SIGNALS}
    escape_unprintable()
    try:
        with _stoppable():
            command()
    except (RunError, Stopped) as error:
        report(str(error), error.status)
        return error.status
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except OSError as error:
        if not (remedy := remedy_for(error)):
            raise
        if os.environ.get("REPRISE_VERBOSE"):
            traceback.print_exc()
        place = f": {error.filename}" if error.filename else ""
        report(f"{error.strerror}{place}. {remedy}. REPRISE_VERBOSE=1 shows the traceback.", 2)
        return 2
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 0
