"""How a command ends: 0 done, 2 wrong flags, data or environment, otherwise a failure."""

import signal
import sys
from collections.abc import Callable
from types import FrameType
from typing import NoReturn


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


def _stop(number: int, _frame: FrameType | None) -> NoReturn:
    # Launchers repeat the signal, which would cut the clean-up short.
    for repeated in (signal.SIGINT, signal.SIGTERM):
        signal.signal(repeated, signal.SIG_IGN)
    raise Stopped(number)


def stop_on_signals() -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)


def print_error(message: str, _status: int) -> None:
    print(f"error: {message}", file=sys.stderr)


def exit_status(
    command: Callable[[], object], report: Callable[[str, int], None] = print_error
) -> int:
    """Run a command and give its exit status. A bug keeps its traceback."""
    stop_on_signals()
    try:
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
    return 0
