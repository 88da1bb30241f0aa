"""Running a program that can be frozen, and timing it from outside by the lines that it prints."""

import os
import re
import signal
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from common import watchdog
from common.errors import RunError
from common.scratch import scratch_folder

ROOT = Path(__file__).resolve().parents[2]
_LINES_IN_ERRORS = 15


class Command(NamedTuple):
    words: Sequence[str | Path]
    line_pattern: str  # matches the line that it prints for each step, or for its score
    variables: Mapping[str, str] = {}  # added to the environment


class Program:
    """A running command with all its processes, in a scratch folder. `close` kills them."""

    def __init__(self, command: Command, links: Sequence[Path] = ()) -> None:
        """Start the command. Its folder has a link to each of `links`, under that one's name."""
        self._command = command
        self._last_lines: deque[str] = deque(maxlen=_LINES_IN_ERRORS)
        self._cleanup = ExitStack()
        self.folder = self._cleanup.enter_context(scratch_folder())
        for target in links:
            (self.folder / target.name).symlink_to(target)
        self._process = subprocess.Popen(
            command.words,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": str(ROOT), **command.variables},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            preexec_fn=watchdog.die_with_parent,
        )
        self._process_tree = psutil.Process(self._process.pid)
        self._cleanup.enter_context(self._process)
        self._cleanup.callback(self._signal_all, signal.SIGKILL)
        self._seconds_before_turn = 0.0
        self._turn_start = time.perf_counter()

    @property
    def seconds(self) -> float:
        """How long it has run, without the time frozen. Read this only while it is not frozen."""
        return self._seconds_before_turn + time.perf_counter() - self._turn_start

    def read_matches(self) -> Iterator[re.Match[str]]:
        """Yield each line that matches the command's pattern, until the program ends."""
        assert self._process.stdout
        for line in self._process.stdout:
            self._last_lines.append(line)
            if match := re.search(self._command.line_pattern, line):
                yield match
        if self._process.wait() != 0:
            raise self._create_error("failed")

    def run_to_end(self) -> list[re.Match[str]]:
        """Wait until the program ends, and return the lines that matched."""
        return list(self.read_matches())

    def take_turn(self, steps: int) -> float:
        """Run for that many steps, then freeze all processes. Return the mean seconds per step."""
        self._turn_start = time.perf_counter()
        self._signal_all(signal.SIGCONT)
        step_lines = self.read_matches()
        for _ in range(steps):
            if next(step_lines, None) is None:
                raise self._create_error("ended before its turns did")
        self._signal_all(signal.SIGSTOP)
        turn_seconds = time.perf_counter() - self._turn_start
        self._seconds_before_turn += turn_seconds
        return turn_seconds / steps

    def read_peak_mb(self) -> float:
        """Return the most resident memory that the first process has had."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        # VmHWM is Linux's high-water mark of resident memory.
        kilobytes = int(re.findall(r"VmHWM:\s*(\d+)", status)[0])
        return kilobytes / 1024

    def close(self) -> None:
        self._cleanup.close()

    def _signal_all(self, number: int) -> None:
        """Signal the process group, and each descendant too, since ranks leave that group."""
        with suppress(psutil.NoSuchProcess):
            for process in self._process_tree.children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _create_error(self, what_happened: str) -> RunError:
        command_line = " ".join(map(str, self._command.words))
        return RunError(f"{command_line} {what_happened}:\n{''.join(self._last_lines)}")
