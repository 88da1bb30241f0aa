"""How a command ends: 0 done, 1 failed, 2 wrong flags, data or environment, over 128 a signal."""

import errno
import io
import os
import re
import signal
import sys
import traceback
from collections.abc import Callable, Sequence

from common import signals
from common.signals import Stopped

# What a terminal would obey: control characters besides tab and line feed, and bidi overrides.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
USAGE_STATUS = 2  # the exit status for wrong flags, data or environment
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
        super().__init__(message, status=USAGE_STATUS)


def raise_problems(problems: Sequence[str]) -> None:
    """Raise one `UsageError` with all these messages, if there are any. Each gets a full stop."""
    if problems:
        raise UsageError("\n".join(f"{problem}." for problem in problems))


def escape_control_characters(text: str) -> str:
    """Spell out the control characters that a file's or a class's name may hold."""
    # `ascii` gives an escape such as '\x1b' in quotes, which the slice takes off.
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def show(text: str) -> None:
    """Print a line with its control characters escaped, which a file's or class's name may hold."""
    print(escape_control_characters(text))


def print_ending(ending: RunError | Stopped) -> None:
    """Say why a command ended early. A stop on a signal is no error."""
    prefix = "" if isinstance(ending, Stopped) else "error: "
    print(prefix + escape_control_characters(str(ending)), file=sys.stderr)


def find_remedy(error: OSError) -> str | None:
    """Return what a user can do about an error of the operating system, if it is a usual one."""
    for codes, remedy in _REMEDIES.items():
        if error.errno in codes:
            return remedy
    return None


def escape_unprintable() -> None:
    """Make stdout escape what the locale cannot encode, since names may hold anything."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors != "backslashreplace":
        sys.stdout.reconfigure(errors="backslashreplace")


def _explain(error: OSError) -> UsageError | None:
    """Turn an error of the operating system into one with a remedy, if it has a usual one."""
    remedy = find_remedy(error)
    if not remedy:
        return None
    if os.environ.get("REPRISE_VERBOSE"):
        traceback.print_exception(error)
    place = f": {error.filename}" if error.filename else ""
    return UsageError(f"{error.strerror}{place}. {remedy}. REPRISE_VERBOSE=1 shows the traceback.")


def run_for_exit_status(
    command: Callable[[], object], report: Callable[[RunError | Stopped], None] = print_ending
) -> int:
    """Run a command and return its exit status. An unforeseen error keeps its traceback.

    `report` is called with the foreseen error or the stop that has ended the command.
    """
    escape_unprintable()
    with signals.restore_handlers_afterwards():
        try:
            with signals.stop_block_on_signals():
                command()
        except (RunError, Stopped) as ending:
            report(ending)
            return ending.status
        except BrokenPipeError:  # the output's reader, such as `head`, has gone: end quietly
            return signals.STATUS_BASE + signal.SIGPIPE
        except OSError as error:
            explained = _explain(error)
            if not explained:
                raise
            report(explained)
            return explained.status
    return 0
