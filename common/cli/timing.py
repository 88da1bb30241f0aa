"""The benchmark command's method: interleaved timing of loops, and the table of their speeds."""

import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from common import machine, watchdog
from common.logging import SUMMARY_STEP, Log
from common.metrics import summarise_latency
from common.protocols import BenchmarkConfig

Loop = Callable[[], Any]  # gives a generator that does one step for each `next`
_TITLES = {"input": "input alone", "model": "model alone", "whole": "both"}
# Runs the steps under a framework's profiler, into a folder. Gives each operator's seconds.
Tracer = Callable[[Path, Callable[[], None]], Iterable[tuple[str, float]]]
_MAX_ROUNDS = 12
_STEPS_BEFORE_TRACE = 2
_TRACED_STEPS = 3
_LISTED_OPERATORS = 12
_MIN_LOADER_SECONDS = 1  # for measuring a loader's CPU time
_PERCENTILES = (50, 90, 99)


def time_steps(steps: Iterator[object], count: int, wait: Callable[[], None]) -> list[float]:
    """Take `count` steps and return the seconds of each.

    `wait` synchronises the device. That is done once, at the end, as in training.
    """
    timestamps = [time.perf_counter()]
    for index in range(count):
        next(steps)
        if index == count - 1:
            wait()
        timestamps.append(time.perf_counter())
        watchdog.heartbeat()
    return list(np.diff(timestamps))


def time_interleaved(
    loops: Mapping[str, Loop],
    config: BenchmarkConfig,
    wait: Callable[[], None],
    settle: int = 1,
    *,
    workers: int = 1,
) -> dict[str, list[float]]:
    """Return the seconds of each timed step, by the name of its loop.

    The loops take turns in several rounds, so that a change in the machine's speed affects them
    alike. `wait` synchronises the device. Each turn starts its loop anew and takes `settle` untimed
    steps, which should be as many as the loader prepares ahead. `workers` is the number of batches
    that the loader works on at once. Both numbers must be the same on all ranks.
    """
    # The warm-up is a turn of its own. While a first step compiles, the loader fills its queue,
    # and those batches would then hide that it cannot keep up.
    warm_up_count = max(config.benchmark_warmup_steps, 1 if settle else 0)
    for loop in loops.values():
        with closing(loop()) as steps:
            time_steps(steps, warm_up_count, wait)

    seconds: dict[str, list[float]] = {name: [] for name in loops}
    for timed_count in _divide_into_turns(config.benchmark_steps, settle, workers):
        for name, loop in loops.items():
            with closing(loop()) as steps:
                time_steps(steps, settle, wait)
                seconds[name] += time_steps(steps, timed_count, wait)
    return seconds


