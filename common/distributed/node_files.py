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
_LAUNCHERS_OWN = ("launcher.log", "workerlog.*", "worker_*.log", "scheduler.log")


def launcher_output(scratch: Path) -> bytes:
    files = [file for pattern in _LAUNCHERS_OWN for file in sorted(scratch.glob(pattern))]
    return b"".join(file.read_bytes() for file in files)


def keep_logs(out: Path, logs: Mapping[str, bytes]) -> Path | None:
    """Append to the logs of earlier attempts. Returns their folder, unless it cannot be written."""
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
    """Tell a doubled --node-rank from an absent one, which the launchers cannot."""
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
    """Tells machines of each other's progress, so that none gives up on one that is busy."""

    def __init__(self, out: Path | None, interval: float) -> None:
        self._file = out / ".progress" if out else None
        self._interval, self._due = interval, time.monotonic() + interval
        self._seen, self._is_owed = self._read(), False

    def _read(self) -> str:
        with suppress(OSError):
            return self._file.read_text() if self._file else ""
        return ""

    def exchange(self, here: bool) -> bool:
        """Pass on that there was progress `here`, and return whether there was some elsewhere."""
        self._is_owed |= here
        if not self._file or time.monotonic() < self._due:
            return False
        self._due, found = time.monotonic() + self._interval, self._read()
        elsewhere, self._seen = found not in ("", self._seen), found or self._seen
        if self._is_owed:
            self._seen, self._is_owed = os.urandom(8).hex(), False
            with suppress(OSError):
                self._file.parent.mkdir(parents=True, exist_ok=True)
                self._file.write_text(self._seen)
        return elsewhere

    def close(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.unlink()
