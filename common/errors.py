"""How a command ends: 0 done, 2 wrong flags, data or environment, otherwise a failure."""

import io
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn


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
    """Ctrl-C or SIGTERM. Not an `Exception`, so that no library's handler swallows it."""

    def __init__(self, number: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}; the same command resumes")
        self.status = 128 + number


_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def _ignore_signals() -> None:
    """Launchers repeat a signal, which would cut the clean-up or the message short."""
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def _stop(number: int, _frame: FrameType | None) -> NoReturn:
    _ignore_signals()
    raise Stopped(number)


def stop_on_signals() -> None:
    for number in _SIGNALS:
        signal.signal(number, _stop)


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


def print_error(message: str, _status: int) -> None:
    print(f"error: {message}", file=sys.stderr)


def escape_unprintable() -> None:
    """Names may hold what the locale cannot show."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")


def exit_status(
    command: Callable[[], object], report: Callable[[str, int], None] = print_error
) -> int:
    """Run a command and return its exit status. A bug keeps its traceback."""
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
        place = f": {error.filename}" if error.filename else ""
        cause = f"{error.strerror or error}{place}"
        report(f"{cause}. Check the path, its permissions and the disk's free space.", 2)
        return 2
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    return 0