def _divide_into_turns(step_count: int, settle: int, workers: int) -> list[int]:
    """Return the number of timed steps in each turn. They add up to at least `step_count`.

    Workers that start together deliver in bursts, of one batch each. A turn is a whole number of
    bursts, since a part of one takes as long as all of it. Where there are enough steps, it is no
    shorter than its untimed start.
    """
    burst_count = math.ceil(step_count / workers)
    min_bursts_per_turn = max(1, math.ceil(settle / workers))
    turn_count = min(max(1, burst_count // min_bursts_per_turn), _MAX_ROUNDS)
    return [len(bursts) * workers for bursts in np.array_split(range(burst_count), turn_count)]


def _measure_cpu_seconds() -> float:
    """Return the CPU time that this process and its living descendants have used."""
    import psutil

    children = (child.cpu_times() for child in psutil.Process().children(recursive=True))
    return time.process_time() + sum(times.user + times.system for times in children)


def measure_rate_per_core(loop: Loop, per_step: int, settle: int = 4, *, workers: int = 1) -> float:
    """Return a loader's samples for each second of CPU time, in all its threads and processes.

    Each step of `loop` loads `per_step` samples. The first `settle` steps are not measured.
    `workers` is the number of batches that the loader works on at once.
    """
    with closing(loop()) as steps:
        time_steps(steps, settle, lambda: None)
        before = _measure_cpu_seconds()
        end = time.perf_counter() + _MIN_LOADER_SECONDS
        min_count = 4 * settle  # several times what the loader may have prepared ahead
        count = 0
        while count < min_count or time.perf_counter() < end:
            time_steps(steps, workers, lambda: None)  # a whole burst, with a batch of each worker
            count += workers
        return count * per_step / (_measure_cpu_seconds() - before)


def profile(
    log: Log, loop: Loop, wait: Callable[[], None], trace: Tracer, *, is_main: bool
) -> None:
    """Trace some steps of `loop` on the main rank, and list the operators that take longest.

    `wait` synchronises the device, and `trace` runs steps under the framework's profiler.
    """
    folder = Path("profiles", time.strftime("%Y%m%d-%H%M%S"))
    step_seconds: list[float] = []
    operator_seconds: dict[str, float] = defaultdict(float)
    with closing(loop()) as steps:

        def take_steps() -> None:
            step_seconds.extend(time_steps(steps, _TRACED_STEPS, wait))

        time_steps(steps, _STEPS_BEFORE_TRACE, wait)
        if not is_main:
            take_steps()  # the main rank's steps need the others
            return
        folder.mkdir(parents=True)
        for name, seconds in trace(folder.absolute(), take_steps):
            operator_seconds[name] += seconds
    log.info(
        f"A traced step took {statistics.fmean(step_seconds) * 1e3:.0f} ms. Operators that run at "
        "once each count in full."
    )
    _list_operators(log, operator_seconds)
    log.info(f"Trace: {folder}")


def _list_operators(log: Log, operator_seconds: Mapping[str, float]) -> None:
    """Print a table of the slowest operators, with one row for all the others."""
    slowest_first = sorted(operator_seconds.items(), key=lambda pair: -pair[1])
    other_seconds = sum(seconds for _, seconds in slowest_first[_LISTED_OPERATORS:])
    total = sum(operator_seconds.values()) or 1
    log.info(f"{'':50}{'ms a step':>10}{'share':>8}")
    for name, seconds in [*slowest_first[:_LISTED_OPERATORS], ("others", other_seconds)]:
        log.info(f"{name[:49]:50}{seconds / _TRACED_STEPS * 1e3:10.1f}{seconds / total:8.1%}")


def report(
    log: Log,
    seconds: Mapping[str, list[float]],
    per_step: int,
    device_bytes: int | None,
    per_core: float,
) -> None:
    """Print the table of speeds and what limits them, and log the same as one record.

    `seconds` has each loop's step times, `per_step` the samples in a step, `device_bytes` the
    device's peak memory, and `per_core` the loader's samples for each second of CPU time.
    """
    speed = {name: per_step / statistics.fmean(times) for name, times in seconds.items()}
    # "ips" is samples a second. The loops are "input" (the loader alone), "model" (the network
    # alone), "whole" (both), and any other variants of the network that the app times.
    record: dict[str, float | str] = {"input.ips_per_core": per_core}
    log.info(f"{'':12}{'samples/s':>10}{'p50 ms':>10}{'p90 ms':>10}{'p99 ms':>10}")
    for name, times in seconds.items():
        latency = summarise_latency(times)
        record[f"{name}.ips"] = speed[name]
        record |= {f"{name}.{key}": value for key, value in latency.items()}
        cells = [speed[name], *(latency[f"latency_p{percent}"] for percent in _PERCENTILES)]
        log.info(f"{_TITLES.get(name, name):12}" + "".join(f"{cell:10.1f}" for cell in cells))

    record["limit"] = "input" if speed["input"] <= speed["model"] else "model"
    log.info(f"The loader makes {per_core:.0f} samples/s for each core that it uses.")
    log.info(f"The limit is the {record['limit']}.")
    for name in speed:
        if name not in ("input", "whole"):  # so it times the model without the loader
            ratio = speed["whole"] / speed[name]
            record[f"whole_over_{name}"] = ratio
            log.info(f"The whole step runs at {ratio:.2f} times the {_TITLES.get(name, name)}.")

    memory = {"peak_memory_mb": machine.read_peak_memory_mb()}
    if device_bytes is not None:
        memory["peak_device_memory_mb"] = device_bytes / 2**20
    log.info("Peak memory: " + " and on the device ".join(f"{mb:.0f} MB" for mb in memory.values()))
    # The empty `line` keeps the record off the console, which has the table.
    log.record(SUMMARY_STEP, record | memory, line="")
