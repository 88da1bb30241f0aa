"""The benchmark command's method: interleaved timing of loops, and the table of their speeds."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from common import machine, watchdog
from common.logging import Log
from common.metrics import summarise_latency
from common.protocols import BenchmarkConfig

Loop = Callable[[], Any]  # gives a generator that does one step for each `next`
_TITLES = {"input": "input alone", "model": "model alone", "whole": "both"}
# Runs the steps under a framework's profiler, into a folder. Gives each operator's seconds.
Tracer = Callable[[Path, Callable[[], None]], Iterable[tuple[str, float]]]
_TRACED_STEPS, _LISTED_OPERATORS = 3, 12


def time_steps(steps: Iterator[object], count: int, wait: Callable[[], None]) -> list[float]:
    """Return the seconds of each step.

    The device is synchronised once, at the end, as in training.
    """
    marks = [time.perf_counter()]
    for index in range(count):
        next(steps)
        if index == count - 1:
            wait()
        marks.append(time.perf_counter())
        watchdog.heartbeat()
    return list(np.diff(marks))


def time_interleaved(
    loops: Mapping[str, Loop], config: BenchmarkConfig, wait: Callable[[], None], settle: int = 1
) -> dict[str, list[float]]:
    """Time each loop in several rounds, so that a change in the machine's speed meets them all.

    Each turn first drops `settle` steps, which fill or empty the loader's queue.
    """
    rounds = np.array_split(range(config.benchmark_steps), min(config.benchmark_steps, 12))
    seconds: dict[str, list[float]] = {name: [] for name in loops}
    for number, timed in enumerate(rounds):
        for name, loop in loops.items():
            with closing(loop()) as steps:
                time_steps(steps, max(settle, 0 if number else config.benchmark_warmup_steps), wait)
                seconds[name] += time_steps(steps, len(timed), wait)
    return seconds


def _cpu_seconds() -> float:
    import psutil

    children = (child.cpu_times() for child in psutil.Process().children(recursive=True))
    return time.process_time() + sum(times.user + times.system for times in children)


def measure_rate_per_core(loop: Loop, per_step: int, settle: int = 4) -> float:
    """Return a loader's samples for each second of CPU time, in all its threads and processes."""
    with closing(loop()) as steps:
        time_steps(steps, settle, lambda: None)
        count, before, end = 0, _cpu_seconds(), time.perf_counter() + 1
        while count < 4 * settle or time.perf_counter() < end:
            count += len(time_steps(steps, 1, lambda: None))
        return count * per_step / (_cpu_seconds() - before)


def profile(
    log: Log, loop: Loop, wait: Callable[[], None], trace: Tracer, *, is_main: bool
) -> None:
    """Trace some steps of `loop` on the main rank, and list the operators that take longest."""
    folder, seconds = Path("profiles", time.strftime("%Y%m%d-%H%M%S")), list[float]()
    with closing(loop()) as steps:

        def traced() -> None:
            seconds.extend(time_steps(steps, _TRACED_STEPS, wait))

        time_steps(steps, 2, wait)
        if not is_main:
            return traced()
        folder.mkdir(parents=True)
        totals = defaultdict[str, float](float)
        for name, own in trace(folder.absolute(), traced):
            totals[name] += own
    ranked = sorted(totals.items(), key=lambda pair: -pair[1])
    rows = [*ranked[:_LISTED_OPERATORS], ("others", sum(s for _, s in ranked[_LISTED_OPERATORS:]))]
    whole = sum(totals.values()) or 1
    log.info(
        f"A traced step took {statistics.fmean(seconds) * 1e3:.0f} ms. Operators that run at once "
        f"each count in full.\n{'':50}{'ms a step':>10}{'share':>8}"
    )
    for name, own in rows:
        log.info(f"{name[:49]:50}{own / _TRACED_STEPS * 1e3:10.1f}{own / whole:8.1%}")
    log.info(f"Trace: {folder}")


def report(
    log: Log,
    seconds: Mapping[str, list[float]],
    per_step: int,
    device_bytes: int | None,
    per_core: float,
) -> None:
    speed = {name: per_step / statistics.fmean(times) for name, times in seconds.items()}
    record: dict[str, float | str] = {"input.ips_per_core": per_core}
    log.info(f"{'':12}{'samples/s':>10}{'p50 ms':>10}{'p90 ms':>10}{'p99 ms':>10}")
    for name, times in seconds.items():
        latency = summarise_latency(times)
        record |= {f"{name}.{key}": value for key, value in {"ips": speed[name], **latency}.items()}
        cells = [speed[name], *(latency[f"latency_p{q}"] for q in (50, 90, 99))]
        log.info(f"{_TITLES.get(name, name):12}" + "".join(f"{cell:10.1f}" for cell in cells))
    record["limit"] = min(("input", "model"), key=speed.__getitem__)
    log.info(f"The loader makes {per_core:.0f} samples/s for each core that it uses.")
    log.info(f"The limit is the {record['limit']}.")
    for name in [name for name in speed if name not in ("input", "whole")]:
        record[f"whole_over_{name}"] = ratio = speed["whole"] / speed[name]
        log.info(f"The whole step runs at {ratio:.2f} times the {_TITLES.get(name, name)}.")
    memory = {"peak_memory_mb": machine.peak_memory_mb()}
    if device_bytes is not None:
        memory["peak_device_memory_mb"] = device_bytes / 2**20
    log.info("Peak memory: " + " and on the device ".join(f"{mb:.0f} MB" for mb in memory.values()))
    log.record([], record | memory, line="")
