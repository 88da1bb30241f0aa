"""Programs that take turns on the machine, and are timed from outside by the lines they print."""

import os
import re
import signal
import statistics
import subprocess
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from common import watchdog
from common.errors import RunError, show
from common.scratch import scratch_folder

ROOT = Path(__file__).resolve().parents[2]


class Side(NamedTuple):
    command: Sequence[str | Path]
    line: str  # the pattern of the lines that count: a step's, or a score's
    variables: Mapping[str, str] = {}


class Result(NamedTuple):
    rows: list[dict[str, Any]]  # for the table: the work, the peer, the measure and its figures
    sides: Mapping[str, Side]
    measured: Mapping[str, Any]


class Program:
    """A side's processes, in a folder of their own. `seconds` leaves out the time frozen."""

    def __init__(self, side: Side) -> None:
        self._side, self._tail, self._stack = side, deque[str](maxlen=15), ExitStack()
        self.folder = self._stack.enter_context(scratch_folder())
        self._process = subprocess.Popen(
            side.command,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=self.folder,
            env={**os.environ, "PYTHONPATH": str(ROOT), **side.variables},
            encoding="utf-8",
            errors="replace",
            start_new_session=True,
            preexec_fn=watchdog.die_with_parent,
        )
        self._first = psutil.Process(self._process.pid)
        self._stack.enter_context(self._process)
        self._stack.callback(self._signal, signal.SIGKILL)
        self._before, self._since = 0.0, time.perf_counter()

    @property
    def seconds(self) -> float:
        return self._before + time.perf_counter() - self._since

    def lines(self) -> Iterator[re.Match[str]]:
        """Yield the lines that count, until the program ends."""
        assert self._process.stdout
        for line in self._process.stdout:
            self._tail.append(line)
            if found := re.search(self._side.line, line):
                yield found
        if self._process.wait():
            raise self._failure("failed")

    def take_turn(self, steps: int) -> float:
        """Run for that many steps, then freeze, loaders included. Returns a step's seconds."""
        self._since, started = time.perf_counter(), self._before
        self._signal(signal.SIGCONT)
        lines = self.lines()
        if not all(next(lines, None) for _ in range(steps)):
            raise self._failure("ended before its turns did")
        self._signal(signal.SIGSTOP)
        self._before = self.seconds
        return (self._before - started) / steps

    def peak_mb(self) -> float:
        """The most resident memory that the first process has had."""
        status = Path(f"/proc/{self._process.pid}/status").read_text()
        return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024

    def close(self) -> None:
        self._stack.close()

    def _signal(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in self._first.children(recursive=True):  # ranks have their own sessions
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)

    def _failure(self, what: str) -> RunError:
        return RunError(f"{' '.join(map(str, self._side.command))} {what}:\n{''.join(self._tail)}")


class Timed(NamedTuple):
    seconds: list[float]  # of a step, in each turn
    peak_mb: float


def time_steps(sides: Mapping[str, Side], warm_up: int, turns: int, steps: int) -> dict[str, Timed]:
    """Time the sides in turns, so that a change in the machine's speed meets them all."""
    programs, seconds = {}, {name: list[float]() for name in sides}
    with ExitStack() as stack:
        for name, side in sides.items():
            programs[name] = stack.enter_context(closing(Program(side)))
            programs[name].take_turn(warm_up)
        for turn in range(1, turns + 1):
            for name, program in programs.items():
                seconds[name].append(round(program.take_turn(steps), 4))
            show(f"Turn {turn}: " + ", ".join(f"{n} {s[-1]:.2f} s" for n, s in seconds.items()))
        return {name: Timed(seconds[name], round(programs[name].peak_mb())) for name in sides}


def ratio(over: Sequence[float], under: Sequence[float]) -> dict[str, Any]:
    """Return the median and the range of the ratios within each turn."""
    ratios = [round(a / b, 3) for a, b in zip(over, under, strict=True)]
    return {"median": statistics.median(ratios), "lowest": min(ratios), "highest": max(ratios)}
