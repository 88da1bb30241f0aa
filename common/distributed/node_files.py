"""What a machine's supervisor keeps in the run's folder: logs, a lock and signs of progress."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

from filelock import FileLock, Timeout

from common.errors import RunError

LOGS = "logs"
# Where Paddle's launcher and msrun put a rank's first output. Their other files list the
# environment's variables, which may hold secrets.
_LAUNCHER_LOGS = ("launcher.log", "workerlog.*", "worker_*.log", "scheduler.log")


def read_launcher_output(scratch: Path) -> bytes:
    """Return, joined together, the logs that the launcher has written in the folder `scratch`."""
    output = b""
    for pattern in _LAUNCHER_LOGS:
        for file in sorted(scratch.glob(pattern)):
            output += file.read_bytes()
    return output


def append_logs(out: Path, logs: Mapping[str, bytes]) -> Path | None:
    """Append the `logs`, by file name, to those of earlier attempts in the run's folder `out`.

    Return the folder of the logs, or None if writing fails.
    """
    heading = f"==== until {datetime.now():%Y-%m-%d %H:%M:%S} ====\n".encode()
    try:
        (out / LOGS).mkdir(parents=True, exist_ok=True)
        for name, content in logs.items():
            with (out / LOGS / name).open("ab") as file:
                file.write(heading + content)
    except OSError:
        return None
    return out / LOGS


@contextmanager
def lock_node_rank(out: Path, node_rank: int) -> Iterator[None]:
    """Hold a lock on this --node-rank, and refuse one that another machine has.

    The launchers would only wait, since they cannot tell a doubled node rank from an absent one.
    """
    out.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(out / f".node-{node_rank}.lock").acquire(timeout=0)
    except Timeout:
        raise RunError(
            f"--node-rank {node_rank} is already in use by a live run in {out}. "
            "Give each machine its own, or stop that run."
        ) from None
    with held:
        yield


class SharedProgress:
    """Tells machines of each other's progress, so that none gives up on one that is busy.

    A machine that has made progress writes a random token into a file in the run's folder. One
    that reads a token other than the last it saw knows that another machine is alive.
    """

    def __init__(self, out: Path | None, interval_seconds: float) -> None:
        """`out` is the run's folder. With None, as on one machine, nothing is exchanged."""
        self._file = out / ".progress" if out else None
        self._interval_seconds = interval_seconds
        self._next_exchange = time.monotonic() + interval_seconds
        self._last_token = self._read_token()
        self._has_unreported_progress = False

    def _read_token(self) -> str:
        with suppress(OSError):
            return self._file.read_text() if self._file else ""
        return ""

    def exchange(self, *, has_local_progress: bool) -> bool:
        """Report this machine's progress, and return whether another has made some.

        The file is touched only once in each interval.
        """
        if has_local_progress:
            self._has_unreported_progress = True
        if not self._file or time.monotonic() < self._next_exchange:
            return False
        self._next_exchange = time.monotonic() + self._interval_seconds
        token = self._read_token()
        has_remote_progress = token not in ("", self._last_token)
        if has_remote_progress:
            self._last_token = token
        if self._has_unreported_progress:
            self._has_unreported_progress = False
            self._last_token = os.urandom(8).hex()
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_text(self._last_token)
        return has_remote_progress

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.unlink()
