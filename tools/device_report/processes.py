"""Running a command within a time limit, and leaving none of its processes behind."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from common import watchdog

GRACE_SECONDS = 5  # between SIGTERM, on which a self-test writes its finished rows, and SIGKILL


class Ending(NamedTuple):
    exit_status: int | None  # None if the time ran out
    output: str  # stdout and stderr


def run_limited(words: Sequence[str], folder: Path, seconds: float) -> Ending:
    """Run a command in `folder`, and end it with all its processes after that many seconds."""
    # A pipe would have to be read meanwhile, and a stray process could hold it open.
    with tempfile.TemporaryFile() as output:
        process = subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env={**os.environ, "PYTHONUNBUFFERED": "1"},  # so that a killed one loses no output
            start_new_session=True,
            preexec_fn=watchdog.die_with_parent,
        )
        try:
            exit_status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            exit_status = None
        finally:
            _end_tree(process)
        output.seek(0)
        return Ending(exit_status, output.read().decode(errors="replace"))


def _end_tree(process: subprocess.Popen[bytes]) -> None:
    """Ask a running process to stop. Then kill it, its descendants and its process group."""
    descendants: list[psutil.Process] = []
    try:
        if process.poll() is None:
            # Ranks leave the group, and cannot be traced once their parent has gone.
            descendants += _list_descendants(process.pid)
            process.terminate()
            try:
                process.wait(GRACE_SECONDS)
            except subprocess.TimeoutExpired:
                descendants += _list_descendants(process.pid)
    finally:
        for descendant in descendants:
            with suppress(psutil.NoSuchProcess):
                descendant.kill()
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    with suppress(subprocess.TimeoutExpired):  # a process that hangs in a driver cannot be killed
        process.wait(GRACE_SECONDS)  # so that the next part finds the device's memory free


def _list_descendants(pid: int) -> list[psutil.Process]:
    return list(psutil.Process(pid).children(recursive=True))
